"""Breadth-first enumeration of the reachable product states of an environment and its monitors."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxltl.backend.compilation import jit_with_reduced_optimization
from jaxltl.game.conformance import check_signatures
from jaxltl.game.digests import hash_observations, hash_state
from jaxltl.game.env import EnvState, Events, ExplicitEnv, find_sampling_override, is_explicit
from jaxltl.game.game import BoolRewardWrapper, GameState
from jaxltl.utils.hashing import pack_words, to_uint64
from jaxltl.utils.tree import tree_index
from jaxltl.verify.exact.containers import KeyTable, RowBuffer, count_bytes
from jaxltl.verify.exact.limits import MAX_AGENTS, MAX_TRANSITIONS, Limit, NotEnumerableError, get_state_limit

_MAX_WORDS_PER_CHUNK = 2**19


class StateRecord(struct.PyTreeNode):
    """The model's entries for one state.

    Attributes:
        observation_digests: Hash of each agent's observation, shape [agents, 2].
        action_masks: Shape [agents, actions].
        outcome_probabilities: Shape [agents, actions, outcomes].
        nature_probabilities: Shape [draws].
        successors: State indices, shape [joint outcomes]. If a joint outcome is impossible or ends the episode, its
            entry is `~bits`, where bit `i` is set if it ends the episode with agent `i` satisfied.
        last_satisfied_bits: Those bits for the step that reaches the horizon, shape [joint outcomes].
    """

    observation_digests: Array
    action_masks: Array
    outcome_probabilities: Array
    nature_probabilities: Array
    successors: Array
    last_satisfied_bits: Array


class Enumeration(NamedTuple):
    """All reachable states, as host arrays with the leading axis [states].

    Attributes:
        states: The states, with a clock of 0.
        digests: Their hashes, as `uint64`.
        records: Their entries in the model.
        start_probabilities: The initial distribution, shape [states].
        standard_limit: The standard limit on the states of this game.
    """

    states: GameState
    digests: np.ndarray
    records: StateRecord
    start_probabilities: np.ndarray
    standard_limit: Limit


def enumerate_states(game: BoolRewardWrapper, extended: bool) -> Enumeration:
    """Enumerate the states that `game` can reach within its horizon, or raise `NotEnumerableError`.

    Args:
        game: The game.
        extended: Whether the extended limits apply.
    """
    env = _get_explicit_env(game)
    env_states, start_probabilities = jax.device_get(env.starts())
    start_states = jax.device_get(jax.vmap(game.init_from_env_state)(env_states))
    expand_state = functools.partial(_expand_state, game, env)
    state_shapes = jax.eval_shape(lambda state: state, tree_index(start_states, 0))
    record_shapes = jax.eval_shape(expand_state, state_shapes)[0]
    num_joint_outcomes, words_per_state = len(record_shapes.successors), len(jax.eval_shape(pack_words, state_shapes))
    chunk_size = int(np.clip(_MAX_WORDS_PER_CHUNK // (num_joint_outcomes * words_per_state), 1, 1024))
    expand_chunk = jit_with_reduced_optimization(jax.vmap(expand_state))
    get_limit = functools.partial(get_state_limit, game, num_joint_outcomes, count_bytes((state_shapes, record_shapes)))
    limit, digest_table = get_limit(extended), KeyTable()
    states, records = RowBuffer(state_shapes), RowBuffer(record_shapes)

    def insert_states(candidates: GameState, digests: np.ndarray, insert_mask: np.ndarray) -> np.ndarray:
        """Return the index of each candidate in `insert_mask`, and queue the new ones. All have its leading axes."""
        positions = np.flatnonzero(insert_mask)
        indices, new_positions = digest_table.insert(to_uint64(digests).ravel()[positions])
        limit.check_count(len(digest_table))
        states.append(tree_index(candidates, np.unravel_index(positions[new_positions], insert_mask.shape)))
        return indices

    is_start = np.asarray(start_probabilities) > 0
    start_indices = insert_states(start_states, np.asarray(jax.jit(jax.vmap(hash_state))(start_states)), is_start)
    layer = range(len(digest_table))
    for depth in range(game.horizon):
        for offset in layer[::chunk_size]:
            state_count = min(chunk_size, layer.stop - offset)
            padded_outputs = expand_chunk(states.get_rows(offset + np.arange(chunk_size) % state_count))
            record, has_successor, next_states, digests = tree_index(jax.device_get(padded_outputs), slice(state_count))
            # A state that is first reached at the last time step only has terminal transitions.
            insert_mask, successors = has_successor & (depth + 1 < game.horizon), record.successors.copy()
            successors[insert_mask] = insert_states(next_states, digests, insert_mask)
            records.append(record.replace(successors=successors))
        if not (layer := range(layer.stop, len(digest_table))):
            break

    start = np.bincount(start_indices, np.asarray(start_probabilities)[is_start], len(digest_table))
    return Enumeration(states.get_rows(), digest_table.keys, records.get_rows(), start, get_limit(extended=False))


@dataclasses.dataclass(frozen=True)
class _DeterministicAdapter(ExplicitEnv):
    """Presents a deterministic environment as an `ExplicitEnv` in which each agent's outcome is its action."""

    game: BoolRewardWrapper

    def starts(self) -> tuple[EnvState, Array]:
        return jax.vmap(self.game.env.reset)(jax.random.split(jax.random.key(0), 1)), jnp.ones(1)

    def outcome_probabilities(self, state: EnvState) -> Array:
        return jnp.tile(jnp.eye(self.game.num_actions), (len(self.game.agents), 1, 1))

    def apply(self, state: EnvState, outcomes: Array) -> tuple[EnvState, Events]:
        return self.game.env.step(jax.random.key(0), state, outcomes)


