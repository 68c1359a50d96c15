"""Compile a syntax tree to its minimal DFA by composing flloat's DFAs of single operators.

The backward DFA of a formula reads the reversed trace. Each suffix determines the truth of every subformula, so nested
operators form a cascade product of small backward DFAs, and reversing that product gives the minimal forward DFA.
Top-level Boolean operators combine forward DFAs, so that independent subformulas are compiled separately. If a backward
DFA exceeds its state limit, as it does under a long chain of `X`, the operator is applied to forward DFAs instead.
The backward DFA of a bounded `F` or `G` is a counter.

A formula with past operators is separated into subformulas of one tense, each of which defines an auxiliary atom. A
past subformula is a function of the prefix, so its DFA runs in a product with the forward DFA. That of a future
subformula runs in a product with the reversed DFA.
"""

import functools

import numpy as np

from jaxltl.ltlf.dfa import (
    Dfa,
    canonicalize_dfa,
    compose_cascade,
    minimize_ignoring_empty_trace,
    reverse_dfa,
    substitute_atom,
)
from jaxltl.ltlf.flloat_automata import build_operator_automaton
from jaxltl.ltlf.formula import BOOLEAN_OPERATORS, Formula, apply_operator, make_atom
from jaxltl.ltlf.forward import apply_next, apply_temporal_operator
from jaxltl.ltlf.intervals import expand_intervals
from jaxltl.ltlf.limits import MAX_NESTING, MAX_STATES, LimitError, WorkBudget, check_atom_count
from jaxltl.ltlf.past import has_past_operator, mirror_past_operators, separate_tenses

# Above this state count, reversing a backward DFA costs more than the forward construction.
MAX_BACKWARD_STATES = 5000
# A counter is cheap to reverse, so each of its steps raises that limit by this many states.
_STATES_PER_COUNTER_STEP = 16

_COUNTERS = ("F[]", "G[]")
_DELAYS = ("X[]", "WX[]")


def compile_formula(formula: Formula) -> Dfa:
    """Return the minimal DFA that agrees with `formula` on non-empty traces, in canonical numbering."""
    atoms = formula.atoms()
    check_atom_count(len(atoms))
    dfa = _compile_template(formula.substitute({name: make_atom(f"{index:02}") for index, name in enumerate(atoms)}))
    return canonicalize_dfa(dfa._replace(atoms=atoms), WorkBudget())


@functools.lru_cache(maxsize=16)
def _compile_template(formula: Formula) -> Dfa:
    """Compile a formula with placeholder atoms. Formulas that differ only in atom names share a cache entry."""
    budget = WorkBudget()
    build_dfa = _build_mixed_tense_dfa if has_past_operator(formula) else _build_future_dfa
    return minimize_ignoring_empty_trace(build_dfa(formula, budget), budget)


def _build_future_dfa(formula: Formula, budget: WorkBudget) -> Dfa:
    formula = expand_intervals(formula)
    counter_steps = sum(_get_step_count(node) for node in formula.iterate_subformulas() if node.operator in _COUNTERS)
    compiler = _Compiler(min(MAX_BACKWARD_STATES + _STATES_PER_COUNTER_STEP * counter_steps, MAX_STATES), budget)
    return compiler.get_forward_dfa(formula)


def _build_mixed_tense_dfa(formula: Formula, budget: WorkBudget) -> Dfa:
    """Return the forward DFA of a formula that is evaluated on the first step and may have past operators."""
    formula = _distribute_operator(formula)
    if formula.operator in BOOLEAN_OPERATORS and has_past_operator(formula):
        operands = [_build_mixed_tense_dfa(operand, budget) for operand in formula.operands]
        return compose_cascade(operands, _build_reversed_operator(formula.operator, len(operands)), budget)
    future_formula, definitions = separate_tenses(formula)
    dfa, compiler = _build_future_dfa(future_formula, budget), _Compiler(MAX_STATES, budget)
    for name, subformula in reversed(definitions.items()):
        # The forward DFA of a past formula is the backward DFA of its mirror image.
        definition = compiler.get_backward_dfa(expand_intervals(mirror_past_operators(subformula)))
        budget.add_cost(0)  # Raises if the budget, rather than the state limit, stopped that construction.
        if definition is None:
            raise LimitError(f"a past operator needs an automaton that exceeds the limit of {MAX_STATES:,} states")
        if has_past_operator(subformula):
            dfa = substitute_atom(dfa, name, definition, budget)
        else:
            dfa = reverse_dfa(substitute_atom(reverse_dfa(dfa, budget), name, definition, budget), budget)
    return dfa


@functools.cache
def _build_reversed_operator(operator: str, arity: int) -> Dfa:
    """Return the backward DFA of `operator`, whose letters are the truth values of its operands.

    A Boolean operator depends only on the latest letter, so its DFA is valid in both directions.
    """
    return reverse_dfa(build_operator_automaton(operator, arity), WorkBudget())


