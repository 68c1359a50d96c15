"""Sampling of categories and permutations."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_MAX_UNROLLED_CATEGORIES = 16


def sample_categorical(probabilities: Array, uniform: Array) -> Array:
    """Sample by inverse CDF, never selecting a category of probability zero.

    Args:
        probabilities: Non-negative weights, shape [..., categories].
        uniform: Uniform samples in [0, 1), shape [...].

    Returns:
        Category indices, shape [...].
    """
    num_categories = probabilities.shape[-1]
    if num_categories > _MAX_UNROLLED_CATEGORIES:
        cumulative = jnp.cumsum(probabilities, axis=-1)
        exceeds_sample = (cumulative > uniform[..., None] * cumulative[..., -1:]) & (probabilities > 0)
        return jnp.where(exceeds_sample, jnp.arange(num_categories), num_categories - 1).min(axis=-1)
    # Unrolled, the search is one elementwise kernel. A category of probability zero repeats the preceding partial sum.
    *partial_sums, total = itertools.accumulate(jnp.unstack(probabilities, axis=-1))
    threshold = uniform * total
    is_skipped = (((partial_sum <= threshold) & (partial_sum < total)) for partial_sum in partial_sums)
    return sum(is_skipped, jnp.zeros(threshold.shape, jnp.int32))


def sample_permutation(key: Array, count: int) -> Array:
    """Return a random permutation of `range(count)`, shape [count], for a `count` of up to a few million.

    Each index is packed into the low bits of its random sort key, because XLA sorts one array many times faster than
    the key-value pair that `jax.random.permutation` sorts.
    """
    index_mask = np.uint32((1 << (count - 1).bit_length()) - 1)
    sort_keys = (jax.random.bits(key, (count,), jnp.uint32) & ~index_mask) | jnp.arange(count, dtype=jnp.uint32)
    return (lax.sort(sort_keys, is_stable=False) & index_mask).astype(jnp.int32)
