"""The named algorithms: each is a family and a few of its options."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any, Self

import flax.linen as nn

from jaxltl.errors import UnsupportedAlgorithmError, UsageError, match_name
from jaxltl.game.feasibility import check_goals
from jaxltl.game.game import BoolRewardWrapper
from jaxltl.learners.base import Learner, Settings
from jaxltl.learners.nash_q.learner import NashQ
from jaxltl.learners.nash_vi.learner import NashVI
from jaxltl.learners.ppo.learner import PPO
from jaxltl.learners.precedence import check_explicit_restarts, check_settings_used, merge_settings
from jaxltl.learners.q_learning.learner import QLearning
from jaxltl.utils.imports import import_object, is_import_path
from jaxltl.utils.numerics import use_default_numerics
from jaxltl.utils.settings import get_field_names, validate_settings


@dataclasses.dataclass(frozen=True)
class Algorithm:
    """A named `Learner` class with fixed options.

    Attributes:
        name: The name in labels, file names and reports.
        family: The `Learner` class.
        options: The settings that define the algorithm, which `--set` cannot change.
        handcrafted: Whether it trains on the game's handcrafted reward.
        network: A Flax module that replaces the family's default network.
        source: The `module:attribute` from which it can be imported, or "" if that is unknown.
    """

    name: str
    family: type[Learner[Any, Any]]
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    handcrafted: bool = False
    network: nn.Module | None = None
    source: str = ""

    def replace(self, **changes: Any) -> Self:
        """Return a copy with the fields in `changes` replaced."""
        return dataclasses.replace(self, **changes)


AlgorithmLike = str | Algorithm | type[Learner[Any, Any]]


def _make_variants(name: str, family: type[Learner[Any, Any]], **options: bool) -> list[Algorithm]:
    """Return the base algorithm, and its variants with counterfactual replay and with the handcrafted reward."""
    return [
        Algorithm(name, family, options),
        Algorithm(f"{name}_cer", family, {**options, "counterfactual_replay": True}),
        Algorithm(f"hc_{name}", family, options, handcrafted=True),
    ]


_CENTRALIZED_CRITIC = {"centralized_critic": True}
_IMPORTANCE_CORRECTED_REPLAY = {"counterfactual_replay": True, "importance_correction": True}

ALGORITHMS: dict[str, Algorithm] = {
    algorithm.name: algorithm
    for algorithm in (
        *_make_variants("ippo", PPO),
        Algorithm("ippo_cer_is", PPO, _IMPORTANCE_CORRECTED_REPLAY),
        *_make_variants("pr2_ippo", PPO, response_aware=True),
        Algorithm("pr2_ippo_cer_is", PPO, {**_IMPORTANCE_CORRECTED_REPLAY, "response_aware": True}),
        Algorithm("mappo", PPO, _CENTRALIZED_CRITIC),
        Algorithm("mappo_cer", PPO, {**_CENTRALIZED_CRITIC, "counterfactual_replay": True}),
        Algorithm("mappo_cer_is", PPO, {**_CENTRALIZED_CRITIC, **_IMPORTANCE_CORRECTED_REPLAY}),
        *_make_variants("iql", QLearning),
        *_make_variants("pr2_iql", QLearning, response_aware=True),
        *_make_variants("nashq", NashQ),
        Algorithm("nashvi", NashVI),
    )
}
"""The built-in algorithms, by name."""


def find_algorithm(algorithm: AlgorithmLike, search_directory: str = ".") -> Algorithm:
    """Resolve a built-in name, an `Algorithm`, a `Learner` class, or the `module:attribute` of either of those."""
    if isinstance(algorithm, str) and not is_import_path(algorithm):
        return ALGORITHMS[match_name("algorithm", algorithm, ALGORITHMS)]
    resolved = import_object(algorithm, search_directory) if isinstance(algorithm, str) else algorithm
    if isinstance(resolved, type) and issubclass(resolved, Learner):
        resolved = Algorithm(resolved.__name__, resolved, source=f"{resolved.__module__}:{resolved.__qualname__}")
    if not isinstance(resolved, Algorithm):
        raise UsageError(
            f"algorithm {algorithm!r} is a {type(resolved).__name__}; expected an Algorithm or a Learner class"
        )
    return resolved.replace(source=algorithm) if isinstance(algorithm, str) else resolved


@use_default_numerics()
def learner(
    algorithm: AlgorithmLike,
    game: BoolRewardWrapper,
    settings: Settings | None = None,
    *,
    network: nn.Module | None = None,
    **changes: Any,
) -> Learner[Any, Any]:
    """Build a learner for a game.

    Args:
        algorithm: A name in `ALGORITHMS`, an `Algorithm`, a `Learner` class, or the `module:attribute` of either.
        game: The game to train on.
        settings: Settings of the algorithm's family, by default that family's defaults. The options that define the
            algorithm override them, so one object can serve every algorithm of a family.
        network: A Flax module to use instead of the family's default network.
        **changes: Individual settings, applied on top of `settings`.

    Returns:
        The learner.

    Raises:
        UsageError: A change is invalid, contradicts the algorithm's definition, or has no effect on the algorithm.
    """
    algorithm = find_algorithm(algorithm)
    settings_type = algorithm.family.settings_type
    if settings is not None and not isinstance(settings, settings_type):
        raise UsageError(f"{algorithm.name} was given {type(settings).__name__}; expected {settings_type.__name__}")
    explicit_names = [match_name("setting", name, get_field_names(settings_type)) for name in changes]
    settings = validate_settings(merge_settings(algorithm, settings, explicit=changes))
    check_settings_used(explicit_names, [(algorithm, settings)])
    check_explicit_restarts(game.env, changes)
    for message in check_goals(game):
        warnings.warn(message, stacklevel=2)
    if (algorithm.handcrafted or settings.reward_mode == "handcrafted") and game.reward == "objective":
        if game.handcrafted is None:
            raise UnsupportedAlgorithmError(
                f"{algorithm.name} trains on a handcrafted reward and this game has none; give it `handcrafted`"
            )
        game = game.with_handcrafted_reward
    instance = algorithm.family(game, settings, network or algorithm.network)
    instance.check()
    return instance.resolve_settings()
