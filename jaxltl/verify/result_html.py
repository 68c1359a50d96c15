"""How `Satisfaction` and `NashConv` print in a notebook."""

from typing import TYPE_CHECKING

from jaxltl.utils.text_table import TextTable, format_html, format_interval

if TYPE_CHECKING:
    from jaxltl.verify.nash_conv import NashConv
    from jaxltl.verify.satisfaction import Satisfaction


def format_satisfaction_html(result: Satisfaction) -> str:
    """Return an HTML table of each agent's probability, interval and verdict."""
    claims = zip(result.agents, result.estimate, result.low, result.high, result.verdicts, strict=True)
    rows = [
        (agent, f"{estimate:.3f}", format_interval(low, high), verdict)
        for agent, estimate, low, high, verdict in claims
    ]
    method = "exact" if result.method == "exact" else f"{result.episodes:,} episodes"
    violations = f"Inconsistent: {result.exclusive_violations:,} episodes satisfied goals that are declared exclusive."
    return format_html(
        f"All thresholds at once ({method}): {result.joint_verdict}",
        TextTable(("Agent", "P(goal)", "Interval", "Threshold"), rows),
        result.note and f"Note: {result.note}.",
        violations * bool(result.exclusive_violations),
    )


def format_nash_conv_html(result: NashConv) -> str:
    """Return the verdict as HTML, with a table of each agent's gain and the sources of its bounds."""
    rows = [
        (
            agent,
            f"{result.satisfaction[index]:.3f}",
            f"{result.best_response[index]:.3f}",
            format_interval(result.gain_low[index], result.gain_high[index]),
            f"{result.gain_low_sources[index]}, {result.gain_high_sources[index]}",
        )
        for index, agent in enumerate(result.agents)
    ]
    return format_html(
        f"NashConv <= {result.epsilon:g} ({result.method}): {result.verdict}",
        f"NashConv is in [{result.low:.4f}, {result.high:.4f}].",
        TextTable(("Agent", "P(goal)", "Best response", "Gain", "Sources of the bounds"), rows),
        result.note and f"Note: {result.note}.",
    )
