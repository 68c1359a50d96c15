"""Mapping a function over runs and over agents: `vmap` on an accelerator, and loops or sharding on a CPU."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxltl.backend.platform import is_cpu_backend
from jaxltl.utils.tree import tree_index

AGENT_MESH_AXIS = "agents"
_MIN_LOOPED_ROWS = 256


def with_sequential_vmap_on_cpu[T](function: Callable[..., T]) -> Callable[..., T]:
    """Jit `function`, and make its `vmap` a loop on a CPU, where batches of small matrix products are slow."""
    jitted = jax.jit(function)  # The batching rule calls it again, and finds the trace cached.
    looped = jax.custom_batching.sequential_vmap(jitted)
    return lambda *args: (looped if is_cpu_backend() else jitted)(*args)


def map_leading_axis[T](function: Callable[..., T], *inputs: Any) -> T:
    """Map `function` over the leading axis of `inputs`: with `vmap` on an accelerator, and with a loop on a CPU."""
    if _get_length(inputs) == 1 or not is_cpu_backend():
        return vmap_unless_singleton(function, *inputs)
    return lax.map(lambda row: function(*row), inputs)


def vmap_unless_singleton[T](function: Callable[..., T], *inputs: Any) -> T:
    """Map `function` over the leading axis of `inputs` with `vmap`, or call it directly if that axis has length 1."""
    if _get_length(inputs) == 1:
        return tree_index(function(*tree_index(inputs, 0)), None)
    return jax.vmap(function)(*inputs)


def map_agents[T](function: Callable[..., T], *inputs: Any) -> T:
    """Apply `map_leading_axis` over agents or parameter groups, divided among the devices of `AGENT_MESH_AXIS`."""
    num_devices, length = _count_agent_devices(), _get_length(inputs)
    if length == 1 or (num_devices == 1 and not is_cpu_backend()):
        return vmap_unless_singleton(function, *inputs)
    jitted = jax.jit(function)  # The conditional reuses the trace that gives the output shapes.

    def compute_row(row: Array) -> T:
        # The conditional skips padding. It also stops XLA from fusing `function` with the code around it, which would
        # make rounding depend on the number of devices.
        row_inputs = _get_row(inputs, row)
        zeros = jax.tree.map(jnp.zeros_like, jitted.eval_shape(*row_inputs))
        return lax.cond(row < length, jitted, lambda *_: zeros, *row_inputs)

    if num_devices == 1:
        return lax.map(compute_row, jnp.arange(length))
    rows_per_device = math.ceil(length / num_devices)
    rows = lax.axis_index(AGENT_MESH_AXIS) * rows_per_device + jnp.arange(rows_per_device)
    return tree_index(_all_gather(lax.map(compute_row, rows)), slice(length))


def update_agents[State, T](function: Callable[..., tuple[State, T]], state: State, *inputs: Any) -> tuple[State, T]:
    """Apply `map_agents` to a function that returns a new row of `state` first. One CPU device updates it in place."""
    length = _get_length(state)
    if length == 1 or _count_agent_devices() > 1 or not is_cpu_backend():
        return map_agents(function, state, *inputs)

    def update_row(state: State, row: Array) -> tuple[State, T]:
        new_row, outputs = function(*_get_row((state, *inputs), row))
        return jax.tree.map(lambda leaf, value: leaf.at[row].set(value), state, new_row), outputs

    return lax.scan(update_row, state, jnp.arange(length))


def should_loop_over_members(num_rows: int) -> bool:
    """Return whether agents that share parameters are faster in a loop than under `vmap`, with `num_rows` each."""
    return is_cpu_backend() and num_rows >= _MIN_LOOPED_ROWS


def map_losses[Params, T](
    compute_loss: Callable[..., tuple[Array, T]], params: Params, *inputs: Any
) -> tuple[Array, T]:
    """Apply `map_agents` to `compute_loss(params, *row)`: a scalar, differentiable in `params`, and auxiliary data.

    Each row's gradient is taken inside the loop, so that its activations stay in the cache and on its own device.
    """
    constant = lax.stop_gradient(params)
    compute_gradient = jax.value_and_grad(compute_loss, has_aux=True)
    (losses, auxiliary), grads = map_agents(lambda *row: compute_gradient(constant, *row), *inputs)
    # Each term has the value 0, and the rows' gradients as its derivative.
    terms = jax.tree.map(
        lambda grad, x, x0: (grad * (x - x0)).reshape(len(grad), -1).sum(axis=1), grads, params, constant
    )
    return jax.tree.reduce(jnp.add, terms, losses), auxiliary


def _count_agent_devices() -> int:
    return jax.sharding.get_abstract_mesh().shape.get(AGENT_MESH_AXIS, 1)


def _get_row[T](tree: T, row: Array) -> T:
    """Index the leading axis with a traced `row`, which NumPy leaves do not accept without conversion."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[row], tree)


def _get_length(inputs: Any) -> int:
    return len(jax.tree.leaves(inputs)[0])


def _all_gather[T](tree: T) -> T:
    """Concatenate the leading axis of `tree` over the agent mesh axis.

    Leaves are joined by dtype, because each collective synchronises the devices.
    """
    leaves, structure = jax.tree.flatten(tree)
    gathered: dict[int, Array] = {}
    for dtype in dict.fromkeys(leaf.dtype for leaf in leaves):
        flat, unravel = ravel_pytree({index: leaf for index, leaf in enumerate(leaves) if leaf.dtype == dtype})
        gathered |= jax.vmap(unravel)(lax.all_gather(flat, AGENT_MESH_AXIS))
    return jax.tree.unflatten(structure, [lax.collapse(gathered[index], 0, 2) for index in range(len(leaves))])