def _get_step_count(formula: Formula) -> int:
    return formula.bounds[1] or 0


def _build_reversed_counter(operator: str, steps: int) -> Dfa:
    """Return the backward DFA of `F[0:steps]` or `G[0:steps]`.

    State s > 0 means that the operand was last true (for F) or false (for G) s - 1 steps ago; state 0 that it was not
    within `steps` steps.
    """
    states = np.arange(steps + 2, dtype=np.int32)
    transitions = np.column_stack([np.where(states > 0, (states + 1) % len(states), 0), np.ones_like(states)])
    if operator == "F[]":
        return Dfa(("p",), transitions, states > 0)
    return Dfa(("p",), transitions[:, ::-1], states == 0)


def _distribute_operator(formula: Formula) -> Formula:
    """Rewrite G(p & q) as G p & G q, and F(p | q) as F p | F q, so that the operands compile separately."""
    connective = {"G": "&", "F": "|"}.get(formula.operator)
    if connective is None or formula.operands[0].operator != connective:
        return formula
    return apply_operator(
        connective, *(apply_operator(formula.operator, operand) for operand in formula.operands[0].operands)
    )


class _Compiler:
    """Builds and memoizes the DFAs of subformulas. Their acceptance of the empty trace is unspecified."""

    def __init__(self, max_backward_states: int, budget: WorkBudget) -> None:
        self._max_backward_states = max_backward_states
        self.budget = budget
        self._forward_cache: dict[Formula, Dfa] = {}
        self._backward_cache: dict[Formula, Dfa | None] = {}

    def get_forward_dfa(self, formula: Formula) -> Dfa:
        """Return the forward DFA of `formula`, building it on first use."""
        if formula not in self._forward_cache:
            self._forward_cache[formula] = self._build_forward_dfa(formula)
        return self._forward_cache[formula]

    def _build_forward_dfa(self, formula: Formula) -> Dfa:
        formula = _distribute_operator(formula)
        if formula.operator in BOOLEAN_OPERATORS:
            operands = list(map(self.get_forward_dfa, formula.operands))
            return compose_cascade(operands, _build_reversed_operator(formula.operator, len(operands)), self.budget)
        if formula.operator in _DELAYS:
            operand = self.get_forward_dfa(formula.operands[0])
            return apply_next(operand, formula.operator == "WX[]", _get_step_count(formula), self.budget)
        if formula.operator not in ("X", "WX") and (backward := self.get_backward_dfa(formula)) is not None:
            return reverse_dfa(backward, self.budget)
        if formula.operator in _COUNTERS:
            return self._unroll_bounded_operator(formula, self.get_forward_dfa(formula.operands[0]))
        return apply_temporal_operator(formula.operator, list(map(self.get_forward_dfa, formula.operands)), self.budget)

    def _unroll_bounded_operator(self, formula: Formula, operand: Dfa) -> Dfa:
        """Build F[0:n] p as p | X F[0:n-1] p, and G[0:n] p as p & WX G[0:n-1] p."""
        weak = formula.operator == "G[]"
        connective_dfa, dfa = _build_reversed_operator("&" if weak else "|", 2), operand
        for _ in range(_get_step_count(formula)):
            dfa = compose_cascade([operand, apply_next(dfa, weak, 1, self.budget)], connective_dfa, self.budget)
        return dfa

    def _build_backward_dfa(self, formula: Formula, operands: list[Dfa]) -> Dfa | None:
        steps = _get_step_count(formula)
        if formula.operator in _COUNTERS:
            stages = [_build_reversed_counter(formula.operator, steps)]
        elif formula.operator not in _DELAYS:
            stages = [_build_reversed_operator(formula.operator, len(operands))]
        elif steps <= MAX_NESTING:
            stages = [_build_reversed_operator(formula.operator.removesuffix("[]"), 1)] * steps
        else:
            # One cascade for each step would exhaust the budget, whereas the forward construction is linear.
            return None
        try:
            for stage in stages:
                operands = [compose_cascade(operands, stage, self.budget, self._max_backward_states)]
        except LimitError:
            return None
        return operands[0]

    def get_backward_dfa(self, formula: Formula) -> Dfa | None:
        """Return the backward DFA of `formula`, or None if it exceeds a limit."""
        if formula.operator == "atom":
            return Dfa((formula.name,), np.array([[0, 1], [0, 1]], np.int32), np.array([False, True]))
        if formula not in self._backward_cache:
            self._backward_cache[formula] = None
            operands = [dfa for dfa in map(self.get_backward_dfa, formula.operands) if dfa is not None]
            if len(operands) == len(formula.operands):
                self._backward_cache[formula] = self._build_backward_dfa(formula, operands)
        return self._backward_cache[formula]
