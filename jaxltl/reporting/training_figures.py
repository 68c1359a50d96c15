"""Each seed's metrics against its training steps, for a run that is finished, interrupted or still training."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from jaxltl.errors import UsageError, match_name
from jaxltl.learners.scalars import average_metrics, get_bin_size
from jaxltl.reporting.figure_style import (
    EPSILON_STYLE,
    THRESHOLD_STYLE,
    add_legend,
    get_line_style,
    make_panels,
    parse_figure_width,
    set_panel_label,
    use_figure_style,
)
from jaxltl.reporting.notes import FULL_INFORMATION
from jaxltl.storage.nash_conv_curves import read_nash_conv_curve
from jaxltl.storage.records import Manifest
from jaxltl.storage.run_directory import MANIFEST, RunDirectory, get_seed_filename, skip_if_damaged
from jaxltl.storage.seed_files import read_latest_curves
from jaxltl.utils.files import PARTIAL_PREFIX

NASH_CONV = "nash_conv"

_MAX_POINTS, _MAX_AGENT_PANELS = 100, 4
_MAX_EXACT_WIDTH = 1e-3
"""A wider interval of NashConv is not due to rounding, so its upper end is labelled as a bound."""


class _Series(NamedTuple):
    """One metric of one seed: `steps`, shape [points], and `values`, shape [points] or [points, agents]."""

    steps: np.ndarray
    values: np.ndarray


class _StoredCurves(NamedTuple):
    """Each seed's series by metric and then by label; and whether some NashConv value is only an upper bound."""

    series: dict[str, dict[str, list[_Series]]]
    has_inexact_nash_conv: bool


class _Panel(NamedTuple):
    """A metric of the agents with `agent_indices`, which are averaged, or of the game if there are none."""

    metric: str
    agent_indices: tuple[int, ...]


@use_figure_style()
def draw_training_curves(
    path: str | os.PathLike[str],
    metrics: str | Sequence[str] = (),
    agents: str | Sequence[str] = (),
    width: str | float = "page",
) -> Figure:
    """Plot each seed's metrics against environment steps, with their mean over the steps that all seeds have reached.

    An unfinished seed is read from its checkpoint, so the run may be interrupted or still training.

    Args:
        path: The run directory.
        metrics: Names such as "satisfaction", "entropy" and "nash_conv". The default is all that the run recorded.
        agents: The agents that get a panel for each metric. By default all do, and more than four are averaged.
        width: "column", "page", or a number of inches.

    Returns:
        A matplotlib figure, for `savefig`.

    Raises:
        UsageError: No seed has stored curves, or a name is unknown.
    """
    directory = RunDirectory(Path(path).expanduser())
    manifest = directory.read_record(MANIFEST, Manifest)
    stored, agent_names = _read_stored_curves(directory, manifest), list(manifest.goals)
    panels = _select_panels(stored, agent_names, _to_list(metrics), _to_list(agents))
    figure, all_axes = make_panels(len(panels), parse_figure_width(width), panel_height=1.5)
    styles = {label: get_line_style(index) for index, label in enumerate(manifest.configs)}
    for panel, axes in zip(panels, all_axes, strict=True):
        for label, series in stored.series[panel.metric].items():
            if panel.agent_indices:
                series = [_Series(steps, values[:, panel.agent_indices].mean(axis=1)) for steps, values in series]
            _draw_seeds(axes, series, styles[label])
        _format_axes(axes, panel, manifest, stored.has_inexact_nash_conv)
    drawn_labels = {label for panel in panels for label in stored.series[panel.metric]}
    entries = [
        (Line2D([], [], **style), _describe_config(directory, manifest, label))
        for label, style in styles.items()
        if label in drawn_labels
    ]
    if any(map(_has_threshold, panels)):
        entries.append((Line2D([], [], **THRESHOLD_STYLE), "threshold"))
    if any(panel.metric == NASH_CONV for panel in panels):
        entries.append((Line2D([], [], **EPSILON_STYLE), "epsilon"))
    add_legend(figure, entries, FULL_INFORMATION if manifest.game["full_information"] else "")
    return figure


def draw_training_overview(
    directory: RunDirectory, width: str | float = "page", is_interrupted: bool = False
) -> Figure | None:
    """Plot any NashConv during training, and the satisfaction if a seed is unfinished or `is_interrupted`.

    Returns:
        The figure, or None if there is neither, or, with a warning, if they cannot be read.
    """
    checkpoints, profiles = (
        {Path(name).name for name in directory.list_files(kind) if not Path(name).name.startswith(PARTIAL_PREFIX)}
        for kind in ("checkpoints", "profiles")
    )
    metrics = ["satisfaction"] if is_interrupted or checkpoints - profiles else []
    if directory.list_files(NASH_CONV):
        metrics.append(NASH_CONV)
    if metrics:
        with skip_if_damaged():
            return draw_training_curves(directory.path, metrics, width=width)
    return None


