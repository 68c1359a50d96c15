"""The reference implementation's state ids and fingerprints, which are defined on flloat's automata."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxltl.ltlf.dfa import Dfa
from jaxltl.ltlf.flloat_numbering import compile_with_flloat, get_breadth_first_ids
from jaxltl.ltlf.formula import Formula
from jaxltl.ltlf.limits import check_automaton_size
from jaxltl.ltlf.parser import parse


def build_reference_automaton(text: str) -> Dfa:
    """Compile `text` with the reference implementation's canonical ids."""
    return compile_with_flloat(text)[1].permute_states(_compute_reference_ids(text))


def _compute_reference_ids(text: str) -> np.ndarray:
    """Number flloat's states breadth first, with successors ordered by their guards as sympy prints them.

    Returns:
        The id of each state of `build_flloat_automaton(text)`, shape [states].
    """
    automaton, _ = compile_with_flloat(text)
    visited = [automaton.initial_state]
    for state in visited:
        successors = sorted((str(guard), target) for _, guard, target in automaton.get_transitions_from(state))
        visited.extend(target for _, target in successors if target not in visited)
    return np.array([visited.index(state) for state in (visited[0], *sorted(visited[1:]))])


def to_reference_permutation(text: str, flloat_ids: Sequence[int]) -> list[int]:
    """Convert an entry of `flloat_numbering_permutations` to the reference implementation's "flloat" numbering.

    Returns:
        The id of each state of `build_reference_automaton(text)`.
    """
    # The reference implementation sorts flloat's integers as text, so that 10 precedes 2.
    sorted_ids = sorted(flloat_ids, key=str)
    breadth_first_ids = np.argsort(get_breadth_first_ids(build_reference_automaton(text)))
    return [sorted_ids.index(flloat_ids[state]) for state in breadth_first_ids]


def is_reference_fingerprint(fingerprint: Any) -> bool:
    """Return whether `fingerprint` has the reference implementation's format."""
    return isinstance(fingerprint, Mapping) and "initial_id" in fingerprint


def decode_reference_fingerprint(fingerprint: Mapping[str, Any], atoms: Iterable[str]) -> Dfa:
    """Tabulate a fingerprint over `atoms` and its guards' atoms. Raises `ValueError` unless it is a complete DFA."""
    rows = [[(_parse_guard(guard), target) for guard, target in row] for row in fingerprint["transitions"]]
    atom_names = tuple(sorted({*atoms, *(name for row in rows for guard, _ in row for name in guard.atoms())}))
    check_automaton_size(len(rows), 1 << len(atom_names))
    letters = np.arange(1 << len(atom_names))
    transitions = np.zeros((len(rows), len(letters)), np.int32)
    for source, row in enumerate(rows):
        letter_masks = np.array([_evaluate_guard(guard, atom_names, letters) for guard, _ in row])
        if not row or (letter_masks.sum(axis=0) != 1).any():
            raise ValueError(f"the guards of state {source} overlap, or do not cover every letter")
        transitions[source] = np.array([target for _, target in row])[letter_masks.argmax(axis=0)]
    if fingerprint["initial_id"] != 0:
        raise ValueError(f"initial_id is {fingerprint['initial_id']}, and only 0 is supported")
    if not {*transitions.ravel().tolist(), *fingerprint["accepting_ids"]} <= set(range(len(rows))):
        raise ValueError(f"it has a state id outside 0 to {len(rows) - 1}")
    return Dfa(atom_names, transitions, np.isin(np.arange(len(rows)), fingerprint["accepting_ids"]))


def _parse_guard(guard: str) -> Formula:
    """Parse sympy's notation without `sympify`, which would execute the text."""
    return parse(re.sub(r"\w+", lambda word: {"True": "true", "False": "false"}.get(word[0], f'"{word[0]}"'), guard))


def _evaluate_guard(guard: Formula, atoms: Sequence[str], letters: np.ndarray) -> np.ndarray:
    """Return whether each of `letters` satisfies `guard`, shape [letters]."""
    values = [_evaluate_guard(operand, atoms, letters) for operand in guard.operands]
    match guard.operator:
        case "atom":
            return (letters >> atoms.index(guard.name) & 1).astype(bool)
        case "true" | "false":
            return np.full(len(letters), guard.operator == "true")
        case "!":
            return ~values[0]
        case "&":
            return values[0] & values[1]
        case "|":
            return values[0] | values[1]
    raise ValueError(f"a guard has the operator {guard.operator!r}; expected only ~, & and |")
