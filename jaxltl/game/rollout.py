"""Trajectory collection in parallel environments, shared by training, verification and animation."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jaxltl.backend.control_flow import hoist_from_scan, replace_where, scan_steps
from jaxltl.backend.kernels import fuse_small_products
from jaxltl.game.env import require_copyable_state
from jaxltl.game.game import BoolRewardWrapper, GameState, StepResult, compute_objective_reward
from jaxltl.game.joint_policy import JointPolicy, sample_action_noise
from jaxltl.game.policy import Memory, View
from jaxltl.game.restarts import RestartPool, Restarts
from jaxltl.utils.numerics import use_default_numerics
from jaxltl.utils.tree import tree_index, tree_where


class Runner(struct.PyTreeNode):
    """The rollout state of parallel environments. Every leaf outside `pool` has the leading axis [environments].

    Attributes:
        view: The policy input for the next step.
        memory: The recurrent state (carry) of all agents. For a `Profile` it is a tuple with an entry for each.
        true_start: Whether the current episode began with a reset rather than a restart from `pool`.
        pool: Visited states to restart from, or None if restarts are disabled.
    """

    view: View
    memory: Memory
    true_start: Array
    pool: RestartPool | None = None

    @classmethod
    @use_default_numerics()
    def start(
        cls, game: BoolRewardWrapper, profile: JointPolicy, key: Array, num_envs: int, pool_size: int = 0
    ) -> Self:
        """Reset parallel environments.

        Args:
            game: The game to play.
            profile: The policies, which supply the initial memory.
            key: The PRNG key for the resets.
            num_envs: The number of environments.
            pool_size: The capacity of the restart pool. 0 disables restarts.

        Returns:
            A runner at the first step of an episode in every environment.
        """
        if pool_size:
            require_copyable_state(game.env, "restarting from a visited state", "set restart_probability=0")
        states = jax.vmap(game.reset)(jax.random.split(key, num_envs))
        memory = _init_memory(game, profile, num_envs)
        pool = RestartPool.create_empty(tree_index(states, 0), pool_size) if pool_size else None
        return cls(View(game, states, jnp.ones(num_envs, bool)), memory, jnp.ones(num_envs, bool), pool)


class Window(struct.PyTreeNode):
    """A batch of trajectories from one rollout. Every leaf has the leading axes [time, environments].

    Attributes:
        views: The policy input of each step.
        actions: The sampled actions, shape [time, environments, agents], with a last axis of dimensions if continuous.
        log_probs: The log-probability of each sampled action, shape [time, environments, agents].
        results: The rewards and episode-end flags of each step.
        reached: The next state of each step, before any reset.
        next_views: The policy input of the next step, after any reset.
        true_start: Whether the step's episode began with a reset. Only those count towards curves and verdicts.
    """

    views: View
    actions: Array
    log_probs: Array
    results: StepResult
    reached: GameState
    next_views: View
    true_start: Array

    @property
    def views_and_last(self) -> View:
        """`views` followed by the view to bootstrap from, with leading axes [time + 1, environments]."""
        return jax.tree.map(
            lambda leaf, next_leaf: jnp.concatenate([leaf, next_leaf[-1:]]), self.views, self.next_views
        )


class _StepInputs(NamedTuple):
    """The pre-sampled randomness of one step in every environment. `reset` is the input of `hoist_from_scan`."""

    action_noise: Array
    env_noise: Array
    reset: Any


def _init_memory(game: BoolRewardWrapper, profile: JointPolicy, num_envs: int) -> Memory:
    return jax.vmap(lambda: profile.initial_memory(game), axis_size=num_envs)()


def is_outcome_decided(game: BoolRewardWrapper, monitors: Array, agent: Array | int | None) -> Array:
    """Return whether the monitor of `agent`, or else every monitor, is decided. Maps [..., agents] to [...]."""
    is_decided = game.is_decided(monitors)
    return is_decided.all(axis=-1) if agent is None else is_decided[..., agent]


def _terminate_if_decided(
    game: BoolRewardWrapper, next_states: GameState, results: StepResult, agent: Array | None
) -> StepResult:
    """Terminate each episode whose outcome is decided, and set the rewards to the objective reward."""
    is_decided = is_outcome_decided(game, next_states.monitors, agent)
    satisfied = results.satisfied | compute_objective_reward(
        is_decided[:, None], game.is_accepting(next_states.monitors)
    )
    return results.replace(
        terminated=results.terminated | is_decided, satisfied=satisfied, rewards=satisfied.astype(jnp.float32)
    )


@use_default_numerics()
def rollout(
    profile: JointPolicy,
    runner: Runner,
    key: Array,
    num_steps: int,
    restart_probability: float = 0.0,
    late_restarts: float = 0.0,
    stop_when_decided: bool = False,
    deciding_agent: Array | None = None,
) -> tuple[Runner, Window]:
    """Collect trajectories, automatically resetting each environment whose episode ends.

    Args:
        profile: The policies that act.
        runner: The state to continue from, from `Runner.start` or a previous rollout.
        key: A PRNG key.
        num_steps: The number of steps in each environment.
        restart_probability: The probability that a new episode starts from a state in `runner.pool`, if it has one.
        late_restarts: The fraction of those restarts whose remaining time is log-uniform instead of uniform.
        stop_when_decided: Terminate an episode as soon as no monitor's verdict can change. The rewards are then the
            objective reward.
        deciding_agent: If given, `stop_when_decided` reads only the monitor of the agent with this index.

    Returns:
        The runner after the last step, and the trajectories, with leading axes [num_steps, environments].
    """
    game, pool = runner.view.game, runner.pool
    num_envs = len(runner.true_start)
    shape = (num_steps, num_envs)
    action_key, step_key, reset_key, restart_key = jax.random.split(key, 4)
    restarts = pool and pool.sample_restarts(restart_key, shape, restart_probability, late_restarts, game.horizon)

    def start_episodes(noise: tuple[Array, Restarts | None]) -> tuple[GameState, Array]:
        states, restarts = jax.vmap(game.reset)(jax.random.split(noise[0], num_envs)), noise[1]
        if pool is None or restarts is None:
            return states, jnp.ones(num_envs, bool)
        pool_states = tree_index(pool.states, restarts.slots).replace(clock=restarts.clocks)
        return tree_where(restarts.mask, pool_states, states), ~restarts.mask

    reset_inputs: Any = jax.random.split(reset_key, num_steps)
    if not game.is_on_host:
        reset_inputs, get_hoisted_states = hoist_from_scan(start_episodes, (reset_inputs, restarts))

    def get_start_states(reset_input: Any, done: Array, last_states: GameState) -> tuple[GameState, Array]:
        if not game.is_on_host:
            return get_hoisted_states(reset_input)
        # A reset on the host is costly, so only the episodes that have ended get one.
        states = jax.vmap(game.reset_if)(done, jax.random.split(reset_input, num_envs), last_states)
        return states, jnp.ones(num_envs, bool)

    def step_envs(runner: Runner, inputs: _StepInputs) -> tuple[Runner, Window]:
        with fuse_small_products(num_envs * len(game.agents)):
            actions, log_probs, memory = jax.vmap(profile.sample)(runner.memory, runner.view, inputs.action_noise)
        next_states, results = jax.vmap(game.step_with_noise)(inputs.env_noise, runner.view.state, actions)
        if stop_when_decided:
            results = _terminate_if_decided(game, next_states, results, deciding_agent)
        (states, true_start), memory = replace_where(
            results.done,
            lambda: (get_start_states(inputs.reset, results.done, next_states), _init_memory(game, profile, num_envs)),
            ((next_states, runner.true_start), memory),
        )
        step = Window(runner.view, actions, log_probs, results, next_states, None, runner.true_start)  # type: ignore[arg-type]
        return Runner(View(game, states, results.done), memory, true_start), step

    inputs = _StepInputs(
        sample_action_noise(game, action_key, shape), game.sample_step_noise(step_key, shape), reset_inputs
    )
    runner, window = scan_steps(step_envs, runner.replace(pool=None), inputs)
    next_views = jax.tree.map(lambda views, last: jnp.concatenate([views[1:], last[None]]), window.views, runner.view)
    window = window.replace(next_views=next_views)
    if pool is not None:
        pool = pool.add_states(jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), window.views.state))
    return runner.replace(pool=pool), window
