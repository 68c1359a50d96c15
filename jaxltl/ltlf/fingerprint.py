"""Fingerprints: the JSON serialization of a DFA and its state numbering."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxltl.errors import UsageError
from jaxltl.ltlf.dfa import Dfa
from jaxltl.ltlf.guards import iter_edges
from jaxltl.ltlf.limits import check_automaton_size
from jaxltl.ltlf.reference_numbering import decode_reference_fingerprint, is_reference_fingerprint

_CUBE_INDEX: dict[str, int | slice] = {"0": 0, "1": 1, "-": slice(None)}


def to_fingerprint(dfa: Dfa) -> dict[str, Any]:
    """Serialize `dfa` as its atoms, initial id, accepting ids and `[source, guard, target]` edges."""
    return {
        "atoms": list(dfa.atoms),
        "initial": 0,
        "accepting": np.flatnonzero(dfa.accepting).tolist(),
        "transitions": [[edge.source, "|".join(edge.cubes), edge.target] for edge in iter_edges(dfa.transitions)],
    }


def from_fingerprint(fingerprint: Mapping[str, Any], atoms: Iterable[str] = ()) -> Dfa:
    """Invert `to_fingerprint`, or decode a fingerprint of the reference implementation.

    Args:
        fingerprint: Either format. `UsageError` is raised if it is malformed.
        atoms: Atoms to add to those in the guards of the reference implementation's format, which does not list them.
    """
    try:
        if is_reference_fingerprint(fingerprint):
            return decode_reference_fingerprint(fingerprint, atoms)
        return _decode_fingerprint(fingerprint)
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise UsageError(f"the recorded monitor fingerprint is damaged ({error!r}); save it again") from error


def _decode_fingerprint(fingerprint: Mapping[str, Any]) -> Dfa:
    atoms = tuple(fingerprint["atoms"])
    num_states = 1 + max(source for source, _, _ in fingerprint["transitions"])
    check_automaton_size(num_states, 1 << len(atoms))
    transitions = np.full((num_states,) + (2,) * len(atoms), -1, np.int32)
    for source, guard, target in fingerprint["transitions"]:
        for cube in guard.split("|"):
            # The first atom is the lowest bit, and so the last axis.
            transitions[source, *(_CUBE_INDEX[bit] for bit in reversed(cube))] = target
    if fingerprint["initial"] != 0 or transitions.min() < 0 or transitions.max() >= num_states:
        raise ValueError("not a complete automaton that starts in state 0")
    accepting = np.zeros(num_states, bool)
    accepting[fingerprint["accepting"]] = True
    return Dfa(atoms, transitions.reshape(num_states, -1), accepting)
