"""The style of every plot: print widths, a colour-blind-safe palette, literal text and embedded fonts.

Decorate a function that draws with `@use_figure_style()`, and start it with `make_panels`.
"""

import contextlib
import io
import math
import textwrap
from collections.abc import Sequence
from typing import Any

import matplotlib
import matplotlib.style
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxltl.errors import UsageError
from jaxltl.reporting.formula_wrapping import wrap_formula

FIGURE_WIDTHS = {"column": 3.25, "page": 6.75}
"""The widths in inches of one column and of the text block of a two-column paper."""
COLUMN_WIDTH, PAGE_WIDTH = FIGURE_WIDTHS.values()
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
"""The Okabe-Ito palette, without its yellow, which has too little contrast with white."""
MARKERS = ("o", "s", "^", "D", "v", "P")
THRESHOLD_STYLE: dict[str, Any] = {"color": "#666666", "linestyle": ":", "linewidth": 0.8}
EPSILON_STYLE: dict[str, Any] = THRESHOLD_STYLE | {"linestyle": (0, (5, 3))}
CHARACTER_WIDTH, LINE_HEIGHT = 0.06, 0.135
"""The mean width of a character and the height of a line of labels, in inches."""

_LINE_STYLES = ("-", "--", "-.", (0, (3, 1, 1, 1, 1, 1)), (0, (6, 1.5)))
_MIN_WIDTH, _MAX_WIDTH = 2.0, 20.0
_RC_PARAMS = {
    "font.size": 8,
    "axes.titlesize": 7,
    "axes.labelsize": 8,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "legend.fontsize": 7,
    "legend.title_fontsize": 7,
    "legend.frameon": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "xtick.major.width": 0.6,
    "ytick.major.width": 0.6,
    "lines.linewidth": 1.1,
    "lines.markersize": 3.5,
    "savefig.dpi": 200,
    "text.parse_math": False,  # Names and formulas may contain `$`.
    "pdf.fonttype": 42,  # TrueType. Publishers reject the default, Type 3.
    "ps.fonttype": 42,
}


def use_figure_style() -> Any:
    """Return a context manager, which is also a decorator, that replaces the user's rcParams with this style."""
    return matplotlib.style.context(["default", _RC_PARAMS])


class StyledFigure(Figure):
    """A figure that is saved in this style, because matplotlib reads the font type and creates ticks on saving."""

    def savefig(self, *args: Any, **kwargs: Any) -> None:
        with use_figure_style():
            super().savefig(*args, **kwargs)

    def _repr_png_(self) -> bytes:
        self.savefig(image := io.BytesIO(), format="png", dpi=130)
        return image.getvalue()


def parse_figure_width(width: str | float) -> float:
    """Convert a key of `FIGURE_WIDTHS`, or a number of inches, to inches."""
    with contextlib.suppress(TypeError, ValueError):
        if _MIN_WIDTH <= (inches := FIGURE_WIDTHS.get(str(width).lower()) or float(width)) <= _MAX_WIDTH:
            return inches
    raise UsageError(f"width is {width!r}; expected column, page, or from {_MIN_WIDTH:g} to {_MAX_WIDTH:g} inches")


def get_line_style(series_index: int) -> dict[str, Any]:
    """Return the `color` and `linestyle` of a series. Consecutive series differ in both, for greyscale printing."""
    return {"color": COLORS[series_index % len(COLORS)], "linestyle": _LINE_STYLES[series_index % len(_LINE_STYLES)]}


def make_panels(
    panel_count: int,
    width: float = PAGE_WIDTH,
    panel_height: float = 1.7,
    min_panel_width: float = 1.6,
    label_width: float = 0.0,
    sharey: bool = False,
) -> tuple[Figure, list[Axes]]:
    """Create a figure without a title, with a grid of panels in as few rows as fit. Lengths are in inches.

    Args:
        panel_count: The number of panels.
        width: The width of the figure.
        panel_height: The height of a row, with its labels.
        min_panel_width: The minimum width of a panel, with its labels.
        label_width: The part of `width` that tick labels to the left of the grid take.
        sharey: Whether the panels have one y axis, which only the first column labels.
    """
    row_count = math.ceil(panel_count / max(1, int((width - label_width) / min_panel_width)))
    column_count = math.ceil(panel_count / row_count)
    figure = StyledFigure(figsize=(width, panel_height * row_count), layout="constrained")
    panels = figure.subplots(row_count, column_count, sharey=sharey, squeeze=False).ravel().tolist()
    for unused_axes in panels[panel_count:]:
        unused_axes.remove()
    return figure, panels[:panel_count]


def set_panel_label(axes: Axes, name: str, formula: str = "", label_width: float = 0.0) -> None:
    """Write `name` above a panel, and `formula` below it, both wrapped. `label_width` is as in `make_panels`."""
    figure, grid = axes.get_figure(root=True), axes.get_gridspec()
    assert figure is not None
    assert grid is not None
    character_count = max(12, int(((figure.get_figwidth() - label_width) / grid.ncols - 0.35) / CHARACTER_WIDTH))
    name_lines = textwrap.wrap(name, character_count, max_lines=2, placeholder="...")
    axes.set_title("\n".join([*name_lines, *wrap_formula(formula, character_count, max_lines=2)]))


def add_legend(figure: Figure, entries: Sequence[tuple[Artist, str]], note: str = "") -> None:
    """Add (handle, name) `entries` below the panels, under `note`, and increase the figure's height to fit them."""
    width = figure.get_figwidth()
    names = [textwrap.fill(name, int((width - 0.7) / CHARACTER_WIDTH)) for _, name in entries]
    entry_width = 0.45 + CHARACTER_WIDTH * max(map(len, names))
    row_count = math.ceil(len(names) / max(1, int(width / entry_width)))
    line_count = row_count + sum(name.count("\n") for name in names) + bool(note)
    figure.set_figheight(figure.get_figheight() + 0.1 + 1.1 * LINE_HEIGHT * line_count)
    figure.legend(
        [handle for handle, _ in entries],
        names,
        loc="outside lower center",
        ncols=math.ceil(len(names) / row_count),
        title=note or None,
        columnspacing=1.2,
        handlelength=2.4,
    )
