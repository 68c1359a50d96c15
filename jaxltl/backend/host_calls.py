"""Calls from a compiled program to Python."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.experimental.buffer_callback import buffer_callback

from jaxltl.backend.platform import is_cpu_backend
from jaxltl.utils.host_errors import wrap_host_error


def call_on_host(
    function: Callable[[np.ndarray], Sequence[np.ndarray]], output_shapes: Sequence[jax.ShapeDtypeStruct], row: Array
) -> list[Array]:
    """Call a pure, batched Python function on one row. Any number of enclosing `vmap`s make a single call.

    Args:
        function: Maps rows, shape [batch, width], to arrays with the leading axis [batch]. An exception aborts the
            program, and `unwrap_host_errors` restores it.
        output_shapes: The shapes and dtypes of the results for one row.
        row: The input, shape [width].
    """

    def compute_outputs(rows: Any) -> list[np.ndarray]:
        rows = np.asarray(rows)
        batch_shape = rows.shape[:-1]
        try:
            outputs = function(rows.reshape(math.prod(batch_shape), -1))
        except BaseException as error:
            raise wrap_host_error(error) from None
        return [output.reshape(batch_shape + shape.shape) for output, shape in zip(outputs, output_shapes, strict=True)]

    def write_outputs(context: Any, buffers: Sequence[Any], rows: Any) -> None:
        for buffer, output in zip(buffers, compute_outputs(rows), strict=True):
            np.asarray(buffer)[...] = output

    if is_cpu_backend():  # `pure_callback` copies its input to a JAX array, which costs more than a small step.
        return buffer_callback(write_outputs, list(output_shapes), vmap_method="broadcast_all")(row)
    return jax.pure_callback(compute_outputs, list(output_shapes), row, vmap_method="broadcast_all")
