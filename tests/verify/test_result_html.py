import html

import numpy as np
import pytest

import jaxltl
from jaxltl.synthesis.candidates import Candidate

NAME = "<img src=x onerror='alert(1)'> $a_b$ & c"


def make_results():
    values = {name: np.array([value]) for name, value in {"low": 0.25, "value": 0.5, "high": 0.75}.items()}
    low, value, high = values.values()
    satisfaction = jaxltl.Satisfaction(
        value, low, high, "sampled", ("undecided",), "undecided", low, 1000, value, low, high, {}, 0, NAME, (NAME,)
    )
    nash_conv = jaxltl.NashConv(
        *(0.25, 0.75, "search", "refuted", 0.05, value, high, low, low, high, ("search",), ("hindsight",), ()),
        note=NAME,
        subgame=None,
        agents=(NAME,),
    )
    candidates = (Candidate(NAME, value, 0.5, (NAME,), (0.25, 0.75)),)
    return [satisfaction, nash_conv, jaxltl.Synthesis("undecided", NAME, candidates, None, satisfaction, nash_conv)]


@pytest.mark.parametrize("result", make_results(), ids=lambda result: type(result).__name__)
def test_notebook_output_has_intervals_and_escapes_text(result):
    output = result._repr_html_()
    assert "<img" not in output
    assert NAME in html.unescape(output)
    assert "[0.250, 0.750]" in output
    assert "mathjax_ignore" in output
