"""Deterministic finite automata (DFAs) as dense NumPy tables: exploration, minimization, products and reversal."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from jaxltl.ltlf.limits import MAX_STATES, WorkBudget, check_automaton_size

# States are expanded in batches of about this many table entries, which bounds the temporary arrays.
_BATCH_ENTRIES = 1 << 18
# Above this many possible state codes, ids are stored in a dictionary instead of an array.
_MAX_DENSE_CODES = 1 << 24
# The cost of Hopcroft's algorithm for each transition, in the units of `WorkBudget`.
_HOPCROFT_COST = 100


class Dfa(NamedTuple):
    """A complete DFA whose initial state is 0.

    Attributes:
        atoms: Atom names. Bit i of a letter is the truth value of `atoms[i]`.
        transitions: Next states, shape [states, 2**len(atoms)].
        accepting: Acceptance flags, shape [states].
    """

    atoms: tuple[str, ...]
    transitions: np.ndarray
    accepting: np.ndarray

    @property
    def num_states(self) -> int:
        return len(self.accepting)

    def project_letters(self, atoms: Sequence[str]) -> np.ndarray:
        """Map each letter over `atoms`, a superset of `self.atoms`, to a letter of this DFA: [2**len(atoms)]."""
        letters = np.zeros(1, np.intp)
        for name in atoms:
            bit = 1 << self.atoms.index(name) if name in self.atoms else 0
            letters = np.concatenate([letters, letters + bit])
        return letters

    def permute_states(self, new_ids: np.ndarray) -> Dfa:
        """Return this DFA with state s renumbered as `new_ids[s]`. `new_ids` has shape [states]."""
        old_ids = np.argsort(new_ids)
        return Dfa(self.atoms, new_ids.astype(np.int32)[self.transitions[old_ids]], self.accepting[old_ids])


def merge_atoms(components: Sequence[Dfa]) -> tuple[str, ...]:
    """Return the sorted union of the atoms of `components`."""
    return tuple(sorted({name for component in components for name in component.atoms}))


def group_equal_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Group the equal rows of `rows`, shape [rows, columns], in order of first appearance.

    Returns:
        The index of each group's first row, shape [groups], and the group of each row, shape [rows].
    """
    rows = np.ascontiguousarray(rows)
    groups: dict[bytes, int] = {}
    keys = rows.view(f"V{rows[0].nbytes}").ravel().tolist()
    group_of_row = np.array([groups.setdefault(key, len(groups)) for key in keys], np.int32)
    return np.unique(group_of_row, return_index=True)[1], group_of_row


class _SparseIds:
    """A mapping from state codes to ids that is indexed like an array filled with -1."""

    def __init__(self) -> None:
        self._ids: dict[int, int] = {}

    def __getitem__(self, codes: np.ndarray) -> np.ndarray:
        unique, inverse = np.unique(codes, return_inverse=True)
        return np.array([self._ids.get(code, -1) for code in unique.tolist()], np.int32)[inverse]

    def __setitem__(self, codes: np.ndarray, ids: np.ndarray) -> None:
        self._ids.update(zip(codes.tolist(), ids.tolist(), strict=True))


