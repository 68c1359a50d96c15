"""flloat's state ids, which follow set iteration order and therefore depend on `PYTHONHASHSEED`.

Run as a module, it reads a JSON list of formulas and prints their permutations under that process's hash seed.
"""

import functools
import json
import os
import subprocess
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
from flloat.parser.ltlf import LTLfParser

from jaxltl.errors import UsageError
from jaxltl.ltlf.compiler import compile_formula
from jaxltl.ltlf.dfa import Dfa, agree_on_non_empty_traces, explore_encoded_states
from jaxltl.ltlf.flloat_automata import densify_automaton
from jaxltl.ltlf.limits import WorkBudget
from jaxltl.ltlf.parser import parse
from jaxltl.ltlf.timeout import CpuTimeout, limit_cpu_time

TIMEOUT_SECONDS = 20.0


def flloat_numbering_permutations(formulas: Iterable[str], hash_seed: int) -> dict[str, tuple[int, ...]]:
    """Compute flloat's state numbering of each formula under one hash seed, in a subprocess.

    Args:
        formulas: LTLf formulas.
        hash_seed: The value of `PYTHONHASHSEED`, from 0 to 2**32 - 1.

    Returns:
        For each formula, flloat's id of each canonical state, as `use_monitor_state_numbering` takes it.

    Raises:
        UsageError: An argument is invalid, or flloat cannot compile a formula correctly.
    """
    if isinstance(formulas, str):
        raise UsageError(f"formulas is a string; expected a list of formulas, so write [{formulas!r}]")
    if not isinstance(hash_seed, int | np.integer) or not 0 <= hash_seed < 2**32:
        raise UsageError(f"hash_seed is {hash_seed!r}; expected an integer from 0 to {2**32 - 1}")
    process = subprocess.run(
        [sys.executable, "-m", __name__],
        input=json.dumps(list(formulas)),
        env={**os.environ, "PYTHONHASHSEED": str(int(hash_seed))},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    response = json.loads(process.stdout)
    if "error" in response:
        raise UsageError(response["error"])
    return {formula: tuple(ids) for formula, ids in response["permutations"].items()}


def build_flloat_automaton(text: str) -> Dfa:
    """Compile `text` with flloat alone, keeping its ids. Raises `UsageError` if the DFA's language is wrong."""
    return compile_with_flloat(text)[1]


@functools.cache
def compile_with_flloat(text: str) -> tuple[Any, Dfa]:
    """Return flloat's symbolic automaton of `text`, and the result of `build_flloat_automaton`."""
    formula = parse(text)
    expected = compile_formula(formula)
    remedy = "so flloat's ids do not exist for it; use the canonical numbering"
    try:
        # flloat's parser is required, because the ids depend on the hashes of its syntax tree.
        with limit_cpu_time(TIMEOUT_SECONDS):
            automaton = LTLfParser()(text).to_automaton()
    except CpuTimeout:
        raise UsageError(f"flloat exceeds the time limit of {TIMEOUT_SECONDS:g} s on {text!r}, {remedy}") from None
    except Exception as error:  # flloat raises a bare Exception on some nested negations.
        raise UsageError(f"flloat fails on {text!r} ({type(error).__name__}), {remedy}") from error
    dfa = densify_automaton(automaton, expected.atoms)
    if not agree_on_non_empty_traces(dfa, expected):
        raise UsageError(f"flloat reads {text!r} differently; add parentheses, or use the canonical numbering")
    return automaton, dfa


def get_breadth_first_ids(dfa: Dfa) -> np.ndarray:
    """Return the id in `dfa` of each canonical state, shape [states]."""
    num_letters = dfa.transitions.shape[1]
    return explore_encoded_states(0, lambda states: dfa.transitions[states], dfa.num_states, num_letters, WorkBudget())[
        0
    ]


def _main() -> None:
    try:
        ids = {text: get_breadth_first_ids(build_flloat_automaton(text)).tolist() for text in json.load(sys.stdin)}
        print(json.dumps({"permutations": ids}))
    except UsageError as error:
        print(json.dumps({"error": str(error)}))


if __name__ == "__main__":
    _main()
