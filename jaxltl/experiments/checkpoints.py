"""Training with checkpoints in a run directory, so that it can be interrupted at any time and resumed."""

import contextlib
import dataclasses
import functools
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxltl.errors import TrainingInterruptedError, UsageError
from jaxltl.experiments.nash_conv_tracking import NashConvTracker, check_nash_conv_tracking
from jaxltl.experiments.plan import Plan
from jaxltl.experiments.trained_states import write_trained_state
from jaxltl.storage.run_directory import Arrays, RunDirectory, get_seed_filename
from jaxltl.storage.seed_files import add_missing_curves
from jaxltl.storage.timings import Timings
from jaxltl.training.callbacks import Callbacks, to_callback_tuple
from jaxltl.training.dispatch import CallbackDispatcher
from jaxltl.training.trainer import JobBatch, Snapshot, Trainer, TrainingHooks, TrainingJob
from jaxltl.utils.settings import static


@dataclasses.dataclass(frozen=True)
class Resources:
    """Settings that do not affect results, and so may change when a run is resumed.

    Attributes:
        checkpoint_seconds: The interval between checkpoints.
        memory: The memory limit for training, in GB. None is half of the host's on a CPU, or 80% of an accelerator's.
        nash_conv_points: The number of equal intervals of training after which the exact NashConv is recorded.
        callbacks: They receive the metrics between chunks of training.
    """

    checkpoint_seconds: float = static(60.0, low=0)
    memory: float | None = static(None, low=0)
    nash_conv_points: int = static(0, low=0, high=10_000)
    callbacks: Callbacks = ()

    def __post_init__(self) -> None:
        to_callback_tuple(self.callbacks)


def train_with_checkpoints(
    run_directory: RunDirectory,
    plan: Plan,
    jobs: Sequence[TrainingJob],
    resources: Resources,
    timings: Timings,
    progress: Callable[[int, int], None],
) -> None:
    """Train the jobs of one algorithm that have no stored profile.

    `progress` is called as `progress(completed_updates, total_updates)`, summed over `jobs`.

    Raises:
        TrainingInterruptedError: SIGINT or SIGTERM was received. A checkpoint has been written.
    """
    unfinished_jobs = [job for job in jobs if not _has_profile(run_directory, job)]
    if not unfinished_jobs:
        return
    learner = jobs[0].learner
    config, num_updates = plan.configs[jobs[0].config_label], learner.settings.num_updates
    algorithm_name, num_points = config.algorithm.name, resources.nash_conv_points
    if num_points:
        try:
            check_nash_conv_tracking(plan, config)
        except UsageError as error:  # `run` has refused already. A suite continues, for its other tasks' sake.
            warnings.warn(f"{error}; training without it", stacklevel=2)
            num_points = 0
    hooks = _CheckpointHooks(
        run_directory,
        algorithm_name,
        resources.checkpoint_seconds,
        timings,
        progress,
        NashConvTracker(run_directory, plan.game, num_updates, num_points),
        CallbackDispatcher(to_callback_tuple(resources.callbacks), plan.task.name, run_directory.path),
        completed_updates=(len(jobs) - len(unfinished_jobs)) * num_updates,
        total_updates=len(jobs) * num_updates,
        keeps_trained_states=plan.checks.search_family == "published",
    )
    progress(hooks.completed_updates, hooks.total_updates)
    with timings.measure_stage(algorithm_name, "compiling"):
        trainer = Trainer(learner, len(jobs), resources.memory)
    for _ in trainer.train_jobs(unfinished_jobs, hooks):
        if hooks.received_signals:
            raise TrainingInterruptedError(
                f"stopped at a checkpoint in {run_directory.path}; repeat the command with --resume",
                hooks.received_signals[0],
            )


