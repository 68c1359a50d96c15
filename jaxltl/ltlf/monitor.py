"""Monitors: a formula's DFA as arrays that JAX can index."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from jaxltl.errors import UsageError, format_suggestion, match_name
from jaxltl.ltlf.dfa import Dfa, agree_on_non_empty_traces, find_decided_states
from jaxltl.ltlf.fingerprint import from_fingerprint, to_fingerprint
from jaxltl.ltlf.flloat_automata import densify_automaton
from jaxltl.ltlf.hoa import compile_hoa
from jaxltl.ltlf.hoa_syntax import is_hoa
from jaxltl.ltlf.limits import LimitError
from jaxltl.ltlf.numbering import NUMBERING_MODES, build_numbered_automaton, monitor_state_numbering
from jaxltl.ltlf.prism import check_unambiguous
from jaxltl.ltlf.specification import GoalSource, parse_specification

TrueProps = Iterable[str] | Mapping[str, Any]
"""One step of a trace: the names of the true atoms, or a mapping from names to truth values."""


@struct.dataclass
class Monitor:
    """The minimal complete DFA that agrees with an LTLf formula on every non-empty trace.

    The initial state is 0. `letter` and `step` work under `jit` and `vmap`; the other methods run on the host.

    Attributes:
        transitions: Next states, int32 of shape [states, 2**len(atoms)].
        accepting: Whether a trace that ends in the state satisfies the formula, shape [states].
        decided: Whether no continuation can change the state's acceptance, shape [states].
        formula: The formula's text.
        atoms: Sorted atom names. The first is the lowest bit of a letter.
        state_numbering: "canonical", "reference", "flloat" or "permutation".
    """

    transitions: np.ndarray
    accepting: np.ndarray
    decided: np.ndarray
    formula: str = struct.field(pytree_node=False)
    atoms: tuple[str, ...] = struct.field(pytree_node=False)
    state_numbering: str = struct.field(pytree_node=False)

    @classmethod
    def from_formula(cls, formula: GoalSource) -> Monitor:
        """Compile a formula under the current state numbering, without initializing a JAX backend.

        Args:
            formula: LTLf text such as `F (key & F door) & G !lava`, a PRISM property, a Declare model, an HOA
                automaton, or the path of a file with one of them. A threshold is dropped, and an upper bound negates
                the formula, as it does in a `Goal`. An HOA automaton always gets the canonical numbering.

        Returns:
            The formula's monitor.

        Raises:
            UsageError: The formula is malformed or ambiguous, or exceeds a size limit.
        """
        formula = parse_specification(formula).goal_formula
        try:
            if is_hoa(formula):
                return cls._from_dfa(*compile_hoa(formula), "canonical")
            dfa = build_numbered_automaton(formula)
            check_unambiguous(formula)
        except LimitError as error:
            excerpt = formula if len(formula) <= 80 else formula[:77] + "..."
            raise LimitError(
                f"cannot compile {excerpt!r}: {error}; simplify it, or have the environment merge atoms"
            ) from None
        return cls._from_dfa(dfa, formula, monitor_state_numbering())

    @classmethod
    def from_flloat(cls, dfa: Any, formula: str = "", atoms: Iterable[str] = ()) -> Monitor:
        """Convert a DFA that flloat built, from LTLf or LDLf.

        Args:
            dfa: A complete flloat automaton.
            formula: Text for display only.
            atoms: Atoms to include in addition to those in the guards of `dfa`.

        Returns:
            A monitor with the states of `dfa`: the initial state first, and the others in flloat's order.
        """
        return cls._from_dfa(densify_automaton(dfa, atoms), formula, "flloat")

    @classmethod
    def from_fingerprint(cls, fingerprint: Mapping[str, Any], formula: str = "") -> Monitor:
        """Deserialize a monitor.

        Args:
            fingerprint: The result of `numbering_fingerprint`, here or in the reference implementation.
            formula: Text for display only.

        Returns:
            A monitor with the recorded transitions and state ids.
        """
        return cls._from_dfa(from_fingerprint(fingerprint), formula, "permutation")

    @classmethod
    def _from_dfa(cls, dfa: Dfa, formula: str, state_numbering: str) -> Monitor:
        # The arrays may be shared with a cache.
        dfa.transitions.flags.writeable = dfa.accepting.flags.writeable = False
        return cls(dfa.transitions, dfa.accepting, find_decided_states(dfa), formula, dfa.atoms, state_numbering)

    @property
    def num_states(self) -> int:
        """The number of states, including any rejecting sink."""
        return self.accepting.shape[-1]

    @property
    def state_ids(self) -> tuple[int, ...]:
        """The ids 0 to `num_states - 1`."""
        return tuple(range(self.num_states))

    def letter(self, valuation: Mapping[str, ArrayLike]) -> Array:
        """Encode an atom valuation as a letter.

        Args:
            valuation: Truth values of a common shape [...], by atom name. Names not in `atoms` are ignored.

        Returns:
            int32 letters of shape [...]. Bit i is the value of `atoms[i]`.
        """
        for name in self.atoms:
            if name not in valuation:
                hint = format_suggestion(name, valuation) if valuation else "the valuation is empty"
                raise UsageError(f"{self.formula!r} uses atom {name!r}, which has no value in valuation; {hint}")
        if not self.atoms:
            return jnp.zeros(jnp.shape(next(iter(valuation.values()), 0)), jnp.int32)
        bits = [jnp.asarray(valuation[name], bool).astype(jnp.int32) << bit for bit, name in enumerate(self.atoms)]
        return sum(bits[1:], bits[0])

    def step(self, state: ArrayLike, letter: ArrayLike) -> Array:
        """Apply the transition function.

        Args:
            state: State ids, shape [...].
            letter: Letters, broadcastable with `state`.

        Returns:
            The next state ids, in the broadcast shape.
        """
        return jnp.asarray(self.transitions)[state, letter]

    def initial_state_id(self) -> int:
        """Return the id of the initial state, which is 0 in every numbering."""
        return 0

    def successor_state_id(self, state_id: int, true_props: TrueProps) -> int:
        """Apply the transition function on the host.

        Args:
            state_id: The current state.
            true_props: The names of the true atoms, or truth values by name. Names not in `atoms` are ignored.

        Returns:
            The next state id.
        """
        if isinstance(true_props, str):
            raise UsageError(
                f"true_props is the string {true_props!r}, but a step is a set of atoms; write {{{true_props!r}}}"
            )
        values = true_props if isinstance(true_props, Mapping) else dict.fromkeys(true_props, True)
        letter = sum(1 << bit for bit, name in enumerate(self.atoms) if values.get(name, False))
        return int(self.transitions[self._validate_state_id(state_id), letter])

    def is_accepting_state_id(self, state_id: int) -> bool:
        """Look up a state's acceptance on the host.

        Args:
            state_id: An id from 0 to `num_states - 1`.

        Returns:
            Whether a trace that ends in this state satisfies the formula.
        """
        return bool(self.accepting[self._validate_state_id(state_id)])

    def describe_state(self, state_id: int) -> str:
        """Return a phrase for display that says whether state `state_id` is accepting and whether it is decided."""
        if self.decided[self._validate_state_id(state_id)]:
            return "holds for good" if self.accepting[state_id] else "can no longer hold"
        return "holds so far" if self.accepting[state_id] else "does not hold yet"

    def accepts(self, trace: Iterable[TrueProps]) -> bool:
        """Run the monitor over a trace on the host.

        Args:
            trace: For each step, the names of the true atoms, or truth values by name.

        Returns:
            Whether `trace` satisfies the formula. For the empty trace, it is the acceptance flag of the initial state.
        """
        return self.is_accepting_state_id(functools.reduce(self.successor_state_id, trace, 0))

    def numbering_fingerprint(self) -> dict[str, Any]:
        """Serialize the DFA with its state ids.

        Returns:
            JSON-compatible data with the keys "atoms", "initial", "accepting" and "transitions".
        """
        return to_fingerprint(self._to_dfa())

    def renumbered_as(self, fingerprint: Mapping[str, Any], state_numbering: str) -> Monitor:
        """Restore a recorded state numbering.

        Args:
            fingerprint: The `numbering_fingerprint` of an equivalent monitor, here or in the reference implementation.
            state_numbering: The mode to report: "canonical", "reference", "flloat" or "permutation".

        Returns:
            This formula's monitor with the recorded states and ids.

        Raises:
            UsageError: `fingerprint` is malformed, or has other atoms or another language.
        """
        recorded_dfa = from_fingerprint(fingerprint, self.atoms)
        if recorded_dfa.atoms != self.atoms:
            raise UsageError(
                f"{self.formula!r} has atoms {self.atoms}, but the recorded monitor has {recorded_dfa.atoms}"
            )
        if not agree_on_non_empty_traces(recorded_dfa, self._to_dfa()):
            raise UsageError(f"{self.formula!r} and the recorded monitor accept different traces; use the same goal")
        return self._from_dfa(
            recorded_dfa, self.formula, match_name("state numbering", state_numbering, NUMBERING_MODES)
        )

    def _to_dfa(self) -> Dfa:
        return Dfa(self.atoms, np.asarray(self.transitions), np.asarray(self.accepting))

    def _validate_state_id(self, state_id: int) -> int:
        if not 0 <= state_id < self.num_states:
            raise UsageError(f"state_id is {state_id}; {self.formula!r} has state ids 0 to {self.num_states - 1}")
        return state_id
