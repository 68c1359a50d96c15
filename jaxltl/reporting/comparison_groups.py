"""Reads run directories, and groups those that have the same game and the same claims for comparison."""

import collections
import dataclasses
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from jaxltl.errors import UsageError
from jaxltl.learners.metrics import Metrics
from jaxltl.reporting.notes import FULL_INFORMATION
from jaxltl.storage.records import GoalRecord, Manifest, Record, StageSeconds, SuiteEntry, SuiteIndex, VerifiedRecord
from jaxltl.storage.run_directory import MANIFEST, SUITE, RunDirectory, skip_if_damaged
from jaxltl.storage.seed_files import read_records, read_seed_curves, stack_curves
from jaxltl.storage.sweep_index import SWEEP, SweepIndex, SweepPoint
from jaxltl.storage.synthesis_record import SYNTHESIS, SynthesisRecord
from jaxltl.storage.timings import read_timings

Paths = Sequence[str | os.PathLike[str]]


@dataclasses.dataclass(frozen=True)
class ConfigResults:
    """The results of one training configuration in one run directory.

    Attributes:
        name: The display name: `label`, followed by the point or the directory if the group has duplicate labels.
        label: The configuration's label in the run directory.
        records: The record of each seed that finished or failed.
        point: The run's point, if it was read as part of a sweep.
    """

    name: str
    label: str
    run_directory: RunDirectory
    manifest: Manifest
    records: list[Record]
    point: SweepPoint | None = None

    @property
    def verified_records(self) -> list[VerifiedRecord]:
        """The records of the seeds that finished and did not diverge. Only these are plotted and averaged."""
        return [record for record in self.records if isinstance(record, VerifiedRecord)]

    def read_synthesis(self) -> SynthesisRecord | None:
        """Return the result of `jaxltl synthesize`, or None if that did not write the run or did not finish."""
        return self.run_directory.try_read_record(SYNTHESIS, SynthesisRecord)

    def read_curves(self) -> Metrics | None:
        """Return the curves of the verified seeds with intact files, shape [seeds, updates, ...], or None if none."""
        curves = []
        for record in self.verified_records if self.label in self.manifest.configs else ():
            with skip_if_damaged():
                curves.append(read_seed_curves(self.run_directory, self.label, record.seed))
        return stack_curves(curves) if curves else None


@dataclasses.dataclass(frozen=True)
class ComparisonGroup:
    """Training configurations with the same game and claims, which form one section of the report.

    Attributes:
        goals: The goals by agent name.
        seconds: Wall time by algorithm and stage.
        full_information: Whether the verdicts are about the full-information game.
    """

    title: str
    goals: dict[str, GoalRecord]
    configs: list[ConfigResults]
    seconds: dict[str, StageSeconds]
    full_information: bool


class _StoredRun(NamedTuple):
    directory: RunDirectory
    manifest: Manifest
    point: SweepPoint | None = None


def read_suite_entries(paths: Paths) -> list[SuiteEntry]:
    """Return the task-algorithm entries of those `paths` that are suite directories."""
    directories = [RunDirectory(Path(path).expanduser()) for path in paths]
    suites = [directory.read_record(SUITE, SuiteIndex) for directory in directories if directory.has_file(SUITE)]
    return [entry for suite in suites for entry in suite.cells]


def read_comparison_groups(paths: Paths) -> list[ComparisonGroup]:
    """Read and group the runs in `paths`, each of which is the directory of a run, a sweep or a suite."""
    unique_runs = {run.directory.path.resolve(): run for run in _iter_stored_runs(paths)}
    groups: list[list[_StoredRun]] = []
    for run in unique_runs.values():
        for group in groups:
            # A run without a recorded behavior can match two runs that differ, so it is compared with all of them.
            if all(_are_comparable(run.manifest, other.manifest) for other in group):
                group.append(run)
                break
        else:
            groups.append([run])
    if not groups:
        raise UsageError(f"there is no run to report in {list(map(str, paths))}; expected a directory with {MANIFEST}")
    task_counts = collections.Counter(group[0].manifest.task for group in groups)
    qualifiers = _name_runs([group[0] for group in groups])
    return [
        _read_group(group, f" ({qualifier})" * (task_counts[group[0].manifest.task] > 1))
        for group, qualifier in zip(groups, qualifiers, strict=True)
    ]


def _name_runs(runs: Sequence[_StoredRun]) -> list[str]:
    """Name each run by its point in a sweep if no other run has that point, and otherwise by its directory."""
    counts = collections.Counter(run.point.label for run in runs if run.point)
    return [run.point.label if run.point and counts[run.point.label] == 1 else str(run.directory.path) for run in runs]


def _are_comparable(first: Manifest, second: Manifest) -> bool:
    def get_claims(manifest: Manifest) -> list[object]:
        thresholds = [(goal.threshold, goal.strict, goal.is_upper_bound) for goal in manifest.goals.values()]
        return [manifest.task, thresholds, manifest.checks["epsilon"], manifest.checks["delta"]]

    return get_claims(first) == get_claims(second) and first.identity.find_difference(second.identity) is None


def _iter_stored_runs(paths: Paths) -> Iterator[_StoredRun]:
    """Yield the runs in `paths`. A damaged manifest is skipped, unless it is that of the only path."""
    for directory in (RunDirectory(Path(path).expanduser()) for path in paths):
        if directory.has_file(SUITE):
            for name in directory.read_record(SUITE, SuiteIndex).run_directories:
                subdirectory = RunDirectory(directory.path / name)
                if manifest := subdirectory.try_read_record(MANIFEST, Manifest):
                    yield _StoredRun(subdirectory, manifest)
        elif directory.has_file(SWEEP):
            for point in directory.read_record(SWEEP, SweepIndex).points:
                subdirectory = RunDirectory(directory.path / point.directory)
                if manifest := subdirectory.try_read_record(MANIFEST, Manifest):
                    yield _StoredRun(subdirectory, manifest, point)
        elif len(paths) > 1 and directory.has_file(MANIFEST):
            if manifest := directory.try_read_record(MANIFEST, Manifest):
                yield _StoredRun(directory, manifest)
        else:
            yield _StoredRun(directory, directory.read_record(MANIFEST, Manifest))


def _read_group(runs: Sequence[_StoredRun], title_suffix: str) -> ComparisonGroup:
    label_counts = collections.Counter(label for run in runs for label in run.manifest.labels)
    configs = []
    seconds: dict[str, StageSeconds] = {}
    for (directory, manifest, point), run_name in zip(runs, _name_runs(runs), strict=True):
        suffix = f" ({run_name})" if any(label_counts[label] > 1 for label in manifest.labels) else ""
        for label in manifest.labels:
            records = read_records(directory, [label], manifest.seeds)
            configs.append(ConfigResults(label + suffix, label, directory, manifest, records, point))
        seconds |= {algorithm + suffix: stages for algorithm, stages in read_timings(directory).items()}
    manifest = runs[0].manifest
    full_information = manifest.game["full_information"]
    title = manifest.task + f", {FULL_INFORMATION}" * full_information + title_suffix
    return ComparisonGroup(title, manifest.goals, configs, seconds, full_information)
