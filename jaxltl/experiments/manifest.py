"""Conversion between a plan and its manifest, from which a run's game and learners can be rebuilt."""

import dataclasses
import importlib.metadata
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import flax.linen as nn

from jaxltl.catalog import registry
from jaxltl.catalog.reference_config import build_config_task, is_config_file
from jaxltl.catalog.task import GameOptions, Preset, Task
from jaxltl.catalog.task_file import build_task, list_import_paths
from jaxltl.errors import UsageError
from jaxltl.experiments.plan import Plan, TrainingConfig, build_recorded_learner
from jaxltl.experiments.python_values import describe_python_value, is_python_value
from jaxltl.game.behavior import measure_behavior
from jaxltl.game.game import BoolRewardWrapper
from jaxltl.game.goals import Goal
from jaxltl.learners.registry import ALGORITHMS, Algorithm, AlgorithmLike, find_algorithm
from jaxltl.storage.migrations import add_missing_settings
from jaxltl.storage.records import GoalRecord, Manifest, TaskFileRecord, TrainingConfigRecord
from jaxltl.utils.settings import apply_overrides, get_field_names, get_serializable_fields
from jaxltl.verify.checks import Checks

_LIBRARIES = ("jaxltl", "jax", "flax", "optax", "flloat", "numpy")


def serialize_plan(plan: Plan) -> Manifest:
    """Return the manifest of `plan`. This compiles and runs the rollouts of `measure_behavior`."""
    game, file = plan.game, plan.task.file
    goals = {
        agent: GoalRecord(
            goal.text,
            goal.threshold,
            goal.strict,
            monitor.state_numbering,
            monitor.numbering_fingerprint(),
            goal.is_upper_bound,
        )
        for agent, goal, monitor in zip(game.agents, game.requirements, game.monitors, strict=True)
    }
    env_fields, preset_env_fields = map(_get_json_fields, (game.env, plan.task.preset(plan.preset).env))
    return Manifest(
        task=plan.task.name,
        task_is_installed=registry.get_installed_task(plan.task.name) is plan.task,
        task_file=None
        if file is None
        else TaskFileRecord(content=_normalize_json(file["content"]), folder=file["folder"]),
        preset=plan.preset,
        seeds=list(plan.seeds),
        versions={library: importlib.metadata.version(library) for library in _LIBRARIES},
        env_type=type(game.env).__name__,
        env=env_fields,
        horizon=int(game.horizon),
        game={name: getattr(game, name) for name in get_field_names(GameOptions)},
        configs={label: _serialize_config(config) for label, config in plan.configs.items()},
        checks=_get_json_fields(plan.checks),
        goals=goals,
        env_overrides=[name for name, value in env_fields.items() if preset_env_fields.get(name) != value],
        behavior=measure_behavior(game),
        is_synthesized=plan.is_synthesized,
        teams={team: list(members) for team, members in game.teams.items()},
    )


def _normalize_json(value: Mapping[str, Any]) -> dict[str, Any]:
    """Return `value` as it is read back from JSON, with lists in place of tuples."""
    return json.loads(json.dumps(value))


def _get_json_fields(owner: Any) -> dict[str, Any]:
    return _normalize_json(get_serializable_fields(owner))


def _serialize_config(config: TrainingConfig) -> TrainingConfigRecord:
    algorithm, settings = config.algorithm, config.learner.settings
    json_fields = _get_json_fields(settings)
    return TrainingConfigRecord(
        algorithm=algorithm.name,
        built_in=ALGORITHMS.get(algorithm.name) == algorithm.replace(network=None, source=""),
        source=algorithm.source,
        network=_format_network(algorithm.network),
        rates=dict(config.rates),
        settings={
            name: json_fields[name] if name in json_fields else describe_python_value(getattr(settings, name))
            for name in get_field_names(settings)
        },
    )


def _format_network(network: nn.Module | None) -> str | None:
    return None if network is None else re.sub(r" at 0x\w+", "", " ".join(repr(network).split()))


