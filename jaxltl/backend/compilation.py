"""Compiler options, and compilation of several programs at once."""

import functools
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from jaxltl.backend.platform import is_cpu_backend

_MAX_CONCURRENT_COMPILATIONS = 4
"""One compilation can use 1 GB of host memory."""


def compile_concurrently(programs: Iterable[jax.stages.Lowered]) -> list[jax.stages.Compiled]:
    """Compile `programs` in threads, because much of one compilation uses a single core."""
    with ThreadPoolExecutor(_MAX_CONCURRENT_COMPILATIONS) as pool:
        return list(pool.map(lambda program: program.compile(), programs))


def get_compiler_options(level: int = 1) -> dict[str, Any]:
    """Return XLA's options for a program of the optimization `level`, which only a CPU applies.

    Level 1 vectorises loops, so higher levels take half as long again to compile and run no faster. Level 0 compiles
    faster still, and runs about six times slower.
    """
    return {"xla_backend_optimization_level": level, "xla_cpu_prefer_vector_width": 512} if is_cpu_backend() else {}


def jit_with_reduced_optimization[T](
    function: Callable[..., T], static_argnames: str | tuple[str, ...] = (), level: int = 1
) -> Callable[..., T]:
    """Jit `function` with `get_compiler_options(level)`. Inside another program, that program's options apply."""

    # The options are read on the first call, because reading the platform starts the backend.
    @functools.cache
    def get_jitted(level: int) -> Callable[..., T]:
        return jax.jit(function, static_argnames=static_argnames, compiler_options=get_compiler_options(level))

    @functools.wraps(function)
    def call_jitted(*args: Any, **kwargs: Any) -> T:
        return get_jitted(0 if jax.config.read("jax_disable_most_optimizations") else level)(*args, **kwargs)

    return call_jitted
