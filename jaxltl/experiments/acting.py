"""Using one agent's saved policy outside the library's rollouts, from its observation array."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxltl.backend.kernels import use_full_precision
from jaxltl.errors import UsageError
from jaxltl.game.game import BoolRewardWrapper, GameState
from jaxltl.game.joint_policy import apply_policy
from jaxltl.game.observed_view import ObservedView, UnobservedInputError
from jaxltl.game.policy import Memory, Policy, View, mask_logits
from jaxltl.utils.numerics import use_default_numerics
from jaxltl.utils.sampling import sample_categorical
from jaxltl.verify.exact.limits import NotEnumerableError
from jaxltl.verify.exact.state_tracking import PossibleStates


class _TrackingMemory(NamedTuple):
    """The memory of a policy that reads more than the observation, with the states that may come next."""

    policy_memory: Memory
    possible_states: PossibleStates


@use_default_numerics()
def select_action(
    policy: Policy,
    observation: ArrayLike,
    memory: Memory,
    key: Array,
    *,
    game: BoolRewardWrapper,
    agent: str | int,
    action_mask: ArrayLike | None = None,
) -> tuple[Array, Memory]:
    """Sample one agent's action from its observation.

    A policy that reads only its agent's observation works under `jit` and `vmap`. One that reads more, as tabular
    policies do, works on the host if the game has an exact model: its memory then also tracks the states that the
    agent's history allows, so it must be called on every step, and its actions must be taken.

    Args:
        policy: The agent's policy, such as `run.profile()[agent]`. `GreedyPolicy(policy)` takes the likeliest action.
        observation: The agent's row of `game.observe`, shape [observation_size].
        memory: None on the first step of an episode, and then the memory that the previous call returned.
        key: A PRNG key, which must be new on each call.
        game: The game on which the policy was trained, such as `run.game`.
        agent: The agent's name or index.
        action_mask: Its legal actions, shape [actions]. It is required if the environment defines `action_masks`.

    Returns:
        The action, and the next memory. The action is a scalar integer, or for continuous actions a vector of shape
        [num_actions] that is clipped to the bounds.

    Raises:
        UsageError: An argument does not fit the game, or the agent's observations do not determine the policy's action.
    """
    if not isinstance(policy, Policy):
        raise UsageError(f"policy is a {type(policy).__name__}; expected one agent's Policy, such as profile[agent]")
    agent_index = game.get_agent_index(agent)
    policy.check_game(game, agent_index)
    observation = _validate_observation(game, agent_index, observation)
    action_mask = _validate_action_mask(game, agent_index, action_mask)
    if isinstance(memory, _TrackingMemory):
        return _act_by_tracking(game, agent_index, policy, observation, action_mask, memory, key)
    policy_memory = policy.initial_memory() if memory is None else memory
    _check_memory(policy, policy_memory)
    try:
        action, is_finite, next_memory = _act_on_observation(
            game, agent_index, policy, observation, action_mask, policy_memory, key
        )
    except UnobservedInputError as error:
        subject = f"the policy of {game.agents[agent_index]} reads {error}"
        is_traced = _is_traced((policy, observation, action_mask, key))
        start_memory = _TrackingMemory(policy_memory, _start_tracking(game, subject, is_traced, memory is None))
        return _act_by_tracking(game, agent_index, policy, observation, action_mask, start_memory, key)
    if not _is_traced(is_finite):
        _check_finite(game, agent_index, bool(is_finite))
    return action, next_memory


def _is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def _to_array(values: Any, dtype: type) -> Any:
    """Keep concrete values on the host, where they can be checked even under `jit`."""
    return jnp.asarray(values, dtype) if _is_traced(values) else np.asarray(values, dtype)


def _validate_observation(game: BoolRewardWrapper, agent: int, observation: ArrayLike) -> Array:
    array, num_states = _to_array(observation, np.float32), game.monitors[agent].num_states
    if array.shape != (game.observation_size,):
        raise UsageError(
            f"observation has shape {array.shape}; expected ({game.observation_size},), one agent's row of "
            "game.observe(state), which includes any time features and monitor state. For a batch, use jax.vmap"
        )
    if game.temporally_extended and not _is_traced(array) and not (array[-1] == np.arange(num_states)).any():
        raise UsageError(
            f"observation ends with {array[-1]:g}; expected the monitor state id of {game.agents[agent]}, a whole "
            f"number from 0 to {num_states - 1}"
        )
    return array


def _validate_action_mask(game: BoolRewardWrapper, agent: int, action_mask: ArrayLike | None) -> Array:
    num_actions, count = game.num_actions, game.action_counts[agent]
    if action_mask is None and getattr(game.env, "action_masks", None) is not None:
        raise UsageError("the environment masks actions, so action_mask is required: game.action_masks(state)[agent]")
    array = _to_array(np.ones(count) if action_mask is None else action_mask, bool)
    if array.shape not in ((num_actions,), (count,)):
        raise UsageError(f"action_mask has shape {array.shape}; expected ({count},), a boolean for each action")
    if not _is_traced(array) and not array[:count].any():
        raise UsageError(
            f"action_mask allows none of the {count} actions of {game.agents[agent]}; expected one or more"
        )
    return array[np.minimum(np.arange(num_actions), count - 1)] & (np.arange(num_actions) < count)


def _check_memory(policy: Policy, memory: Memory) -> None:
    actual, expected = (jax.tree.map(jnp.shape, tree) for tree in (memory, policy.initial_memory()))
    if actual != expected:
        raise UsageError(
            f"memory has the shapes {actual}; expected {expected}. Pass None on the first step of an episode, and then "
            "the memory that the previous call returned"
        )


def _check_finite(game: BoolRewardWrapper, agent: int, is_finite: bool) -> None:
    if not is_finite:
        raise UsageError(
            f"the policy of {game.agents[agent]} gives NaN for this observation; check that the observation is finite "
            "and that training did not diverge"
        )


@functools.partial(jax.jit, static_argnames=("game", "agent"))
def _act_on_observation(
    game: BoolRewardWrapper,
    agent: int,
    policy: Policy,
    observation: Array,
    action_mask: Array,
    memory: Memory,
    key: Array,
) -> tuple[Array, Array, Memory]:
    """Return the action, whether the policy's output is finite, and the next memory."""
    view: Any = ObservedView(game, agent, observation, action_mask)
    with use_full_precision():
        try:
            distribution, memory = apply_policy(policy, memory, view, agent)
        except (TypeError, AttributeError, ValueError) as error:
            if isinstance(error, UsageError):
                raise
            # An error that a `View` does not cause too comes from using a whole array of which one row is known.
            full_view = View(game, game.state_shapes, jnp.array(True))
            jax.eval_shape(lambda view: apply_policy(policy, memory, view, agent)[1], full_view)
            raise UnobservedInputError("the inputs of all agents") from error
        if (bounds := game.action_bounds) is not None:
            action = jnp.asarray(distribution.sample(seed=key), jnp.float32)
            return jnp.clip(action, *bounds[:, agent]), jnp.isfinite(action).all(), memory
    probabilities = jax.nn.softmax(mask_logits(distribution.logits, action_mask))
    return _sample_action(probabilities, key), jnp.isfinite(probabilities).all(), memory


