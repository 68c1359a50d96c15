"""Progress bars and the table of verdicts."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from jaxltl.cli.progress_lines import is_compiling, print_progress_lines
from jaxltl.experiments import execution
from jaxltl.game.game import BoolRewardWrapper
from jaxltl.reporting.bound_sources import format_gain_bounds, format_nash_conv, has_inexact_gains, is_nash_conv_exact
from jaxltl.reporting.notes import FULL_INFORMATION, describe_notes, describe_teams
from jaxltl.reporting.subgame_gains import summarize_subgame_gains
from jaxltl.storage.records import (
    AgentSatisfaction,
    DiagnosisRecord,
    FailedRecord,
    NashConvRecord,
    Record,
    VerifiedRecord,
)
from jaxltl.utils.text_table import format_interval

_VERDICT_COLORS = {"certified": "green", "refuted": "red", "undecided": "yellow"}


def make_console(stderr: bool = False) -> Console:
    """Return a console that parses no markup, because formulas and names may contain brackets."""
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200  # Avoid line wrapping in redirected output.
    return console


@contextlib.contextmanager
def show_progress(keep_finished: bool = True) -> Iterator[execution.Progress]:
    """Yield a progress callback that draws one bar per stage on stderr, or prints lines if that is not a terminal.

    Args:
        keep_finished: Whether the bar of a completed stage stays visible.
    """
    console = make_console(stderr=True)
    if not console.is_terminal:
        with print_progress_lines(keep_finished) as update_line:
            yield update_line
        return
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    bars = Progress(*columns, console=console, refresh_per_second=4)
    bar_ids: dict[str, TaskID] = {}
    initial_counts: dict[str, int] = {}

    def update_bar(stage: str, completed: int, total: int) -> None:
        if stage not in bar_ids:
            bars.start()
            bar_ids[stage] = bars.add_task(stage)
        has_advanced = completed > initial_counts.setdefault(stage, completed)
        description = stage + " (compiling)" * is_compiling(stage, has_advanced or completed >= total)
        is_visible = keep_finished or completed < total
        bars.update(bar_ids[stage], description=description, completed=completed, total=total, visible=is_visible)

    try:
        yield update_bar
    finally:
        if bar_ids:
            bars.stop()


def get_exit_status(records: Sequence[Record]) -> int:
    """Return 1 if any seed failed, and otherwise 0, whatever the verdicts."""
    return int(any(isinstance(record, FailedRecord) for record in records))


def print_verdicts(game: BoolRewardWrapper, records: Sequence[Record]) -> None:
    """Print the goals of `game`, then a table and a summary for each training configuration in `Run.records`."""
    console = make_console()
    for agent, goal in zip(game.agents, game.requirements, strict=True):
        console.print(f"{agent}: {goal}")
    for line in describe_teams(game.teams):
        console.print(line)
    for config_label, group in itertools.groupby(records, key=lambda record: record.label):
        config_records = list(group)
        num_steps = config_records[0].steps
        console.print()
        console.print(config_label + (f", {num_steps:,} steps" if num_steps else ""), style="bold")
        console.print(_make_verdict_table(config_records))
        for line in _summarize_verdicts(config_records):
            console.print(line)
        for record in config_records:
            if isinstance(record, VerifiedRecord) and isinstance(record.diagnosis, DiagnosisRecord):
                console.print(f"\nA goal is almost never met. On seed {record.seed}:")
                atoms = {atom: None for monitor in game.monitors for atom in monitor.atoms}
                console.print(*describe_diagnosis(record.diagnosis, list(atoms)), sep="\n")
                break


def describe_diagnosis(diagnosis: DiagnosisRecord, atoms: Sequence[str]) -> Iterator[str]:
    """Yield indented lines on episode lengths, the frequency of `atoms`, final monitor states and best responses."""
    yield (
        f"  {diagnosis.episodes:,} episodes lasted {diagnosis.mean_length:.1f} steps on average, and "
        f"{diagnosis.timeouts:.1%} timed out"
    )
    for atom in atoms:
        frequency = diagnosis.atoms[atom]
        description = f"held in {frequency.episodes:.1%} of episodes, on {frequency.steps:.1%} of steps"
        yield f"  {atom} {description if frequency.episodes else 'never held'}"
    for agent, endings in diagnosis.endings.items():
        final_states = "; ".join(f"{ending.share:.1%} in state {ending.state} ({ending.meaning})" for ending in endings)
        yield f"  the monitor of {agent} ended {final_states}"
    for agent, best_response_value in (diagnosis.best_response or {}).items():
        yield f"  against the others as they are, {agent} can reach at most {best_response_value:.3f}"
    if not diagnosis.best_response:
        yield "  there is no exact model, so the best responses are those that a deviation search finds"


def _make_verdict_table(records: Sequence[Record]) -> Table:
    headers = ["seed", "agent", "P(goal)", "threshold"]
    verified_records = [record for record in records if isinstance(record, VerifiedRecord)]
    shows_gains, is_exact = has_inexact_gains(verified_records), is_nash_conv_exact(verified_records)
    if any(record.nash_conv for record in verified_records):
        headers += ["best response", *["gain"] * shows_gains, "NashConv", "equilibrium"]
    table = Table(*headers, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for record in records:
        if isinstance(record, FailedRecord):
            table.add_row(str(record.seed), Text("failed", style="red"))
            continue
        nash_conv = record.nash_conv
        for agent_index, (agent, satisfaction) in enumerate(record.satisfaction.items()):
            seed = str(record.seed) if agent_index == 0 else ""
            estimate = f"{satisfaction.estimate:.3f}"
            if satisfaction.method != "exact":
                estimate += f" {format_interval(satisfaction.low, satisfaction.high)}"
            row: list[str | Text] = [seed, agent, estimate, _format_verdict(satisfaction, record)]
            if nash_conv:
                gain = nash_conv.agents[agent]
                row.append(f"{gain.best_response:.3f}" + (f" ({gain.team})" if gain.team else ""))
                row += [format_gain_bounds(gain)] * shows_gains
            if nash_conv and agent_index == 0:
                row.append(format_nash_conv(nash_conv, is_exact))
                row.append(_format_verdict(nash_conv, record))
            table.add_row(*row)
    return table


def _format_verdict(claim: AgentSatisfaction | NashConvRecord, record: Record) -> Text:
    scope = " (full information)" if record.full_information else ""
    return Text(claim.verdict + scope, style=_VERDICT_COLORS[claim.verdict])


def _summarize_verdicts(records: Sequence[Record]) -> Iterator[str]:
    for record in records:
        if isinstance(record, FailedRecord):
            yield f"Seed {record.seed} failed: {record.failed}."
    verified_records = [record for record in records if isinstance(record, VerifiedRecord)]
    if not verified_records:
        return
    first_record = verified_records[0]
    scope = f" in the {FULL_INFORMATION}" if first_record.full_information else ""

    def format_counts(verdicts: Sequence[str]) -> str:
        undecided = f", undecided on {count}" if (count := verdicts.count("undecided")) else ""
        return f"certified on {verdicts.count('certified')} of {len(records)} seeds{undecided}{scope}"

    is_exact = next(iter(first_record.satisfaction.values())).method == "exact"
    method = "exact" if is_exact else f"{first_record.joint.episodes:,} episodes"
    joint_verdicts = [record.joint.verdict for record in verified_records]
    yield f"All thresholds at once ({method}): {format_counts(joint_verdicts)}."
    if claims := [record.nash_conv for record in verified_records if record.nash_conv]:
        methods = " or ".join(dict.fromkeys(claim.method for claim in claims))
        yield f"NashConv <= {claims[0].epsilon:g} ({methods}): {format_counts([claim.verdict for claim in claims])}."
    if (subgame := summarize_subgame_gains(verified_records)).seed_count:
        agent_by_player = {gain.team or agent: agent for agent, gain in claims[0].agents.items()}
        gains = ", ".join(f"{player} {subgame.format_gain(agent)}" for player, agent in agent_by_player.items())
        yield f"Largest gain in any subgame, over {subgame.seed_count} of {len(records)} seeds{scope}: {gains}."
    yield from describe_notes(verified_records)
    if violation_count := sum(record.joint.exclusive_violations for record in verified_records):
        yield f"Inconsistent: {violation_count:,} episodes satisfied goals that the task declares exclusive."
