"""Deterministic automata in the HOA format, read as automata on finite traces.

A trace is accepted if the acceptance sets of its last state satisfy the acceptance condition, with `Inf(i)` true for
those sets and `Fin(i)` for the others. If edges have acceptance sets, those of the last edge count instead.
"""

import functools
import hashlib
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from jaxltl.errors import UsageError
from jaxltl.ltlf.dfa import Dfa, canonicalize_dfa, minimize_dfa, minimize_ignoring_empty_trace
from jaxltl.ltlf.hoa_syntax import HoaTokens
from jaxltl.ltlf.limits import MAX_STATES, WorkBudget, check_atom_count, check_automaton_size

_DETERMINIZE_HINT = "only deterministic automata are supported; determinize it, as with 'autfilt -D -S'"
_MAX_ACCEPTANCE_SETS = 64


class HoaAutomaton(NamedTuple):
    """A minimal DFA in canonical numbering, and display text that differs whenever its language does."""

    dfa: Dfa
    description: str


class _Edge(NamedTuple):
    source: int
    target: int
    marks: frozenset[int]


@functools.lru_cache(maxsize=4)
def compile_hoa(text: str) -> HoaAutomaton:
    """Compile the HOA automaton `text`. Raises `UsageError` if it is malformed, nondeterministic or too large."""
    budget = WorkBudget()
    reader = _HoaReader(text, budget)
    dfa = minimize_dfa(reader.read_dfa(), budget)
    dfa = canonicalize_dfa(minimize_ignoring_empty_trace(dfa, budget), budget)
    digest = hashlib.sha256(repr(dfa.atoms).encode() + dfa.transitions.tobytes() + dfa.accepting.tobytes())
    name = f" ({' '.join(reader.name.split())[:200]})" if reader.name else ""
    return HoaAutomaton(dfa, f"HOA automaton {digest.hexdigest()[:8]}{name}")


