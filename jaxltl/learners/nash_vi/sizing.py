"""The table capacities that a game needs, estimated before training by a breadth-first search over sampled steps."""

import functools

import jax
import numpy as np
from jax import Array

from jaxltl.backend.compilation import jit_with_reduced_optimization
from jaxltl.game.env import EnvState
from jaxltl.game.game import BoolRewardWrapper
from jaxltl.learners.nash_vi.counts import Capacities
from jaxltl.learners.nash_vi.outcomes import get_legal_joint_actions, hash_env_state, hash_outcome, sample_outcomes
from jaxltl.utils.hashing import to_uint64
from jaxltl.utils.numerics import use_default_numerics
from jaxltl.utils.tree import tree_index

_BATCH_SIZE, _NUM_SAMPLES = 2048, 4
_NUM_PROBED_ENTRIES = 32
"""This many of the entries with the most distinct outcomes each get a whole batch of samples."""
_MAX_OUTCOMES_PER_STATE = 16


@functools.lru_cache(maxsize=32)
@use_default_numerics()
def estimate_capacities(game: BoolRewardWrapper, max_states: int) -> Capacities | None:
    """Return capacities with a margin for rare outcomes, or None if the game needs more than `max_states` allows.

    Random play would miss the states that take coordination to reach, all of which training visits. The seed is fixed,
    and the result is concrete even under `jax.jit`.
    """
    with jax.core.eval_context():
        sizes = _search_states(game, max_states)
    if sizes is None:
        return None
    return Capacities(sizes.states * 5 // 4 + 64, sizes.outcomes * 2 + 256, max(sizes.successors * 2, 16))


def _search_states(game: BoolRewardWrapper, max_states: int) -> Capacities | None:
    """Sample every legal joint action in every state that is found within the horizon, and count what occurs."""
    states, state_keys, action_masks = jax.device_get(_sample_start_states(game))
    known_states, known_outcomes = np.zeros(0, np.uint64), np.zeros(0, np.uint64)
    layers, branching, seed = [], [], 0
    for depth in range(game.horizon + 1):
        keys, indices = np.unique(to_uint64(state_keys), return_index=True)
        indices, known_states = indices[~np.isin(keys, known_states)], np.union1d(known_states, keys)
        if len(known_states) > max_states:
            return None
        if depth == game.horizon or not len(indices):
            break
        rows, joint_actions = np.nonzero(action_masks[indices])
        layers.append((tree_index(states, indices[rows]), joint_actions))
        discovered, outcome_keys = [], []
        for start in range(0, len(rows), _BATCH_SIZE):
            seed += 1
            batch = tree_index(layers[-1], (start + np.arange(_BATCH_SIZE)) % len(rows))
            next_states, batch_keys, terminated = jax.device_get(_sample_batch(game, seed, *batch))
            outcome_keys.append(to_uint64(batch_keys))
            keys, indices = np.unique(outcome_keys[-1], return_index=True)
            indices = indices[~np.isin(keys, known_outcomes) & ~terminated.ravel()[indices]]
            discovered.append(tree_index(next_states, np.unravel_index(indices, terminated.shape)))
            known_outcomes = np.union1d(known_outcomes, keys)
            if len(known_outcomes) > _MAX_OUTCOMES_PER_STATE * max_states:
                return None
        branching.append(_count_distinct(np.concatenate(outcome_keys)[: len(rows)]))
        states, state_keys, action_masks = _concatenate_trees(discovered)
    entries = _concatenate_trees(layers)
    order = np.lexsort((np.random.default_rng(0).random(len(entries[1])), np.concatenate(branching)))
    probes = (
        _sample_batch(game, seed + 1 + index, *tree_index(entries, np.full(_BATCH_SIZE, index)))[1]
        for index in order[-_NUM_PROBED_ENTRIES:].tolist()
    )
    return Capacities(len(known_states), len(known_outcomes), max(len(np.unique(to_uint64(keys))) for keys in probes))


def _describe_state(game: BoolRewardWrapper, env_state: EnvState) -> tuple[EnvState, Array, Array]:
    return env_state, hash_env_state(env_state), get_legal_joint_actions(game, env_state)


@functools.partial(jit_with_reduced_optimization, static_argnames="game")
def _sample_start_states(game: BoolRewardWrapper) -> tuple[EnvState, Array, Array]:
    keys = jax.random.split(jax.random.key(0), _BATCH_SIZE * _NUM_SAMPLES)
    return jax.vmap(lambda key: _describe_state(game, game.reset(key).env))(keys)


@functools.partial(jit_with_reduced_optimization, static_argnames="game")
def _sample_batch(
    game: BoolRewardWrapper, seed: int, env_states: EnvState, joint_actions: Array
) -> tuple[tuple[EnvState, Array, Array], Array, Array]:
    """Return the described next states, the outcome keys and the termination flags, each [batch, samples, ...]."""
    outcomes = sample_outcomes(game, jax.random.key(seed), env_states, joint_actions, _NUM_SAMPLES)
    next_states = jax.vmap(jax.vmap(functools.partial(_describe_state, game)))(outcomes.next_state)
    return next_states, jax.vmap(jax.vmap(hash_outcome))(outcomes), outcomes.terminated


def _count_distinct(keys: np.ndarray) -> np.ndarray:
    """Count the distinct values in each row of `keys`."""
    return 1 + np.count_nonzero(np.diff(np.sort(keys, axis=1), axis=1), axis=1)


def _concatenate_trees[T](trees: list[T]) -> T:
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *trees)
