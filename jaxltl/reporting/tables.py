"""The statistics of a comparison group, as rows for the report page and its CSV files."""

import csv
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import UNSET

from jaxltl.game.teams import get_team_by_member
from jaxltl.learners.metrics import Metrics
from jaxltl.reporting.bootstrap import Estimate, bootstrap_mean
from jaxltl.reporting.bound_sources import describe_bound_sources
from jaxltl.reporting.comparison_groups import ComparisonGroup, ConfigResults
from jaxltl.reporting.notes import describe_notes
from jaxltl.reporting.subgame_gains import summarize_subgame_gains
from jaxltl.storage.records import AgentGain, FailedRecord, VerifiedRecord
from jaxltl.storage.sweep_index import format_setting_value

Row = dict[str, Any]
"""One CSV row, by column name."""

NASH_CONV_LOW, NASH_CONV_HIGH = "NashConv lower bound", "NashConv upper bound"
MAX_CURVE_POINTS = 200


def collect_metrics(records: Sequence[VerifiedRecord]) -> dict[str, list[float]]:
    """Return the verified seeds' values of each metric: each goal's satisfaction, and both NashConv bounds."""
    agents = records[0].satisfaction if records else ()
    metrics = {f"P({agent})": [record.satisfaction[agent].estimate for record in records] for agent in agents}
    metrics[NASH_CONV_LOW] = [record.nash_conv.low for record in records if record.nash_conv]
    metrics[NASH_CONV_HIGH] = [record.nash_conv.high for record in records if record.nash_conv]
    return {name: values for name, values in metrics.items() if values}


def _get_key_columns(group: ComparisonGroup, config: ConfigResults) -> Row:
    key_columns = {"task": group.title, "algorithm": config.name, "full_information": group.full_information}
    return key_columns | _get_setting_columns(config)


def _get_setting_columns(config: ConfigResults) -> Row:
    """Return a column for each swept setting. Its name is qualified, because `steps` and `epsilon` are taken."""
    values = config.point.values if config.point else {}
    return {name: format_setting_value(value) if isinstance(value, list) else value for name, value in values.items()}


def iter_seed_rows(group: ComparisonGroup) -> Iterator[Row]:
    """Yield the rows of seeds.csv: one per verified seed and agent, and one per failed seed."""
    for config in group.configs:
        team_by_member = get_team_by_member(config.manifest.teams)
        for record in config.records:
            key_columns = _get_key_columns(group, config) | {"seed": record.seed, "steps": record.steps}
            if isinstance(record, FailedRecord):
                yield key_columns | {"failed": record.failed}
                continue
            nash_conv_columns = {
                f"nash_conv_{field}": getattr(record.nash_conv, field) if record.nash_conv else None
                for field in ("low", "high", "method", "epsilon", "verdict")
            }
            notes, subgame_gains = "; ".join(record.notes), record.subgame_gains
            for agent, satisfaction in record.satisfaction.items():
                goal_columns = {"agent": agent, "formula": group.goals[agent].formula}
                if group.goals[agent].is_upper_bound:
                    goal_columns["threshold_kind"] = "upper bound"
                if agent in team_by_member:
                    goal_columns["team"] = team_by_member[agent]
                satisfaction_columns = {
                    field: getattr(satisfaction, field)
                    for field in ("threshold", "estimate", "low", "high", "method", "verdict")
                }
                subgame_columns = {
                    f"subgame_{field}": getattr(subgame_gains[agent], field) if subgame_gains else None
                    for field in ("gain", "low", "high", "is_upper_bound")
                }
                gain_columns = _get_gain_columns(record.nash_conv.agents[agent] if record.nash_conv else None)
                claim_columns = satisfaction_columns | nash_conv_columns | gain_columns | subgame_columns
                yield key_columns | goal_columns | claim_columns | {"notes": notes}


def _get_gain_columns(gain: AgentGain | None) -> Row:
    values = {name: getattr(gain, name, None) for name in ("low", "high", "low_source", "high_source")}
    return {f"gain_{name}": None if value is UNSET else value for name, value in values.items()}


def count_outcomes(config: ConfigResults) -> Row:
    """Return the columns of summary.csv that count seeds by outcome and give the verification settings."""
    claims = [record.nash_conv for record in config.verified_records if record.nash_conv]
    subgame = summarize_subgame_gains(config.verified_records)
    return {
        "steps": config.records[0].steps if config.records else None,
        "seeds": len(config.manifest.seeds),
        "failed": len(config.records) - len(config.verified_records),
        "unfinished": 0 if config.read_synthesis() else len(config.manifest.seeds) - len(config.records),
        "thresholds_certified": sum(record.joint.verdict == "certified" for record in config.verified_records),
        **{
            f"equilibria_{verdict}": sum(claim.verdict == verdict for claim in claims) if claims else None
            for verdict in ("certified", "refuted", "undecided")
        },
        "nash_conv_method": " or ".join(sorted({claim.method for claim in claims})) or None,
        "bound_sources": describe_bound_sources(config.verified_records),
        "subgame_high": max((gain.high for gain in subgame.gains.values()), default=None),
        "subgame_seeds": subgame.seed_count,
        **{name: config.manifest.checks[name] for name in ("epsilon", "delta")},
        "notes": " ".join(describe_notes(config.verified_records)),
    }


