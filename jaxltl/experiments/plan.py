"""Resolving a run's arguments to a validated plan, before training is compiled."""

import dataclasses
import itertools
import math
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import flax.linen as nn

from jaxltl.catalog import registry
from jaxltl.catalog.reference_config import apply_config_defaults
from jaxltl.catalog.setting_names import (
    apply_non_learner_settings,
    qualify_settings,
    select_fields,
    select_owner_settings,
)
from jaxltl.catalog.swept_settings import split_swept_settings
from jaxltl.catalog.task import DEFAULT_ALGORITHM_CANDIDATES, Preset, Task
from jaxltl.errors import UnsupportedAlgorithmError, UsageError, match_name
from jaxltl.game.conformance import check_game, check_signatures
from jaxltl.game.game import BoolRewardWrapper
from jaxltl.game.goal_templates import expand_agent_names
from jaxltl.game.information import HiddenInformationError
from jaxltl.learners.base import Learner, Settings
from jaxltl.learners.ppo.settings import PPOSettings
from jaxltl.learners.precedence import check_explicit_restarts, check_settings_used
from jaxltl.learners.registry import Algorithm, AlgorithmLike, find_algorithm, learner
from jaxltl.storage.records import SOLVED, SYNTHESIZED
from jaxltl.utils.settings import (
    apply_overrides,
    get_field_names,
    get_rate_names,
    parse_sweep_values,
    static,
    validate_settings,
)
from jaxltl.verify.checks import Checks
from jaxltl.verify.responder import ResponderOptions

MAX_JOBS = 10_000
"""The limit on the number of seeds times the number of combinations of swept rates."""

_MAX_STEP_RATIO = 1.1
"""A plan has a note if whole updates take more than this many times `steps`."""

Algorithms = AlgorithmLike | Sequence[AlgorithmLike]


@dataclasses.dataclass(frozen=True)
class _SeedRange:
    """Bounds on the options `seeds` (the count) and `seed` (the first). Error messages use these field names."""

    seeds: int = static(1, low=1, high=MAX_JOBS)
    seed: int = static(0, low=0, high=2**31 - 1 - MAX_JOBS)


@dataclasses.dataclass(frozen=True)
class TrainingConfig:
    """An algorithm and its learner, for one combination of the swept `rates` (traced hyperparameters)."""

    algorithm: Algorithm
    learner: Learner[Any, Any]
    rates: Mapping[str, float]

    @property
    def label(self) -> str:
        """The algorithm's name followed by the swept rates, as in `iql,learning_rate=0.001`."""
        return ",".join([self.algorithm.name, *(f"{name}={value!r}" for name, value in self.rates.items())])


@dataclasses.dataclass(frozen=True)
class Plan:
    """A resolved run: train each of `configs`, keyed by label, on each seed, and verify the profiles on `game`."""

    task: Task
    preset: str
    game: BoolRewardWrapper
    configs: Mapping[str, TrainingConfig]
    seeds: tuple[int, ...]
    checks: Checks
    is_synthesized: bool = False
    tabular_rejection: str = dataclasses.field(default="", compare=False)
    """If the general default chose IPPO, why no tabular algorithm suits the game."""

    @property
    def notes(self) -> list[str]:
        """Sentences on the choice of the default algorithm, and on training that is much longer than `steps`."""
        notes = []
        if self.tabular_rejection:
            notes.append(f"Note: ippo is the default, since no tabular learner applies: {self.tabular_rejection}.")
        for name, configs in self.configs_by_algorithm.items():
            settings = configs[0].learner.settings
            if (step_count := settings.num_updates * settings.steps_per_update) > _MAX_STEP_RATIO * settings.steps:
                notes.append(
                    f"Note: {name} trains for {step_count:,} steps, since steps={settings.steps:,} is rounded up to "
                    f"whole updates of {settings.steps_per_update:,} steps."
                )
        return notes

    @property
    def labels(self) -> list[str]:
        """The labels under which profiles are stored. A plan without configs is solved or synthesized."""
        return list(self.configs or [SYNTHESIZED if self.is_synthesized else SOLVED])

    @property
    def configs_by_algorithm(self) -> dict[str, list[TrainingConfig]]:
        """The configs by algorithm name. Each group shares one compiled program."""
        groups = itertools.groupby(self.configs.values(), key=lambda config: config.algorithm.name)
        return {name: list(configs) for name, configs in groups}

    def with_checks(self, settings: Mapping[str, Any], thresholds: Mapping[str, Any]) -> Self:
        """Return a copy with `settings` applied to `checks`, and new `thresholds` by agent, team or template."""
        goals = list(self.game.compiled_goals.values())
        for name, threshold in thresholds.items():
            for player in expand_agent_names([name], self.game.agents):
                for index in self.game.get_member_indices(player):
                    goals[index] = apply_overrides(goals[index], {"threshold": threshold})
        game = self.game.replace(goals=dict(zip(self.game.agents, goals, strict=True))) if thresholds else self.game
        return dataclasses.replace(self, game=game, checks=apply_overrides(self.checks, settings))

    def get_responder_options(self, label: str) -> ResponderOptions:
        """Return the candidate learners for the best-response search against the profiles of `label`."""
        ppo_settings = typing.cast(PPOSettings, self.task.preset(self.preset).settings("ippo"))
        return ResponderOptions(self.configs[label].learner if label in self.configs else None, ppo_settings)


