"""Callbacks that write the metrics for TensorBoard and for Weights & Biases. Both packages are optional."""

import dataclasses
import importlib
import os
import secrets
import time
import urllib.parse
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import numpy as np

from jaxltl.errors import UsageError
from jaxltl.learners.metrics import Metrics
from jaxltl.learners.scalars import average_metrics, get_bin_size
from jaxltl.storage.nash_conv_curves import NashConvCurve
from jaxltl.training.callbacks import Callback, JobInfo, TrainingChunk
from jaxltl.utils.tree import tree_index

type Points = Sequence[tuple[int, Mapping[str, float]]]
"""Pairs of environment steps, in increasing order, and the scalars at those steps by name."""


@dataclasses.dataclass
class _Buffer:
    """The updates of one job that do not fill a bin yet, with the number of updates and episodes before them."""

    metrics: Metrics | None = None
    written_updates: int = 0
    written_episodes: int = 0


class _ScalarLogger(Callback):
    """Averages the metrics over bins of updates, which do not depend on the chunks, and names them `METRIC/AGENT`."""

    _subdirectory: str

    def __init__(self, output_directory: str | os.PathLike[str] | None, max_points: int) -> None:
        if not isinstance(max_points, int) or max_points < 1:
            raise UsageError(f"max_points is {max_points!r}; expected a whole number of at least 1")
        self._output_directory, self._max_points = output_directory, max_points
        self._buffers: dict[JobInfo, _Buffer] = {}

    def _write_points(self, job: JobInfo, points: Points) -> None:
        raise NotImplementedError

    def _create_job_directory(self, job: JobInfo) -> Path:
        if self._output_directory is not None:
            root = Path(self._output_directory).expanduser() / _get_run_name(job)
        elif job.run_directory is not None:
            root = job.run_directory / self._subdirectory
        else:
            raise UsageError(f"{type(self).__name__} requires output_directory in train_seeds, which writes no run")
        directory = root / urllib.parse.quote(job.label, safe=",=") / f"seed-{job.seed}"
        directory.mkdir(parents=True, exist_ok=True)
        return directory

    def __call__(self, chunk: TrainingChunk) -> None:
        job, metrics = chunk.job, chunk.metrics
        buffer, bin_size = self._buffers.setdefault(job, _Buffer()), get_bin_size(job.total_updates, self._max_points)
        if buffer.metrics is not None:
            metrics = jax.tree.map(lambda *parts: np.concatenate(parts), buffer.metrics, metrics)
        row_count = len(metrics.steps)
        if buffer.written_updates + row_count < job.total_updates:
            row_count -= row_count % bin_size
        scalars_by_steps = _name_nash_conv_points(chunk.nash_conv)
        if row_count:
            steps, means = average_metrics(tree_index(metrics, slice(row_count)), bin_size, buffer.written_episodes)
            for name, values in means.items():
                columns = {name: values} if values.ndim == 1 else _name_columns(name, job.agents, values)
                for tag, column in columns.items():
                    for step, value in zip(steps.tolist(), column.tolist(), strict=True):
                        if value is not None:
                            scalars_by_steps.setdefault(step, {})[tag] = value
            buffer.written_updates += row_count
            buffer.written_episodes = int(metrics.episodes[row_count - 1])
        buffer.metrics = tree_index(metrics, slice(row_count, None))
        if scalars_by_steps:
            self._write_points(job, sorted(scalars_by_steps.items()))

    def finish_job(self, job: JobInfo) -> None:
        self._buffers.pop(job, None)


class TensorBoardLogger(_ScalarLogger):
    """Writes each job's metrics as a TensorBoard run. It requires the extra `jaxltl[tensorboard]`.

    Args:
        output_directory: The logs are in its subdirectory `RUN/LABEL/seed-N`, where `RUN` is the name of the run
            directory. By default they are in `tensorboard/LABEL/seed-N` of the run directory.
        max_points: The maximum number of points of a curve. Each is the mean over consecutive updates.
    """

    _subdirectory = "tensorboard"

    def __init__(self, output_directory: str | os.PathLike[str] | None = None, max_points: int = 200) -> None:
        super().__init__(output_directory, max_points)
        self._event_types = _import_extra("tensorboard.compat.proto.event_pb2", "tensorboard")
        self._writer_type = _import_extra("tensorboard.summary.writer.record_writer", "tensorboard").RecordWriter
        self._paths: dict[JobInfo, Path] = {}

    def start_job(self, job: JobInfo) -> None:
        # TensorBoard reads the files of a directory in the order of their names.
        self._paths[job] = self._create_job_directory(job) / f"events.out.tfevents.{time.time_ns()}"
        make_event, session_log = self._event_types.Event, self._event_types.SessionLog
        # A resumed job is written from its first update. The start event makes TensorBoard discard the earlier files.
        start_event = make_event(step=0, session_log=session_log(status=session_log.START))
        self._append_events(job, [make_event(file_version="brain.Event:2"), start_event])

    def _write_points(self, job: JobInfo, points: Points) -> None:
        events = [self._event_types.Event(step=steps) for steps, _ in points]
        for event, (_, scalars) in zip(events, points, strict=True):
            for tag, value in scalars.items():
                event.summary.value.add(tag=tag, simple_value=value)
        self._append_events(job, events)

    def _append_events(self, job: JobInfo, events: Sequence[Any]) -> None:
        # A batch may have thousands of jobs, so no file stays open, and no job has a writer thread.
        with self._paths[job].open("ab") as file:
            writer = self._writer_type(file)
            for event in events:
                event.wall_time = time.time()
                writer.write(event.SerializeToString())

    def finish_job(self, job: JobInfo) -> None:
        super().finish_job(job)
        del self._paths[job]


