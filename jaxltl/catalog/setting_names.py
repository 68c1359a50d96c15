"""Routing settings by name to their owners in a preset: `learner`, `checks`, `game` or `env`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from jaxltl.catalog.task import Preset, infer_algorithm_from_settings
from jaxltl.errors import UsageError, match_name
from jaxltl.learners.precedence import check_explicit_restarts, check_settings_used
from jaxltl.learners.registry import ALGORITHMS, Algorithm
from jaxltl.utils.settings import apply_overrides, get_field_names


def qualify_setting_name(preset: Preset, name: str, algorithms: Sequence[Algorithm]) -> str:
    """Return `name` prefixed with its owner, as in `checks.epsilon`. `name` may omit an owner that is unique."""
    owners: list[tuple[str, Any]] = [("learner", algorithm.family.settings_type) for algorithm in algorithms]
    owners += [("checks", preset.checks), ("game", preset.game), ("env", preset.env)]
    field_names = {f"{owner}.{field}": field for owner, settings in owners for field in get_field_names(settings)}
    if "." in name:
        return match_name("setting", name, field_names)
    if name.lower() in ("seeds", "seed", "algorithm", "preset"):
        raise UsageError(f"{name} is not a setting; give it as the option --{name.lower()}")
    supporting_names = [
        algorithm_name
        for algorithm_name, algorithm in ALGORITHMS.items()
        if name.lower() in get_field_names(algorithm.family.settings_type)
    ]
    if supporting_names and name.lower() not in field_names.values():
        selected = ", ".join(algorithm.name for algorithm in algorithms) or "this command"
        raise UsageError(
            f"{name} is not a setting of {selected}; choose an algorithm that has it, such as {supporting_names[0]}"
        )
    field_name = match_name("setting", name, field_names.values())
    matches = [qualified_name for qualified_name, field in field_names.items() if field == field_name]
    if len(matches) > 1:
        raise UsageError(f"setting {name} is ambiguous; write {' or '.join(matches)}")
    return matches[0]


def qualify_settings(preset: Preset, settings: Mapping[str, Any], algorithms: Sequence[Algorithm]) -> dict[str, Any]:
    """Apply `qualify_setting_name` to every key of `settings`."""
    return {qualify_setting_name(preset, name, algorithms): value for name, value in settings.items()}


def select_owner_settings(qualified: Mapping[str, Any], owner: str) -> dict[str, Any]:
    """Return the entries of `qualified` that belong to `owner`, without the prefix."""
    prefix = f"{owner}."
    return {name.removeprefix(prefix): value for name, value in qualified.items() if name.startswith(prefix)}


def select_fields(values: Mapping[str, Any], settings_type: type) -> dict[str, Any]:
    """Return the entries of `values` that are fields of the dataclass `settings_type`."""
    return {name: values[name] for name in get_field_names(settings_type) if name in values}


def apply_non_learner_settings(preset: Preset, qualified: Mapping[str, Any]) -> Preset:
    """Return `preset` with the entries of `qualified` applied to its environment, game options and checks."""
    changes = {
        owner: apply_overrides(getattr(preset, owner), overrides)
        for owner in ("env", "game", "checks")
        if (overrides := select_owner_settings(qualified, owner))
    }
    return dataclasses.replace(preset, **changes)


def apply_file_settings(preset: Preset, settings: Mapping[str, Any], algorithms: Sequence[Algorithm]) -> Preset:
    """Store a task file's `[settings]` in a copy of `preset`, for the families of `algorithms`.

    The entries of `overrides` and `steps` that they replace are removed, so the preset lists only effective values.
    """
    qualified = qualify_settings(preset, settings, algorithms)
    learner_values = select_owner_settings(qualified, "learner")
    settings_types = dict.fromkeys(algorithm.family.settings_type for algorithm in algorithms)
    unchanged = [learner for learner in preset.learners if type(learner) not in settings_types]
    changed = [
        apply_overrides(preset.get_family_settings(settings_type), select_fields(learner_values, settings_type))
        for settings_type in settings_types
    ]
    preset = dataclasses.replace(
        apply_non_learner_settings(preset, qualified),
        algorithm=preset.algorithm or infer_algorithm_from_settings(learner_values),
        learners=(*unchanged, *changed),
        overrides={
            algorithm_name: {name: value for name, value in overrides.items() if name not in learner_values}
            for algorithm_name, overrides in preset.overrides.items()
        },
        steps=None if "steps" in learner_values else preset.steps,
    )
    if preset.env is not None:
        check_explicit_restarts(preset.env, learner_values)
    check_settings_used(learner_values, [(algorithm, preset.merge_settings(algorithm)) for algorithm in algorithms])
    return preset