@dataclasses.dataclass(frozen=True)
class UserObjects:
    """The user-defined objects that a manifest cannot store. `trust` allows importing its `module:attribute` paths."""

    task: registry.TaskLike | None = None
    algorithms: Sequence[AlgorithmLike] = ()
    network: nn.Module | None = None
    trust: bool = False

    def _require_trust(self, names: Sequence[str]) -> None:
        if names and not self.trust:
            raise UsageError(
                f"opening this run would import {', '.join(map(repr, names))}, which runs that code; if you trust the "
                "directory, add --trust, or trust=True in Python"
            )

    def find_task(self, manifest: Manifest) -> Task:
        """Return `self.task` if it is set, and otherwise the installed task or the task file in `manifest`."""
        if self.task is not None:
            return registry.task(self.task)
        if manifest.task_is_installed:
            return registry.find_installed_task(manifest.task)
        if manifest.task_file is None:
            raise UsageError(f"the run used the user-defined task {manifest.task!r}; pass it to jaxltl.load as `task`")
        if is_config_file(manifest.task_file):
            return build_config_task(manifest.task_file["content"], registry.find_installed_task)
        self._require_trust(list_import_paths(manifest.task_file))
        return build_task(manifest.task_file, registry.find_installed_task)

    def find_algorithm(self, record: TrainingConfigRecord) -> Algorithm:
        """Return a recorded algorithm, from `self.algorithms`, its import path or the built-in names."""
        name = record.algorithm
        algorithm = next(
            (candidate for candidate in map(find_algorithm, self.algorithms) if candidate.name == name), None
        )
        if algorithm is None and record.source:
            self._require_trust([record.source])
            algorithm = find_algorithm(record.source)
        algorithm = algorithm or (ALGORITHMS[name] if record.built_in and name in ALGORITHMS else None)
        if algorithm is None:
            raise UsageError(
                f"the run used the user-defined algorithm {name!r}; pass it to jaxltl.load in `algorithms`"
            )
        network = algorithm.network or (self.network if record.network else None)
        if _format_network(network) != record.network:
            trained_with = record.network or "the default network"
            raise UsageError(f"{name} was trained with {trained_with}; pass the same `network` to jaxltl.load")
        return algorithm.replace(network=network)


def deserialize_plan(manifest: Manifest, user_objects: UserObjects) -> Plan:
    """Rebuild a plan with its recorded settings and numbering, and raise `UsageError` if its game has changed."""
    task = user_objects.find_task(manifest)
    preset = restore_preset(manifest, task, manifest.env)
    game = restore_goals(manifest, task.game(preset))
    plan = Plan(task, manifest.preset, game, {}, tuple(manifest.seeds), preset.checks, manifest.is_synthesized)
    if difference := manifest.identity.find_difference(serialize_plan(plan).identity):
        raise UsageError(f"{task.name} is not the game that the run played: {difference}; restore it, or train again")
    configs = {}
    for label, record in manifest.configs.items():
        algorithm = user_objects.find_algorithm(record)
        settings = preset.merge_settings(algorithm, recorded=get_recorded_settings(record, algorithm))
        configs[label] = TrainingConfig(algorithm, build_recorded_learner(algorithm, game, settings), record.rates)
    return dataclasses.replace(plan, configs=configs)


def restore_preset(manifest: Manifest, task: Task, env_fields: Mapping[str, Any]) -> Preset:
    """Return the run's preset with its recorded game options and checks.

    Args:
        manifest: The run's manifest.
        task: The task as it is now.
        env_fields: Values for the environment's fields. One that cannot be set is left to the identity check.
    """
    preset = task.preset(manifest.preset)
    current_fields = _get_json_fields(preset.env)
    settable_names = get_field_names(preset.env) if type(preset.env).__name__ == manifest.env_type else []
    changes = {
        name: value
        for name, value in env_fields.items()
        if name in settable_names and (name not in current_fields or current_fields[name] != value)
    }
    return dataclasses.replace(
        preset,
        env=apply_overrides(preset.env, changes) if changes else preset.env,
        game=apply_overrides(GameOptions(), manifest.game),
        checks=apply_overrides(Checks(), manifest.checks),
    )


def get_recorded_settings(record: TrainingConfigRecord, algorithm: Algorithm) -> dict[str, Any]:
    """Return a config's recorded settings, with migrations. Values that JSON cannot hold are not among them."""
    settings = add_missing_settings("learner", record.settings, get_field_names(algorithm.family.settings_type))
    return {name: value for name, value in settings.items() if not is_python_value(value)}


def restore_goals(manifest: Manifest, game: BoolRewardWrapper, restore_thresholds: bool = True) -> BoolRewardWrapper:
    """Return `game` with the recorded monitor numbering, and raise if a goal's language has changed.

    Args:
        manifest: The run's manifest.
        game: The game as it is now. An agent that the manifest lacks is left to the identity check.
        restore_thresholds: Whether the recorded thresholds replace those of `game`.
    """
    goals = game.compiled_goals
    for agent, monitor in zip(game.agents, game.monitors, strict=True):
        if record := manifest.goals.get(agent):
            requirement = record if restore_thresholds else goals[agent]
            try:
                renumbered = monitor.renumbered_as(record.fingerprint, record.state_numbering)
            except UsageError as error:
                raise UsageError(f"the run's goal of {agent} was {record.formula!r}: {error}") from error.__cause__
            goals[agent] = Goal(renumbered, requirement.threshold, requirement.strict, requirement.is_upper_bound)
    return game.replace(goals=goals)