def explore_encoded_states(
    start: int,
    get_successors: Callable[[np.ndarray], np.ndarray],
    num_codes: int,
    num_letters: int,
    budget: WorkBudget,
    max_states: int = MAX_STATES,
) -> tuple[np.ndarray, np.ndarray]:
    """Number the states reachable from `start` breadth-first, visiting successors in order of their lowest letter.

    Args:
        start: The integer code of the initial state.
        get_successors: Maps state codes of shape [batch] to codes of shape [batch, letters].
        num_codes: Exclusive upper bound of the codes.
        num_letters: The alphabet size.
        budget: Charged for every transition.
        max_states: The state count above which `LimitError` is raised.

    Returns:
        The code of each state, shape [states], and the transition table, shape [states, letters].
    """
    ids = np.full(num_codes, -1, np.int32) if num_codes <= _MAX_DENSE_CODES else _SparseIds()
    codes, blocks, expanded_count = np.array([start]), [], 0
    ids[codes] = np.zeros(1, np.int32)
    while expanded_count < len(codes):
        next_codes = get_successors(codes[expanded_count : expanded_count + max(1, _BATCH_ENTRIES // num_letters)])
        budget.add_cost(next_codes.size)
        block = ids[next_codes]
        if block.min() < 0:
            new_codes, first_indices = np.unique(next_codes[block < 0], return_index=True)
            new_codes = new_codes[np.argsort(first_indices)]
            ids[new_codes] = len(codes) + np.arange(len(new_codes))
            codes = np.concatenate([codes, new_codes])
            check_automaton_size(len(codes), num_letters, max_states)
            block = ids[next_codes]
        blocks.append(block)
        expanded_count += len(block)
    return codes, np.concatenate(blocks)


def explore_states[State: Hashable](
    start: State, get_successors: Callable[[State], tuple[list[State], np.ndarray]]
) -> tuple[list[State], np.ndarray]:
    """Number the states reachable from `start` breadth-first, for state spaces too large to encode as integers.

    Args:
        start: The initial state.
        get_successors: Returns the successors of a state, and indices into them of shape [letters].

    Returns:
        The states in id order, and the transition table, shape [states, letters].
    """
    ids, states, rows = {start: 0}, [start], []
    for state in states:
        successors, successor_of_letter = get_successors(state)
        for successor in successors:
            if successor not in ids:
                ids[successor] = len(states)
                states.append(successor)
        check_automaton_size(len(states), len(successor_of_letter))
        rows.append(np.array([ids[successor] for successor in successors], np.int32)[successor_of_letter])
    return states, np.stack(rows)


def canonicalize_dfa(dfa: Dfa, budget: WorkBudget, start: int = 0) -> Dfa:
    """Return the part of `dfa` that is reachable from `start`, numbered breadth-first over the sorted atoms."""
    atoms = tuple(sorted(dfa.atoms))
    letters = dfa.project_letters(atoms)
    old_ids, transitions = explore_encoded_states(
        start, lambda states: dfa.transitions[states].take(letters, axis=1), dfa.num_states, len(letters), budget
    )
    return Dfa(atoms, transitions, dfa.accepting[old_ids])


def minimize_dfa(dfa: Dfa, budget: WorkBudget) -> Dfa:
    """Merge the equivalent states of `dfa`.

    Moore's partition refinement is vectorised, but needs one round for each state of a counter. Once its rounds have
    cost as much as Hopcroft's algorithm would, that algorithm completes the partition.
    """
    representatives, classes = group_equal_rows(dfa.accepting[:, None])
    round_cost, total_cost = dfa.transitions.size // 4 + 30 * dfa.num_states, 0
    while len(representatives) < dfa.num_states:
        budget.add_cost(round_cost)
        total_cost += round_cost
        if total_cost > _HOPCROFT_COST * dfa.transitions.size:
            budget.add_cost(_HOPCROFT_COST * dfa.transitions.size)
            representatives, classes = group_equal_rows(_refine_with_hopcroft(dfa.transitions, classes)[:, None])
        compact_classes = classes.astype(np.min_scalar_type(len(representatives)))
        refined_representatives, refined_classes = group_equal_rows(
            np.column_stack([compact_classes, compact_classes[dfa.transitions]])
        )
        if len(refined_representatives) == len(representatives):
            return Dfa(dfa.atoms, classes[dfa.transitions[representatives]], dfa.accepting[representatives])
        representatives, classes = refined_representatives, refined_classes
    return dfa


def _refine_with_hopcroft(transitions: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return the coarsest refinement of `classes`, shape [states], that `transitions` preserves."""
    num_states, num_letters = transitions.shape
    in_degrees = np.bincount(transitions.ravel(), minlength=num_states)
    incoming = np.split(np.argsort(transitions, axis=None), np.cumsum(in_degrees)[:-1])
    block_of = classes.tolist()
    blocks: list[set[int]] = [set() for _ in range(max(block_of) + 1)]
    for state, block in enumerate(block_of):
        blocks[block].add(state)
    splitters = set(range(len(blocks)))
    while splitters:
        letters_into_splitter = defaultdict(list)
        for target in blocks[splitters.pop()]:
            for entry in incoming[target].tolist():
                letters_into_splitter[entry // num_letters].append(entry % num_letters)
        groups: dict[int, dict[frozenset[int], set[int]]] = defaultdict(lambda: defaultdict(set))
        for state, letters in letters_into_splitter.items():
            groups[block_of[state]][frozenset(letters)].add(state)
        for block, parts in groups.items():
            part_ids = [block]
            for part in parts.values():
                if len(part) < len(blocks[block]):
                    blocks[block] -= part
                    for state in part:
                        block_of[state] = len(blocks)
                    part_ids.append(len(blocks))
                    blocks.append(part)
            if block not in splitters:
                part_ids.remove(max(part_ids, key=lambda part_id: len(blocks[part_id])))
            splitters.update(part_ids)
    return np.array(block_of, np.int32)


def compose_cascade(
    components: Sequence[Dfa], output_dfa: Dfa, budget: WorkBudget, max_states: int = MAX_STATES
) -> Dfa:
    """Return the minimal cascade product: on each step, atom i of `output_dfa` is whether component i accepts."""
    atoms = merge_atoms(components)
    letters = [component.project_letters(atoms) for component in components]
    shape = (output_dfa.num_states, *(component.num_states for component in components))
    code_type = np.int32 if np.prod(shape) < 2**31 else np.int64

    def get_successors(codes: np.ndarray) -> np.ndarray:
        output_states, *component_states = np.unravel_index(codes, shape)
        output_letters = product_codes = np.zeros((len(codes), 1), code_type)
        for bit, (component, states) in enumerate(zip(components, component_states, strict=True)):
            next_states = component.transitions[states]
            output_letters = output_letters + (component.accepting[next_states].astype(np.int32) << bit).take(
                letters[bit], axis=1
            )
            product_codes = product_codes * component.num_states + next_states.take(letters[bit], axis=1)
        return (
            output_dfa.transitions[output_states[:, None], output_letters] * code_type(np.prod(shape[1:]))
            + product_codes
        )

    codes, transitions = explore_encoded_states(
        0, get_successors, int(np.prod(shape)), 1 << len(atoms), budget, max_states
    )
    return minimize_dfa(Dfa(atoms, transitions, output_dfa.accepting[np.unravel_index(codes, shape)[0]]), budget)


def substitute_atom(dfa: Dfa, name: str, definition: Dfa, budget: WorkBudget) -> Dfa:
    """Return the minimal DFA that runs `dfa` with its atom `name` true on the steps where `definition` accepts."""
    atoms = tuple(atom for atom in merge_atoms([dfa, definition]) if atom != name)
    letters, definition_letters = dfa.project_letters(atoms), definition.project_letters(atoms)
    letter_offsets = definition.accepting.astype(np.intp) << dfa.atoms.index(name)

    def get_successors(codes: np.ndarray) -> np.ndarray:
        states, definition_states = np.divmod(codes, definition.num_states)
        next_definition_states = definition.transitions[definition_states].take(definition_letters, axis=1)
        next_states = dfa.transitions[states[:, None], letters + letter_offsets[next_definition_states]]
        return next_states * definition.num_states + next_definition_states

    codes, transitions = explore_encoded_states(
        0, get_successors, dfa.num_states * definition.num_states, len(letters), budget
    )
    return minimize_dfa(Dfa(atoms, transitions, dfa.accepting[codes // definition.num_states]), budget)


def reverse_dfa(dfa: Dfa, budget: WorkBudget) -> Dfa:
    """Return the DFA of the reversed language. It is minimal if every state of `dfa` is reachable (Brzozowski).

    This is the subset construction: a new state is the set of old states from which the reversed input is accepted.
    A subset is identified by a hash, the sum of its members' random 64-bit weights. The hash is linear, so one sparse
    product hashes the successors under all letters. At `MAX_STATES`, the collision probability is 1e-11.
    """
    budget.add_cost(4 * dfa.transitions.size)
    columns, column_of_letter = group_equal_rows(dfa.transitions.T)
    targets = dfa.transitions.T[columns]
    weights = np.random.default_rng(0).integers(2**64, size=dfa.num_states, dtype=np.uint64)
    row_starts = np.arange(len(targets) + 1, dtype=np.int32) * dfa.num_states
    incoming_weights = csr_array((np.tile(weights, len(targets)), targets.flatten(), row_starts), shape=targets.shape)
    incoming_weights.sum_duplicates()
    start_hash = int(weights[dfa.accepting].sum())
    subsets = {start_hash: np.packbits(dfa.accepting)}

    def get_successors(subset_hash: int) -> tuple[list[int], np.ndarray]:
        membership = np.unpackbits(subsets[subset_hash], count=dfa.num_states)
        next_hashes, first_columns, successor_of_letter = np.unique(
            incoming_weights @ membership, return_index=True, return_inverse=True
        )
        budget.add_cost(incoming_weights.nnz // 16 + 4 * len(column_of_letter) + 20 * len(next_hashes))
        for next_hash, column in zip(next_hashes.tolist(), first_columns.tolist(), strict=True):
            if next_hash not in subsets:
                subsets[next_hash] = np.packbits(membership[targets[column]])
        return next_hashes.tolist(), successor_of_letter[column_of_letter]

    states, transitions = explore_states(start_hash, get_successors)
    return Dfa(
        dfa.atoms, transitions, np.array([np.unpackbits(subsets[subset_hash][:1])[0] for subset_hash in states], bool)
    )


def minimize_ignoring_empty_trace(dfa: Dfa, budget: WorkBudget) -> Dfa:
    """Make a minimal DFA accept or reject the empty trace, whichever needs fewer states. A tie rejects it."""
    is_start_reachable = bool((dfa.transitions == 0).any())
    # These have state 0's transitions and the opposite acceptance, so starting there changes only the empty trace.
    alternative_starts = np.flatnonzero(
        (dfa.transitions == dfa.transitions[0]).all(axis=1) & (dfa.accepting != dfa.accepting[0])
    )
    if len(alternative_starts) and (dfa.accepting[0] or not is_start_reachable):
        return canonicalize_dfa(dfa, budget, start=int(alternative_starts[0]))
    if not is_start_reachable:
        return dfa._replace(accepting=np.concatenate([[False], dfa.accepting[1:]]))
    return dfa


def agree_on_non_empty_traces(first: Dfa, second: Dfa) -> bool:
    """Return whether two DFAs have the same atoms and accept the same non-empty traces."""

    def normalize_dfa(dfa: Dfa) -> Dfa:
        budget = WorkBudget()
        return canonicalize_dfa(
            minimize_ignoring_empty_trace(minimize_dfa(canonicalize_dfa(dfa, budget), budget), budget), budget
        )

    first_normalized, second_normalized = normalize_dfa(first), normalize_dfa(second)
    return (
        first_normalized.atoms == second_normalized.atoms
        and np.array_equal(first_normalized.transitions, second_normalized.transitions)
        and np.array_equal(first_normalized.accepting, second_normalized.accepting)
    )


def find_decided_states(dfa: Dfa) -> np.ndarray:
    """Return a mask, shape [states], of the states whose acceptance no continuation can change."""
    decided = (dfa.accepting[dfa.transitions] == dfa.accepting[:, None]).all(axis=1)
    while not (stays_decided := decided[dfa.transitions[decided]].all(axis=1)).all():
        decided[decided] = stays_decided
    return decided
