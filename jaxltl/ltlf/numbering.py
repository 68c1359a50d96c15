"""The state numbering mode, which only `Monitor.from_formula` reads."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar

import numpy as np

from jaxltl.errors import UsageError, match_name
from jaxltl.ltlf.compiler import compile_formula
from jaxltl.ltlf.dfa import Dfa
from jaxltl.ltlf.flloat_numbering import build_flloat_automaton, get_breadth_first_ids
from jaxltl.ltlf.parser import parse
from jaxltl.ltlf.reference_numbering import build_reference_automaton

_NAMED_MODES = ("canonical", "reference", "flloat")
NUMBERING_MODES = (*_NAMED_MODES, "permutation")

Permutations = Mapping[str, Sequence[int]]

_ENVIRONMENT_VARIABLE = "PLTLF_MONITOR_STATE_NUMBERING"
_DEFAULT_MODE = os.environ.get(_ENVIRONMENT_VARIABLE, "").strip() or "canonical"
_active_numbering: ContextVar[str | Permutations | None] = ContextVar("monitor_state_numbering", default=None)


def monitor_state_numbering() -> str:
    """Get the current state numbering mode.

    Returns:
        "canonical", "reference", "flloat" or "permutation": the mode of the innermost `use_monitor_state_numbering`
        block, or else `PLTLF_MONITOR_STATE_NUMBERING` at import, or else "canonical".
    """
    numbering = _active_numbering.get()
    if numbering is None:
        return match_name(f"{_ENVIRONMENT_VARIABLE} value", _DEFAULT_MODE, _NAMED_MODES)
    return numbering if isinstance(numbering, str) else "permutation"


@contextlib.contextmanager
def use_monitor_state_numbering(numbering: str | Permutations) -> Iterator[None]:
    """Set the state numbering of the monitors that are built inside a `with` block. They keep their ids afterwards.

    Args:
        numbering: "canonical", "reference" (the reference implementation's canonical ids), "flloat", or a mapping from
            each formula to the id of each of its canonical states.

    Returns:
        A context manager that restores the previous mode on exit.
    """
    if isinstance(numbering, Mapping):
        token = _active_numbering.set(dict(numbering))
    elif isinstance(numbering, str) and numbering.lower() != "permutation":
        token = _active_numbering.set(match_name("state numbering", numbering, _NAMED_MODES))
    else:
        raise UsageError(
            f"numbering is {numbering!r}; expected 'canonical', 'reference', 'flloat' or one permutation per formula, "
            "as in {'a U b': [0, 2, 1]}"
        )
    try:
        yield
    finally:
        _active_numbering.reset(token)


def build_numbered_automaton(text: str) -> Dfa:
    """Compile the formula `text` under the current state numbering mode."""
    numbering = _active_numbering.get()
    if isinstance(numbering, Mapping):
        return _build_permuted_automaton(text, numbering)
    match monitor_state_numbering():
        case "flloat":
            return build_flloat_automaton(text)
        case "reference":
            return build_reference_automaton(text)
    return compile_formula(parse(text))


def _build_permuted_automaton(text: str, permutations: Permutations) -> Dfa:
    permutation_by_tree = {parse(formula): ids for formula, ids in permutations.items()}
    permutation = permutation_by_tree.get(parse(text))
    if permutation is None:
        raise UsageError(f"numbering has no permutation for {text!r}, only for {list(permutations)}; add one")
    dfa = build_flloat_automaton(text)
    return apply_permutation(dfa.permute_states(np.argsort(get_breadth_first_ids(dfa))), permutation, text)


def apply_permutation(dfa: Dfa, permutation: Sequence[int], text: str) -> Dfa:
    """Give state `i` of `dfa`, flloat's automaton for `text`, the id `permutation[i]`, or raise `UsageError`."""
    ids = np.asarray(permutation)
    if ids.dtype.kind not in "iu" or not np.array_equal(np.sort(ids, axis=None), np.arange(dfa.num_states)):
        raise UsageError(
            f"flloat's automaton for {text!r} has {dfa.num_states} states, "
            f"so its permutation must contain each of 0 to {dfa.num_states - 1} once, not {permutation!r}"
        )
    if ids[0] != 0:
        raise UsageError(f"the initial state keeps id 0, so the permutation for {text!r} cannot be {permutation!r}")
    return dfa.permute_states(ids)