def _to_list(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _read_stored_curves(directory: RunDirectory, manifest: Manifest) -> _StoredCurves:
    series: dict[str, dict[str, list[_Series]]] = {}
    has_inexact_nash_conv = False

    def add_series(metric: str, label: str, steps: np.ndarray, values: np.ndarray) -> None:
        if np.isfinite(values).any():
            series.setdefault(metric, {}).setdefault(label, []).append(_Series(steps, values))

    for label in manifest.configs:
        curves = []
        for seed in manifest.seeds:
            with skip_if_damaged():
                if (seed_curves := read_latest_curves(directory, label, seed)) and len(seed_curves.steps):
                    curves.append(seed_curves)
        bin_size = get_bin_size(max((len(seed_curves.steps) for seed_curves in curves), default=0), _MAX_POINTS)
        for seed_curves in curves:
            steps, means = average_metrics(seed_curves, bin_size)
            for metric, values in means.items():
                add_series(metric, label, steps, values.filled(np.nan))
    for label in manifest.configs:
        for seed in manifest.seeds:
            curve = read_nash_conv_curve(directory, label, seed)
            add_series(NASH_CONV, label, curve.steps, curve.high)
            has_inexact_nash_conv |= bool((curve.high - curve.low > _MAX_EXACT_WIDTH).any())
    if not series:
        raise UsageError(f"{directory.path} has no curves: no seed has finished training or written a checkpoint")
    return _StoredCurves(series, has_inexact_nash_conv)


def _select_panels(
    stored: _StoredCurves, agent_names: list[str], metrics: Sequence[str], agents: Sequence[str]
) -> list[_Panel]:
    if NASH_CONV in metrics and NASH_CONV not in stored.series:
        raise UsageError("the run did not record nash_conv; train it with --nash-conv-points N")
    selections = [(agent_names.index(match_name("agent", agent, agent_names)),) for agent in agents or agent_names]
    if not agents and len(agent_names) > _MAX_AGENT_PANELS:
        selections = [tuple(range(len(agent_names)))]  # type: ignore[list-item]
    first_metrics = [metric for metric in ("satisfaction", NASH_CONV, "episode_length") if metric in stored.series]
    panels = []
    for name in dict.fromkeys(metrics or [*first_metrics, *stored.series]):
        metric = match_name("metric", name, stored.series)
        has_agent_axis = next(iter(stored.series[metric].values()))[0].values.ndim == 2
        panels += [_Panel(metric, indices) for indices in selections] if has_agent_axis else [_Panel(metric, ())]
    return panels


def _draw_seeds(axes: Axes, series: Sequence[_Series], style: dict[str, Any]) -> None:
    """Draw a thin line for each seed, and their mean at the steps where every seed has a value."""
    series = [_Series(steps[np.isfinite(values)], values[np.isfinite(values)]) for steps, values in series]
    if len(series) > 1:
        lines = [np.column_stack(seed_series) for seed_series in series]
        axes.add_collection(LineCollection(lines, color=style["color"], linewidth=0.5, alpha=0.35))
    common_steps = sorted(set.intersection(*(set(steps.tolist()) for steps, _ in series)))
    mean = np.mean([values[np.isin(steps, common_steps)] for steps, values in series], axis=0)
    axes.plot(common_steps, mean, marker="." * (len(common_steps) < 5), **style)


def _has_threshold(panel: _Panel) -> bool:
    return panel.metric == "satisfaction" and len(panel.agent_indices) == 1


def _format_axes(axes: Axes, panel: _Panel, manifest: Manifest, has_inexact_nash_conv: bool) -> None:
    nash_conv_name = "NashConv" + "\nupper bound" * has_inexact_nash_conv
    name = {NASH_CONV: nash_conv_name, "kl": "KL", "td_error": "TD error", "q_value": "Q-value"}.get(panel.metric)
    if _has_threshold(panel):
        axes.axhline(list(manifest.goals.values())[panel.agent_indices[0]].threshold, **THRESHOLD_STYLE)
    elif panel.metric == NASH_CONV:
        axes.axhline(manifest.checks["epsilon"], **EPSILON_STYLE)
    if panel.agent_indices:
        is_mean = len(panel.agent_indices) > 1
        set_panel_label(axes, "mean over agents" if is_mean else list(manifest.goals)[panel.agent_indices[0]])
    axes.autoscale_view()
    axes.set(xlabel="environment steps", ylabel=name or panel.metric.replace("_", " "), xlim=(0, None))
    axes.xaxis.set(major_formatter=EngFormatter(sep=""), major_locator=MaxNLocator(4, steps=[1, 2, 5, 10]))
    if panel.metric == "satisfaction":
        axes.set_ylim(-0.02, 1.02)
    elif panel.metric == NASH_CONV:
        axes.set_ylim(bottom=0)


def _describe_config(directory: RunDirectory, manifest: Manifest, label: str) -> str:
    finished_count = sum(directory.has_file(get_seed_filename("profiles", label, seed)) for seed in manifest.seeds)
    is_finished = finished_count == len(manifest.seeds)
    return label if is_finished else f"{label} ({finished_count} of {len(manifest.seeds)} seeds finished)"
