"""Monitor diagrams, as matplotlib images or as Graphviz source."""

import functools
import json
import math
import textwrap
from itertools import islice, pairwise
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Circle, FancyArrow, PathPatch
from matplotlib.path import Path as BezierPath

from jaxltl.errors import UsageError
from jaxltl.ltlf.guards import Edge, iter_edges
from jaxltl.ltlf.monitor import Monitor
from jaxltl.reporting.figure_style import StyledFigure
from jaxltl.reporting.graph_layout import Size, Slot, compute_layout
from jaxltl.utils.files import write_atomically

MAX_DRAWN_EDGES = 100
IMAGE_SUFFIXES = (".png", ".svg", ".pdf")
GRAPHVIZ_SUFFIXES = (".dot", ".gv")

Point = tuple[float, float]

# Lengths are in points. The font is monospaced, so a label's size follows from its text.
_FONT_SIZE = 9
_CHARACTER_WIDTH = 0.61 * _FONT_SIZE
_LINE_HEIGHT = 1.3 * _FONT_SIZE
_MAX_LABEL_COLUMNS = 30
_MAX_LABEL_LINES = 10
_RADIUS = 15.0
_LOOP_HEIGHT = 22.0
_LINE_COLOR = "#30343b"


def draw_monitor(monitor: Monitor, path: str | Path) -> None:
    """Write a monitor as a .png, .svg or .pdf image, or as Graphviz .dot source. Graphviz need not be installed.

    Args:
        monitor: The automaton.
        path: The file to create or replace, atomically. Its suffix selects the format.

    Raises:
        UsageError: The suffix is unsupported, or an image would have more than `MAX_DRAWN_EDGES` edges.
    """
    path = Path(path).expanduser()
    suffix = path.suffix.lower()
    if suffix not in IMAGE_SUFFIXES + GRAPHVIZ_SUFFIXES:
        raise UsageError(
            f"{path} has the unsupported suffix {suffix!r}; end the name in {', '.join(IMAGE_SUFFIXES)} or .dot"
        )
    if suffix in GRAPHVIZ_SUFFIXES:
        source = _format_graphviz(monitor)
        write_atomically(path, lambda temporary_path: temporary_path.write_text(source, encoding="utf-8"))
    else:
        write_atomically(path, functools.partial(make_monitor_figure(monitor).savefig, dpi=144, bbox_inches="tight"))


def make_monitor_figure(monitor: Monitor) -> Figure:
    """Draw `monitor`. Accepting states have a double ring, and decided ones are green if accepting, otherwise red."""
    edges = list(islice(iter_edges(monitor.transitions), MAX_DRAWN_EDGES + 1))
    if len(edges) > MAX_DRAWN_EDGES:
        raise UsageError(
            f"the monitor of {monitor.formula!r} exceeds the image limit of {MAX_DRAWN_EDGES} edges; "
            "write a .dot file for Graphviz instead"
        )
    labels = {(edge.source, edge.target): _format_guard(edge, monitor.atoms) for edge in edges}
    loop_labels = [labels.pop((state, state), "") for state in monitor.state_ids]
    states = [
        Slot(
            max(2 * _RADIUS, _measure_label(loop_label)[0]),
            _RADIUS + bool(loop_label) * (_LOOP_HEIGHT + _measure_label(loop_label)[1]),
            _RADIUS,
        )
        for loop_label in loop_labels
    ]
    routes = compute_layout(states, {state_pair: _measure_label(label) for state_pair, label in labels.items()})

    figure, axes = _make_canvas([*states, *(slot for route in routes.values() for slot in route)], monitor.formula)
    for state, (slot, loop_label) in enumerate(zip(states, loop_labels, strict=True)):
        _draw_state(axes, slot, state, bool(monitor.accepting[state]), _get_fill_color(monitor, state))
        if loop_label:
            _draw_loop(axes, slot, loop_label)
    for (source, target), route in routes.items():
        _draw_edge(axes, states[source], route, states[target], labels[source, target])
    _draw_arrow(axes, _make_spline([(states[0].x - 2.6 * _RADIUS, states[0].y), (states[0].x - _RADIUS, states[0].y)]))
    return figure


def _format_graphviz(monitor: Monitor) -> str:
    def quote_text(text: str) -> str:
        return json.dumps(text, ensure_ascii=False)

    lines = [f"label={quote_text(monitor.formula)}", "rankdir=LR", "start [shape=point]", "start -> 0"]
    for state in monitor.state_ids:
        shape = "doublecircle" if monitor.accepting[state] else "circle"
        lines.append(f'{state} [shape={shape}, style=filled, fillcolor="{_get_fill_color(monitor, state)}"]')
    for edge in iter_edges(monitor.transitions):
        lines.append(f"{edge.source} -> {edge.target} [label={quote_text(edge.format_guard(monitor.atoms))}]")
    return "digraph monitor {\n" + "".join(f"  {line};\n" for line in lines) + "}\n"


def _get_fill_color(monitor: Monitor, state: int) -> str:
    if not monitor.decided[state]:
        return "#ffffff"
    return "#c9e9cf" if monitor.accepting[state] else "#f6cfcb"


