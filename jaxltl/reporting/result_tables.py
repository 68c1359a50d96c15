"""The summary of a run or a sweep as a table, for LaTeX, notebooks and the terminal."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxltl.game.goals import Goal
from jaxltl.reporting.bootstrap import bootstrap_mean
from jaxltl.reporting.bound_sources import is_nash_conv_exact
from jaxltl.reporting.notes import FULL_INFORMATION, describe_notes
from jaxltl.reporting.tables import NASH_CONV_HIGH, NASH_CONV_LOW, collect_metrics
from jaxltl.storage.records import FailedRecord, Record, VerifiedRecord
from jaxltl.storage.sweep_index import format_setting_value, format_settings
from jaxltl.utils.text_table import Cell, TextTable, format_interval

NASH_CONV, MEAN_SATISFACTION, MIN_SATISFACTION = "NashConv", "P(goal), mean over agents", "P(goal), worst agent"
_MAX_LISTED_AGENTS = 4
_HEADERS = {
    NASH_CONV_LOW: Cell("NashConv", "lower bound"),
    NASH_CONV_HIGH: Cell("NashConv", "upper bound"),
    MEAN_SATISFACTION: Cell("P(goal)", "mean over agents"),
    MIN_SATISFACTION: Cell("P(goal)", "worst agent"),
}


@dataclasses.dataclass(frozen=True)
class ResultRow:
    """The seeds of one training configuration, at one point if the run is part of a sweep.

    Attributes:
        name: The configuration's display name.
        records: The record of each seed that finished or failed.
        seed_count: The number of seeds, including unfinished ones.
        settings: The values of the swept settings, by name.
    """

    name: str
    records: Sequence[Record]
    seed_count: int
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def verified_records(self) -> list[VerifiedRecord]:
        """The records of the seeds that have verdicts."""
        return [record for record in self.records if isinstance(record, VerifiedRecord)]

    @property
    def equilibrium_verdicts(self) -> list[str]:
        """The verdict of each seed whose NashConv was checked."""
        return [record.nash_conv.verdict for record in self.verified_records if record.nash_conv]

    @property
    def threshold_verdicts(self) -> list[str]:
        """Each verified seed's verdict on all thresholds at once."""
        return [record.joint.verdict for record in self.verified_records]


def collect_measures(rows: Sequence[ResultRow]) -> dict[str, list[list[float]]]:
    """Return each measure's values, indexed by row and then by seed.

    Satisfaction is per agent if there are few agents and every row has the same ones. NashConv is one measure, its
    upper bound, if it is exact on every seed. A lower bound that is 0 on every seed is omitted.
    """
    records = [record for row in rows for record in row.verified_records]
    agent_lists = {tuple(record.satisfaction) for record in records}
    pools_agents = len(agent_lists) > 1 or any(len(agents) > _MAX_LISTED_AGENTS for agents in agent_lists)
    is_exact = is_nash_conv_exact(records)
    has_lower_bound = not is_exact and any(record.nash_conv.low for record in records if record.nash_conv)
    measures_by_row = []
    for row in rows:
        measures = collect_metrics(row.verified_records)
        if pools_agents and measures:
            estimates = [[claim.estimate for claim in record.satisfaction.values()] for record in row.verified_records]
            measures = {
                MEAN_SATISFACTION: [sum(values) / len(values) for values in estimates],
                MIN_SATISFACTION: [min(values) for values in estimates],
                **{name: measures[name] for name in (NASH_CONV_LOW, NASH_CONV_HIGH) if name in measures},
            }
        if not has_lower_bound:
            measures.pop(NASH_CONV_LOW, None)
        if is_exact and NASH_CONV_HIGH in measures:
            measures[NASH_CONV] = measures.pop(NASH_CONV_HIGH)
        measures_by_row.append(measures)
    names = dict.fromkeys(name for measures in measures_by_row for name in measures)
    return {name: [measures.get(name, []) for measures in measures_by_row] for name in names}


