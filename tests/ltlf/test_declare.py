"""Declare templates against definitions in terms of the steps on which each activity occurs."""

import itertools
import re

import pytest
from ltlf_oracle import enumerate_letters

from jaxltl import Goal, Monitor, UsageError
from jaxltl.ltlf.declare_templates import TEMPLATE_NAMES

TRACES = [trace for length in range(1, 6) for trace in itertools.product(enumerate_letters("ab"), repeat=length)]


def evaluate_templates(trace):
    a, b = ([step for step, letter in enumerate(trace) if name in letter] for name in "ab")
    verdicts = {
        "Init(a)": 0 in a,
        "End(a)": len(trace) - 1 in a,
        "AtLeastOne(a)": len(a) >= 1,
        "AtMostOne(a)": len(a) <= 1,
        "Choice(a, b)": bool(a or b),
        "ExclusiveChoice(a, b)": bool(a) != bool(b),
        "RespondedExistence(a, b)": not a or bool(b),
        "CoExistence(a, b)": bool(a) == bool(b),
        "Response(a, b)": all(any(j >= i for j in b) for i in a),
        "Precedence(a, b)": all(any(i <= j for i in a) for j in b),
        "AlternateResponse(a, b)": all(any(i < j <= k for j in b) for i, k in itertools.pairwise([*a, len(trace)])),
        "AlternatePrecedence(a, b)": all(any(k < i <= j for i in a) for k, j in itertools.pairwise([-1, *b])),
        "ChainResponse(a, b)": all(i + 1 in b for i in a),
        "ChainPrecedence(a, b)": all(j - 1 in a for j in b),
        "NotCoExistence(a, b)": not (a and b),
        "NotRespondedExistence(a, b)": not a or not b,
        "NotResponse(a, b)": not any(j >= i for i in a for j in b),
        "NotPrecedence(a, b)": not any(i <= j for j in b for i in a),
        "NotChainResponse(a, b)": all(i + 1 not in b for i in a),
        "NotChainPrecedence(a, b)": all(j - 1 not in a for j in b),
    }
    for prefix in ("", "Alternate", "Chain", "Not", "NotChain"):
        parts = (verdicts[f"{prefix}{name}(a, b)"] for name in ("Response", "Precedence"))
        verdicts[f"{prefix}Succession(a, b)"] = all(parts)
    for suffix, count in {"": 1, "1": 1, "2": 2, "3": 3}.items():
        verdicts[f"Existence{suffix}(a)"] = len(a) >= count
        verdicts[f"Absence{suffix}(a)"] = len(a) < count
        verdicts[f"Exactly{suffix}(a)"] = len(a) == count
    return verdicts


def test_every_template_agrees_with_its_definition():
    expected = list(map(evaluate_templates, TRACES))
    assert {re.match(r"[A-Za-z]+", text)[0] for text in expected[0]} == set(TEMPLATE_NAMES)
    for text in expected[0]:
        monitor = Monitor.from_formula(text)
        assert [monitor.accepts(trace) for trace in TRACES] == [verdicts[text] for verdicts in expected], text


@pytest.mark.parametrize(
    ("text", "formula"),
    [
        ("Chain Response[a, b]", "G (a -> X b)"),
        ("F c -> not_co-existence (a, b)", "F c -> !(F a & F b)"),
        ("Not Response[a, b] | | |", "G (a -> !F b)"),
        ('response(a & !b, "x y") | F c | G d', 'G (a & !b -> F "x y") | F c | G d'),
        ("P[Response[q, p]] >= 0.9", "G (q -> F p)"),
        ("Exactly40(a)", "Existence40(a) & !F (a & X Existence40(a))"),
        ("Init[a]\nExistence2[b]", "a & F (b & X F b)"),
        ("Response(a & O b, c)", "G (a & O b -> F c)"),
        ("activity Go on\nbind Go on: cost\ncost: integer between 0 and 5\nEnd[Go on] | |", 'F ("Go on" & last)'),
    ],
)
def test_spellings_and_models_match_formula(text, formula):
    assert Goal.parse(text).compile().numbering_fingerprint() == Monitor.from_formula(formula).numbering_fingerprint()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Response(a)", "expected Response(p, q), but the argument count is 1"),
        ("Respons(a, b)", "'Respons' is not a Declare template"),
        ("not response(a, b)", "'NotResponse' for the template or '!Response' for a negation"),
        ("Existence41(a)", "limits of 1 to 40"),
        ("Existence0(a)", "limits of 1 to 40"),
        ("Init(a) & O b", "evaluated on the first step"),
        ("Response[a, b] |A.cost > 3 | |", "line 1: data and time conditions are not supported, found 'A.cost > 3'"),
        ("Response[a, b] | | |0,5,s", "found '0,5,s'"),
        ("Init[a] | |\nRespons[a, b] | | |", "line 2: unknown template 'Respons'"),
        ("Init[a] | |\nResponse[a, {b, c}] | | |", "line 2: expected one activity name"),
        ("Init[a] | |\nc1: Response(a, b)", "line 2: expected 'activity NAME' or a constraint"),
        ("Init[a] | |\nsafety: G !crash", "line 2: expected 'activity NAME' or a constraint"),
        ("Init[a] | |\nG a", "line 2: expected 'activity NAME' or a constraint"),
    ],
)
def test_error_names_cause(text, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        Monitor.from_formula(text)
