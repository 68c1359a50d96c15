"""Cooperative plans: joint policies that maximize a weighted sum of the agents' satisfaction probabilities."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxltl.backend.compilation import jit_with_reduced_optimization
from jaxltl.game.game import BoolRewardWrapper
from jaxltl.normal_form.stage_games import compute_joint_action_mask
from jaxltl.verify.exact import bellman
from jaxltl.verify.exact.model import ExactModel

_TIE_BREAK_WEIGHT = 1e-6
"""Added to every weight, so that an agent of weight 0 still succeeds where that costs the others nothing."""


@dataclasses.dataclass(frozen=True)
class CooperativePlan:
    """A deterministic joint policy of the whole state and the clock.

    Attributes:
        weights: The non-negative weights that it maximizes, shape [agents].
        actions: Shape [time, agents, states].
        satisfaction: Its satisfaction probabilities, shape [agents].
        bound: An upper bound on `weights @ satisfaction` under any joint policy, including the rounding allowance.
    """

    weights: np.ndarray
    actions: np.ndarray
    satisfaction: np.ndarray
    bound: float


def compute_cooperative_plan(game: BoolRewardWrapper, model: ExactModel, weights: np.ndarray) -> CooperativePlan:
    """Solve the MDP in which one controller chooses the joint action, for non-negative `weights`, shape [agents]."""
    perturbed_weights = weights + _TIE_BREAK_WEIGHT * weights.max()
    with jax.enable_x64(True):
        values, actions = jax.device_get(_maximize_weighted_sum(model, perturbed_weights, game.horizon))
    satisfaction = np.clip(np.average(values, axis=1, weights=np.asarray(model.start, float)), 0, 1)
    bound = perturbed_weights @ (satisfaction + bellman.get_rounding_allowance(game.horizon))
    return CooperativePlan(weights, actions, satisfaction, float(bound))


@functools.partial(jit_with_reduced_optimization, static_argnames="horizon")
def _maximize_weighted_sum(model: ExactModel, weights: Array, horizon: int) -> tuple[Array, Array]:
    """Return the optimal plan's values at time 0, [agents, states], and its actions, [time, agents, states]."""
    model, num_actions = bellman.convert_to_float64(model), model.action_masks.shape[1]
    joint_mask = compute_joint_action_mask(model.action_masks)

    def back_up_values(next_values: Array, clock: Array) -> tuple[Array, Array]:
        compute_values = functools.partial(bellman.compute_outcome_values, model, is_last_step=clock == horizon - 1)
        outcome_values = jax.vmap(compute_values)(next_values, jnp.arange(model.num_agents))
        payoffs = bellman.compute_joint_action_values(model, jnp.tensordot(weights, outcome_values, 1))
        joint_actions = jnp.where(joint_mask, payoffs, -jnp.inf).reshape(-1, model.num_states).argmax(axis=0)
        actions = jnp.stack(jnp.unravel_index(joint_actions, joint_mask.shape[:-1]))
        probabilities = bellman.compute_outcome_probabilities(model, jax.nn.one_hot(actions, num_actions, axis=1))
        values = jax.vmap(bellman.compute_state_values, (0, None))(outcome_values, probabilities)
        return values, actions.astype(np.min_scalar_type(-num_actions))

    return lax.scan(back_up_values, jnp.zeros((model.num_agents, model.num_states)), jnp.arange(horizon), reverse=True)
