"""The loss of Q-learning on masked sequences."""

import chex
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jaxltl.backend.control_flow import solve_backward_recurrence
from jaxltl.learners.array_ops import compute_masked_mean, gather_last_axis
from jaxltl.learners.metrics import Loss

DIAGNOSTIC_NAMES = ("q_value", "td_error")
"""The mean value of the actions taken, and the mean absolute difference from their targets."""


class Steps(struct.PyTreeNode):
    """One agent's sequences, with leaves of shape [time, ...]. The last step is only there to bootstrap from.

    Attributes:
        action_masks: Shape [time, ..., actions].
        actions, rewards: The agent's own.
        discounts: 0 where the episode ends.
        mask: False on padding, which changes no target, loss or count.
    """

    action_masks: Array
    actions: Array
    rewards: Array
    discounts: Array
    mask: Array


def select_greedy_actions(values: Array, action_masks: Array) -> Array:
    """Return the legal action of highest value. Both arguments have shape [..., actions]."""
    chex.assert_equal_shape([values, action_masks])
    return jnp.argmax(jnp.where(action_masks, values, -jnp.inf), axis=-1)


def compute_q_targets(selector_values: Array, target_values: Array, steps: Steps, lambda_: float) -> Array:
    """Compute Watkins's Q(lambda) targets, which at `lambda_=0` are the one-step targets.

    A return is followed only while the agent's actions are its greedy ones, so the behaviour policy does not matter.

    Args:
        selector_values, target_values: Action values, [time, ..., actions]. The first selects the greedy action and the
            second evaluates it, as in double Q-learning (van Hasselt and others, 2016).
        steps: The sequences.
        lambda_: The trace parameter.

    Returns:
        The target of every step but the last, shape [time - 1, ...].
    """
    chex.assert_equal_shape([steps.actions, steps.rewards, steps.discounts, steps.mask])
    greedy_actions = select_greedy_actions(selector_values, steps.action_masks)
    v_tp1 = gather_last_axis(target_values, greedy_actions)[1:]
    # The last target has no later one to follow.
    trace_tp1 = (lambda_ * (steps.mask & (steps.actions == greedy_actions)))[1:].at[-1].set(0)
    discount_t = steps.discounts[:-1]
    return solve_backward_recurrence(steps.rewards[:-1] + discount_t * (1 - trace_tp1) * v_tp1, discount_t * trace_tp1)


def compute_q_loss(
    taken_values: Array, selector_values: Array, target_values: Array, steps: Steps, lambda_: float
) -> Loss:
    """Compute the mean squared error of `taken_values`, [time, ...], against `compute_q_targets`, with diagnostics."""
    chex.assert_equal_shape([taken_values, steps.actions])
    targets = compute_q_targets(selector_values, target_values, steps, lambda_)
    errors, mask = taken_values[:-1] - lax.stop_gradient(targets), steps.mask[:-1]
    means = (compute_masked_mean(values, mask) for values in (taken_values[:-1], jnp.abs(errors)))
    return Loss(compute_masked_mean(errors**2, mask), dict(zip(DIAGNOSTIC_NAMES, means, strict=True)))