def describe_information(rows: Sequence[ResultRow]) -> str:
    """Return `FULL_INFORMATION` if every verdict in `rows` is about that game, and otherwise an empty string."""
    return FULL_INFORMATION * ({bool(record.full_information) for row in rows for record in row.records} == {True})


def build_results_table(rows: Sequence[ResultRow]) -> TextTable:
    """Tabulate the means over seeds with their bootstrap intervals, the numbers of certified seeds, and the notes."""
    columns: list[tuple[str | Cell, Sequence[str | Cell]]] = [
        (name, [format_setting_value(row.settings[name]) for row in rows]) for name in rows[0].settings
    ]
    footnotes = []
    if columns and len({row.name for row in rows}) == 1:
        footnotes.append(f"Algorithm: {rows[0].name}.")
    else:
        columns.append(("Algorithm", [row.name for row in rows]))
    label_column_count = len(columns)
    for name, values_by_row in collect_measures(rows).items():
        columns.append((_HEADERS.get(name, name), list(map(_format_mean, values_by_row))))
    columns.append((Cell("Thresholds", "certified"), [_format_count(row.threshold_verdicts, row) for row in rows]))
    if any(row.equilibrium_verdicts for row in rows):
        counts = [_format_count(row.equilibrium_verdicts, row) for row in rows]
        columns.append((Cell("Equilibrium", "certified"), counts))
    if information := describe_information(rows):
        footnotes.append(f"Verdicts are about the {information}.")
    if omitted_count := sum(row.seed_count - len(row.verified_records) for row in rows):
        footnotes.append(f"Seeds that failed or are unfinished, which the means omit: {omitted_count}.")
    footnotes += _describe_rows(rows)
    headers, cells = zip(*columns, strict=True)
    return TextTable(headers, list(zip(*cells, strict=True)), label_column_count, footnotes)


def build_goals_table(goals: Mapping[str, Goal]) -> TextTable:
    """Tabulate each agent's formula and threshold."""
    rows = [
        (agent, goal.text, f"{('≤<' if goal.is_upper_bound else '≥>')[goal.strict]} {goal.threshold:g}")
        for agent, goal in goals.items()
    ]
    return TextTable(("Agent", "Goal", "Threshold"), rows, label_column_count=2)


def _describe_rows(rows: Sequence[ResultRow]) -> Iterator[str]:
    """Yield the equilibrium claim, and a sentence for each failed seed and each distinct note on a verdict."""
    claims = [record.nash_conv for row in rows for record in row.verified_records if record.nash_conv]
    if claims:
        epsilons = " or ".join(dict.fromkeys(f"{claim.epsilon:g}" for claim in claims))
        methods = " or ".join(dict.fromkeys(claim.method for claim in claims))
        yield f"An equilibrium has NashConv <= {epsilons} ({methods})."
    subjects_by_note: dict[str, list[str]] = {}
    for row in rows:
        subject = ", ".join(filter(None, [format_settings(row.settings), row.name]))
        failures = (record for record in row.records if isinstance(record, FailedRecord))
        yield from (f"{subject}. Seed {record.seed} failed: {record.failed}." for record in failures)
        for note in describe_notes(row.verified_records):
            subjects_by_note.setdefault(note, []).append(subject)
    verified_row_count = sum(bool(row.verified_records) for row in rows)
    for note, subjects in subjects_by_note.items():
        yield note if len(subjects) == verified_row_count else f"{'; '.join(subjects)}. {note}"


def _format_mean(values: Sequence[float]) -> Cell:
    if not values:
        return Cell("\N{EN DASH}")
    estimate = bootstrap_mean(values)
    interval = "" if math.isnan(estimate.low) else format_interval(float(estimate.low), float(estimate.high))
    return Cell(f"{estimate.mean:.3f}", interval)


def _format_count(verdicts: Sequence[str], row: ResultRow) -> Cell:
    if not verdicts:
        return Cell("\N{EN DASH}")
    undecided_count = verdicts.count("undecided")
    return Cell(
        f"{verdicts.count('certified')}/{row.seed_count}", f"{undecided_count} undecided" * bool(undecided_count)
    )
