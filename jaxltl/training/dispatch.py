"""Sending the metrics of a batch of jobs to the callbacks."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import jax
import numpy as np

from jaxltl.storage.nash_conv_curves import NashConvCurve
from jaxltl.training.callbacks import Callback, CallbackLike, JobInfo, TrainingChunk
from jaxltl.utils.settings import get_serializable_fields

if TYPE_CHECKING:
    from jaxltl.learners.metrics import Metrics
    from jaxltl.training.trainer import JobBatch, TrainingJob


class CallbackDispatcher:
    """Calls `callbacks` for the jobs of one batch at a time. Without callbacks, it does no work for any job."""

    def __init__(self, callbacks: Sequence[CallbackLike], task: str = "", run_directory: Path | None = None) -> None:
        self._callbacks, self._task, self._run_directory = callbacks, task, run_directory
        self._jobs: list[JobInfo] = []
        self._sent_steps: list[int] = []

    @contextlib.contextmanager
    def open_batch(self, batch: JobBatch, nash_conv_curves: Sequence[NashConvCurve] = ()) -> Iterator[None]:
        """Start the jobs of `batch` and send their restored curves. Finish the jobs when the block ends."""
        curves = batch.get_curves() if self._callbacks else []
        self._jobs = [self._describe_job(batch.jobs[index], len(rows.steps)) for index, rows in enumerate(curves)]
        self._sent_steps = [-1] * len(self._jobs)
        with contextlib.ExitStack() as stack:
            for job in self._jobs:
                for callback in self._callbacks:
                    if isinstance(callback, Callback):
                        callback.start_job(job)
                        stack.callback(callback.finish_job, job)
            self._send_chunks(curves, nash_conv_curves, is_restored=True)
            yield

    def send_last_chunk(self, batch: JobBatch, nash_conv_curves: Sequence[NashConvCurve] = ()) -> None:
        """Send the updates of the last chunk of `batch`, with the new points of each job's NashConv curve."""
        if self._callbacks:
            self._send_chunks(batch.get_last_chunk_curves(), nash_conv_curves, is_restored=False)

    def _describe_job(self, job: TrainingJob, restored_updates: int) -> JobInfo:
        learner = job.learner
        return JobInfo(
            task=self._task,
            label=job.config_label or type(learner).__name__,
            seed=int(job.seed),
            agents=learner.game.agents,
            settings=get_serializable_fields(learner.settings),
            total_updates=learner.settings.num_updates,
            restored_updates=restored_updates,
            run_directory=self._run_directory,
        )

    def _send_chunks(
        self, curves: Sequence[Metrics], nash_conv_curves: Sequence[NashConvCurve], is_restored: bool
    ) -> None:
        for index, (job, metrics) in enumerate(zip(self._jobs, curves, strict=True)):
            if not len(metrics.steps):
                continue
            nash_conv = nash_conv_curves[index] if nash_conv_curves else NashConvCurve.create_empty()
            nash_conv = nash_conv.select_points(nash_conv.steps > self._sent_steps[index])
            self._sent_steps[index] = int(metrics.steps[-1])
            for callback in self._callbacks:
                # The arrays are copied, so that a callback cannot modify the stored curves.
                copied_metrics, copied_nash_conv = jax.tree.map(np.copy, (metrics, nash_conv))
                callback(TrainingChunk(job, copied_metrics, copied_nash_conv, is_restored))
