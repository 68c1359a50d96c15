"""Tasks and their presets."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import flax.linen as nn
from jax import Array

from jaxltl.errors import match_name
from jaxltl.game.env import Env, EnvState
from jaxltl.game.game import BoolRewardWrapper, Handcrafted
from jaxltl.game.goals import Goal
from jaxltl.game.teams import Teams
from jaxltl.learners import precedence, registry
from jaxltl.learners.base import Learner, Settings
from jaxltl.learners.registry import Algorithm, AlgorithmLike
from jaxltl.learners.tabular import TABULAR_ALGORITHMS, select_tabular_algorithm
from jaxltl.utils.settings import get_field_names
from jaxltl.verify.checks import Checks

SMOKE_STEPS = 16_384
DEFAULT_ALGORITHM_CANDIDATES = ("ippo", *TABULAR_ALGORITHMS)
"""The algorithms that `Preset.select_algorithm` chooses from if the preset names none."""


@dataclasses.dataclass(frozen=True)
class GameOptions:
    """The options of `BoolRewardWrapper` that are settings of a run.

    Attributes:
        observe_time: Include the time step in each observation.
        temporally_extended: Include the agent's monitor state in its observation.
        observe_monitors: Include the other agents' monitor states too.
        full_information: Allow every policy and best response to read the whole state. Observations do not change.
        negate_upper_bounds: Reward an agent with the goal `P[f] <= q` for `!f`. If false, it is rewarded for `f`.
    """

    observe_time: bool = True
    temporally_extended: bool = True
    observe_monitors: bool = False
    full_information: bool = False
    negate_upper_bounds: bool = True


@dataclasses.dataclass(frozen=True)
class Preset:
    """A named configuration of a task: the defaults for training and verification.

    Attributes:
        algorithm: The default algorithm of `run`. If None, `select_algorithm` chooses it from the game.
        seeds: The default number of seeds.
        env: A variant of the task's environment, such as one with another observation. None is the task's.
        game: The options of the game.
        learners: At most one `Settings` per family. Other families use their defaults.
        overrides: Settings by algorithm name, which override those of the algorithm's family.
        steps: If set, the number of environment steps of every algorithm.
        checks: The verification settings.
    """

    algorithm: AlgorithmLike | None = "ippo"
    seeds: int = 4
    env: Env | None = None
    game: GameOptions = dataclasses.field(default_factory=GameOptions)
    learners: tuple[Settings, ...] = ()
    overrides: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)
    steps: int | None = None
    checks: Checks = dataclasses.field(default_factory=Checks)

    def select_algorithm(
        self,
        game: BoolRewardWrapper,
        network: nn.Module | None = None,
        on_unsuitable: Callable[[str], None] | None = None,
        **changes: Any,
    ) -> AlgorithmLike:
        """Return the algorithm to train when the user names none.

        It is `self.algorithm`, or else the only candidate that has all of `changes`. Otherwise it is the first
        tabular algorithm that suits the game, or IPPO if none does.

        Args:
            game: The game to train on.
            network: The user's Flax module, if any.
            on_unsuitable: Called with the reason if no tabular algorithm suits the game.
            **changes: The explicit learner settings.
        """
        if algorithm := self.algorithm or infer_algorithm_from_settings(changes):
            return algorithm
        get_settings = functools.partial(self.merge_settings, explicit=changes)
        return select_tabular_algorithm(game, get_settings, network, on_unsuitable) or "ippo"

    def settings(self, algorithm: AlgorithmLike) -> Settings:
        """Get this preset's learner settings for an algorithm.

        Args:
            algorithm: Anything that `jaxltl.learner` accepts as an algorithm.

        Returns:
            The family's settings with `overrides` and `steps` applied, but not the algorithm's defining options.
        """
        return self.merge_settings(registry.find_algorithm(algorithm).replace(options={}))

    def merge_settings(
        self,
        algorithm: Algorithm,
        recorded: Mapping[str, Any] | None = None,
        explicit: Mapping[str, Any] | None = None,
    ) -> Settings:
        """Call `precedence.merge_settings` with this preset's levels."""
        return precedence.merge_settings(
            algorithm,
            self.get_family_settings(algorithm.family.settings_type),
            algorithm_overrides=self.overrides.get(algorithm.name),
            steps=self.steps,
            recorded=recorded,
            explicit=explicit,
        )

    def get_family_settings(self, settings_type: type[Settings]) -> Settings:
        """Return the entry of `learners` whose type is exactly `settings_type`, or else that type's defaults."""
        return next((settings for settings in self.learners if type(settings) is settings_type), settings_type())


