"""Canonical ids are the same in every process; the other modes give flloat's."""

import json
import os
import subprocess
import sys

import pytest
from flloat.parser.ltlf import LTLfParser
from ltlf_oracle import enumerate_letters

from jaxltl import (
    Monitor,
    UsageError,
    flloat_numbering_permutations,
    monitor_state_numbering,
    use_monitor_state_numbering,
)
from jaxltl.ltlf import flloat_numbering

GOAL = "F goal_reached & G !collision_ever"


def run_python_subprocess(code, **environment):
    """Run `code` with extra environment variables, and parse its stdout as JSON."""
    process = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | environment, stdout=subprocess.PIPE, text=True, check=True
    )
    return json.loads(process.stdout)


@pytest.mark.expensive
@pytest.mark.slow
def test_canonical_fingerprints_are_identical_under_32_hash_seeds():
    formulas = [GOAL, "F (key & F door) & G !lava"]
    # This leaves out Monitor, whose import of JAX would take most of the time.
    code = f"""
import json, os
from jaxltl.ltlf.fingerprint import to_fingerprint
from jaxltl.ltlf.numbering import build_numbered_automaton
print(json.dumps([to_fingerprint(build_numbered_automaton(text)) for text in {formulas}]), flush=True)
os._exit(0)  # Interpreter shutdown is slow after importing sympy.
"""
    expected = [Monitor.from_formula(text).numbering_fingerprint() for text in formulas]
    for seed in range(32):
        assert run_python_subprocess(code, PYTHONHASHSEED=str(seed)) == expected


def test_flloat_mode_matches_flloat_state_ids():
    flloat_dfa = LTLfParser()(GOAL).to_automaton()
    with use_monitor_state_numbering("flloat"):
        monitor = Monitor.from_formula(GOAL)
    assert monitor.state_numbering == "flloat"
    assert monitor.transitions.tolist() == [
        [flloat_dfa.get_successor(state, dict.fromkeys(letter, True)) for letter in enumerate_letters(monitor.atoms)]
        for state in sorted(flloat_dfa.states)
    ]


@pytest.mark.slow
def test_permutations_match_flloat_under_same_hash_seed():
    code = f"""
from flloat.parser.ltlf import LTLfParser
dfa = LTLfParser()({GOAL!r}).to_automaton()
print([dfa.initial_state, *(dfa.get_successor(0, {{name: True}}) for name in ("collision_ever", "goal_reached"))])
"""
    assert flloat_numbering_permutations([GOAL], 2) == {GOAL: tuple(run_python_subprocess(code, PYTHONHASHSEED="2"))}


@pytest.mark.slow
def test_environment_variable_sets_mode_without_backend_initialization():
    code = """
import json, jax._src.xla_bridge as bridge, jaxltl
monitor = jaxltl.Monitor.from_formula("G a & F a")
print(json.dumps([monitor.state_numbering, monitor.num_states, bridge.backends_are_initialized()]))
"""
    assert run_python_subprocess(code, PLTLF_MONITOR_STATE_NUMBERING="flloat") == ["flloat", 3, False]


def test_permutation_maps_canonical_states_to_ids():
    with use_monitor_state_numbering({"X a": [0, 2, 3, 1]}):
        monitor = Monitor.from_formula("X(a)")
    assert monitor.state_numbering == "permutation"
    assert monitor.transitions.tolist() == [[2, 2], [1, 1], [3, 1], [3, 3]]
    assert monitor.accepting.tolist() == [False, True, False, False]


def test_nested_contexts_restore_mode_after_error():
    with use_monitor_state_numbering("FLLOAT"):
        with pytest.raises(UsageError, match="no permutation"), use_monitor_state_numbering({"F a": [0, 1]}):
            Monitor.from_formula("G a")
        assert monitor_state_numbering() == "flloat"
    assert monitor_state_numbering() == "canonical"


def test_non_minimal_fingerprint_restores_without_flloat(monkeypatch):
    with use_monitor_state_numbering({"G a & F a": [0, 2, 1]}):
        recorded = Monitor.from_formula("G a & F a").numbering_fingerprint()
    flloat_numbering.compile_with_flloat.cache_clear()
    monkeypatch.setattr(flloat_numbering, "LTLfParser", None)
    restored = Monitor.from_formula("G a & F a").renumbered_as(recorded, "permutation")
    assert restored.transitions.tolist() == [[2, 1], [2, 1], [2, 2]]
    assert restored.decided.tolist() == [False, False, True]
    assert restored.state_numbering == "permutation"


@pytest.mark.parametrize(
    ("numbering", "formula", "message"),
    [
        ({"G a & F a": [0, 1]}, "G a & F a", "has 3 states"),
        ({"a U b": [0, 1, 1]}, "a U b", "each of 0 to 2 once"),
        ({"a U b": [1, 0, 2]}, "a U b", "initial state keeps id 0"),
        ([0, 2, 1], "a U b", "per formula"),
        ("floatt", "a U b", "did you mean 'flloat'"),
        ("flloat", "F F !!a", "flloat fails"),
        ("flloat", "a W b", "flloat fails"),
        ("flloat", "a -> b -> c", "flloat reads .* differently"),
    ],
)
def test_invalid_numbering_is_rejected(numbering, formula, message):
    with pytest.raises(UsageError, match=message), use_monitor_state_numbering(numbering):
        Monitor.from_formula(formula)


def test_flloat_timeout_raises_usage_error(monkeypatch):
    monkeypatch.setattr(flloat_numbering, "TIMEOUT_SECONDS", 0.2)
    with pytest.raises(UsageError, match=r"time limit of 0\.2 s"), use_monitor_state_numbering("flloat"):
        Monitor.from_formula("F a & F b & F c & F d & F e")


def test_subprocess_error_propagates():
    with pytest.raises(UsageError, match="column 4"):
        flloat_numbering_permutations(["F a)"], 0)