def _format_guard(edge: Edge, atoms: tuple[str, ...]) -> str:
    """Format the guard of `edge` with one term per line, wrapping long terms between literals."""
    lines: list[str] = []
    for first_literal, *other_literals in edge.format_literals(atoms):
        lines.append(f"| {first_literal}" if lines else first_literal)
        for literal in other_literals:
            if len(lines[-1]) + len(literal) > _MAX_LABEL_COLUMNS:
                lines.append(f"& {literal}")
            else:
                lines[-1] += f" & {literal}"
    return "\n".join(lines if len(lines) <= _MAX_LABEL_LINES else [*lines[: _MAX_LABEL_LINES - 1], "..."])


def _measure_label(label: str) -> Size:
    lines = label.split("\n")
    return max(map(len, lines)) * _CHARACTER_WIDTH, len(lines) * _LINE_HEIGHT + 2


def _make_canvas(slots: list[Slot], title: str) -> tuple[Figure, Axes]:
    """Return a figure that contains `slots`, with axes in which one unit is one point."""
    left, right = -2 * _RADIUS, max(slot.x + slot.width / 2 for slot in slots) + 4
    bottom, top = min(slot.y - slot.below for slot in slots) - 4, max(slot.y + slot.above for slot in slots) + 4
    figure = StyledFigure(figsize=((right - left) / 72, (top - bottom) / 72))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(left, right), ylim=(bottom, top))
    axes.set_axis_off()
    wrapped_title = textwrap.fill(title, max(40, int((right - left) / _CHARACTER_WIDTH)), max_lines=4)
    _draw_text(axes, ((left + right) / 2, top + 10), wrapped_title, weight="bold")
    return figure, axes


def _draw_state(axes: Axes, slot: Slot, state: int, accepting: bool, fill_color: str) -> None:
    for radius in [_RADIUS, _RADIUS - 3][: 1 + accepting]:
        axes.add_patch(Circle((slot.x, slot.y), radius, facecolor=fill_color, edgecolor=_LINE_COLOR, zorder=2))
    axes.text(slot.x, slot.y, str(state), ha="center", va="center_baseline", size=_FONT_SIZE + 2, color=_LINE_COLOR)


def _draw_loop(axes: Axes, slot: Slot, label: str) -> None:
    dx, rim, peak = 0.4 * _RADIUS, slot.y + 0.92 * _RADIUS, slot.y + _RADIUS + 1.25 * _LOOP_HEIGHT
    control_points = [(slot.x - dx, rim), (slot.x - 3 * dx, peak), (slot.x + 3 * dx, peak), (slot.x + dx, rim)]
    _draw_arrow(axes, control_points)
    _draw_text(axes, (slot.x, slot.y + _RADIUS + _LOOP_HEIGHT), label)


def _draw_edge(axes: Axes, source: Slot, route: list[Slot], target: Slot, label: str) -> None:
    points = [(slot.x + side * slot.width / 2, slot.y) for slot in route for side in (-1, 1)]
    if source.x > target.x:
        points.reverse()
    _draw_arrow(
        axes,
        [
            *_make_exit_curve(source, points[0])[:-1],
            *_make_spline(points),
            *_make_exit_curve(target, points[-1])[-2::-1],
        ],
    )
    _draw_text(axes, (route[0].x, route[0].y + 2), label)


def _make_exit_curve(state: Slot, end: Point) -> list[Point]:
    """Return a cubic Bezier curve from the rim of `state` that avoids its loop label and is horizontal at `end`."""
    side = math.copysign(1, end[0] - state.x)
    angle = 0.6 * math.atan2(end[1] - state.y, abs(end[0] - state.x))
    rim = (state.x + side * _RADIUS * math.cos(angle), state.y + _RADIUS * math.sin(angle))
    clearance_x = state.x + side * (state.width / 2 + 22)
    return [rim, (clearance_x, rim[1] + 12 * math.sin(angle)), (end[0] - side * 20, end[1]), end]


def _make_spline(points: list[Point]) -> list[Point]:
    """Return the control points of a cubic Bezier spline that is horizontal at each of `points`."""
    control_points = points[:1]
    for (x0, y0), (x1, y1) in pairwise(points):
        control_points += [((x0 + x1) / 2, y0), ((x0 + x1) / 2, y1), (x1, y1)]
    return control_points


def _draw_arrow(axes: Axes, control_points: list[Point]) -> None:
    curve = BezierPath(control_points, [BezierPath.MOVETO] + [BezierPath.CURVE4] * (len(control_points) - 1))
    axes.add_patch(PathPatch(curve, fill=False, edgecolor=_LINE_COLOR, linewidth=0.8))

    tip = np.array(control_points[-1])
    backwards = np.array(control_points[-2]) - tip
    tail = tip + 7 * backwards / np.hypot(*backwards)
    axes.add_patch(
        FancyArrow(
            *tail, *(tip - tail), head_width=5, head_length=7, length_includes_head=True, color=_LINE_COLOR, linewidth=0
        )
    )


def _draw_text(axes: Axes, bottom_center: Point, text: str, weight: str = "normal") -> None:
    axes.text(
        *bottom_center,
        text,
        ha="center",
        va="bottom",
        family="monospace",
        size=_FONT_SIZE,
        weight=weight,
        color=_LINE_COLOR,
        parse_math=False,
    )
