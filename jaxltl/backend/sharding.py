"""Sharding of independent runs across the local devices."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxltl.backend.compilation import get_compiler_options
from jaxltl.backend.mapping import AGENT_MESH_AXIS, with_sequential_vmap_on_cpu
from jaxltl.backend.platform import is_cpu_backend

_RUNS = PartitionSpec("runs")


class RunSharding:
    """Shards up to `num_runs` independent runs across the local devices, padded to a multiple of the shard count.

    On a CPU with more cores than runs, each run is replicated on up to `max_devices_per_run` devices, among which only
    `map_agents` is partitioned.

    Attributes:
        num_devices: The number of devices in use.
    """

    def __init__(self, num_runs: int, max_devices_per_run: int = 1) -> None:
        runs_per_shard = math.ceil(num_runs / jax.local_device_count())
        num_shards = math.ceil(num_runs / runs_per_shard)
        devices_per_shard = min(max_devices_per_run, jax.local_device_count() // num_shards) if is_cpu_backend() else 1
        self.num_devices, self._num_padded_runs = num_shards * devices_per_shard, num_shards * runs_per_shard
        devices = np.reshape(jax.local_devices()[: self.num_devices], (num_shards, devices_per_shard))
        self._sharding = NamedSharding(Mesh(devices, ("runs", AGENT_MESH_AXIS)), _RUNS)

    def stack_and_shard[T](self, runs: Sequence[T], padding: T | None = None) -> T:
        """Stack pytrees of one structure and shard the new axis. By default, `padding` is the first of `runs`."""
        padded = [*runs, *[runs[0] if padding is None else padding] * (self._num_padded_runs - len(runs))]
        return jax.device_put(jax.tree.map(lambda *leaves: np.stack(leaves), *padded), self._sharding)

    def to_sharded_shape(self, array: Any) -> jax.ShapeDtypeStruct:
        """Return the shape and dtype of `array`, with this sharding."""
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=self._sharding)

    def jit_sharded(self, function: Callable[..., Any], donate: bool = False) -> Any:
        """Jit `function`, mapped over the leading axis of sharded arguments.

        Args:
            function: The function of one run.
            donate: Whether to donate the buffers of the first argument.
        """
        return _build_sharded_program(function, self._sharding.mesh, donate)


@functools.lru_cache(maxsize=32)
def _build_sharded_program(function: Callable[..., Any], mesh: Mesh, donate: bool) -> Any:
    batched = jax.vmap(with_sequential_vmap_on_cpu(function))
    sharded = jax.shard_map(batched, mesh=mesh, in_specs=_RUNS, out_specs=_RUNS, check_vma=False)
    options = get_compiler_options()
    if mesh.size == jax.local_device_count() > 1:
        # Every core is busy already, so intra-op parallelism would only add contention.
        options["xla_disable_hlo_passes"] = "cpu-parallel-task-assigner"
    return jax.jit(sharded, donate_argnums=(0,) if donate else (), compiler_options=options)