def infer_algorithm_from_settings(setting_names: Collection[str]) -> str | None:
    """Return the default candidate that has all of `setting_names`: None if all do, and "ippo" if none does."""
    matches = [
        name
        for name in DEFAULT_ALGORITHM_CANDIDATES
        if set(setting_names) <= set(get_field_names(registry.ALGORITHMS[name].family.settings_type))
    ]
    return None if len(matches) == len(DEFAULT_ALGORITHM_CANDIDATES) else next(iter(matches), "ippo")


@dataclasses.dataclass(frozen=True)
class Task:
    """An environment with a goal for each agent, and presets for training on it.

    Attributes:
        name: The name in run directories and reports.
        env: The environment.
        goals: Each agent's goal, by the name of the agent or of its team, or by a template such as `user_{i}`.
        handcrafted: The reward that the `hc_` algorithms train on, as in `BoolRewardWrapper`.
        exclusive: Groups of agents whose goals are mutually exclusive, as in `BoolRewardWrapper`.
        presets: Presets by name. "default" and "smoke" are generated if they are absent.
        extra_atoms: Additional atoms by name. Each maps an environment state to a scalar boolean.
        file: For a task file, its parsed "content" and its directory, under the key "folder".
        teams: The members of each team, by team name, as in `BoolRewardWrapper`.
    """

    name: str
    env: Env
    goals: Mapping[str, str | Goal]
    handcrafted: Handcrafted | None = None
    exclusive: Sequence[Sequence[str]] = ()
    presets: Mapping[str, Preset] = dataclasses.field(default_factory=dict)
    extra_atoms: Mapping[str, Callable[[EnvState], Array]] = dataclasses.field(default_factory=dict)
    file: Mapping[str, Any] | None = None
    teams: Teams = dataclasses.field(default_factory=dict)

    @property
    def all_presets(self) -> dict[str, Preset]:
        """`presets`, with the generated "default" and "smoke"."""
        default = self.presets.get("default", Preset(algorithm=None))
        smoke_checks = Checks(episodes=256, satisfaction_method="sampled", nash_method="none", diagnose_below=0.0)
        smoke = dataclasses.replace(default, seeds=2, steps=SMOKE_STEPS, checks=smoke_checks)
        return {"default": default, "smoke": smoke, **self.presets}

    def preset(self, name: str = "default") -> Preset:
        """Get a preset.

        Args:
            name: A key of `all_presets`, in any letter case.

        Returns:
            The preset. Its `env` is never None.
        """
        preset = self.all_presets[match_name("preset", name, self.all_presets)]
        return dataclasses.replace(preset, env=preset.env or self.env)

    def game(self, preset: str | Preset = "default", **options: Any) -> BoolRewardWrapper:
        """Build the task's game.

        Args:
            preset: The preset that supplies the environment and the game options, or its name.
            **options: Arguments of `BoolRewardWrapper`, which override those of the task and the preset.

        Returns:
            The game.
        """
        preset = self.preset(preset) if isinstance(preset, str) else preset
        field_names = ("goals", "handcrafted", "exclusive", "extra_atoms", "teams")
        arguments = {name: getattr(self, name) for name in field_names}
        arguments["env"] = preset.env or self.env
        return BoolRewardWrapper(**{**arguments, **dataclasses.asdict(preset.game), **options})

    def learner(
        self, algorithm: AlgorithmLike | None = None, preset: str = "default", **changes: Any
    ) -> Learner[Any, Any]:
        """Build a learner with a preset's settings.

        Args:
            algorithm: Anything that `jaxltl.learner` accepts. The default is the algorithm that `run` would train.
            preset: The name of the preset.
            **changes: Learner settings that override the preset's, or `network`.

        Returns:
            The learner, on the preset's game.
        """
        defaults, game = self.preset(preset), self.game(preset)
        algorithm = algorithm or defaults.select_algorithm(game, **changes)
        return registry.learner(algorithm, game, defaults.settings(algorithm), **changes)