@dataclasses.dataclass
class _CheckpointHooks(TrainingHooks):
    """Restores and writes checkpoints, reports progress and metrics, and stops training on a signal."""

    run_directory: RunDirectory
    algorithm_name: str
    checkpoint_seconds: float
    timings: Timings
    progress: Callable[[int, int], None]
    nash_conv: NashConvTracker
    dispatcher: CallbackDispatcher
    completed_updates: int
    total_updates: int
    keeps_trained_states: bool
    received_signals: list[int] = dataclasses.field(default_factory=list)
    last_save_time: float = 0.0

    def load_snapshot(self, job: TrainingJob, trainer: Trainer) -> Snapshot | None:
        filename = get_seed_filename("checkpoints", job.config_label, job.seed)
        if not self.run_directory.has_file(filename):
            return None
        template = trainer.get_snapshot_shapes()

        def migrate(arrays: Arrays) -> Arrays:
            arrays = add_missing_curves(arrays, "curves/", template.curves.diagnostics)
            return job.learner.migrate_checkpoint(arrays, prefix="state/")

        try:
            return self.run_directory.read_arrays(filename, template, migrate)
        except UsageError as error:
            raise UsageError(f"{error}; restore that file, or remove it to train its seed from the start") from None

    @contextlib.contextmanager
    def wrap_batch(self, batch: JobBatch) -> Iterator[None]:
        self.last_save_time = time.monotonic()
        self.completed_updates += int((batch.jobs[0].learner.settings.num_updates - batch.remaining_updates).sum())
        self.nash_conv.restore_curves(batch)
        self._measure_nash_conv(batch)
        with self.dispatcher.open_batch(batch, self.nash_conv.curves), _defer_signals() as self.received_signals:
            yield
            self._save_checkpoint(batch)

    @contextlib.contextmanager
    def wrap_chunk(self, batch: JobBatch) -> Iterator[None]:
        remaining_before = batch.remaining_updates.sum()
        with self.timings.measure_stage(self.algorithm_name, "training"):
            yield
        self.completed_updates += int(remaining_before - batch.remaining_updates.sum())
        self._measure_nash_conv(batch)
        self.dispatcher.send_last_chunk(batch, self.nash_conv.curves)
        self.progress(self.completed_updates, self.total_updates)
        if batch.remaining_updates.any() and time.monotonic() - self.last_save_time >= self.checkpoint_seconds:
            self._save_checkpoint(batch)

    def get_max_chunk_updates(self, batch: JobBatch) -> np.ndarray:
        return self.nash_conv.count_updates_to_next_point(batch)

    def should_stop(self) -> bool:
        return bool(self.received_signals)

    def _measure_nash_conv(self, batch: JobBatch) -> None:
        with self.timings.measure_stage(self.algorithm_name, "verifying"):
            self.nash_conv.measure_due_points(batch)

    def _save_checkpoint(self, batch: JobBatch) -> None:
        self.nash_conv.write_curves(batch)  # First, so that every point up to a checkpoint is stored.
        _save_batch(self.run_directory, batch, self.keeps_trained_states)
        self.timings.save()
        self.last_save_time = time.monotonic()


def _has_profile(run_directory: RunDirectory, job: TrainingJob) -> bool:
    return run_directory.has_file(get_seed_filename("profiles", job.config_label, job.seed))


def _save_batch(run_directory: RunDirectory, batch: JobBatch, keeps_trained_states: bool) -> None:
    """Write a checkpoint for each job that can continue or be extended, and the results of each finished job."""
    # Each is copied from the device only if a job needs it.
    load_snapshots, load_profiles = functools.cache(batch.get_snapshots), functools.cache(batch.get_profiles)
    curves = batch.get_curves()
    for index, job in enumerate(batch.jobs):
        checkpoint_file = get_seed_filename("checkpoints", job.config_label, job.seed)
        is_finished = not batch.remaining_updates[index]
        is_resumable = not is_finished or not job.learner.settings.schedules()
        if is_resumable:
            run_directory.write_arrays(checkpoint_file, load_snapshots()[index])
        if is_finished and not _has_profile(run_directory, job):
            if keeps_trained_states:
                model = load_snapshots()[index].state.model
                write_trained_state(run_directory, job.learner, load_profiles()[index], model)
            run_directory.write_arrays(get_seed_filename("curves", job.config_label, job.seed), curves[index])
            run_directory.write_arrays(
                get_seed_filename("profiles", job.config_label, job.seed), load_profiles()[index]
            )
        if not is_resumable:
            (run_directory.path / checkpoint_file).unlink(missing_ok=True)


@contextlib.contextmanager
def _defer_signals() -> Iterator[list[int]]:
    """Append the first SIGINT or SIGTERM to the yielded list. A second signal goes to the previous handler."""
    received_signals: list[int] = []
    # Only the main thread may handle signals.
    signal_numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()

    def restore_handlers() -> None:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, signal.SIG_DFL if handler is None else handler)

    def record_signal(signal_number: int, frame: Any) -> None:
        received_signals.append(signal_number)
        restore_handlers()

    previous_handlers = {signal_number: signal.signal(signal_number, record_signal) for signal_number in signal_numbers}
    try:
        yield received_signals
    finally:
        restore_handlers()
