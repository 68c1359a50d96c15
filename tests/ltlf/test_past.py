"""Past operators and bounded binary operators, against the reference evaluator."""

import os
import random

import numpy as np
import pytest
from ltlf_oracle import (
    BINARY,
    PAST_BINARY,
    PAST_UNARY,
    UNARY,
    evaluate_formula_tree,
    format_formula_tree,
    sample_formula_tree,
    sample_traces,
)

from jaxltl import Monitor, formula_atoms
from jaxltl.ltlf.formula import format_formula
from jaxltl.ltlf.limits import LimitError
from jaxltl.ltlf.parser import parse

FORMULA_COUNT = int(os.environ.get("JAXLTL_RANDOM_FORMULAS", "60"))
INTERVALS = ("[0:0]", "[0:2]", "[1:1]", "[1:3]")
BOUNDED_UNARY = ("X[2]", "WX[2]", "F[1:2]", "G[0:2]")
BOUNDED_BINARY = (*(operator + interval for operator in "UR" for interval in INTERVALS), "W[0:0]", "W[0:2]")
BOUNDED_PAST_UNARY = ("Y[2]", "WY[2]", "O[0:2]", "O[1:2]", "H[0:1]", "H[2:3]")
BOUNDED_PAST_BINARY = tuple(operator + interval for operator in "ST" for interval in INTERVALS)


@pytest.mark.parametrize(
    ("unary", "binary"),
    [
        pytest.param(UNARY + BOUNDED_UNARY, BINARY + BOUNDED_BINARY, id="bounded"),
        pytest.param(UNARY + PAST_UNARY, BINARY + PAST_BINARY * 3, id="past"),
        pytest.param(
            UNARY + PAST_UNARY + BOUNDED_UNARY + BOUNDED_PAST_UNARY,
            BINARY + PAST_BINARY + BOUNDED_BINARY + BOUNDED_PAST_BINARY,
            id="bounded-and-past",
        ),
    ],
)
def test_random_formulas_agree_with_evaluator(unary, binary):
    rng, nontrivial_count = random.Random(0), 0
    traces = sample_traces(rng, count=60)[40:]
    for _ in range(FORMULA_COUNT):
        body = sample_formula_tree(rng, rng.randint(1, 5), "abc", binary, unary)
        tree = rng.choice([("F", ("&", "c", body)), ("G", ("->", "c", body)), ("X", body), ("WX[3]", body)])
        text = format_formula_tree(tree)
        monitor, expected = Monitor.from_formula(text), [evaluate_formula_tree(tree, trace)[0] for trace in traces]
        assert [monitor.accepts(trace) for trace in traces] == expected, text
        assert parse(format_formula(parse(text))) == parse(text)
        nontrivial_count += len(set(expected)) == 2
    assert nontrivial_count > 0.8 * FORMULA_COUNT


def test_pure_past_formula_is_evaluated_on_last_step():
    rng = random.Random(0)
    traces = sample_traces(rng)[40:]
    for _ in range(FORMULA_COUNT):
        operands = [sample_formula_tree(rng, rng.randint(0, 2), "abc", ("&", "S"), ("!", *PAST_UNARY)) for _ in "pq"]
        tree = ("|", "c", (rng.choice(PAST_BINARY + BOUNDED_PAST_BINARY), *operands))
        if "last" not in (text := format_formula_tree(tree)):
            monitor = Monitor.from_formula(text)
            assert all(monitor.accepts(trace) == evaluate_formula_tree(tree, trace)[-1] for trace in traces), text


@pytest.mark.parametrize(
    ("text", "future_text"),
    [
        ("G (b -> O a)", "!b W a"),
        ("O (b & Y O a)", "F (a & X F b)"),
        ("H a", "G a"),
        ("G (Y a -> b)", "G (a -> WX b)"),
        ("G (Z false -> a)", "a"),
        ("F (b & O[0:300] a)", "F (a & F[0:300] b)"),
        ("F (c & O (a & X b))", "F (a & X b & F c)"),
        ("G (a -> b U[0:500] c)", "G (a -> b U c) & G (a -> F[0:500] c)"),
        ("G (S -> O Y)", "!S W Y"),
        ("G (H -> (O) S Y)", 'G ("H" -> "O" S "Y")'),
    ],
)
def test_equivalent_formulas_have_equal_state_ids(text, future_text):
    monitor, expected = Monitor.from_formula(text), Monitor.from_formula(future_text)
    assert np.array_equal(monitor.transitions, expected.transitions)
    assert np.array_equal(monitor.accepting, expected.accepting)
    assert parse(format_formula(parse(text))) == parse(text)


@pytest.mark.parametrize("name", ["Y", "Z", "O", "H", "S", "T", "init", "Response"])
def test_operator_word_without_operand_is_an_atom(name):
    for pattern in ["{0}", "F {0} & G !{0}", "{0} U {0}", "({0}) R a", "a -> X {0}", "{0}\n& a", "not {0} or (a)"]:
        assert parse(pattern.format(name)) == parse(pattern.format(f'"{name}"'))
        assert name in formula_atoms(pattern.format(name))


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        pytest.param("G (a -> Y[5000] b)", "20,000 states", id="delay"),
        pytest.param("X Y " * 60 + "a", "50 subformulas", id="alternations"),
        pytest.param("a U[1:2] " * 60 + "b", "10,000 symbols", id="nested-bounds"),
        pytest.param("G (" + " | ".join(f"X Y[{n}] a" for n in range(1, 23)) + ")", "20 atoms", id="auxiliary-atoms"),
        pytest.param("a & " * 2**18 + "a", "1,048,576 characters", id="text"),
    ],
)
def test_oversized_formula_error_names_limit(text, limit):
    with pytest.raises(LimitError, match=limit):
        Monitor.from_formula(text)