def summarize_metrics(config: ConfigResults, baseline: ConfigResults | None = None) -> dict[str, Estimate]:
    """Return each metric's mean over seeds, or its difference from that of `baseline`."""
    metrics = collect_metrics(config.verified_records)
    if baseline is None:
        return {name: bootstrap_mean(values) for name, values in metrics.items()}
    baseline_metrics = collect_metrics(baseline.verified_records)
    if count_outcomes(config)["nash_conv_method"] != count_outcomes(baseline)["nash_conv_method"]:
        # A search gives wider bounds than the exact check does.
        baseline_metrics = {
            name: values for name, values in baseline_metrics.items() if name not in (NASH_CONV_LOW, NASH_CONV_HIGH)
        }
    return {
        name: bootstrap_mean(values, baseline_metrics[name])
        for name, values in metrics.items()
        if name in baseline_metrics
    }


def iter_summary_rows(group: ComparisonGroup, baseline: ConfigResults | None = None) -> Iterator[Row]:
    """Yield one row per configuration and metric: of summary.csv, or with `baseline` of differences.csv."""
    for config in group.configs:
        key_columns = _get_key_columns(group, config)
        key_columns |= count_outcomes(config) if baseline is None else {"baseline": baseline.name}
        if config is not baseline:
            estimates = summarize_metrics(config, baseline)
            yield from (
                key_columns | {"measure": name} | _get_estimate_columns(estimate, ())
                for name, estimate in estimates.items()
            )
            if not estimates:
                yield key_columns


def summarize_curves(metrics: Metrics) -> tuple[np.ndarray, Estimate]:
    """Average the training satisfaction over seeds, and over consecutive updates down to `MAX_CURVE_POINTS`.

    Args:
        metrics: Leading axes [seeds, updates]. Updates in which some seed has no finished episode are dropped.

    Returns:
        The environment steps, shape [points], and the satisfaction, shape [points, agents].
    """
    (updates,) = np.nonzero((np.asarray(metrics.episodes) > 0).all(axis=0))
    update_bins = np.array_split(updates, min(MAX_CURVE_POINTS, len(updates))) if len(updates) else []
    values = np.asarray(metrics.satisfaction)
    binned_values = np.reshape(
        [values[:, indices].mean(axis=1) for indices in update_bins], (len(update_bins), *values[:, 0].shape)
    )
    estimate = bootstrap_mean(binned_values.swapaxes(0, 1).reshape(len(values), -1))
    arrays = (
        array.reshape(len(update_bins), values.shape[-1]) for array in (estimate.mean, estimate.low, estimate.high)
    )
    return np.asarray(metrics.steps)[0, [indices[-1] for indices in update_bins]], Estimate(*arrays)


def iter_curve_rows(group: ComparisonGroup) -> Iterator[Row]:
    """Yield the rows of curves.csv: one per configuration, agent and curve point."""
    for config in group.configs:
        if metrics := config.read_curves():
            steps, estimate = summarize_curves(metrics)
            for agent_index, agent in enumerate(group.goals):
                key_columns = {"task": group.title, "algorithm": config.name, "agent": agent}
                key_columns |= _get_setting_columns(config)
                for point_index, step in enumerate(steps.tolist()):
                    yield key_columns | {"steps": step} | _get_estimate_columns(estimate, (point_index, agent_index))


def iter_timing_rows(group: ComparisonGroup) -> Iterator[Row]:
    """Return the rows of timings.csv: one per algorithm."""
    return ({"task": group.title, "algorithm": name, **stages} for name, stages in group.seconds.items())


def _get_estimate_columns(estimate: Estimate, index: tuple[int, ...]) -> Row:
    values = {name: float(np.asarray(getattr(estimate, name))[index]) for name in ("mean", "low", "high")}
    return {name: None if math.isnan(value) else round(value, 6) for name, value in values.items()}


def write_csv(rows: Sequence[Row], path: Path) -> None:
    """Write `rows` with the union of their columns, in order of first appearance."""
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        columns = list(dict.fromkeys(name for row in rows for name in row))
        writer.writerow(columns)
        writer.writerows(_escape_formulas(row.get(name) for name in columns) for row in rows)


def _escape_formulas(values: Iterable[Any]) -> list[Any]:
    """Prefix an apostrophe to each string that a spreadsheet would evaluate as a formula."""
    return [
        f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value
        for value in values
    ]
