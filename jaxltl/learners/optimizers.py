"""The optimizer of the neural learners: clipped Adam by default, or any optax transformation or schedule."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxltl.learners.metrics import Loss, to_loss
from jaxltl.networks.network import Params

type Optimizer = optax.GradientTransformation | optax.Schedule
"""A transformation replaces the default optimizer. A schedule replaces its learning rate, by gradient step."""

_BETA1 = 0.9


def make_clipped_adam(
    learning_rate: Array | float | optax.Schedule, max_norm: float, beta2: float, epsilon: float
) -> optax.GradientTransformation:
    """Fuse `optax.chain(clip_by_global_norm(max_norm), scale_by_adam(...), scale_by_learning_rate(...))`.

    Small batches are bound by this step. Folding the clipping and both bias corrections into scalars leaves one
    division for each parameter, where the chain has five. The state is that of its first two transformations.
    """

    def init(params: Params) -> optax.OptState:
        return optax.EmptyState(), optax.scale_by_adam().init(params)

    def update(grads: Params, state: Any, params: Params = None) -> tuple[Params, optax.OptState]:
        count, first_moment, second_moment = state[1]
        step_size = learning_rate(count) if callable(learning_rate) else learning_rate
        count = optax.safe_increment(count)
        grads = optax.tree.scale(max_norm / jnp.maximum(optax.tree.norm(grads), max_norm), grads)
        first_moment = optax.tree.update_moment(grads, first_moment, _BETA1, 1)
        second_moment = optax.tree.update_moment(grads, second_moment, beta2, 2)
        sqrt_bias_correction = jnp.sqrt(1 - beta2**count)
        step_size = step_size * sqrt_bias_correction / (1 - _BETA1**count)
        corrected_epsilon = epsilon * sqrt_bias_correction
        updates = jax.tree.map(
            lambda m, s: -step_size * m / (jnp.sqrt(s) + corrected_epsilon), first_moment, second_moment
        )
        return updates, (state[0], optax.ScaleByAdamState(count, first_moment, second_moment))

    return optax.GradientTransformation(init, update)


def resolve_optimizer(
    optimizer: Optimizer | None, learning_rate: Array | float, max_norm: float, beta2: float, epsilon: float
) -> optax.GradientTransformation:
    """Return the user's transformation, or clipped Adam with the user's schedule or else `learning_rate`."""
    if isinstance(optimizer, optax.GradientTransformation):
        return optimizer
    return make_clipped_adam(learning_rate if optimizer is None else optimizer, max_norm, beta2, epsilon)


def take_gradient_step[Losses: (Array, Loss)](
    optimizer: optax.GradientTransformation,
    compute_losses: Callable[[Params], Losses],
    weights: Array,
    params: Params,
    state: optax.OptState,
) -> tuple[Params, optax.OptState, Losses]:
    """Take one step on the weighted sum of several agents' losses.

    Args:
        optimizer: It also receives `value`, `grad` and `value_fn`, which line searches and plateau schedules read.
        compute_losses: Maps the parameters to the losses, shape [agents], as an array or with diagnostics.
        weights: Shape [agents].
        params: The parameters.
        state: The optimizer's state.

    Returns:
        The new parameters and state, and the losses before the step.
    """

    def compute_total(params: Params) -> tuple[Array, Losses]:
        losses = compute_losses(params)
        return (weights * to_loss(losses).total).sum(), losses

    (total, losses), grads = jax.value_and_grad(compute_total, has_aux=True)(params)
    updates, state = optax.with_extra_args_support(optimizer).update(
        grads, state, params, value=total, grad=grads, value_fn=lambda params: compute_total(params)[0]
    )
    return optax.apply_updates(params, updates), state, losses
