"""Training many jobs with one compiled program.

Jobs are split into batches that fit in memory. A batch trains in chunks of updates, between which the host runs hooks.
"""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import struct
from threadpoolctl import ThreadpoolController

from jaxltl.backend.compilation import compile_concurrently, jit_with_reduced_optimization
from jaxltl.backend.platform import get_max_parallel_runs
from jaxltl.backend.sharding import RunSharding
from jaxltl.game.profile import Profile
from jaxltl.learners.base import Learner, LearnerState
from jaxltl.learners.metrics import Metrics
from jaxltl.storage.run_directory import ANY_SHAPE
from jaxltl.storage.seed_files import stack_curves
from jaxltl.training.callbacks import Callbacks, to_callback_tuple
from jaxltl.training.dispatch import CallbackDispatcher
from jaxltl.training.memory import (
    CompiledProgram,
    MemorySize,
    count_jobs_per_device,
    fit_batch_size,
    get_memory_limits,
    measure_device_bytes,
)
from jaxltl.utils.host_errors import unwrap_host_errors
from jaxltl.utils.numerics import use_default_numerics
from jaxltl.utils.tree import tree_index, unwrap_keys, wrap_keys

CHUNK_SECONDS = 0.5
"""The target duration of a chunk."""
_CHUNK_UPDATES = 1024
"""The maximum number of updates in a chunk."""


class TrainingJob(NamedTuple):
    """One learner on one seed. The learners of a `Trainer` differ only in their rates (traced hyperparameters)."""

    learner: Learner[Any, Any]
    seed: int
    config_label: str = ""


class Snapshot(struct.PyTreeNode):
    """The checkpoint of one job, on the host. Random keys are stored as their key data."""

    state: LearnerState[Any]
    curves: Metrics


class TrainingHooks:
    """The host's callbacks in `Trainer.train_jobs`. By default, every job trains from the start to the end."""

    def load_snapshot(self, job: TrainingJob, trainer: Trainer) -> Snapshot | None:
        """Return the snapshot to resume `job` from, or None to initialise it."""
        return None

    def wrap_batch(self, batch: JobBatch) -> contextlib.AbstractContextManager[None]:
        """Return the context in which all the chunks of `batch` run."""
        return contextlib.nullcontext()

    def wrap_chunk(self, batch: JobBatch) -> contextlib.AbstractContextManager[None]:
        """Return the context in which the next chunk of `batch` runs."""
        return contextlib.nullcontext()

    def get_max_chunk_updates(self, batch: JobBatch) -> np.ndarray:
        """Return the maximum number of updates of each job in the next chunk, shape [jobs]."""
        return batch.remaining_updates

    def should_stop(self) -> bool:
        """Return whether to end the current batch before its next chunk."""
        return False