def _get_explicit_env(game: BoolRewardWrapper) -> ExplicitEnv:
    if game.is_continuous:
        raise NotEnumerableError("the actions are continuous")
    if game.is_on_host:
        raise NotEnumerableError("the environment keeps its state in a worker process, where it cannot be copied")
    if is_explicit(game.env):
        return game.env
    if not getattr(game.env, "deterministic", False):
        if isinstance(game.env, ExplicitEnv):
            method = find_sampling_override(game.env)
            raise NotEnumerableError(
                f"the ExplicitEnv overrides {method}, which need not follow the stated probabilities"
            )
        raise NotEnumerableError("the environment is neither an ExplicitEnv nor declared deterministic")
    check_signatures(game.env)
    return _DeterministicAdapter(game)


def _expand_state(
    game: BoolRewardWrapper, env: ExplicitEnv, state: GameState
) -> tuple[StateRecord, Array, GameState, Array]:
    """Apply every joint outcome to `state`.

    Returns:
        Its record, in which all successors are terminal. Then, for each joint outcome: whether it is possible and
        does not end the episode, the next state, and its digest.
    """
    num_agents, action_masks = len(game.agents), game.action_masks(state)
    outcome_probabilities = jnp.asarray(env.outcome_probabilities(state.env), jnp.float32)
    declared_nature = env.nature_probabilities(state.env)
    nature_probabilities = jnp.ones(1) if declared_nature is None else jnp.asarray(declared_nature, jnp.float32)
    joint_shape = (outcome_probabilities.shape[-1],) * num_agents + nature_probabilities.shape
    num_joint_outcomes = np.prod(joint_shape, dtype=float)
    if num_agents > MAX_AGENTS or num_joint_outcomes > MAX_TRANSITIONS:
        raise NotEnumerableError(
            f"one step has {num_joint_outcomes:,.0f} joint outcomes of {num_agents} agents, and the limits are "
            f"{MAX_TRANSITIONS:,} and {MAX_AGENTS}"
        )
    outcome_mask = ((outcome_probabilities > 0) & action_masks[..., None]).any(axis=1)

    def apply_outcome(joint_outcome: Array) -> tuple[GameState, Array, Array, Array]:
        outcomes, nature_draw = joint_outcome[:-1], joint_outcome[-1]
        env_step = env.apply(state.env, outcomes if declared_nature is None else joint_outcome)
        # The transition depends on the clock only through the timeout, and on the actions only through the rewards.
        next_state, result = game.apply_env_step(state.replace(clock=jnp.int32(-1)), outcomes, *env_step)
        _, last_result = game.apply_env_step(state.replace(clock=jnp.int32(game.horizon - 1)), outcomes, *env_step)
        is_possible = outcome_mask[jnp.arange(num_agents), outcomes].all() & (nature_probabilities[nature_draw] > 0)
        bits = 1 << jnp.arange(num_agents)
        has_successor = is_possible & ~result.done
        return next_state, has_successor, (result.satisfied * bits).sum(), (last_result.satisfied * bits).sum()

    joint_outcomes = jnp.indices(joint_shape, jnp.int32).reshape(num_agents + 1, -1).T
    next_states, has_successor, satisfied_bits, last_satisfied_bits = jax.vmap(apply_outcome)(joint_outcomes)
    record = StateRecord(
        observation_digests=hash_observations(game, state),
        action_masks=action_masks,
        outcome_probabilities=outcome_probabilities,
        nature_probabilities=nature_probabilities,
        successors=~satisfied_bits,
        last_satisfied_bits=last_satisfied_bits.astype(np.min_scalar_type(2**num_agents - 1)),
    )
    return record, has_successor, next_states, jax.vmap(hash_state)(next_states)
