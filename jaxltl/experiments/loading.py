"""Loading a run from its directory."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import flax.linen as nn
import jax
import msgspec

from jaxltl.catalog.registry import TaskLike
from jaxltl.errors import UsageError, match_name
from jaxltl.experiments import manifest
from jaxltl.experiments.deviations import read_deviation
from jaxltl.experiments.plan import Algorithms, Plan, to_algorithm_list
from jaxltl.experiments.results import build_failed_record, verify_config
from jaxltl.experiments.trained_states import get_stored_responder_options
from jaxltl.game.game import BoolRewardWrapper
from jaxltl.game.profile import Profile
from jaxltl.learners.metrics import Metrics
from jaxltl.reporting.latex import format_latex_table
from jaxltl.reporting.notes import describe_teams
from jaxltl.reporting.result_tables import ResultRow, build_goals_table, build_results_table
from jaxltl.reporting.synthesis_summary import summarize_synthesis
from jaxltl.storage.deviation_files import DeviationFiles
from jaxltl.storage.nash_conv_curves import NashConvCurve, read_nash_conv_curve
from jaxltl.storage.profile_structure import read_profile_structure
from jaxltl.storage.records import Manifest, Record
from jaxltl.storage.run_directory import ANY_SHAPE, MANIFEST, RunDirectory, get_seed_filename
from jaxltl.storage.seed_files import check_profile, read_curves, read_records
from jaxltl.storage.sweep_index import SWEEP, SweepIndex
from jaxltl.storage.synthesis_record import SYNTHESIS, SynthesisRecord
from jaxltl.utils.numerics import use_default_numerics
from jaxltl.utils.settings import apply_overrides
from jaxltl.utils.text_table import format_html
from jaxltl.verify.counterexample import ScoredDeviation, resolve_player
from jaxltl.verify.exact.state_index import StateIndex, TablePolicy
from jaxltl.verify.nash_conv import NashConv, verify_equilibrium


class _LazyMapping[K, V](Mapping[K, V]):
    """Reads each value on access, so that a large run opens quickly and a damaged file affects only its key."""

    def __init__(self, keys: Sequence[K], read: Callable[[K], V]) -> None:
        self._keys, self._read = dict.fromkeys(keys), read

    def __getitem__(self, key: K) -> V:
        if key not in self:
            raise KeyError(key)
        return self._read(key)

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[K]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


@dataclasses.dataclass(frozen=True)
class Run:
    """A stored run, as returned by `run` and `load`.

    A *label* names a training configuration: the algorithm's name, followed by its rates if they were swept.

    Attributes:
        path: The run directory.
        plan: The run's task, game, learners, seeds and checks.
        profiles: The finished profiles, by label and then by seed. Each is read from disk on access.
        curves: The learning curves of those profiles, by label, with the leading axes [seeds, updates].
        records: The verdicts of each seed, as typed records.
    """

    path: Path
    plan: Plan
    profiles: Mapping[str, Mapping[int, Profile]]
    curves: Mapping[str, Metrics]
    records: list[Record]

    @functools.cached_property
    def results(self) -> list[dict[str, Any]]:
        """The records as dicts, as they are under `runs` in `results.json`."""
        return msgspec.to_builtins(self.records)

    @property
    def game(self) -> BoolRewardWrapper:
        """The game on which the profiles are verified."""
        return self.plan.game

    def resolve_label_and_seed(self, algorithm: str | None = None, seed: int | None = None) -> tuple[str, int]:
        """Validate a label and a seed. For None, return the first that has a profile."""
        if not self.profiles:
            cause = "synthesis returned no candidate" if self.plan.is_synthesized else "its training did not finish"
            raise UsageError(f"{self.path} holds no profile: {cause}")
        algorithm = match_name("algorithm", algorithm or next(iter(self.profiles)), self.profiles)
        seeds = list(self.profiles[algorithm])
        if seed is not None and seed not in seeds:
            raise UsageError(f"{self.path} has no seed {seed}; choose from {', '.join(map(str, seeds))}")
        return algorithm, seeds[0] if seed is None else seed

    def profile(self, algorithm: str | None = None, seed: int | None = None) -> Profile:
        """Read one profile.

        Args:
            algorithm: A label. The default is the first.
            seed: A seed. The default is the label's first finished seed.

        Returns:
            The profile.
        """
        algorithm, seed = self.resolve_label_and_seed(algorithm, seed)
        return self.profiles[algorithm][seed]

    def read_nash_conv_curve(self, algorithm: str | None = None, seed: int | None = None) -> NashConvCurve:
        """Read the NashConv that `nash_conv_points` recorded during one seed's training.

        Args:
            algorithm: A label. The default is the first.
            seed: A seed. The default is the label's first finished seed.

        Returns:
            The steps and the bounds, which are empty if none were recorded.
        """
        return read_nash_conv_curve(RunDirectory(self.path), *self.resolve_label_and_seed(algorithm, seed))

    @use_default_numerics()
    def verify(self, thresholds: Mapping[str, float | str] | None = None, **settings: Any) -> Self:
        """Verify the profiles again. The run directory is not modified.

        Args:
            thresholds: New required probabilities, by agent name.
            **settings: Fields of `Checks` that override the run's.

        Returns:
            A copy with the new results. A seed whose profile is damaged or was replaced has a record with `failed`,
            which names the file.
        """
        self.resolve_label_and_seed()
        plan = self.plan.with_checks(settings, thresholds or {})
        records: list[Record] = []
        for label, profiles in self.profiles.items():
            errors = find_read_errors(profiles)
            seeds = [seed for seed in profiles if seed not in errors]
            options = get_stored_responder_options(RunDirectory(self.path), plan, label)
            verified = verify_config(plan, label, profiles, seeds, options=options)
            failed = (build_failed_record(plan, label, seed, error) for seed, error in errors.items())
            records += sorted([*verified, *failed], key=lambda record: record.seed)
        return dataclasses.replace(self, plan=plan, records=records)

    def nash_conv(self, algorithm: str | None = None, seed: int | None = None, **settings: Any) -> NashConv:
        """Repeat the run's equilibrium check on one profile.

        Args:
            algorithm: A label. The default is the first.
            seed: A seed. The default is the label's first finished seed.
            **settings: Fields of `Checks` that override the run's.

        Returns:
            The NashConv bounds, with the deviating policies.
        """
        algorithm, seed = self.resolve_label_and_seed(algorithm, seed)
        checks = apply_overrides(self.plan.checks, settings)
        options = get_stored_responder_options(RunDirectory(self.path), self.plan, algorithm)
        return verify_equilibrium(self.game, self.profiles[algorithm][seed], jax.random.key(seed), checks, options)

    @use_default_numerics()
    def load_deviation(
        self, player: str, algorithm: str | None = None, seed: int | None = None
    ) -> ScoredDeviation | None:
        """Read one player's stored deviation from one profile.

        Args:
            player: The name of the agent or the team that deviates. A member stands for its team.
            algorithm: A label. The default is the first.
            seed: A seed. The default is the label's first finished seed.

        Returns:
            The deviation, or None if none is stored, as for a profile that is not refuted. One that is damaged, or
            whose profile was replaced, gives None and a warning.
        """
        algorithm, seed = self.resolve_label_and_seed(algorithm, seed)
        files = DeviationFiles(RunDirectory(self.path), algorithm, seed)
        return read_deviation(files, self.game, self.profiles[algorithm][seed], resolve_player(self.game, player))

    def compute_deviation(self, player: str, algorithm: str | None = None, seed: int | None = None) -> ScoredDeviation:
        """Find one player's deviation from one profile, by repeating the run's equilibrium check.

        Args:
            player: The name of the agent or the team that deviates. A member stands for its team.
            algorithm: A label. The default is the first.
            seed: A seed. The default is the label's first finished seed.

        Returns:
            The deviation. Its policies may be the player's own, if the check finds none that are better.
        """
        player = resolve_player(self.game, player)
        return ScoredDeviation.from_nash_conv(self.game, self.nash_conv(algorithm, seed), player)

    def format_latex(self) -> str:
        """Tabulate the means over seeds and the numbers of certified seeds.

        Returns:
            A LaTeX `tabular` with a row for each training configuration.
        """
        return format_latex_table(build_results_table(list_result_rows(self)))

    def __repr__(self) -> str:
        return f"Run(path={str(self.path)!r}, task={self.plan.task.name!r}, labels={self.plan.labels})"

    def _repr_html_(self) -> str:
        rows, record = list_result_rows(self), RunDirectory(self.path).try_read_record(SYNTHESIS, SynthesisRecord)
        synthesis = summarize_synthesis(record) if record else None
        return format_html(
            f"Run of {self.plan.task.name} in {self.path}",
            build_goals_table(self.game.compiled_goals),
            *describe_teams(self.game.teams),
            *([synthesis.problem, synthesis.verdict] if synthesis else []),
            *(() if synthesis and not self.records else (build_results_table(rows),)),
        )


def list_result_rows(run: Run, settings: Mapping[str, Any] | None = None) -> list[ResultRow]:
    """Return the results of each training configuration of `run`. `settings` are its values in a sweep."""
    return [
        ResultRow(
            label, [record for record in run.records if record.label == label], len(run.plan.seeds), settings or {}
        )
        for label in run.plan.labels
    ]


@use_default_numerics()
def load(
    path: str | os.PathLike[str],
    task: TaskLike | None = None,
    *,
    algorithms: Algorithms = (),
    network: nn.Module | None = None,
    trust: bool = False,
) -> Run:
    """Open a run directory, which may be unfinished. It stores no code, so user-defined objects are passed again.

    Args:
        path: The run directory.
        task: The run's task, if it was defined in Python.
        algorithms: The run's user-defined algorithms.
        network: The run's user-defined Flax module.
        trust: Allow importing the `module:attribute` paths in the manifest, which executes their code.

    Returns:
        The run, with the seeds that have finished.
    """
    run_directory = RunDirectory(Path(path).expanduser())
    if run_directory.has_file(SWEEP):
        example = run_directory.path / run_directory.read_record(SWEEP, SweepIndex).points[0].directory
        raise UsageError(
            f"{run_directory.path} is a sweep; name the run of one point, such as {example}, or open all of them "
            "with jaxltl.load_sweep"
        )
    user_objects = manifest.UserObjects(task, to_algorithm_list(algorithms), network, trust)
    return open_run(
        run_directory, manifest.deserialize_plan(run_directory.read_record(MANIFEST, Manifest), user_objects)
    )


def open_run(run_directory: RunDirectory, plan: Plan) -> Run:
    """Return the stored profiles, curves and verdicts of `plan`."""
    labels = plan.labels
    profiles = {label: by_seed for label in labels if (by_seed := open_profiles(run_directory, plan, label))}
    trained_labels = [label for label in profiles if label in plan.configs]
    curves = _LazyMapping(trained_labels, lambda label: read_curves(run_directory, label, list(profiles[label])))
    return Run(run_directory.path, plan, profiles, curves, read_records(run_directory, labels, plan.seeds))


def open_profiles(run_directory: RunDirectory, plan: Plan, label: str) -> Mapping[int, Profile]:
    """Return a lazy mapping from each finished seed of `label` to its profile."""

    @functools.cache
    def get_template() -> Profile:
        if label in plan.configs:
            return plan.configs[label].learner.profile_shapes()
        if plan.is_synthesized:
            return read_profile_structure(run_directory)
        table = TablePolicy(StateIndex(ANY_SHAPE, ANY_SHAPE), ANY_SHAPE)
        return Profile.for_game(plan.game, [table] * len(plan.game.agents))

    def read_profile(seed: int) -> Profile:
        check_profile(run_directory, label, seed)
        return jax.device_put(run_directory.read_arrays(get_seed_filename("profiles", label, seed), get_template()))

    stored_files = run_directory.list_files("profiles")
    return _LazyMapping(
        [seed for seed in plan.seeds if get_seed_filename("profiles", label, seed) in stored_files], read_profile
    )


def find_read_errors(profiles: Mapping[int, Profile]) -> dict[int, str]:
    """Return the error message for each seed whose profile cannot be read."""
    errors = {}
    for seed in profiles:
        try:
            profiles[seed]
        except UsageError as error:
            errors[seed] = str(error)
    return errors
