"""The allocation of samples to entries: evenly, and to those that the solution or a deviation from it plays."""

import chex
import jax
import jax.numpy as jnp
from jax import Array

from jaxltl.utils.contraction import contract_axis

_ALLOCATION_EXPONENT = 2 / 3
"""Counts proportional to this power of the weights minimize `sum(weights / sqrt(counts))`, a bound on the error."""


def compute_entry_weights(plays: Array, joint_action_shape: tuple[int, ...]) -> Array:
    """Weight the played entries, and those in which one agent deviates from them.

    Args:
        plays: How often each entry was played, shape [entries].
        joint_action_shape: The size of each agent's action axis.

    Returns:
        Non-negative weights, shape [entries].
    """
    plays = plays.reshape(-1, *joint_action_shape)
    deviations = sum(
        jnp.expand_dims(contract_axis(plays, jnp.full((size, 1), 1 / size), axis), axis)
        for axis, size in enumerate(joint_action_shape, start=1)
    )
    return (plays + deviations).ravel() ** _ALLOCATION_EXPONENT


def sample_entries(
    key: Array, visits: Array, weights: Array, entry_mask: Array, focus: Array | float, shape: tuple[int, int]
) -> Array:
    """Select the entries to sample next, in proportion to how far their counts are below their share of the total.

    Args:
        key: A PRNG key.
        visits: The number of samples of each entry so far, shape [entries].
        weights: From `compute_entry_weights`.
        entry_mask: True for the entries that may be selected, shape [entries].
        focus: The share of all samples that is allocated by `weights`. The rest is uniform.
        shape: The number of entries to select, and the number of samples that each selection gets.

    Returns:
        Sorted entry indices, shape [shape[0]], which may repeat.
    """
    chex.assert_equal_shape([visits, weights, entry_mask])
    num_selections, num_samples = shape
    visits, weights = visits.astype(jnp.float32), weights * entry_mask
    focus = jnp.where(weights.any(), focus, 0)
    shares = (1 - focus) * entry_mask / entry_mask.sum() + focus * weights / jnp.maximum(weights.sum(), 1e-30)
    deficits = jnp.maximum(shares * (visits.sum() + num_selections * num_samples) - visits, 0)
    # An entry without samples takes priority, because the states that it leads to may be undiscovered.
    priorities = deficits * (1 + num_samples / (visits + 1))
    # Integer sums are exact, so an entry of priority 0 is never selected.
    cumulative = jnp.cumsum(jnp.ceil(priorities / priorities.sum() * 2**30).astype(jnp.int32))
    stride = cumulative[-1] // num_selections
    positions = jnp.arange(num_selections) * stride + jax.random.randint(key, (), 0, stride)
    return jnp.searchsorted(cumulative, positions, side="right").astype(jnp.int32)
