"""The exact model: dense transition tables over the product of environment and monitor states, without the clock."""

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import jax
import numpy as np
from flax import struct
from jax import Array, lax

from jaxltl.errors import UsageError
from jaxltl.game.game import BoolRewardWrapper, GameState
from jaxltl.game.information import Edges, HiddenInformationError, ObservationGraph, describe_difference
from jaxltl.game.policy import Memory
from jaxltl.utils.hashing import to_uint64
from jaxltl.utils.tree import tree_index
from jaxltl.verify.exact.enumeration import StateRecord, enumerate_states
from jaxltl.verify.exact.limits import Limit, NotEnumerableError
from jaxltl.verify.exact.state_index import StateIndex

_MAX_ELEMENTS_PER_SLICE = 2**22


class ExactModel(struct.PyTreeNode):
    """Dense tables with the state as their last axis.

    The successor `num_states + bits` is a terminal state, in which agent `i` is satisfied if bit `i` is set.

    Attributes:
        states: Every `GameState`, stacked on the leading axis, with a clock of 0.
        index: Maps a state to its index.
        start: The initial distribution, shape [states].
        action_masks: Shape [agents, actions, states].
        outcomes: The probability of each agent's outcome, shape [agents, actions, outcomes, states].
        nature: The probability of nature's draw, shape [draws, states].
        successors: State indices, shape [*(outcomes of each agent), draws, states].
        last_satisfied_bits: The `bits` of the step that reaches the horizon, with the shape of `successors`.
        observation_digests: Hash of each agent's observation, shape [states, agents, 2].
        memory: In a product with a profile's memory, that memory in each state, stacked on the leading axis.
    """

    states: GameState
    index: StateIndex
    start: Array
    action_masks: Array
    outcomes: Array
    nature: Array
    successors: Array
    last_satisfied_bits: Array
    observation_digests: Array
    memory: Memory = None

    @property
    def num_states(self) -> int:
        return len(self.start)

    @property
    def num_agents(self) -> int:
        return len(self.action_masks)

    @property
    def num_joint_outcomes(self) -> int:
        return self.successors.size // self.num_states

    @property
    def last_successors(self) -> Array:
        """`successors` for the step that reaches the horizon. All are terminal states."""
        return self.last_satisfied_bits.astype(np.int32) + self.num_states

    def map_states(self, select: Callable[[Array, int], Array]) -> Self:
        """Replace each table by `select(table, state axis)`. `index` and the entries of `successors` do not change."""
        state_first = {name: getattr(self, name) for name in ("states", "start", "observation_digests", "memory")}
        state_last = {
            name: getattr(self, name)
            for name in ("action_masks", "outcomes", "nature", "successors", "last_satisfied_bits")
        }
        return self.replace(
            **jax.tree.map(lambda table: select(table, 0), state_first),
            **jax.tree.map(lambda table: select(table, table.ndim - 1), state_last),
        )

    def slice_states(self, offset: Array, size: int) -> Self:
        """Return the tables of `size` consecutive states. Their successors are still indices of the whole model."""
        return self.map_states(lambda table, axis: lax.dynamic_slice_in_dim(table, offset, size, axis))


class _CachedModel(NamedTuple):
    model: ExactModel
    standard_limit: Limit


class _CachedRefusal(NamedTuple):
    """The reasons of `NotEnumerableError`s. The errors' tracebacks would keep the game alive."""

    reason_by_extended: dict[bool, str]


_MODEL_CACHE: weakref.WeakKeyDictionary[BoolRewardWrapper, _CachedModel | _CachedRefusal] = weakref.WeakKeyDictionary()


def get_exact_model(game: BoolRewardWrapper, extended: bool = False) -> ExactModel:
    """Return the cached model. Raise `NotEnumerableError` if `game` declares no probabilities or is too large.

    Args:
        game: The game.
        extended: Whether the extended limits apply. The caller must then process the states in slices.
    """
    entry = _MODEL_CACHE.setdefault(game, _CachedRefusal({}))
    if isinstance(entry, _CachedRefusal):
        if extended in entry.reason_by_extended:
            raise NotEnumerableError(entry.reason_by_extended[extended])
        try:
            entry = _MODEL_CACHE[game] = _build_model(game, extended)
        except NotEnumerableError as error:
            entry.reason_by_extended[extended] = error.reason  # type: ignore[union-attr]
            raise
    if not extended:
        entry.standard_limit.check_count(entry.model.num_states)
    return entry.model


def is_within_standard_limits(game: BoolRewardWrapper) -> bool:
    """Return whether `get_exact_model` succeeds without `extended`."""
    try:
        get_exact_model(game)
    except NotEnumerableError:
        return False
    return True


def _evict_extended_models() -> None:
    """Free the cached models that exceed the standard limits, so that a process holds one at a time."""
    for game, entry in list(_MODEL_CACHE.items()):
        if isinstance(entry, _CachedModel) and entry.model.num_states > entry.standard_limit.maximum:
            del _MODEL_CACHE[game]
            build_observation_graphs.cache_clear()


