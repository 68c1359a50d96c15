"""The losses of PPO (Schulman and others, 2017), with a mask and importance weights."""

import chex
import distrax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxltl.backend.control_flow import solve_backward_recurrence
from jaxltl.learners.array_ops import compute_masked_mean
from jaxltl.learners.metrics import Loss

MAX_LOG_RATIO = 20.0
"""A synthetic step's action can be so unlikely under the old policy that its ratio would overflow."""


class Samples(struct.PyTreeNode):
    """What the losses need of each step, under the parameters from before the update. All leaves have one shape.

    Attributes:
        log_probs: Of the actions that were taken.
        advantages: Their estimated advantages.
        values, targets: The critic's outputs, and their regression targets.
        weights: Truncated importance ratios; 1 without correction.
        mask: False on padding, which changes no loss, mean or count.
    """

    log_probs: Array
    advantages: Array
    values: Array
    targets: Array
    weights: Array
    mask: Array


def compute_advantages_and_targets(
    v_t: Array, v_tp1: Array, r_t: Array, discount_t: Array, lambda_: float, rho_t: Array
) -> tuple[Array, Array]:
    """Compute GAE, with V-trace's correction (Espeholt and others, 2018) wherever `rho_t` is not 1.

    Args:
        v_t, v_tp1: Values before and after each step, shape [time, ...].
        r_t: Rewards, of the same shape.
        discount_t: Discounts, which are 0 where the episode ends.
        lambda_: The trace parameter.
        rho_t: Truncated importance ratios of the actions taken. The traces truncate them again, at 1.

    Returns:
        Advantages and value targets, each of shape [time, ...].
    """
    chex.assert_equal_shape([v_t, v_tp1, r_t, discount_t, rho_t])
    delta_t, trace_t = r_t + discount_t * v_tp1 - v_t, discount_t * lambda_
    correction_t = solve_backward_recurrence(rho_t * delta_t, jnp.minimum(rho_t, 1.0) * trace_t)
    correction_tp1 = jnp.concatenate([correction_t[1:], jnp.zeros_like(correction_t[:1])])
    return delta_t + trace_t * correction_tp1, v_t + correction_t


def compute_policy_loss(
    distribution: distrax.Distribution,
    actions: Array,
    samples: Samples,
    clip: float,
    entropy_weight: Array,
    normalize_advantages: bool,
    variance_epsilon: float = 0.0,
) -> Loss:
    """Compute the negative of the clipped surrogate objective and the entropy bonus.

    Args:
        distribution: The current policy, with the batch shape of `samples`.
        actions: The actions that were taken, shape [*batch] or [*batch, dimensions].
        samples: Leaves of shape [*batch].
        clip: The clipping range of the probability ratio.
        entropy_weight: The weight of the entropy bonus.
        normalize_advantages: Whether the advantages are standardised over the unmasked samples.
        variance_epsilon: Added to their variance. If it is 0, 1e-8 is added to their standard deviation instead.

    Returns:
        The scalar loss. Its diagnostics are `policy_loss`, without the entropy bonus; `entropy`; `kl`, the mean of
        `ratio - 1 - log(ratio)`, which estimates KL(old policy || current policy); and `clip_fraction`.
    """
    log_probs, advantages = distribution.log_prob(actions), samples.advantages
    chex.assert_equal_shape([log_probs, samples.log_probs, advantages, samples.weights, samples.mask])
    if normalize_advantages:
        advantages -= compute_masked_mean(advantages, samples.mask)
        variance = compute_masked_mean(advantages**2, samples.mask)
        advantages /= jnp.sqrt(variance + variance_epsilon) if variance_epsilon else jnp.sqrt(variance) + 1e-8
    log_ratio = jnp.where(samples.mask, log_probs - samples.log_probs, 0.0)
    ratio = jnp.exp(jnp.minimum(log_ratio, MAX_LOG_RATIO))
    surrogate = jnp.minimum(ratio * advantages, jnp.clip(ratio, 1 - clip, 1 + clip) * advantages)
    objective, entropy = samples.weights * surrogate, distribution.entropy()
    diagnostics = {
        "policy_loss": -objective,
        "entropy": entropy,
        "kl": ratio - 1 - log_ratio,
        "clip_fraction": jnp.abs(ratio - 1) > clip,
    }
    return Loss(
        -compute_masked_mean(objective + entropy_weight * entropy, samples.mask),
        {name: compute_masked_mean(values, samples.mask) for name, values in diagnostics.items()},
    )


def compute_value_loss(values: Array, samples: Samples, clip: float | None) -> Array:
    """Compute half the mean squared error.

    Args:
        values: The critic's current outputs, with the shape of the leaves of `samples`.
        samples: The targets and the old values.
        clip: If set, each error is the larger of that of `values` and that of `values` clipped to near the old ones.

    Returns:
        A scalar.
    """
    chex.assert_equal_shape([values, samples.values, samples.targets])
    errors = (values - samples.targets) ** 2
    if clip is not None:
        clipped = samples.values + jnp.clip(values - samples.values, -clip, clip)
        errors = jnp.maximum(errors, (clipped - samples.targets) ** 2)
    return 0.5 * compute_masked_mean(errors, samples.mask)
