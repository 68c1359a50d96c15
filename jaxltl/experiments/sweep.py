"""Executing and loading a sweep: a directory with one run for each combination of the swept settings."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import flax.linen as nn
import jax
from matplotlib.figure import Figure

from jaxltl.catalog.registry import TaskLike
from jaxltl.errors import UsageError, match_name, prefix_errors
from jaxltl.experiments import execution, manifest, resuming
from jaxltl.experiments.checkpoints import Resources
from jaxltl.experiments.loading import Run, list_result_rows, load
from jaxltl.experiments.plan import Algorithms, to_algorithm_list
from jaxltl.experiments.sweep_plan import SweepPlan, plan_sweep
from jaxltl.reporting.figure_style import parse_figure_width
from jaxltl.reporting.latex import format_latex_table
from jaxltl.reporting.result_tables import ResultRow, build_results_table
from jaxltl.reporting.sweep_figure import draw_sweep
from jaxltl.storage.locking import OutputPath
from jaxltl.storage.records import Record, ResultsDocument
from jaxltl.storage.run_directory import MANIFEST, RESULTS, RunDirectory
from jaxltl.storage.sweep_index import SWEEP, SweepIndex, SweepPoint, format_settings
from jaxltl.training import distributed
from jaxltl.training.callbacks import Callbacks
from jaxltl.utils.numerics import use_default_numerics
from jaxltl.utils.progress import Progress, ignore_progress
from jaxltl.utils.settings import get_field_names, get_serializable_fields, validate_settings
from jaxltl.utils.text_table import format_html
from jaxltl.verify.checks import Checks


@dataclasses.dataclass(frozen=True)
class Sweep:
    """A stored sweep, as returned by `run_sweep` and `load_sweep`.

    Attributes:
        path: The sweep's directory, which has a run directory for each point.
        points: Each point's values of the swept settings, by name.
        runs: The run of each point, in the same order.
    """

    path: Path
    points: Sequence[Mapping[str, Any]]
    runs: Sequence[Run] = dataclasses.field(repr=False)

    @property
    def results(self) -> list[dict[str, Any]]:
        """The `Run.results` of every point, each with that point's values under `settings`."""
        return [
            {"settings": dict(point)} | result
            for point, run in zip(self.points, self.runs, strict=True)
            for result in run.results
        ]

    @property
    def records(self) -> list[Record]:
        """The entries of `results` as typed records, without their settings."""
        return [record for run in self.runs for record in run.records]

    def get_run(self, **settings: Any) -> Run:
        """Get the run of one point.

        Args:
            **settings: The value of each swept setting.

        Returns:
            The run, with its game, profiles, curves and verdicts.
        """
        for point, run in zip(self.points, self.runs, strict=True):
            if point.keys() == settings.keys() and format_settings(point) == format_settings({**point, **settings}):
                return run
        choices = "; ".join(map(format_settings, self.points))
        raise UsageError(f"{self.path} has no point {format_settings(settings)}; choose from {choices}")

    def verify(self, thresholds: Mapping[str, float | str] | None = None, **settings: Any) -> Self:
        """Call `Run.verify` on each point that has a profile. The directory is not modified.

        Args:
            thresholds: New required probabilities, by agent name or by a template such as `user_{i}`.
            **settings: Fields of `Checks` that override the sweep's. A swept one is refused.

        Returns:
            A copy with the new results.
        """
        if not any(run.profiles for run in self.runs):
            raise UsageError(f"{self.path} holds no profile: its training did not finish")
        swept_names = {name.removeprefix("checks.") for name in self.points[0]} & set(get_field_names(Checks))
        for name in swept_names & {name.lower() for name in settings}:
            raise UsageError(
                f"{self.path} sweeps {name}, so each point keeps its own value; omit it, or verify the run of one point"
            )
        runs = []
        for point, run in zip(self.points, self.runs, strict=True):
            with prefix_errors(format_settings(point)):
                runs.append(run.verify(thresholds, **settings) if run.profiles else run)
        return dataclasses.replace(self, runs=runs)

    def draw_figure(self, setting: str | None = None, width: str | float = "page") -> Figure:
        """Plot satisfaction, NashConv and the fractions of certified seeds against a swept setting.

        Args:
            setting: The setting on the x axis. The default is the first.
            width: "column", "page", or a number of inches.

        Returns:
            A matplotlib figure, whose `savefig` embeds TrueType fonts in a PDF.
        """
        setting = match_name("swept setting", setting or next(iter(self.points[0])), self.points[0])
        return draw_sweep(list_sweep_rows(self), setting, parse_figure_width(width))

    def format_latex(self) -> str:
        """Tabulate the means over seeds and the numbers of certified seeds.

        Returns:
            A LaTeX `tabular` with a row for each point and training configuration.
        """
        return format_latex_table(build_results_table(list_sweep_rows(self)))

    def _repr_html_(self) -> str:
        heading = f"Sweep of {self.runs[0].plan.task.name} in {self.path}"
        return format_html(heading, build_results_table(list_sweep_rows(self)))


def list_sweep_rows(sweep: Sweep) -> list[ResultRow]:
    """Return the results of each point and training configuration."""
    return [row for point, run in zip(sweep.points, sweep.runs, strict=True) for row in list_result_rows(run, point)]


def build_sweep_document(sweep: Sweep) -> ResultsDocument:
    """Return the content of a sweep's results.json. Its `checks` omit those that are swept."""
    first, *others = [get_serializable_fields(run.plan.checks) for run in sweep.runs]
    checks = {name: value for name, value in first.items() if all(other[name] == value for other in others)}
    return ResultsDocument(sweep.runs[0].plan.task.name, sweep.runs[0].plan.preset, checks, sweep.results)


