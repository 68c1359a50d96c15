"""Goals in PRISM's form, checked against Storm, and quoted labels whose precedence is ambiguous."""

import random
import re

import pytest
import stormpy

from jaxltl import Goal, Monitor, UsageError
from jaxltl.game.goals import parenthesize_stored_goal

STEP_COUNT = 5


@pytest.fixture(scope="module")
def markov_chain(tmp_path_factory):
    """Random traces, and a Markov chain with a path for each: the reset state, the trace, and a final self-loop.

    At reset only `safe` holds, so an outermost `F` has not yet succeeded and an outermost `G` has not yet failed.
    """
    rng = random.Random(0)
    probabilities = {"a": 0.4, "b": 0.4, "safe": 0.8}
    traces = [
        [{name for name, probability in probabilities.items() if rng.random() < probability} for _ in range(STEP_COUNT)]
        for _ in range(200)
    ]
    letters = [letter for trace in traces for letter in [{"init", "safe"}, *trace]]
    edges = [f"{state} {state + (state % (STEP_COUNT + 1) < STEP_COUNT)} 1\n" for state in range(len(letters))]
    labels = [f"{state} {' '.join(letter)}\n" for state, letter in enumerate(letters) if letter]
    directory = tmp_path_factory.mktemp("chain")
    (directory / "chain.tra").write_text("dtmc\n" + "".join(edges))
    (directory / "chain.lab").write_text("#DECLARATION\ninit a b safe\n#END\n" + "".join(labels))
    return traces, stormpy.build_model_from_explicit(str(directory / "chain.tra"), str(directory / "chain.lab"))


def compute_storm_verdicts(model, path_formula):
    result = stormpy.model_checking(model, stormpy.parse_properties(f"P=? [ {path_formula} ]")[0])
    return [result.get_value(state) > 0.5 for state in range(0, model.nr_states, STEP_COUNT + 1)]


@pytest.mark.parametrize(
    ("path_formula", "storm_formula"),
    [
        *[
            (formula, formula)
            for formula in [
                'F "a" & "b"',
                'G "safe" | "a"',
                '!"b" & "safe" U "a" & "safe"',
                '"safe" U "a" | "b" & !"safe"',
                'F<=3 "a" & "b"',
                'F<3 "a"',
                'F[2,4] "a" & "b"',
                'F[0,2] "a"',
                'F=3 "a"',
                '"safe" U<=2 "a"',
                '"safe" U[2,3] "a"',
                'X "a" & "b"',
            ]
        ],
        # Storm needs an upper bound, and nothing changes after the last step.
        ('F>=4 "a"', 'F[4,9] "a"'),
        ('F>3 "a"', 'F[4,9] "a"'),
        ('"safe" U>=3 "a"', '"safe" U[3,9] "a"'),
        # Storm has no bounded G, no W, no R and no =>, so it checks the negation.
        ('G<=3 "safe"', '!F<=3 !"safe"'),
        ('G[2,3] "a" | "b"', '!F[2,3] !("a" | "b")'),
        ('G>=4 "a"', '!F[4,9] !"a"'),
        ('"safe" W<=3 "a"', '!!"a" U<=3 !"safe" & !"a"'),
        ('"a" R<=3 "safe"', '!!"a" U<=3 !"safe"'),
        ('"a" R[2,4] "safe"', '!!"a" U[2,4] !"safe"'),
        ('"a" R>=2 "safe"', '!!"a" U[2,9] !"safe"'),
        ('"safe" W "a"', '!!"a" U !"safe" & !"a"'),
        ('G "a" => "b"', '!F "a" & !"b"'),
    ],
)
def test_prism_form_agrees_with_storm(markov_chain, path_formula, storm_formula):
    traces, model = markov_chain
    negated = storm_formula.startswith(("!F", "!!"))
    expected = [verdict != negated for verdict in compute_storm_verdicts(model, storm_formula[negated:])]
    monitor = Goal.parse(f"P>=0.9 [ {path_formula} ]").compile()
    assert set(expected) == {True, False}
    assert [monitor.accepts(trace) for trace in traces] == expected


def sample_state_formula(rng, size):
    """Sample a Boolean formula without parentheses, so that its meaning depends on precedence."""
    literals = [rng.choice(["", "!"]) + rng.choice(['"a"', '"b"', '"safe"']) for _ in range(size)]
    return "".join(literal + rng.choice([" & ", " | "]) for literal in literals)[:-3]