class _HoaReader:
    """Reads one automaton. A label is a bitmask of letters, whose bit i is the atomic proposition i."""

    def __init__(self, text: str, budget: WorkBudget) -> None:
        self._tokens, self._budget = HoaTokens(text), budget
        self.name = ""
        self._has_tool = False
        self._atoms: tuple[str, ...] = ()
        self._start: int | None = None
        self._state_limit = MAX_STATES
        self._set_count = 0
        # Header items come in any order, so expressions are evaluated later, from these token indices.
        self._acceptance_index: int | None = None
        self._alias_indices: dict[str, int] = {}
        self._labels: dict[str, int] = {}
        self._state_marks: dict[int, frozenset[int]] = {}
        self._edges: list[_Edge] = []
        self._edge_indices: dict[_Edge, int] = {}
        self._edge_rows: dict[int, np.ndarray] = {}

    @property
    def _letter_count(self) -> int:
        return 1 << len(self._atoms)

    def read_dfa(self) -> Dfa:
        """Return the reachable part of the automaton, completed with a rejecting sink."""
        tokens = self._tokens
        self._read_header()
        self._budget.add_cost((len(tokens.tokens) // 32 + 2 * tokens.tokens.count("[")) * self._letter_count)
        body_index = tokens.index
        for bit in range(len(self._atoms)):
            is_true = (np.arange(self._letter_count) >> bit & 1).astype(bool)
            self._labels[str(bit)] = int.from_bytes(np.packbits(is_true, bitorder="little").tobytes(), "little")
        for alias, tokens.index in self._alias_indices.items():
            self._labels[alias] = self._read_label_expression()
            self._require_item_end()
        tokens.index = body_index
        while tokens.accept("State:"):
            self._read_state()
        if not tokens.accept("--END--"):
            raise tokens.make_unexpected_error("an edge, 'State:' or '--END--'")
        if tokens.lookahead:
            raise tokens.make_unexpected_error("nothing after '--END--', because a goal is one automaton")
        return self._build_dfa()

    def _is_item_end(self) -> bool:
        return self._tokens.lookahead in ("", "--BODY--") or self._tokens.lookahead.endswith(":")

    def _require_item_end(self) -> None:
        if not self._is_item_end():
            raise self._tokens.make_unexpected_error("a header item or '--BODY--'")

    def _skip_item(self) -> int:
        """Advance to the next header item, and return the token index before doing so."""
        index = self._tokens.index
        while not self._is_item_end():
            self._tokens.consume()
        return index

    def _read_header(self) -> None:
        tokens = self._tokens
        tokens.expect("HOA:")
        if not (tokens.accept("v1") or tokens.accept("v1.1")):
            raise tokens.make_unexpected_error("the format version 'v1'")
        while tokens.lookahead.endswith(":"):
            if tokens.accept("States:"):
                self._state_limit = tokens.read_integer("a state count", MAX_STATES + 1)
            elif tokens.accept("Start:"):
                if self._start is not None:
                    raise tokens.make_error(f"there are several initial states; {_DETERMINIZE_HINT}")
                self._start = self._read_target()
            elif tokens.accept("AP:"):
                self._read_atoms()
            elif tokens.accept("Alias:"):
                alias = tokens.consume()
                self._alias_indices[alias] = self._skip_item()
            elif tokens.accept("Acceptance:"):
                self._set_count = tokens.read_integer("a count of acceptance sets", _MAX_ACCEPTANCE_SETS + 1)
                self._acceptance_index = self._skip_item()
            elif tokens.accept("name:"):
                self.name = tokens.read_string()
            elif tokens.lookahead[0].isupper():
                # The format reserves capitalized names for items that change the semantics.
                raise tokens.make_unexpected_error("'States:', 'Start:', 'AP:', 'Alias:', 'Acceptance:' or '--BODY--'")
            else:
                self._has_tool |= tokens.consume() == "tool:"
                self._skip_item()
        tokens.expect("--BODY--")

    def _read_atoms(self) -> None:
        atom_count = self._tokens.read_integer("a count of atomic propositions")
        check_atom_count(atom_count)
        self._atoms = tuple(self._tokens.read_string() for _ in range(atom_count))
        if len(set(self._atoms)) < atom_count:
            raise self._tokens.make_error(f"'AP:' has duplicate names: {self._atoms}")

    def _read_target(self) -> int:
        state = self._tokens.read_integer("a state number", self._state_limit)
        if self._tokens.lookahead == "&":
            raise self._tokens.make_error(f"the automaton is alternating; {_DETERMINIZE_HINT}")
        return state

    def _read_label_expression(self) -> int:
        def read_leaf() -> int:
            if self._tokens.lookahead not in self._labels:
                raise self._tokens.make_unexpected_error(f"a defined alias or an AP number below {len(self._atoms)}")
            return self._labels[self._tokens.consume()]

        return self._tokens.read_expression(read_leaf, (1 << self._letter_count) - 1)

    def _read_label(self) -> np.ndarray | None:
        """Read an optional label, and return its letters."""
        if not self._tokens.accept("["):
            return None
        bitmask = self._read_label_expression().to_bytes(self._letter_count // 8 + 1, "little")
        self._tokens.expect("]")
        return np.flatnonzero(np.unpackbits(np.frombuffer(bitmask, np.uint8), bitorder="little"))

    def _read_marks(self) -> frozenset[int]:
        marks = set()
        if self._tokens.accept("{"):
            while not self._tokens.accept("}"):
                marks.add(self._tokens.read_integer("an acceptance set", self._set_count))
        return frozenset(marks)

    def _read_state(self) -> None:
        tokens = self._tokens
        state_letters, state = self._read_label(), tokens.read_integer("a state number", self._state_limit)
        if state in self._edge_rows:
            raise tokens.make_error(f"state {state} is defined twice")
        if tokens.lookahead.startswith('"'):
            tokens.consume()
        self._state_marks[state] = self._read_marks()
        check_automaton_size(len(self._edge_rows) + 1, self._letter_count)
        row = self._edge_rows[state] = np.full(self._letter_count, -1, np.int32)
        implicit_count = 0
        while tokens.lookahead == "[" or tokens.lookahead.isdecimal():
            letters = self._read_label() if state_letters is None else state_letters
            if state_letters is not None:
                self._budget.add_cost(2 * len(state_letters))
            if letters is None:
                letters, implicit_count = np.array([implicit_count % self._letter_count]), implicit_count + 1
            edge = _Edge(state, self._read_target(), self._read_marks())
            index, previous_indices = self._edge_indices.setdefault(edge, len(self._edges)), row[letters]
            if index == len(self._edges):
                self._edges.append(edge)
            if ((previous_indices >= 0) & (previous_indices != index)).any():
                tokens.index -= 1
                raise tokens.make_error(f"state {state} has edges whose labels overlap; {_DETERMINIZE_HINT}")
            row[letters] = index
        if implicit_count not in (0, self._letter_count):
            raise tokens.make_error(
                f"state {state} has {implicit_count} edges without labels; expected {self._letter_count}, one for "
                "each letter"
            )

    def _evaluate_acceptance(self, mark_sets: list[frozenset[int]]) -> np.ndarray:
        """Return whether each of `mark_sets` satisfies the acceptance condition."""
        tokens, universe = self._tokens, (1 << len(mark_sets)) - 1
        if self._acceptance_index is None:
            raise UsageError("the HOA automaton has no 'Acceptance:' item; add one, such as 'Acceptance: 1 Inf(0)'")

        @functools.cache
        def find_members(mark: int) -> int:
            return int("0" + "".join("01"[mark in marks] for marks in reversed(mark_sets)), 2)

        def read_leaf() -> int:
            if tokens.lookahead not in ("Inf", "Fin"):
                raise tokens.make_unexpected_error("'Inf' or 'Fin'")
            is_finite = tokens.consume() == "Fin"
            tokens.expect("(")
            is_complemented = tokens.accept("!")
            members = find_members(tokens.read_integer("an acceptance set", self._set_count))
            tokens.expect(")")
            return members ^ universe if is_finite != is_complemented else members

        tokens.index = self._acceptance_index
        accepted = tokens.read_expression(read_leaf, universe)
        self._require_item_end()
        return np.array([accepted >> index & 1 for index in range(len(mark_sets))], bool)

    def _find_checked_states(self, state_count: int) -> np.ndarray:
        """Return a mask, shape [state_count], of the states whose incoming edges `_check_transient_edges` checks.

        Spot's ltlf2dfa writes Büchi acceptance and no `tool:` item, and means the last edge. Such an automaton is
        checked only at its sinks, where that reading would merely demand one more step.
        """
        condition = self._tokens.tokens[self._acceptance_index :][:4]
        if self._has_tool or self._set_count != 1 or condition != ["Inf", "(", "0", ")"]:
            return np.ones(state_count, bool)
        is_sink = np.zeros(state_count, bool)
        for state, row in self._edge_rows.items():
            is_sink[state] = all(index >= 0 and self._edges[index].target == state for index in np.unique(row))
        return is_sink

    def _build_dfa(self) -> Dfa:
        if self._start is None or self._start >= self._state_limit:
            raise UsageError("the HOA automaton has no valid initial state; add an item such as 'Start: 0'")
        sources = np.array([edge.source for edge in self._edges], np.int32)
        targets = np.array([edge.target for edge in self._edges], np.int32)
        sink = 1 + max([self._start, *self._edge_rows, *targets.tolist()])
        check_automaton_size(sink, self._letter_count)
        if any(edge.marks for edge in self._edges):
            verdicts = self._evaluate_acceptance([edge.marks | self._state_marks[edge.source] for edge in self._edges])
            _check_transient_edges(sources, targets, verdicts, self._find_checked_states(sink))
        else:
            verdicts = self._evaluate_acceptance([self._state_marks.get(state, frozenset()) for state in range(sink)])
            verdicts = verdicts[targets]
        # State 2s + 1 is s after an accepting edge, and 2s is s otherwise. The edge index -1 selects the sink.
        successors = np.concatenate([2 * targets + verdicts, np.array([2 * sink], np.int32)])
        transitions = np.full((sink + 1, self._letter_count), 2 * sink, np.int32)
        for state, row in self._edge_rows.items():
            transitions[state] = successors[row]
        dfa = Dfa(self._atoms, transitions.repeat(2, axis=0), np.tile([False, True], sink + 1))
        return canonicalize_dfa(dfa, self._budget, start=2 * self._start)


def _check_transient_edges(
    sources: np.ndarray, targets: np.ndarray, verdicts: np.ndarray, is_checked: np.ndarray
) -> None:
    """Refuse an edge on no cycle whose verdict is the opposite of that of every edge of its target.

    The acceptance sets of such an edge are arbitrary in an automaton on infinite words, but decide a finite trace.

    Args:
        sources: The source state of each edge, shape [edges].
        targets: The target state of each edge, shape [edges].
        verdicts: Whether each edge satisfies the acceptance condition, shape [edges].
        is_checked: Whether to check the edges into each state, shape [states].
    """
    state_count = len(is_checked)
    graph = csr_array((np.ones(len(sources)), (sources, targets)), shape=(state_count, state_count))
    components = connected_components(graph, connection="strong")[1]
    has_verdict = np.zeros((state_count, 2), bool)
    has_verdict[sources, verdicts.astype(int)] = True
    is_opposite = has_verdict[targets, 1 - verdicts] & ~has_verdict[targets, verdicts.astype(int)]
    for index in np.flatnonzero(is_opposite & is_checked[targets] & (components[sources] != components[targets])):
        raise UsageError(
            f"the HOA automaton is ambiguous on a finite trace that ends with the edge {sources[index]} -> "
            f"{targets[index]}: that edge is {'accepting' if verdicts[index] else 'rejecting'}, but the edges of "
            f"state {targets[index]} are not; put the acceptance sets on the states in which a trace may end"
        )