@use_default_numerics()
def run_sweep(
    task: TaskLike,
    algorithms: Algorithms | None = None,
    *,
    preset: str | None = None,
    seeds: int | None = None,
    seed: int | None = None,
    network: nn.Module | None = None,
    out: OutputPath = None,
    resume: bool = False,
    checkpoint_seconds: float = Resources.checkpoint_seconds,
    memory: float | None = None,
    progress: Progress = ignore_progress,
    callbacks: Callbacks = (),
    nash_conv_points: int = 0,
    **settings: Any,
) -> Sweep:
    """Call `run` for each combination of the settings that have several values, like `jaxltl run --set slip=0,0.1`.

    Args:
        task: The name of an installed task, the path of a task file, or a `Task`.
        algorithms: As in `run`. With an empty sequence, each game is solved exactly, as by `jaxltl solve`.
        preset: The name of the preset. The default is "default".
        seeds: The number of seeds at each point. The default is the preset's.
        seed: The first seed. The default is 0.
        network: A Flax module that replaces each algorithm's default network.
        out: The sweep's directory, which must be new or empty. The default is `runs/TASK`, numbered if that exists.
        resume: Continue the work stored in `out`. Every omitted argument then has its recorded value, and a swept
            setting may gain values.
        checkpoint_seconds: The interval between checkpoints.
        memory: The memory limit for training, in GB.
        progress: Progress callback, called as `progress(stage, completed, total)`.
        callbacks, nash_conv_points: As in `jaxltl.run`.
        **settings: The settings of `--set`. A sequence of values is swept, as in `slip=[0, 0.1]` and
            `hidden=[(64,), (64, 64)]`.

    Returns:
        The finished sweep.
    """
    if algorithms is not None and not to_algorithm_list(algorithms):
        if seeds not in (None, 1):
            raise UsageError(f"seeds is {seeds}, but without algorithms each game is solved once; omit seeds")
        seeds = 1
    plan = plan_sweep(task, algorithms, preset, seeds, seed, settings, network, out, resume)
    if plan is None:
        raise UsageError(
            "no setting that changes the program has several values; give one a list, as in horizon=[10, 20], or "
            "call jaxltl.run, which sweeps a learner's rates"
        )
    resources = Resources(checkpoint_seconds, memory, nash_conv_points, callbacks)
    return execute_sweep(plan, out, resume, resources, progress)


def get_figure_filename(setting: str) -> str:
    """Return the name of the figure of the results against `setting`, in a sweep's directory."""
    return f"sweep-{setting}.png"


def execute_sweep(
    sweep_plan: SweepPlan, out: OutputPath, resume: bool, resources: Resources, progress: Progress
) -> Sweep:
    """Execute the plan of each point, and then write results.json and a figure for each swept setting."""
    resources, index = validate_settings(resources), sweep_plan.index
    plans = list(zip(index.points, sweep_plan.plans, strict=True))
    for point, plan in plans:
        with prefix_errors(point.label):
            execution.check_plan_executable(plan, resources.nash_conv_points)

    def prepare_directory(root: RunDirectory) -> None:
        manifests = {}
        for point, plan in plans:
            if root.has_file(name := f"{point.directory}/{MANIFEST}"):
                resuming.check_resumable(RunDirectory(root.path / point.directory), plan)
            else:
                manifests[name] = manifest.serialize_plan(plan)
        (root.path / RESULTS).unlink(missing_ok=True)
        root.write_json(SWEEP, index)
        # Record the settings of every point now, so that those not yet started also resume with them.
        for name, content in manifests.items():
            root.write_json(name, content)

    with execution.lock_shared_directory(out, index.task, SWEEP if resume else None, prepare_directory) as root:
        runs: list[Run] = []
        for point, plan in plans:
            progress("points", len(runs), len(plans))
            if runs and runs[-1].game != plan.game:
                jax.clear_caches()  # A game's programs take hundreds of MB, and no other game can use them.
            point_progress = _prefix_progress(progress, point)
            runs.append(execution.execute_plan(plan, root.path / point.directory, True, resources, point_progress))
        progress("points", len(runs), len(plans))
        sweep = Sweep(root.path, [point.settings for point in index.points], runs)
        with distributed.synchronize_processes():
            if distributed.is_leader():
                root.write_json(RESULTS, build_sweep_document(sweep))
                for setting in sweep.points[0]:
                    root.write(get_figure_filename(setting), sweep.draw_figure(setting).savefig)
    return sweep


def _prefix_progress(progress: Progress, point: SweepPoint) -> Progress:
    return lambda stage, completed, total: progress(f"{point.label}: {stage}", completed, total)


def load_sweep(
    path: str | os.PathLike[str],
    task: TaskLike | None = None,
    *,
    algorithms: Algorithms = (),
    network: nn.Module | None = None,
    trust: bool = False,
) -> Sweep:
    """Open a sweep's directory, which may be unfinished.

    Args:
        path: The sweep's directory.
        task: The sweep's task, if it was defined in Python.
        algorithms: The sweep's user-defined algorithms.
        network: The sweep's user-defined Flax module.
        trust: Allow importing the `module:attribute` paths in the manifests, which executes their code.

    Returns:
        The sweep, with the seeds that have finished.
    """
    root = RunDirectory(Path(path).expanduser())
    if root.has_file(MANIFEST):
        raise UsageError(f"{root.path} is a single run, and not a sweep; open it with jaxltl.load")
    points = root.read_record(SWEEP, SweepIndex).points
    runs = [
        load(root.path / point.directory, task, algorithms=algorithms, network=network, trust=trust) for point in points
    ]
    return Sweep(root.path, [point.settings for point in points], runs)
