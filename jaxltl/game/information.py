"""Information sets: what an agent's history of observations, action masks and actions determines about the state."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import connected_components

from jaxltl.errors import UnsupportedAlgorithmError
from jaxltl.game.game import BoolRewardWrapper, GameState
from jaxltl.utils.tree import is_key_array

_UNREACHABLE = -1
_MAX_AMBIGUITIES = 2**20
_MONITOR_STATE = "monitor state"

Edges = tuple[np.ndarray, np.ndarray]
"""The source and the target states of transitions, each of shape [transitions]."""


class HiddenInformationError(UnsupportedAlgorithmError):
    """An algorithm's policies would depend on information that an agent cannot observe.

    Attributes:
        summary: The cause and the game options that remove it, without the suggestion of another learner.
    """

    def __init__(
        self, game: BoolRewardWrapper, requirement: str, agent: str, hidden: str, suggest_learner: bool = True
    ) -> None:
        remedy = "set full_information=true to solve the game in which nothing is hidden"
        if hidden.startswith(f"the {_MONITOR_STATE}"):  # No part of the environment's state is hidden.
            remedy = f"{suggest_monitor_options(game, hidden)}, or {remedy}"
        self.summary = f"{requirement}, but {hidden} is hidden from {agent}; {remedy}"
        learner_remedy = ", or use a learner such as ippo, whose policies read their own observations"
        super().__init__(self.summary + learner_remedy * suggest_learner)


class StatePairs(NamedTuple):
    """Pairs of distinct states, as two arrays of state indices of shape [pairs]."""

    first: np.ndarray
    second: np.ndarray

    def __bool__(self) -> bool:
        return bool(len(self.first))

    def filter(self, mask: np.ndarray) -> StatePairs:
        """Keep the pairs for which `mask`, shape [pairs], is true."""
        return StatePairs(self.first[mask], self.second[mask])


NO_PAIRS = StatePairs(np.zeros(0, int), np.zeros(0, int))


@dataclasses.dataclass(frozen=True)
class ObservationGraph:
    """The transitions of a game under any play, from the point of view of one agent.

    Attributes:
        states: The states, with leaves of shape [states, ...].
        observations: Digest of the agent's observation in each state, shape [states].
        start_states: Indices of the states in which an episode can start.
        iter_edges: Maps an action of the agent to the non-terminal transitions under it, in batches that share no
            source.
        num_actions: Number of actions of the agent.
        horizon: Maximum episode length.
    """

    states: GameState
    observations: np.ndarray
    start_states: np.ndarray
    iter_edges: Callable[[int], Iterable[Edges]]
    num_actions: int
    horizon: int

    @functools.cached_property
    def _observation_ids(self) -> np.ndarray:
        return np.unique(self.observations, return_inverse=True)[1]

    @functools.cached_property
    def aliased_states(self) -> StatePairs:
        """States with equal observations. Each is paired with one representative."""
        return _pair_with_representatives(self._observation_ids)

    @functools.cached_property
    def first_ambiguities(self) -> StatePairs:
        """Pairs of states that the agent cannot distinguish even if it knows the previous state.

        If there are none, then by induction the agent's history always determines the state. The search stops once
        it has `_MAX_AMBIGUITIES` pairs.
        """
        if not self.aliased_states:
            return NO_PAIRS
        pairs, pair_count = [], 0
        for batch in self._iter_aliased_targets():
            # States that differ only in the sign of a zero have distinct digests.
            differences = [_compare_pairs(leaf, batch) for leaf in jax.tree.leaves(self.states)]
            pairs.append(batch.filter(np.any(differences, axis=0)))
            if (pair_count := pair_count + len(pairs[-1].first)) >= _MAX_AMBIGUITIES:
                break
        return StatePairs(*map(np.concatenate, zip(*pairs, strict=True)))

    def _iter_aliased_targets(self) -> Iterator[StatePairs]:
        """Pair the start states that have the same observation, and likewise the targets of one source and action."""
        order = np.argsort(self._observation_ids)
        state_ranks, num_states = order.argsort(), len(order)
        is_aliased = (np.bincount(self._observation_ids) > 1)[self._observation_ids]
        start_edges = np.zeros_like(self.start_states), self.start_states
        for sources, targets in itertools.chain([start_edges], *map(self.iter_edges, range(self.num_actions))):
            mask = is_aliased[targets]
            keys = np.sort(sources[mask].astype(np.int64) * num_states + state_ranks[targets[mask]])
            sorted_sources, ranks = np.divmod(keys, num_states)
            adjacent_indices = np.flatnonzero((sorted_sources[1:] == sorted_sources[:-1]) & (ranks[1:] != ranks[:-1]))
            pairs = StatePairs(order[ranks[adjacent_indices]], order[ranks[adjacent_indices + 1]])
            pairs = pairs.filter(self._observation_ids[pairs.first] == self._observation_ids[pairs.second])
            yield StatePairs(*np.divmod(np.unique(pairs.first * num_states + pairs.second), num_states))

    def iter_indistinguishable_states(self) -> Iterator[StatePairs]:
        """Yield, for each time step, the pairs of states on which a policy of the agent must agree.

        Information sets that share a state are merged, so the pairs cover every true one and may include more.
        """
        set_ids = np.full(len(self.observations), _UNREACHABLE, np.int32)
        set_ids[self.start_states] = self._observation_ids[self.start_states]
        edges = [(action, batch) for action in range(self.num_actions) for batch in self.iter_edges(action)]
        cache: dict[bytes, tuple[StatePairs, np.ndarray]] = {}
        for _ in range(self.horizon):
            if (key := set_ids.tobytes()) not in cache:
                cache[key] = _pair_with_representatives(set_ids), self._propagate_sets(set_ids, edges)
            pairs, set_ids = cache[key]
            yield pairs

    def _propagate_sets(self, set_ids: np.ndarray, edges: Sequence[tuple[int, Edges]]) -> np.ndarray:
        """Compute the information set of each state one step later, from the current `set_ids`, shape [states]."""
        num_states, histories, next_states = len(set_ids), [], []
        for action, (sources, targets) in edges:
            reachable = set_ids[sources] != _UNREACHABLE
            sources, targets = sources[reachable], targets[reachable]
            prefixes = set_ids[sources].astype(np.int64) * self.num_actions + action
            histories.append(prefixes * num_states + self._observation_ids[targets])
            next_states.append(targets)
        history_ids, targets = np.unique(np.concatenate(histories), return_inverse=True)[1], np.concatenate(next_states)
        size = num_states + history_ids.max(initial=0) + 1
        adjacency = scipy.sparse.coo_array(
            (np.ones(len(targets), bool), (targets, num_states + history_ids)), (size, size)
        )
        next_set_ids = np.full_like(set_ids, _UNREACHABLE)
        next_set_ids[targets] = connected_components(adjacency, directed=False)[1][targets]
        return next_set_ids

    def find_undetermined(self, values: np.ndarray) -> StatePairs:
        """Find indistinguishable states that differ in `values`, shape [states], if there are any."""

        def filter_differing(pairs: StatePairs) -> StatePairs:
            return pairs.filter(values[pairs.first] != values[pairs.second])

        if not self.first_ambiguities or not filter_differing(self.aliased_states):
            return NO_PAIRS
        return next(filter(None, map(filter_differing, self.iter_indistinguishable_states())), NO_PAIRS)


def _pair_with_representatives(set_ids: np.ndarray) -> StatePairs:
    """Pair each reachable state with the first state that has the same entry in `set_ids`, shape [states]."""
    _, representatives, inverse = np.unique(set_ids, return_index=True, return_inverse=True)
    pairs = StatePairs(np.arange(len(set_ids)), representatives[inverse])
    return pairs.filter((pairs.first != pairs.second) & (set_ids != _UNREACHABLE))


def _compare_pairs(leaf: jax.Array, pairs: StatePairs) -> np.ndarray:
    """Return whether each pair differs in `leaf`, which has shape [states, ...]."""
    values = np.asarray(jax.random.key_data(leaf) if is_key_array(leaf) else leaf)
    return np.any(values[pairs.first] != values[pairs.second], axis=tuple(range(1, values.ndim)))


def describe_difference(game: BoolRewardWrapper, states: GameState, pairs: StatePairs, name_agents: bool = True) -> str:
    """Name the parts of the state in which `pairs` differ, for a message.

    Args:
        game: The game that the states belong to.
        states: Stacked states, with leaves of shape [states, ...].
        pairs: Indices into `states`.
        name_agents: Whether to list the agents whose monitor states differ.
    """
    if not pairs:
        return ""

    def has_difference(leaf: jax.Array) -> bool:
        return bool(_compare_pairs(leaf, pairs).any())

    parts = [
        f"the environment's state{jax.tree_util.keystr(path)}"
        for path, leaf in jax.tree.leaves_with_path(states.env)
        if has_difference(leaf)
    ]
    agents = [agent for agent, ids in zip(game.agents, states.monitors.T, strict=True) if has_difference(ids)]
    if agents and name_agents:
        parts.append(f"the {_MONITOR_STATE} of {', '.join(agents)}")
    elif agents:
        parts.append(f"another agent's {_MONITOR_STATE}" if game.temporally_extended else f"a {_MONITOR_STATE}")
    return " and ".join(parts)


def suggest_monitor_options(game: BoolRewardWrapper, hidden: str) -> str:
    """Name the options that reveal the monitor states in `hidden`, from `describe_difference`, or "" if it has none."""
    options = "temporally_extended=true " * (not game.temporally_extended) + "observe_monitors=true"
    return f"set {options} to let every agent observe all monitor states" * (_MONITOR_STATE in hidden)