def iter_state_slices(num_states: int, elements_per_state: int) -> Iterator[slice]:
    """Partition the states into slices for which temporary host arrays are small."""
    size = max(_MAX_ELEMENTS_PER_SLICE // elements_per_state, 1)
    return (slice(offset, offset + size) for offset in range(0, num_states, size))


@functools.lru_cache(maxsize=4)
def build_observation_graphs(game: BoolRewardWrapper) -> tuple[ObservationGraph, ...]:
    """Build, for each agent, the model's transition graph labelled with that agent's actions and observations."""
    model: ExactModel = jax.device_get(get_exact_model(game, extended=True))
    observations, start_states = to_uint64(model.observation_digests), np.flatnonzero(model.start)
    state_indices = np.arange(model.num_states, dtype=np.int32)

    states = model.states.replace(clock=np.zeros(model.num_states, np.int32))

    def iter_edges(agent: int, action: int) -> Iterator[Edges]:
        for sources in iter_state_slices(model.num_states, model.num_joint_outcomes):
            is_possible = (model.outcomes[agent, action, :, sources] > 0) & model.action_masks[agent, action, sources]
            successors = np.moveaxis(np.asarray(model.successors[..., sources]), agent, -2)
            mask = is_possible & (successors < model.num_states)
            yield np.broadcast_to(state_indices[sources], mask.shape)[mask], successors[mask]

    return tuple(
        ObservationGraph(
            states,
            observations[:, agent],
            start_states,
            functools.partial(iter_edges, agent),
            num_actions,
            game.horizon,
        )
        for agent, num_actions in enumerate(game.action_counts)
    )


def find_partially_observing_agents(game: BoolRewardWrapper) -> list[int]:
    """List the agents that cannot play a policy of the whole state, because their history does not determine it."""
    if game.full_information:
        return []
    return [agent for agent, graph in enumerate(build_observation_graphs(game)) if graph.first_ambiguities]


def require_observable_state(game: BoolRewardWrapper, requirement: str, suggest_learner: bool = True) -> None:
    """Raise `HiddenInformationError`, with these arguments, for the first of `find_partially_observing_agents`."""
    for agent in find_partially_observing_agents(game):
        graph = build_observation_graphs(game)[agent]
        hidden = describe_difference(game, graph.states, graph.first_ambiguities)
        raise HiddenInformationError(game, requirement, game.agents[agent], hidden, suggest_learner)


def _build_model(game: BoolRewardWrapper, extended: bool) -> _CachedModel:
    """Enumerate the states, validate and normalise the probabilities, and move the state axis last."""
    if extended:
        _evict_extended_models()
    states, digests, records, start, standard_limit = enumerate_states(game, extended)
    num_states, num_outcomes = len(start), records.outcome_probabilities.shape[-1]
    _check_totals("starts", start.sum(keepdims=True))
    for agent in np.compress(~records.action_masks.any(axis=-1).all(axis=0), game.agents):
        raise UsageError(f"action_masks gives {agent} no legal action in a reachable state; expected at least one")
    for rows in iter_state_slices(num_states, records.successors[0].size + records.outcome_probabilities[0].size):
        _finalize_records(tree_index(records, rows), num_states)

    joint_shape = (num_states, *[num_outcomes] * len(game.agents), -1)
    host_tables = {
        "action_masks": np.moveaxis(np.asarray(records.action_masks), 0, -1),
        "outcomes": np.moveaxis(np.asarray(records.outcome_probabilities), 0, -1),
        "nature": np.moveaxis(np.asarray(records.nature_probabilities), 0, -1),
        "successors": np.moveaxis(np.asarray(records.successors).reshape(joint_shape), 0, -1),
        "last_satisfied_bits": np.moveaxis(np.asarray(records.last_satisfied_bits).reshape(joint_shape), 0, -1),
        "observation_digests": records.observation_digests,
        "start": (start / start.sum()).astype(np.float32),
        "states": states,
    }
    # Each host table is freed as soon as it has been copied, so only one exists twice.
    del records, states
    tables = {name: jax.block_until_ready(jax.device_put(host_tables.pop(name))) for name in list(host_tables)}
    return _CachedModel(ExactModel(index=StateIndex.from_digests(digests), **tables), standard_limit)


def _finalize_records(records: StateRecord, num_states: int) -> None:
    """Normalise the probabilities of host `records`, and number their terminal successors, in place."""
    for method, table, state_mask in (
        ("outcome_probabilities", np.asarray(records.outcome_probabilities), records.action_masks),
        ("nature_probabilities", np.asarray(records.nature_probabilities), ...),
    ):
        totals = table.sum(axis=-1, keepdims=True)
        _check_totals(method, totals[state_mask].ravel())
        # Sampling normalises too, and the tolerance of that check exceeds the rounding allowance of the verdicts.
        table[:] = np.divide(table, totals, out=np.zeros_like(table), where=totals > 0)
    number_terminal_states(np.asarray(records.successors), num_states)


def number_terminal_states(successors: np.ndarray, num_states: int) -> None:
    """Replace each entry `~bits` of `successors` by the terminal state `num_states + bits`, in place."""
    successors[:] = np.where(successors < 0, num_states + ~successors, successors)


def _check_totals(method: str, totals: np.ndarray) -> None:
    if not np.allclose(totals, 1, atol=1e-4):
        worst_total = totals[np.argmax(np.abs(totals - 1))]
        raise UsageError(f"the environment's {method} has probabilities that sum to {worst_total:g}; expected 1")