@dataclasses.dataclass(frozen=True)
class RecordedDefaults:
    """The values from a resumed run's manifest, which replace the task's defaults in `make_plan`.

    Attributes:
        preset: The preset with the recorded environment, game options, checks and number of seeds.
        learner_settings: The recorded settings, by algorithm name.
        restore_goals: Applies the recorded monitor numbering and thresholds to a game.
    """

    preset: Preset
    learner_settings: Mapping[str, Mapping[str, Any]]
    restore_goals: Callable[[BoolRewardWrapper], BoolRewardWrapper]


def to_algorithm_list(algorithms: Algorithms) -> list[AlgorithmLike]:
    """Convert one algorithm or a sequence of algorithms to a list."""
    return [algorithms] if isinstance(algorithms, str | Algorithm | type) else list(algorithms)


def make_plan(
    task: registry.TaskLike,
    algorithms: Algorithms | None = None,
    preset: str | None = None,
    seeds: int | None = None,
    seed: int | None = None,
    settings: Mapping[str, Any] | None = None,
    network: nn.Module | None = None,
    on_unsupported: Callable[[str, str], None] | None = None,
    recorded: RecordedDefaults | None = None,
) -> Plan:
    """Resolve and validate the arguments of `jaxltl.run`, and build its game and learners.

    Args:
        task: As in `jaxltl.run`, like `algorithms`, `preset`, `seeds`, `seed` and `network`.
        settings: The explicit settings of the learners, checks, game and environment.
        on_unsupported: If set, it is called as `on_unsupported(algorithm_name, reason)` for each algorithm that does
            not apply to the game, and `UnsupportedAlgorithmError` is not raised.
        recorded: The defaults of a resumed run.
    """
    task, settings = registry.task(task), settings or {}
    algorithms, preset, seed = apply_config_defaults(task, algorithms, preset, seed)
    preset = match_name("preset", "default" if preset is None else preset, task.all_presets)
    defaults = recorded.preset if recorded else task.preset(preset)
    requested = defaults.algorithm if algorithms is None else algorithms
    selected = resolve_algorithms(requested, network)
    seed_range = validate_settings(_SeedRange(defaults.seeds if seeds is None else seeds, 0 if seed is None else seed))

    qualified = qualify_settings(defaults, settings, selected)
    for name, values in split_swept_settings(defaults, settings, selected)[1].items():
        raise UsageError(
            f"setting {name.partition('.')[2]} has the values {values}; give one, or start a sweep in a new "
            "directory with `jaxltl run`, `jaxltl solve` or jaxltl.run_sweep"
        )
    explicit, swept_rates = _split_swept_rates(select_owner_settings(qualified, "learner"), selected)
    if (num_jobs := seed_range.seeds * math.prod(map(len, swept_rates.values()))) > MAX_JOBS:
        raise UsageError(f"seeds x swept rates is {num_jobs:,}; the limit is {MAX_JOBS:,}")
    defaults = apply_non_learner_settings(defaults, qualified)

    def get_learner_settings(algorithm: Algorithm, rates: Mapping[str, Any]) -> Settings:
        return defaults.merge_settings(
            algorithm,
            recorded=recorded.learner_settings.get(algorithm.name) if recorded else None,
            explicit=select_fields({**explicit, **rates}, algorithm.family.settings_type),
        )

    check_settings_used(explicit, [(algorithm, get_learner_settings(algorithm, {})) for algorithm in selected])

    check_signatures(defaults.env or task.env)
    game = recorded.restore_goals(task.game(defaults)) if recorded else task.game(defaults)
    check_game(game)
    check_explicit_restarts(game.env, explicit)
    rejections: list[str] = []
    if requested is None:
        selected = resolve_algorithms(defaults.select_algorithm(game, network, rejections.append, **explicit), network)
        qualify_settings(defaults, settings, selected)  # Raises for a setting that only the other candidate has.

    build_learner = build_recorded_learner if recorded else learner
    configs = {}
    for algorithm in selected:
        sweep = {name: swept_rates[name] for name in swept_rates if name in _get_setting_names(algorithm)}
        grid = [
            get_learner_settings(algorithm, dict(zip(sweep, values, strict=True)))
            for values in itertools.product(*sweep.values())
        ]
        try:
            learners = [build_learner(algorithm, game, learner_settings) for learner_settings in grid]
        except UnsupportedAlgorithmError as error:
            if on_unsupported is None:
                raise
            on_unsupported(algorithm.name, str(error))
            continue
        for instance in learners:
            config = TrainingConfig(algorithm, instance, {name: getattr(instance.settings, name) for name in sweep})
            configs[config.label] = config
    all_seeds = tuple(range(seed_range.seed, seed_range.seed + seed_range.seeds))
    return Plan(task, preset, game, configs, all_seeds, defaults.checks, tabular_rejection="".join(rejections))


