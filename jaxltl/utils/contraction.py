"""Weighted sums and maxima over one axis of a table."""

import functools

import jax.numpy as jnp
from jax import Array

MAX_UNROLLED_LENGTH = 32


def contract_axis(table: Array, weights: Array, axis: int) -> Array:
    """Sum `table` over `axis`, weighted by `weights`.

    A short axis is unrolled into a sum that XLA fuses with its inputs. Unrolling a long one would be slow to compile.

    Args:
        table: Shape [..., states], with length n on `axis`.
        weights: Shape [n, states].
        axis: The axis of `table` to contract.

    Returns:
        An array with the shape of `table` without `axis`.
    """
    if len(weights) > MAX_UNROLLED_LENGTH:
        return (jnp.moveaxis(table, axis, -1) * jnp.moveaxis(weights, 0, -1)).sum(axis=-1)
    slices = jnp.unstack(table, axis=axis)
    return sum(table_slice * weight for table_slice, weight in zip(slices, weights, strict=True))  # type: ignore[return-value]


def maximize_axis(table: Array, axis: int) -> Array:
    """Compute `table.max(axis, keepdims=True)`, with a short axis unrolled as in `contract_axis`.

    On a CPU, a reduction whose result is broadcast back over the same axis is many times slower than the unrolled form.
    """
    if table.shape[axis] > MAX_UNROLLED_LENGTH:
        return table.max(axis=axis, keepdims=True)
    return functools.reduce(jnp.maximum, jnp.split(table, table.shape[axis], axis))


def find_maxima(table: Array) -> tuple[Array, Array]:
    """Compute `table.max(axis=0)` and `table.argmax(axis=0)`. A short axis is unrolled, which vectorises on a CPU."""
    if len(table) > MAX_UNROLLED_LENGTH:
        return table.max(axis=0), table.argmax(axis=0)
    maxima, indices = maximize_axis(table, 0)[0], jnp.zeros(table.shape[1:], jnp.int32)
    for index in reversed(range(len(table))):
        indices = jnp.where(table[index] == maxima, index, indices)
    return maxima, indices