class Trainer:
    """The compiled program that trains one batch of a learner's jobs.

    A CPU runs one job per device, since more would run sequentially. An accelerator runs as many as fit in memory.

    Attributes:
        batch_size: The maximum number of jobs in a batch.
        memory_usage: The memory that a batch takes.
        max_chunk_size: The maximum number of updates in a chunk.
    """

    def __init__(self, learner: Learner[Any, Any], num_jobs: int, memory_limit_gb: float | None = None) -> None:
        self.learner = learner
        self.chunk_size = 1  # Updates in the next chunk.
        self.max_chunk_size = min(learner.settings.num_updates, _CHUNK_UPDATES)
        limits = get_memory_limits(memory_limit_gb)
        self.batch_size = get_max_parallel_runs(num_jobs)
        self._state_shapes = jax.eval_shape(_init_job, (learner, np.uint32(0)))
        state_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self._state_shapes))
        # The state's size is a lower bound, which avoids compiling a batch that cannot fit.
        self.memory_usage = MemorySize(
            self.batch_size * state_bytes, count_jobs_per_device(self.batch_size) * state_bytes
        )
        self._reduce_batch_size(limits)
        self._compile_programs()
        while self._reduce_batch_size(limits):
            self._compile_programs()
        self._thread_pools = ThreadpoolController()

    def _reduce_batch_size(self, limits: MemorySize) -> bool:
        """Reduce `batch_size` to what `limits` allow, and return whether it changed."""
        previous_size = self.batch_size
        self.batch_size = fit_batch_size(previous_size, self.memory_usage, limits)
        return self.batch_size < previous_size

    def _compile_programs(self) -> None:
        num_agent_shards = self.learner.num_parallel_updates
        self.sharding = RunSharding(self.batch_size, num_agent_shards)
        learners, seeds = self.shard_inputs([TrainingJob(self.learner, 0)])
        lowered_init = self.sharding.jit_sharded(_init_job).lower((learners, seeds))
        states = jax.tree.map(self.sharding.to_sharded_shape, lowered_init.out_info)
        jitted_updates = self.sharding.jit_sharded(_make_update_function(self.max_chunk_size), donate=True)
        lowered_updates = jitted_updates.lower(states, learners, seeds.astype(np.int32))
        self._compiled_init, self.compiled_updates = compile_concurrently((lowered_init, lowered_updates))
        signature = (
            jitted_updates,
            lowered_updates.in_tree,
            *((leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(lowered_updates.args_info)),
        )
        device_bytes = measure_device_bytes(CompiledProgram(signature, self.compiled_updates))
        self.memory_usage = MemorySize(self.sharding.num_devices * device_bytes, device_bytes)

    def shard_inputs(self, jobs: Sequence[TrainingJob]) -> tuple[Learner[Any, Any], Any]:
        """Return the learners and the seeds of `jobs`, stacked on a leading axis and sharded."""
        return self.sharding.stack_and_shard([(job.learner, np.uint32(job.seed)) for job in jobs])

    @unwrap_host_errors()
    def init_states(self, learners: Learner[Any, Any], seeds: Any) -> LearnerState[Any]:
        """Return the stacked initial states for the result of `shard_inputs`."""
        # After an orthogonal initialiser, the threads of BLAS would spin on the cores that training needs.
        with self._thread_pools.limit(limits=1, user_api="blas"):
            return jax.block_until_ready(self._compiled_init((learners, seeds)))

    def get_snapshot_shapes(self) -> Snapshot:
        """Return the template for reading one job's stored snapshot."""
        curves = jax.tree.map(lambda _: ANY_SHAPE, self.compiled_updates.out_info[1])
        return Snapshot(jax.eval_shape(unwrap_keys, self._state_shapes), curves)

    def wrap_keys(self, state: LearnerState[Any]) -> LearnerState[Any]:
        """Convert the key data in a restored `state` to typed random keys."""
        return wrap_keys(state, self._state_shapes)

    def train_jobs(self, jobs: Sequence[TrainingJob], hooks: TrainingHooks) -> Iterator[JobBatch]:
        """Train `jobs` one batch at a time, and yield each batch when it has finished or `hooks` has stopped it."""
        for start in range(0, len(jobs), self.batch_size):
            batch_jobs = jobs[start : start + self.batch_size]
            batch = JobBatch(self, batch_jobs, [hooks.load_snapshot(job, self) for job in batch_jobs])
            with hooks.wrap_batch(batch):
                while batch.remaining_updates.any() and not hooks.should_stop():
                    with hooks.wrap_chunk(batch):
                        batch.train_chunk(hooks.get_max_chunk_updates(batch))
            yield batch


class JobBatch:
    """Jobs that train in parallel, each from its snapshot if it has one.

    A batch on an accelerator may have thousands of jobs, so this class does no per-job work between chunks.
    """

    def __init__(self, trainer: Trainer, jobs: Sequence[TrainingJob], snapshots: Sequence[Snapshot | None]) -> None:
        self.jobs, self._trainer = jobs, trainer
        self._learners, seeds = trainer.shard_inputs(jobs)
        self._states = trainer.init_states(self._learners, seeds)
        if any(snapshots):
            initial_states = jax.device_get(unwrap_keys(self._states))
            states = [
                tree_index(initial_states, job_index) if snapshot is None else snapshot.state
                for job_index, snapshot in enumerate(snapshots)
            ]
            self._states = trainer.wrap_keys(trainer.sharding.stack_and_shard(states))
        empty_curves = jax.tree.map(
            lambda template: np.zeros((0, *template.shape[2:]), template.dtype), trainer.compiled_updates.out_info[1]
        )
        self._restored_curves = [empty_curves if snapshot is None else snapshot.curves for snapshot in snapshots]
        self._chunk_curves: list[Metrics] = []
        self._chunk_update_counts: list[np.ndarray] = []
        num_updates = trainer.learner.settings.num_updates
        self.remaining_updates = np.array([num_updates - len(curves.steps) for curves in self._restored_curves])

    @unwrap_host_errors()
    def train_chunk(self, max_updates: np.ndarray | None = None) -> None:
        """Run about `CHUNK_SECONDS` of updates, and at most `max_updates`, [jobs]. No result depends on the chunks."""
        trainer, start_time = self._trainer, time.perf_counter()
        limits = self.remaining_updates if max_updates is None else np.minimum(self.remaining_updates, max_updates)
        update_counts = np.minimum(limits, trainer.chunk_size).astype(np.int32)
        padded_counts = trainer.sharding.stack_and_shard(list(update_counts), padding=np.int32(0))
        self._states, metrics = trainer.compiled_updates(self._states, self._learners, padded_counts)
        max_count = update_counts.max()
        self._chunk_curves.append(jax.tree.map(lambda leaf: leaf[:, :max_count].copy(), jax.device_get(metrics)))
        self._chunk_update_counts.append(update_counts)
        trainer.learner.check_state(self._states)
        self.remaining_updates -= update_counts
        updates_per_second = max_count / (time.perf_counter() - start_time)
        trainer.chunk_size = int(np.clip(updates_per_second * CHUNK_SECONDS, 1, trainer.max_chunk_size))

    def get_curves(self) -> list[Metrics]:
        """Return each job's learning curves since its first update, with the leading axis [updates]."""
        if not self._chunk_curves:
            return self._restored_curves
        new_curves = jax.tree.map(lambda *chunks: np.concatenate(chunks, axis=1), *self._chunk_curves)
        # In each chunk, a job that ran fewer updates than the others has padding after its last one.
        masks = np.hstack([np.arange(counts.max()) < counts[:, None] for counts in self._chunk_update_counts])
        return [
            jax.tree.map(lambda *parts: np.concatenate(parts), restored, tree_index(new_curves, (index, mask)))
            for index, (restored, mask) in enumerate(zip(self._restored_curves, masks, strict=True))
        ]

    def get_last_chunk_curves(self) -> list[Metrics]:
        """Return each job's rows of the latest chunk, with the leading axis [updates]."""
        counts = self._chunk_update_counts[-1]
        return [tree_index(self._chunk_curves[-1], np.s_[index, :count]) for index, count in enumerate(counts)]

    def get_snapshots(self) -> list[Snapshot]:
        """Copy each job's state and curves to the host."""
        states = jax.device_get(unwrap_keys(self._states))
        return [Snapshot(tree_index(states, job_index), curves) for job_index, curves in enumerate(self.get_curves())]

    def get_profiles(self) -> list[Profile]:
        """Copy each job's profile to the host, without the rest of its state."""
        leaves, structure = jax.tree.flatten(jax.device_get(_extract_profiles(self._learners, self._states)))
        return [jax.tree.unflatten(structure, [leaf[index] for leaf in leaves]) for index in range(len(self.jobs))]


class _CallbackHooks(TrainingHooks):
    def __init__(self, dispatcher: CallbackDispatcher) -> None:
        self._dispatcher = dispatcher

    def wrap_batch(self, batch: JobBatch) -> contextlib.AbstractContextManager[None]:
        return self._dispatcher.open_batch(batch)

    @contextlib.contextmanager
    def wrap_chunk(self, batch: JobBatch) -> Iterator[None]:
        yield
        self._dispatcher.send_last_chunk(batch)


@use_default_numerics()
def train_seeds(
    learner: Learner[Any, Any], seeds: Sequence[int], callbacks: Callbacks = ()
) -> tuple[list[Profile], Metrics]:
    """Train a learner on several seeds, sharded over all local devices.

    Args:
        learner: The learner to train.
        seeds: Integer seeds. Seed `n` corresponds to `learner.train(jax.random.key(n))`.
        callbacks: Functions or `Callback`s, which receive each seed's metrics as `TrainingChunk`s during training.

    Returns:
        Each seed's profile, and the learning curves with the leading axes [seeds, updates].
    """
    profiles: list[Profile] = []
    curves: list[Metrics] = []
    jobs = [TrainingJob(learner, seed) for seed in seeds]
    hooks = _CallbackHooks(CallbackDispatcher(to_callback_tuple(callbacks)))
    for batch in Trainer(learner, len(jobs)).train_jobs(jobs, hooks):
        profiles += jax.device_put(batch.get_profiles())
        curves += batch.get_curves()
    return profiles, stack_curves(curves)


@jit_with_reduced_optimization
@jax.vmap
def _extract_profiles(learner: Learner[Any, Any], state: LearnerState[Any]) -> Profile:
    return learner.profile(state)


def _init_job(inputs: tuple[Learner[Any, Any], jax.Array]) -> LearnerState[Any]:
    learner, seed = inputs
    return learner.init(jax.random.key(seed))


@functools.cache
def _make_update_function(max_updates: int) -> Callable[..., Any]:
    """Cached, because the compilation cache is keyed on the function's identity."""
    return lambda state, learner, update_count: learner.run_updates(state, update_count, max_updates)