def _get_setting_names(algorithm: Algorithm) -> list[str]:
    return get_field_names(algorithm.family.settings_type)


def resolve_algorithms(algorithms: Algorithms | None, network: nn.Module | None = None) -> list[Algorithm]:
    """Return the distinct algorithms, each with `network` if it is set. None gives the default candidates."""
    algorithms = DEFAULT_ALGORITHM_CANDIDATES if algorithms is None else algorithms
    by_name: dict[str, Algorithm] = {}
    for algorithm in map(find_algorithm, to_algorithm_list(algorithms)):
        if by_name.setdefault(algorithm.name.lower(), algorithm) != algorithm:
            raise UsageError(f"two different algorithms are named {algorithm.name!r}; rename one of them")
    return [
        algorithm if network is None else algorithm.replace(network=network, source="")
        for algorithm in by_name.values()
    ]


def _split_swept_rates(
    learner_values: Mapping[str, Any], algorithms: Sequence[Algorithm]
) -> tuple[dict[str, Any], dict[str, list[Any]]]:
    """Return `learner_values` with the first value of each rate, and the values of each rate that has several."""
    rate_names = {name for algorithm in algorithms for name in get_rate_names(algorithm.family.settings_type)}
    rates = {name: parse_sweep_values(value) for name, value in learner_values.items() if name in rate_names}
    first_values = {name: values[0] for name, values in rates.items() if values}
    return {**learner_values, **first_values}, {name: values for name, values in rates.items() if len(values) > 1}


def build_recorded_learner(algorithm: Algorithm, game: BoolRewardWrapper, settings: Settings) -> Learner[Any, Any]:
    """Build the learner of a stored run, even if its policies read hidden state. Their verdicts are then withheld."""
    try:
        return learner(algorithm, game, settings)
    except HiddenInformationError:
        unchecked = learner(algorithm, game.replace(full_information=True), settings)
        return unchecked.replace(game=unchecked.game.replace(full_information=False))
