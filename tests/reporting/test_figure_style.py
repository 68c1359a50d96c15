import dataclasses
import io
import itertools
import re
import string
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from matplotlib.colors import to_rgb

import jaxltl
from jaxltl.reporting import figure_style
from jaxltl.reporting.comparison_groups import read_comparison_groups
from jaxltl.reporting.figures import draw_curves, draw_verdicts
from jaxltl.reporting.result_tables import ResultRow
from jaxltl.reporting.sweep_figure import draw_sweep

INVALID_MATH = r"_$\x^$ &%"
(GROUP,) = read_comparison_groups([Path(__file__).parents[1] / "storage/format-1"])


def draw_each_figure(width):
    """Yield each kind of plot, with names that matplotlib cannot parse as mathematics."""
    config = dataclasses.replace(GROUP.configs[1], name=INVALID_MATH)
    group = dataclasses.replace(GROUP, configs=[config], full_information=True)
    yield draw_curves(group, width)
    yield draw_verdicts(group, width)
    rows = [ResultRow(INVALID_MATH, config.records, 1, {"layout": value}) for value in (INVALID_MATH, "b")]
    yield draw_sweep(rows, "layout", width)


@pytest.mark.slow
def test_pdf_has_column_width_no_title_and_truetype_fonts_whatever_the_rc_params():
    with matplotlib.rc_context({"text.usetex": True, "pdf.fonttype": 3, "savefig.bbox": "tight"}):
        for figure in draw_each_figure(figure_style.parse_figure_width("column")):
            figure.savefig(file := io.BytesIO(), format="pdf")
            assert re.search(rb"/MediaBox \[ 0 0 (\d+) ", file.getvalue())[1] == b"234"  # 3.25 inches.
            assert b"/FontFile2" in file.getvalue()
            assert b"/Type3" not in file.getvalue()
            assert not figure.get_suptitle()


def test_monitor_pdf_has_no_type_3_font(tmp_path):
    jaxltl.draw_monitor(jaxltl.Monitor.from_formula("F a"), tmp_path / "monitor.pdf")
    assert b"/Type3" not in (tmp_path / "monitor.pdf").read_bytes()


def test_punctuation_is_drawn_literally(monkeypatch):
    monkeypatch.setitem(figure_style._RC_PARAMS, "svg.fonttype", "none")
    names = [f"_{string.punctuation}$", INVALID_MATH]
    rows = [ResultRow(names[0], GROUP.configs[0].records, 1, {"layout": value}) for value in ("a", names[1])]
    draw_sweep(rows, "layout").savefig(file := io.BytesIO(), format="svg")
    assert set(names) <= set(ElementTree.fromstring(file.getvalue()).itertext())


@pytest.mark.parametrize("width", ["wide", "nan", 0, 1000, None])
def test_invalid_width_is_refused(width):
    with pytest.raises(jaxltl.UsageError, match="expected column, page"):
        figure_style.parse_figure_width(width)


def compute_dichromat_distance(colors):
    """Return the least distance between two colours in lightness and blue-yellow, which red-green dichromats see."""
    coordinates = []
    for color in colors:
        linear = np.array(to_rgb(color)) ** 2.2
        long, medium, short = [[0.31, 0.64, 0.05], [0.16, 0.76, 0.08], [0.02, 0.11, 0.87]] @ linear
        coordinates.append(np.cbrt([[long, short], [medium, short]]))
    return min(np.linalg.norm(a - b, axis=1).min() for a, b in itertools.combinations(coordinates, 2))


def test_palette_is_more_distinct_to_dichromats_than_matplotlib_s():
    default_colors = matplotlib.color_sequences["tab10"][: len(figure_style.COLORS)]
    assert compute_dichromat_distance(figure_style.COLORS) > 2 * compute_dichromat_distance(default_colors)
