"""The reference implementation's ids and fingerprints. benchmarks/reference_numbering.py compares with a checkout."""

import pytest

from jaxltl import Monitor, UsageError, use_monitor_state_numbering
from jaxltl.ltlf.reference_numbering import to_reference_permutation

# In ASCII, "a & ~b" < "b" < "~a & ~b", so the accepting state is numbered before the rejecting one.
UNTIL_FINGERPRINT = {
    "numbering": "canonical",
    "initial_id": 0,
    "accepting_ids": [1],
    "transitions": [[["a & ~b", 0], ["b", 1], ["~a & ~b", 2]], [["True", 1]], [["True", 2]]],
}
UNTIL_TRANSITIONS = [[2, 0, 1, 1], [1] * 4, [2] * 4]


def test_reference_mode_orders_successors_by_printed_guard():
    with use_monitor_state_numbering("reference"):
        monitor = Monitor.from_formula("a U b")
    assert (monitor.state_numbering, monitor.transitions.tolist()) == ("reference", UNTIL_TRANSITIONS)
    assert Monitor.from_formula("a U b").transitions.tolist() != UNTIL_TRANSITIONS


def test_reference_fingerprint_restores_its_ids():
    monitor = Monitor.from_fingerprint(UNTIL_FINGERPRINT)
    assert (monitor.atoms, monitor.transitions.tolist()) == (("a", "b"), UNTIL_TRANSITIONS)
    assert monitor.accepting.tolist() == [False, True, False]
    with pytest.raises(UsageError, match="accept different traces"):
        Monitor.from_formula("b U a").renumbered_as(UNTIL_FINGERPRINT, "reference")


def test_reference_fingerprint_may_omit_an_irrelevant_atom():
    renumbered = Monitor.from_formula("(a U b) & (c | !c)").renumbered_as(UNTIL_FINGERPRINT, "reference")
    assert renumbered.transitions.tolist() == [row * 2 for row in UNTIL_TRANSITIONS]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"initial_id": 1}, "initial_id is 1"),
        ({"accepting_ids": [-1]}, "outside 0 to 2"),
        ({"transitions": [[["a", 0]]]}, "guards of state 0"),
        ({"transitions": [[["a", 0], ["True", 0]]]}, "guards of state 0"),
        ({"transitions": [[["exit()", 0]]]}, "damaged"),
    ],
)
def test_malformed_reference_fingerprint_is_refused(changes, message):
    with pytest.raises(UsageError, match=message):
        Monitor.from_fingerprint(UNTIL_FINGERPRINT | changes)


def test_flloat_permutation_is_converted_to_reference_states():
    # Canonical state 1 rejects and 2 accepts; in the reference order, 1 accepts and 2 rejects.
    assert to_reference_permutation("a U b", [0, 1, 2]) == [0, 2, 1]