def test_random_path_formulas_agree_with_storm(markov_chain):
    traces, model = markov_chain
    rng, nontrivial_count = random.Random(0), 0
    for _ in range(150):
        left, right = (sample_state_formula(rng, rng.randint(1, 3)) for _ in range(2))
        low, high = sorted(rng.choices(range(1, STEP_COUNT + 1), k=2))
        bound = rng.choice(["", f"<={high}", f"<{high + 1}", f"[{low},{high}]", f"={high}"])
        path_formula = rng.choice([f"F{bound} {right}", f"{left} U{bound} {right}", f"G {right}", f"X {right}"])
        left_at_reset, right_at_reset = (
            Monitor.from_formula(text).accepts([{"safe"}]) for text in (left.replace('"', ""), right.replace('"', ""))
        )
        if (path_formula[0] != "X" and right_at_reset != (path_formula[0] == "G")) or (
            " U" in path_formula and not left_at_reset
        ):
            continue  # The state at reset may decide the operator.
        expected = compute_storm_verdicts(model, path_formula)
        monitor = Monitor.from_formula(f"P=? [ {path_formula} ]")
        assert [monitor.accepts(trace) for trace in traces] == expected, path_formula
        nontrivial_count += len(set(expected)) == 2
    assert nontrivial_count > 40


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('P>=0.9 [ F "docked" & "charged" ]', Goal("F (docked & charged)", 0.9)),
        ('P>.5[F "Goal"];', Goal('F "Goal"', 0.5, strict=True)),
        ('P<=1e-2 [ F<=10 "crash" ]', Goal("!(F[0:9] crash)", 0.99)),
        ('P<0.25 [ (F "a") & (G "b") ]', Goal("!((F a) & (G b))", 0.75, strict=True)),
        ('P>=1 [ G "a" => (F<=5 "b") ]', Goal("G (a -> (F[0:5] b))", 1)),
        ('P>=1 [ G "a" => "b" <=> "x = 1" ]', Goal('G (a -> (b <-> "x = 1"))', 1)),
        ('P>=1 [ F "a" U "b" ]', Goal("(F a) U b", 1)),
        ('P>=1 [ "a" U<=5 "b" ] // in time', Goal("a U[0:4] b", 1)),
        (
            'const int T = 5;\nconst double p = 0.8;\nlabel "ok" = "a" | "T";\n"soon": P>=p [ F<=T !"ok" ];',
            Goal("F[0:4] !(a | T)", 0.8),
        ),
        ("P ==> [a]", Goal("P ==> [a]")),
    ],
)
def test_prism_goal_translates_to_native_syntax(text, expected):
    goal = Goal.parse(text)
    assert goal == expected
    assert Goal.parse(str(goal)) == goal


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('P=? [ F "a" ]', "P=?, which is not supported"),
        ('Pmax=? [ F "a" ]', "Pmax=?"),
        ('<<robot>> P>=0.5 [ F "a" ]', "<<robot>>"),
        ('R{"time"}<=3 [ F "a" ]', 'R{"time"}'),
        ('P>=p [ F "a" ]', "a probability from 0 to 1"),
        ('P>=0.5 [ F P>0.1 [ F "a" ] ]', "nested P"),
        ("P>=0.5 [ F x=3 ]", "model variables"),
        ("P>=0.5 [ F x<=3 ]", "model variables"),
        ('P>=0.5 [ F<=T "a" ]', "integer literals"),
        ('P>=0.5 [ F<=1.5 "a" ]', "integer literals"),
        ('P>=0.5 [ F[2:5] "a" ]', "integer literals"),
        ('P>=0.5 [ F<=99999 "a" ]', "limit of 10,000 steps"),
        ('P>=0.5 [ F<0 "a" ]', "not a valid step bound"),
        ('P>=0.5 [ "a" W>=3 "b" ]', "W takes only an upper bound"),
        ('P>=0.5 [ G O "a" ]', "past operators are not PRISM syntax"),
        ('P>=0.5 [ F "a" ]\n"second": P>=0.5 [ F "b" ]', "found 2 PRISM properties"),
        ('const int k; P>=0.5 [ F<=k "a" ]', "constant k has no value"),
        ('P>=0.5 [ "a" U "b" U "c" ]', "needs parentheses"),
        ('P>=0.5 [ G "a" => "b" => "c" ]', "needs parentheses"),
        ('P>=0.5 [ "a" & (F "b") ]', "refers to the state at reset"),
        ('P>=0.5 [ F<=0 "a" ]', "refers to the state at reset"),
        ('P>=0.5 [ F X "a" ]', "skipping the state at reset"),
        ('P>=0.5 [ WX "a" ]', "not PRISM syntax"),
    ],
)
def test_unsupported_construct_error_names_construct(text, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        Goal.parse(text).compile()


@pytest.mark.parametrize(
    ("formula", "prism_reading", "ltlf_reading"),
    [
        ('F "docked" & "charged"', 'F ("docked" & "charged")', '(F "docked") & "charged"'),
        ('"a" U "b" | "c"', '"a" U ("b" | "c")', '("a" U "b") | "c"'),
        ('F[0:5] "Goal" -> "Fuel"', 'F[0:5] ("Goal" -> "Fuel")', '(F[0:5] "Goal") -> "Fuel"'),
    ],
)
def test_ambiguous_labels_are_rejected_but_stored_goals_keep_ltlf_precedence(formula, prism_reading, ltlf_reading):
    readings = f"(?s){re.escape(prism_reading)}.*{re.escape(ltlf_reading)}"
    for text in (formula, f"P[ {formula} ] >= 0.9"):
        with pytest.raises(UsageError, match=readings):
            Goal.parse(text)
    with pytest.raises(UsageError, match=readings):
        Monitor.from_formula(formula)
    assert Goal.parse(prism_reading).compile().formula == prism_reading
    assert Goal.parse(parenthesize_stored_goal(f"P[ {formula} ] >= 0.9")) == Goal(ltlf_reading, 0.9)
    assert parenthesize_stored_goal({"formula": formula, "threshold": 1}) == {"formula": ltlf_reading, "threshold": 1}


@pytest.mark.parametrize("text", ["F a & b", 'F "Goal" & G !lava', 'F "x > 3" & "y > 3"', 'G "a" & G "b"', 'F "a"'])
def test_unambiguous_formula_is_unchanged(text):
    assert Goal.parse(text).compile().formula == parenthesize_stored_goal(text) == text
