"""The precedence of learner settings, and the detection of explicit settings that have no effect."""

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import optax

from jaxltl.errors import UsageError, match_name
from jaxltl.game.env import Env, require_copyable_state
from jaxltl.learners.base import Settings
from jaxltl.learners.nash_q.learner import NashQ
from jaxltl.learners.neural import NeuralSettings
from jaxltl.learners.ppo.learner import PPO
from jaxltl.utils.settings import apply_overrides, get_field_names

if TYPE_CHECKING:
    from jaxltl.learners.registry import Algorithm


def merge_settings(
    algorithm: Algorithm,
    family_settings: Settings | None = None,
    *,
    algorithm_overrides: Mapping[str, Any] | None = None,
    steps: int | None = None,
    recorded: Mapping[str, Any] | None = None,
    explicit: Mapping[str, Any] | None = None,
) -> Settings:
    """Return the settings that `algorithm` trains with. Each level overrides the levels before it.

    1. The family's defaults.
    2. The preset's settings for the family: `family_settings`.
    3. The preset's overrides for this algorithm: `algorithm_overrides`.
    4. The preset's `steps`.
    5. The task file's `[settings]`. They arrive in `family_settings`, because `apply_file_settings` stores them in
       the task's presets and removes the entries of levels 3 and 4 that they replace.
    6. The manifest of a run that is loaded or resumed: `recorded`.
    7. `--set` and keyword arguments: `explicit`.
    8. The options that define the algorithm: `algorithm.options`.

    Raises:
        UsageError: A name or a value is invalid, or an explicit setting contradicts one of `algorithm.options`.
    """
    settings = family_settings or algorithm.family.settings_type()
    for overrides in (algorithm_overrides, None if steps is None else {"steps": steps}, recorded, explicit):
        settings = apply_overrides(settings, overrides or {})
    merged = apply_overrides(settings, algorithm.options)
    explicit_names = [match_name("setting", name, get_field_names(settings)) for name in explicit or {}]
    for name in algorithm.options:
        if name in explicit_names and getattr(settings, name) != getattr(merged, name):
            raise UsageError(
                f"{algorithm.name} is defined by {name}={getattr(merged, name)}, but got "
                f"{name}={getattr(settings, name)}; choose another algorithm instead"
            )
    return merged


def check_explicit_restarts(env: Env, explicit: Mapping[str, Any]) -> None:
    """Raise `UsageError` if the `explicit` settings request restarts that `Learner.resolve_settings` would turn off."""
    for name, value in explicit.items():
        if name.lower() == "restart_probability" and apply_overrides(Settings(), {name: value}).restart_probability:
            require_copyable_state(env, f"restart_probability={value}", "omit that setting")


class _UnusedReason(NamedTuple):
    """Why an algorithm ignores a setting. It is accepted if `controlling_setting`, which disables it, is explicit."""

    controlling_setting: str | None
    explanation: str


def _find_unused_settings(algorithm: Algorithm, settings: Any) -> dict[str, _UnusedReason]:
    unused = {}
    if not settings.counterfactual_replay:
        for name in ("counterfactual_variants", "counterfactual_max_joint_variants"):
            unused[name] = _UnusedReason("counterfactual_replay", "it requires counterfactual_replay=True")
    if issubclass(algorithm.family, NashQ):
        replacement = "counterfactual_max_joint_variants"
        unused["counterfactual_variants"] = _UnusedReason(
            replacement, f"Nash-Q's counterfactual replay uses {replacement} instead"
        )
    if issubclass(algorithm.family, PPO) and not settings.importance_correction:
        unused["max_importance_ratio"] = _UnusedReason(
            "importance_correction", "it requires importance_correction=True"
        )
    if isinstance(settings, NeuralSettings) and settings.optimizer is not None:
        superseded = ["learning_rate", "learning_rate_decay"]
        if isinstance(settings.optimizer, optax.GradientTransformation):
            superseded += ["max_grad_norm", "adam_beta2"]
        unused |= dict.fromkeys(superseded, _UnusedReason(None, "the optimizer setting replaces it"))
    return unused


def check_settings_used(explicit_names: Collection[str], configured: Sequence[tuple[Algorithm, Settings]]) -> None:
    """Raise `UsageError` for an explicit setting that none of the algorithms reads.

    A setting is accepted if the setting that disables it is explicit too, as in an ablation or a complete manifest.

    Args:
        explicit_names: The settings that the user set explicitly.
        configured: Each algorithm with its merged settings.
    """
    for name in explicit_names:
        reasons = {
            algorithm.name: _find_unused_settings(algorithm, settings).get(name)
            for algorithm, settings in configured
            if name in get_field_names(settings)
        }
        explanations = [
            f"on {algorithm_name}: {reason.explanation}"
            for algorithm_name, reason in reasons.items()
            if reason is not None and reason.controlling_setting not in explicit_names
        ]
        if explanations and len(explanations) == len(reasons):
            raise UsageError(f"setting {name} has no effect {'; nor '.join(explanations)}")
