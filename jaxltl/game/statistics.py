"""Statistics of a game from a short random rollout, used to size or reject tabular learners before training."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxltl.backend.compilation import jit_with_reduced_optimization
from jaxltl.game.digests import hash_joint_observation
from jaxltl.game.game import BoolRewardWrapper
from jaxltl.game.information import describe_difference
from jaxltl.game.sampled_play import EmpiricalModel, SampledPlay, make_uniform_profile, sample_window
from jaxltl.utils.hashing import pack_words, to_uint64
from jaxltl.utils.numerics import use_default_numerics

_NUM_ENVS, _NUM_STEPS = 64, 128


@dataclasses.dataclass(frozen=True)
class GameStatistics:
    """Estimates from uniformly random play.

    Attributes:
        num_joint_observations: A lower estimate of the number of distinct joint observations, ignoring the clock.
        num_env_observations: The same, ignoring the monitor states too.
        is_joint_observation_visible: Whether every agent's observation determined the joint observation.
        is_state_observed: Whether every agent's observation determined the environment state and all monitor states.
        hidden_from_agents: For each agent, the part of the state that the joint observation depends on and its
            history did not determine, or "".
        state_hidden_from_agents: The same for the whole state, whether or not an observation depends on it.
        has_time_dependent_state: Whether some element of the environment state increased on every step, or decreased
            on every step.
    """

    num_joint_observations: int
    num_env_observations: int
    is_joint_observation_visible: bool
    is_state_observed: bool
    hidden_from_agents: tuple[str, ...]
    state_hidden_from_agents: tuple[str, ...]
    has_time_dependent_state: bool

    @property
    def is_state_determined_by_history(self) -> bool:
        """Whether every agent's history determined the environment state and all monitor states."""
        return not any(self.state_hidden_from_agents)


@functools.lru_cache(maxsize=32)
@use_default_numerics()
def estimate_game_statistics(game: BoolRewardWrapper) -> GameStatistics:
    """Estimate statistics from uniform play with a fixed seed. The result is concrete even under `jax.jit`."""

    def sample_play() -> tuple[SampledPlay, Array, Array]:
        window = sample_window(game, make_uniform_profile(game), _NUM_ENVS, _NUM_STEPS)
        states, next_states = jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), (window.views.state, window.reached))
        env_digests = jax.vmap(lambda state: hash_joint_observation(game, game.init_from_env_state(state.env)))(states)
        differences = jax.vmap(lambda before, after: pack_words(after.env) - pack_words(before.env))(
            states, next_states
        )
        differences = differences.astype(jnp.int32)
        is_monotonic = (differences > 0).all(axis=0) | (differences < 0).all(axis=0)
        return SampledPlay.from_window(window), env_digests, is_monotonic.any()

    with jax.core.eval_context():
        play, env_digests, has_time_dependent_state = jax.device_get(
            jit_with_reduced_optimization(sample_play, level=0)()
        )
        model = EmpiricalModel.from_play(play)
        hidden_from_agents = tuple(map(model.describe_hidden_joint_observation, range(len(game.agents))))
        state_hidden_from_agents = tuple(
            describe_difference(game, model.states, graph.first_ambiguities) for graph in model.graphs
        )
    aliased_states = [graph.aliased_states for graph in model.graphs]
    joint_observations = model.joint_observations
    return GameStatistics(
        num_joint_observations=_estimate_distinct_count(play.joint_digests[:-1]),
        num_env_observations=_estimate_distinct_count(env_digests),
        is_joint_observation_visible=all(
            np.array_equal(joint_observations[pairs.first], joint_observations[pairs.second])
            for pairs in aliased_states
        ),
        is_state_observed=not any(aliased_states),
        hidden_from_agents=hidden_from_agents,
        state_hidden_from_agents=state_hidden_from_agents,
        has_time_dependent_state=bool(has_time_dependent_state),
    )


def _estimate_distinct_count(digests: Array) -> int:
    """Apply the bias-corrected Chao1 estimator: many digests seen only once imply many more never seen."""
    _, counts = np.unique(to_uint64(digests), return_counts=True)
    singletons, doubletons = int(np.sum(counts == 1)), int(np.sum(counts == 2))
    return len(counts) + singletons * (singletons - 1) // (2 * (doubletons + 1))
