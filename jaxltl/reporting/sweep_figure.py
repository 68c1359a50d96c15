"""The results of a sweep, plotted against one of its settings."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from jaxltl.reporting import figure_style
from jaxltl.reporting.bootstrap import bootstrap_mean
from jaxltl.reporting.result_tables import NASH_CONV, ResultRow, collect_measures, describe_information
from jaxltl.reporting.tables import NASH_CONV_HIGH, NASH_CONV_LOW
from jaxltl.storage.sweep_index import format_setting_value, format_settings

_FRACTION = "(fraction of seeds)".replace(" ", "\N{NO-BREAK SPACE}")
_THRESHOLDS, _EQUILIBRIA = f"certified thresholds {_FRACTION}", f"certified equilibria {_FRACTION}"
_LOWER_BOUND_STYLE: dict[str, Any] = {"markerfacecolor": "white", "markeredgewidth": 0.6, "linewidth": 0.5}
_PANEL_HEIGHT, _X_LABEL_HEIGHT = 1.05, 0.55
_MIN_LOG_RATIO = 16
_SERIES_OFFSET, _MAX_SERIES_SPREAD = 0.03, 0.1
"""Series are shifted apart so that equal results stay visible. These are fractions of the x axis: each, and in all."""


class _Axis(NamedTuple):
    """The distinct values of a setting, and their positions on a linear x axis."""

    values: list[Any]
    positions: np.ndarray


@figure_style.use_figure_style()
def draw_sweep(rows: Sequence[ResultRow], setting: str, width: float = figure_style.PAGE_WIDTH) -> Figure:
    """Plot each measure's mean over seeds and its bootstrap interval against `setting`.

    There is one series for each training configuration and combination of the other swept settings.
    """
    measures = collect_measures(rows)
    lower_bounds = measures.pop(NASH_CONV_LOW, None)
    for name, verdicts_by_row in (
        (_THRESHOLDS, [row.threshold_verdicts for row in rows]),
        (_EQUILIBRIA, [row.equilibrium_verdicts for row in rows]),
    ):
        if any(verdicts_by_row):
            measures[name] = [
                [verdicts.count("certified") / row.seed_count] * bool(verdicts)
                for row, verdicts in zip(rows, verdicts_by_row, strict=True)
            ]
    axis = _make_axis([row.settings[setting] for row in rows])
    series: dict[str, dict[int, int]] = {}
    for row_index, row in enumerate(rows):
        other_settings = format_settings({name: value for name, value in row.settings.items() if name != setting})
        series_name = ", ".join(filter(None, [row.name, other_settings]))
        series.setdefault(series_name, {})[axis.values.index(row.settings[setting])] = row_index

    figure, panels = figure_style.make_panels(max(len(measures), 1), width, _PANEL_HEIGHT)
    figure.set_figheight(figure.get_figheight() + _X_LABEL_HEIGHT)
    column_count = sum(axes.get_position().y0 == panels[0].get_position().y0 for axes in panels)
    spread = min(_SERIES_OFFSET * (len(series) - 1), _MAX_SERIES_SPREAD) * (np.ptp(axis.positions) or 1)
    spread = np.min(np.diff(axis.positions) / 3, initial=spread)
    offsets = np.linspace(-spread / 2, spread / 2, len(series))
    legend_entries = []
    for series_index, (series_name, row_indices) in enumerate(series.items()):
        marker = figure_style.MARKERS[series_index % len(figure_style.MARKERS)]
        style: dict[str, Any] = figure_style.get_line_style(series_index) | {"marker": marker}
        legend_entries.append((Line2D([], [], **style), series_name))
        x = axis.positions + offsets[series_index]
        indices = [row_indices.get(index) for index in range(len(axis.values))]
        for axes, (name, values_by_row) in zip(panels, measures.items(), strict=False):
            _draw_series(axes, x, values_by_row, indices, style)
            if name == NASH_CONV_HIGH and lower_bounds:
                _draw_series(axes, x, lower_bounds, indices, style | _LOWER_BOUND_STYLE)
    guide_styles: dict[str, dict[str, Any]] = {}
    if lower_bounds:
        guide_styles["lower bound"] = _LOWER_BOUND_STYLE | {"color": "black", "marker": "o"}
    for panel_index, (axes, name) in enumerate(zip(panels, measures or ["no seed has verdicts"], strict=True)):
        is_nash_conv = name.startswith(NASH_CONV)
        figure_style.set_panel_label(axes, "NashConv bounds" if is_nash_conv and lower_bounds else name)
        if len(thresholds := _find_thresholds(rows, name)) == 1:
            line_style = figure_style.EPSILON_STYLE if is_nash_conv else figure_style.THRESHOLD_STYLE
            axes.axhline(*thresholds, **line_style)
            guide_styles["epsilon" if is_nash_conv else "threshold"] = line_style
        top = max(axes.get_ylim()[1], 1e-3) if is_nash_conv else 1.0
        axes.set_ylim(-0.06 * top, 1.06 * top)
        _set_ticks(axes, axis, panel_width=axes.get_position().width * width)
        if panel_index + column_count >= len(panels):
            axes.set_xlabel(setting)
        else:
            axes.tick_params(labelbottom=False)
    legend_entries += [(Line2D([], [], **line_style), name) for name, line_style in guide_styles.items()]
    figure_style.add_legend(figure, legend_entries, note=describe_information(rows))
    return figure


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _make_axis(row_values: Sequence[Any]) -> _Axis:
    """Space numbers by value, or by logarithm if they grow geometrically, and any other values evenly."""
    values = [value for index, value in enumerate(row_values) if value not in row_values[:index]]
    if not all(map(_is_number, values)):
        return _Axis(values, np.arange(len(values), dtype=float))
    values.sort()
    is_geometric = values[0] > 0 and values[-1] >= _MIN_LOG_RATIO * values[0] and np.median(values) < values[-1] / 3
    return _Axis(values, np.log(values) if is_geometric else np.array(values, float))


def _draw_series(
    axes: Axes,
    x: np.ndarray,
    values_by_row: Sequence[Sequence[float]],
    row_indices: Sequence[int | None],
    style: dict[str, Any],
) -> None:
    """Draw the mean and the interval of each row in `row_indices`. The line has a gap at None and at an empty row."""
    samples = [() if index is None else values_by_row[index] for index in row_indices]
    estimates = [bootstrap_mean(values or [np.nan]) for values in samples]
    mean, low, high = np.transpose([(estimate.mean, estimate.low, estimate.high) for estimate in estimates])
    axes.plot(x, mean, **style)
    axes.vlines(x, low, high, color=style["color"], linewidth=0.7)


def _find_thresholds(rows: Sequence[ResultRow], measure: str) -> set[float]:
    """Return the distinct thresholds or epsilons that apply to `measure`."""
    records = [record for row in rows for record in row.verified_records]
    if measure.startswith(NASH_CONV):
        return {record.nash_conv.epsilon for record in records if record.nash_conv}
    return {
        claim.threshold
        for record in records
        for agent, claim in record.satisfaction.items()
        if measure == f"P({agent})" or measure.startswith("P(goal), ")
    }


def _set_ticks(axes: Axes, axis: _Axis, panel_width: float) -> None:
    """Put a tick at each value. Omit a number's label, or rotate the other labels, if they would overlap."""
    span = np.ptp(axis.positions) or 1
    axes.set_xlim(axis.positions[0] - 0.09 * span, axis.positions[-1] + 0.09 * span)
    labels = [
        EngFormatter(sep="")(value) if _is_number(value) and abs(value) >= 10_000 else format_setting_value(value)
        for value in axis.values
    ]
    labels = [label if len(label) <= 20 else f"{label[:17]}..." for label in labels]
    extents = np.array([len(label) + 1 for label in labels]) * figure_style.CHARACTER_WIDTH * span / panel_width
    if not all(map(_is_number, axis.values)):
        rotation: dict[str, Any] = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
        axes.set_xticks(axis.positions, labels, **(rotation if extents.max() > 1 else {}))
        return
    previous_end = -np.inf
    for index, (position, extent) in enumerate(zip(axis.positions, extents, strict=True)):
        if position - extent / 2 < previous_end:
            labels[index] = ""
        else:
            previous_end = position + extent / 2
    axes.set_xticks(axis.positions, labels)
