"""Automata in the HOA format, against equivalent formulas and a direct simulation."""

import random
import re

import pytest
from ltlf_oracle import enumerate_letters, sample_traces

from jaxltl import Goal, Monitor, UsageError, formula_atoms


def format_hoa(body, acceptance="1 Inf(0)", header='Start: 0 AP: 2 "b" "a"'):
    return f"HOA: v1\n{header}\nAcceptance: {acceptance}\n--BODY--\n{body}\n--END--\n"


UNTIL = "State: 0 [0] 1 [!0 & 1] 0 State: 1 {0} [t] 1"


@pytest.mark.parametrize(
    ("text", "formula"),
    [
        (format_hoa(UNTIL), "a U b"),
        (format_hoa('State: 0 "x" 2 1 0 1 State: 1 {0} 1 1 1 1'), "a U b"),
        (format_hoa("State: 0 [0] 1 {0} [!0&1] 0 State: [t] 1 1 {0}"), "a U b"),
        (format_hoa("State: 0 {0} [0] 1 [!(0 | !1)] 0 State: 1 [t] 1", "1 Fin(0)"), "a U b"),
        (format_hoa("State: 0 {0} [0] 1 [!0&1] 0 State: 1 {1} [t] 1", "2 Fin(0) & Inf(1)"), "a U b"),
        (format_hoa(UNTIL, "1 Inf(!0)"), "G (a & !b)"),
        (format_hoa("State: 0 [0 | 1 & !0] 0 [0 & 1] 0", "0 t"), "G (a | b)"),
        (format_hoa("State: 0 [1] 1 State: 1 [0] 1 {0}"), "a & X G b"),
        (format_hoa("State: 0 [0&1] 0 {0 1} [0&!1] 0 {0} [!0] 0", "2 Inf(0)&Inf(1)"), "GF a & GF b"),
        (
            "/* a /* nested */ comment */ "
            + format_hoa(
                "State: 1 [@b] 0 [@wait] 1 /* [t] 0 */ State: 0 {0} [t] 0",
                header='Alias: @b 0 Alias: @wait !@b & 1 tool: "x" "1.0" name: "\\"/*" AP: 2 "b" "a" Start: 1',
            ),
            "a U b",
        ),
    ],
)
def test_automaton_has_state_ids_of_equivalent_formula(text, formula):
    assert Monitor.from_formula(text).numbering_fingerprint() == Monitor.from_formula(formula).numbering_fingerprint()
    assert formula_atoms(text) == Goal(text, 0.9).compile().atoms == ("a", "b")


def test_random_automata_agree_with_simulation():
    rng, letters = random.Random(0), enumerate_letters("ba")
    traces, descriptions, languages = sample_traces(rng, "ab"), set(), set()
    for _ in range(40):
        table = [[rng.choice([0, 1, 2, 3, 3, None]) for _ in letters] for _ in range(4)]
        accepting, start, lines = rng.sample(range(4), 2), rng.randrange(4), []
        for state, row in enumerate(table):
            lines.append(f"State: {state} {'{0}' * (state in accepting)}")
            for letter, target in zip(letters, row, strict=True):
                if target is not None:
                    lines.append(f"[{'!' * ('b' not in letter)}0 & {'!' * ('a' not in letter)}1] {target}")
        monitor = Monitor.from_formula(format_hoa("\n".join(lines), header=f'Start: {start} AP: 2 "b" "a"'))
        for trace in traces:
            state = start
            for letter in trace:
                state = None if state is None else table[state][letters.index(letter)]
            assert monitor.accepts(trace) == (state in accepting)
        descriptions.add(monitor.formula)
        languages.add(str(monitor.numbering_fingerprint()))
    assert len(descriptions) == len(languages) > 30


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (format_hoa("State: 0\n[t] 0\n[0] 1\nState: 1"), "line 7: state 0 has edges whose labels overlap"),
        (format_hoa(UNTIL, header="Start: 0 Start: 1"), "several initial states"),
        (format_hoa("State: 0 [t] 0&1"), "alternating"),
        (format_hoa("State: 0 [0] 1 [!0] 0 State: 1 [t] 1 {0}"), "ends with the edge 0 -> 1"),
        (format_hoa("State: 0 [t] 1 State: 1 [t] 1 {0}", header='tool: "owl" Start: 0'), "ends with the edge 0 -> 1"),
        (format_hoa("State: 0 [1] 1 State: 1 [0] 1 {0}", "1 Fin(0)"), "ends with the edge 0 -> 1"),
        (format_hoa("State: 0 [2] 0"), "an AP number below 2, found '2'"),
        (format_hoa("State: 0 {1}"), "an acceptance set below 1"),
        (format_hoa("State: 0 0 0"), "2 edges without labels; expected 4"),
        (format_hoa("State: 0 State: 0"), "defined twice"),
        (format_hoa(UNTIL) * 2, "a goal is one automaton"),
        (format_hoa(UNTIL)[:-9], "found the end of the text"),
        (format_hoa(UNTIL, header='AP: 2 "b" "a"'), "no valid initial state"),
        (format_hoa(UNTIL, header="Inputs: 1"), "found 'Inputs:'"),
        (format_hoa(UNTIL, header="States: 1000000"), "a state count below 20,001"),
        (format_hoa(UNTIL, header="AP: 40"), "limit of 20 atoms"),
        pytest.param(format_hoa(f"State: 0 [{'(' * 999}"), "limit of 200 levels", id="nesting"),
    ],
)
def test_error_names_cause(text, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        Monitor.from_formula(text)


def test_fuzzed_automaton_compiles_or_raises_usage_error():
    rng, words, compiled_count = random.Random(0), format_hoa(UNTIL).split(), 0
    for _ in range(1000):
        mutated, index = list(words), rng.randrange(1, len(words))
        mutated[index : index + rng.randint(0, 2)] = rng.choices(
            [*words, *'"([{@²', "Alias:", "/*"], k=rng.randint(0, 2)
        )
        try:
            compiled_count += Monitor.from_formula(" ".join(mutated)).num_states > 0
        except UsageError:
            continue
    assert 50 < compiled_count < 500
