"""The interface through which a program receives the metrics between chunks of training."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxltl.errors import UsageError
from jaxltl.learners.metrics import Metrics
from jaxltl.storage.nash_conv_curves import NashConvCurve


@dataclasses.dataclass(frozen=True, eq=False)
class JobInfo:
    """Describes the training of one configuration on one seed. A job has one instance, which can be a dict's key.

    Attributes:
        task: The name of the task, or "" in `train_seeds`.
        label: The algorithm's name, followed by its rates if they are swept.
        seed: The seed.
        agents: The names of the agents, in the order of the metrics' agent axis.
        settings: The learner's settings that are numbers, text, None or tuples of those.
        total_updates: The number of updates at the end of training.
        restored_updates: The number of updates in the checkpoint from which the job resumes, or 0.
        run_directory: The run directory, or None in `train_seeds`.
    """

    task: str
    label: str
    seed: int
    agents: tuple[str, ...]
    settings: Mapping[str, Any]
    total_updates: int
    restored_updates: int
    run_directory: Path | None


@dataclasses.dataclass(frozen=True)
class TrainingChunk:
    """Consecutive updates of one job. Together, a job's chunks are its whole learning curves.

    Attributes:
        job: The job.
        metrics: NumPy arrays with a leading axis of at least one update.
        nash_conv: The points up to the last of those updates that no earlier chunk had. Empty without
            `nash_conv_points`.
        is_restored: Whether the updates come from a checkpoint, as those of a resumed job's first chunk do.
    """

    job: JobInfo
    metrics: Metrics
    nash_conv: NashConvCurve
    is_restored: bool


class Callback:
    """The base class of callbacks that keep state for each job. The jobs of a batch are open at the same time."""

    def start_job(self, job: JobInfo) -> None:
        """Prepare for the chunks of `job`."""

    def __call__(self, chunk: TrainingChunk) -> None:
        """Receive the next `chunk` of a job, on the host, about twice a second."""

    def finish_job(self, job: JobInfo) -> None:
        """Release what `start_job` acquired. This is also called if training is interrupted or raises."""


type CallbackLike = Callback | Callable[[TrainingChunk], object]
type Callbacks = CallbackLike | Sequence[CallbackLike]


def to_callback_tuple(callbacks: Callbacks) -> tuple[CallbackLike, ...]:
    """Validate one callback or a sequence of them."""
    entries = tuple(callbacks) if isinstance(callbacks, Sequence) and not isinstance(callbacks, str) else (callbacks,)
    for entry in entries:
        if not callable(entry) or isinstance(entry, type):
            raise UsageError(
                f"callbacks contains {entry!r}; expected a function of a TrainingChunk, or an instance of a Callback "
                "such as TensorBoardLogger()"
            )
    return entries