@jax.jit
def _sample_action(probabilities: Array, key: Array) -> Array:
    return sample_categorical(probabilities, jax.random.uniform(key))


def _start_tracking(game: BoolRewardWrapper, subject: str, is_traced: bool, is_first_step: bool) -> PossibleStates:
    if is_traced:
        raise UsageError(f"{subject}, which select_action infers on the host; call it outside jit and vmap")
    if not is_first_step:
        raise UsageError(f"{subject}, which is inferred from the whole episode; pass memory=None on its first step")
    try:
        return PossibleStates.from_start(game)
    except NotEnumerableError as error:
        raise UsageError(
            f"{subject}, which cannot be inferred from its observations, because {error.reason}; play it with "
            "jaxltl.rollout, or train a neural policy such as ippo's"
        ) from None


def _act_by_tracking(
    game: BoolRewardWrapper,
    agent: int,
    policy: Policy,
    observation: Array,
    action_mask: Array,
    memory: _TrackingMemory,
    key: Array,
) -> tuple[Array, _TrackingMemory]:
    """Act as the policy does in every state that the agent's history allows, or raise if those states disagree."""
    if _is_traced((policy, observation, action_mask, memory, key)):
        raise UsageError("this memory tracks the game's state on the host; call select_action outside jit and vmap")
    possible = memory.possible_states.filter_by_observation(game, agent, observation, action_mask)
    results = jax.device_get(_evaluate_in_states(game, agent, policy, possible.get_states(game), memory.policy_memory))
    _check_finite(game, agent, np.isfinite(results[0]).all())
    if not all(np.allclose(leaf, leaf[0], rtol=0, atol=1e-6) for leaf in jax.tree.leaves(results)):
        raise UsageError(
            f"at step {possible.clock}, the observations of {game.agents[agent]} leave {len(possible.indices):,} "
            "possible states, in which its policy acts differently, so it reads what is hidden from the agent; play it "
            "with jaxltl.rollout, or train a neural policy such as ippo's"
        )
    probabilities, policy_memory = jax.tree.map(lambda leaf: leaf[0], results)
    action = _sample_action(probabilities, key)
    return action, _TrackingMemory(policy_memory, possible.advance(game, agent, int(action)))


@functools.partial(jax.jit, static_argnames=("game", "agent"))
def _evaluate_in_states(
    game: BoolRewardWrapper, agent: int, policy: Policy, states: GameState, memory: Memory
) -> tuple[Array, Memory]:
    """Return the action probabilities, shape [states, actions], and the next memory in each of `states`."""

    def evaluate_state(state: GameState) -> tuple[Array, Memory]:
        view = View(game, state, state.clock == 0)
        distribution, next_memory = apply_policy(policy, memory, view, agent)
        return jax.nn.softmax(mask_logits(distribution.logits, view.action_masks[agent])), next_memory

    with use_full_precision():
        return jax.vmap(evaluate_state)(states)
