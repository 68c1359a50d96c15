"""The learning-curve and verdict figures of a comparison group."""

import textwrap

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from jaxltl.reporting.comparison_groups import ComparisonGroup
from jaxltl.reporting.figure_style import (
    CHARACTER_WIDTH,
    COLORS,
    EPSILON_STYLE,
    LINE_HEIGHT,
    PAGE_WIDTH,
    THRESHOLD_STYLE,
    add_legend,
    get_line_style,
    make_panels,
    set_panel_label,
    use_figure_style,
)
from jaxltl.reporting.notes import FULL_INFORMATION
from jaxltl.reporting.tables import summarize_curves
from jaxltl.storage.records import AgentSatisfaction, NashConvRecord

_VERDICT_STYLES = {"certified": (COLORS[0], "o"), "undecided": ("#777777", "s"), "refuted": (COLORS[1], "X")}


@use_figure_style()
def draw_curves(group: ComparisonGroup, width: float = PAGE_WIDTH) -> Figure:
    """Plot each configuration's mean training satisfaction and its bootstrap interval, in one panel per agent."""
    figure, panels = make_panels(len(group.goals), width, min_panel_width=1.4, label_width=0.3, sharey=True)
    legend_entries = []
    for config_index, config in enumerate(group.configs):
        if metrics := config.read_curves():
            steps, estimate = summarize_curves(metrics)
            style = get_line_style(config_index)
            legend_entries.append((Line2D([], [], **style), config.name))
            for agent_index, axes in enumerate(panels):
                axes.plot(steps, estimate.mean[:, agent_index], marker="." * (len(steps) < 5), **style)
                band = estimate.low[:, agent_index], estimate.high[:, agent_index]
                axes.fill_between(steps, *band, color=style["color"], alpha=0.15, linewidth=0)
    for axes, (agent, goal) in zip(panels, group.goals.items(), strict=True):
        if not any(len(np.asarray(curve.get_xdata())) for curve in axes.lines):
            axes.text(0.5, 0.7, "no seed finished\nan episode", ha="center", size=7, transform=axes.transAxes)
            axes.set_xticks([])
        axes.axhline(goal.threshold, **THRESHOLD_STYLE)
        set_panel_label(axes, agent, goal.formula, label_width=0.3)
        axes.set(xlabel="environment steps", ylim=(-0.02, 1.02), xlim=(0, None))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        if (position := axes.get_subplotspec()) and position.is_first_col():
            axes.set_ylabel("training satisfaction")
    _add_legend_with_threshold(figure, group, legend_entries)
    return figure


@use_figure_style()
def draw_verdicts(group: ComparisonGroup, width: float = PAGE_WIDTH) -> Figure:
    """Plot each seed's satisfaction intervals against the thresholds, and its NashConv interval against epsilon."""
    records = [record for config in group.configs for record in config.verified_records]
    epsilons = {record.nash_conv.epsilon for record in records if record.nash_conv}
    names = [textwrap.fill(config.name, int(0.28 * width / CHARACTER_WIDTH)) for config in group.configs]
    label_width = CHARACTER_WIDTH * max(len(line) for name in names for line in name.split("\n"))
    row_height = max(0.25, LINE_HEIGHT * max(name.count("\n") + 1 for name in names))
    figure, panels = make_panels(
        len(group.goals) + bool(epsilons), width, 0.95 + row_height * len(names), 1.15, label_width, sharey=True
    )
    for config_index, config in enumerate(group.configs):
        y_positions = config_index + np.linspace(-0.35, 0.35, len(config.verified_records) + 2)[1:-1]
        for axes, agent in zip(panels, [*group.goals, None], strict=False):
            claims = [
                record.nash_conv if agent is None else record.satisfaction[agent] for record in config.verified_records
            ]
            _draw_claims(axes, [(y, claim) for y, claim in zip(y_positions, claims, strict=True) if claim])
    for axes, (agent, goal) in zip(panels, group.goals.items(), strict=False):
        axes.axvline(goal.threshold, **THRESHOLD_STYLE)
        set_panel_label(axes, agent, goal.formula, label_width)
        axes.set(xlabel="satisfaction", xlim=(-0.04, 1.04), xticks=[0, 0.5, 1])
    for epsilon in epsilons:
        panels[-1].axvline(epsilon, **EPSILON_STYLE)
        panels[-1].set(xlabel="NashConv")
        panels[-1].update_datalim([(0, 0)])
        set_panel_label(panels[-1], "equilibrium", f"NashConv ≤ {epsilon:g}", label_width)
    panels[0].set_yticks(range(len(names)), names)
    panels[0].set_ylim(len(names) - 0.5, -0.5)
    legend_entries = [
        (Line2D([], [], color=color, marker=marker), verdict) for verdict, (color, marker) in _VERDICT_STYLES.items()
    ]
    legend_entries += [(Line2D([], [], **EPSILON_STYLE), "epsilon")] * bool(epsilons)
    _add_legend_with_threshold(figure, group, legend_entries)
    return figure


def _draw_claims(axes: Axes, claims: list[tuple[float, AgentSatisfaction | NashConvRecord]]) -> None:
    """Draw each (y position, claim) pair as a horizontal interval in the style of its verdict."""
    for verdict, (color, marker) in _VERDICT_STYLES.items():
        points = [
            (y, claim.low, claim.high, getattr(claim, "estimate", claim.low))
            for y, claim in claims
            if claim.verdict == verdict
        ]
        if points:
            y, low, high, estimate = np.transpose(points)
            axes.hlines(y, low, high, color=color, linewidth=1)
            axes.plot(estimate, y, marker, color=color)


def _add_legend_with_threshold(figure: Figure, group: ComparisonGroup, entries: list[tuple[Line2D, str]]) -> None:
    threshold_entry = (Line2D([], [], **THRESHOLD_STYLE), "threshold")
    add_legend(figure, [*entries, threshold_entry], note=FULL_INFORMATION * group.full_information)