class WandbLogger(_ScalarLogger):
    """Logs each job as a Weights & Biases run, in the group `TASK/RUN/LABEL`. It requires `jaxltl[wandb]`.

    Args:
        project: The W&B project. The default is that of W&B's own settings, such as `WANDB_PROJECT`.
        output_directory: As for `TensorBoardLogger`. By default W&B's files are under `wandb` in the run directory.
        max_points: The maximum number of points of a curve. Each is the mean over consecutive updates.
        **init_options: Arguments of `wandb.init`, such as `entity`, `tags` and `mode`. A `config` adds to the job's.
    """

    _subdirectory = "wandb"

    def __init__(
        self,
        project: str | None = None,
        output_directory: str | os.PathLike[str] | None = None,
        max_points: int = 100,
        **init_options: Any,
    ) -> None:
        super().__init__(output_directory, max_points)
        if reserved := sorted(init_options.keys() & {"id", "dir", "resume", "reinit"}):
            raise UsageError(f"WandbLogger sets {', '.join(reserved)} for each job; omit it")
        self._wandb, self._init_options = _import_extra("wandb", "wandb"), {"project": project, **init_options}
        self._runs: dict[JobInfo, Any] = {}
        self._first_steps: dict[JobInfo, int] = {}

    def start_job(self, job: JobInfo) -> None:
        directory = self._create_job_directory(job)
        id_path = directory / "run-id.txt"
        is_resumed = job.restored_updates > 0 and id_path.exists()
        if not is_resumed:
            id_path.write_text(secrets.token_hex(8), encoding="utf-8")
        group = "/".join(filter(None, dict.fromkeys((job.task, _get_run_name(job), job.label))))
        config = {"task": job.task, "label": job.label, "seed": job.seed, **job.settings}
        options = {
            "name": f"{group}/seed-{job.seed}",
            "group": group,
            # Each open run would otherwise capture the same console, and monitor the same machine.
            "settings": self._wandb.Settings(console="off", quiet=True, x_disable_stats=True, x_disable_meta=True),
            **self._init_options,
            "config": config | dict(self._init_options.get("config") or {}),
        }
        resume = "allow" if is_resumed else None
        try:
            run = self._wandb.init(
                id=id_path.read_text(encoding="utf-8"), dir=directory, resume=resume, reinit="create_new", **options
            )
        except self._wandb.Error as error:
            raise UsageError(
                f"cannot start a W&B run: {error}; run `wandb login`, or set WANDB_MODE=offline"
            ) from error
        self._runs[job], self._first_steps[job] = run, run.step if is_resumed else 0

    def _write_points(self, job: JobInfo, points: Points) -> None:
        for steps, scalars in points:
            # The server has the earlier points of a resumed run, and rejects a step that decreases.
            if steps >= self._first_steps[job]:
                self._runs[job].log(dict(scalars), step=steps, commit=True)

    def finish_job(self, job: JobInfo) -> None:
        super().finish_job(job)
        del self._first_steps[job]
        self._runs.pop(job).finish()


def _get_run_name(job: JobInfo) -> str:
    return "" if job.run_directory is None else job.run_directory.resolve().name


def _name_columns(name: str, agents: Sequence[str], values: np.ma.MaskedArray) -> dict[str, np.ma.MaskedArray]:
    return {f"{name}/{agent}": values[:, index] for index, agent in enumerate(agents)}


def _name_nash_conv_points(curve: NashConvCurve) -> dict[int, dict[str, float]]:
    points = zip(*(array.tolist() for array in curve), strict=True)
    return {steps: {"nash_conv/low": low, "nash_conv/high": high} for steps, low, high in points}


def _import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(f"cannot import {module}: {error}; install it with `pip install 'jaxltl[{extra}]'`") from error
