"""Importing the reference implementation's checkpoints as a run directory."""

import dataclasses
import itertools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxltl.catalog import registry
from jaxltl.catalog.reference_config import PRESET, read_config_file
from jaxltl.catalog.reference_keys import (
    KEY_TYPES,
    PUBLISHED_TASKS,
    Config,
    parse_config,
    translate_block,
    translate_env_keys,
)
from jaxltl.catalog.task import Task
from jaxltl.errors import UsageError, prefix_errors
from jaxltl.experiments.checkpoints import Resources
from jaxltl.experiments.execution import finalize_run, open_run_directory, train_and_verify
from jaxltl.experiments.imported_numbering import contradicts_report, restore_numbering
from jaxltl.experiments.loading import Run
from jaxltl.experiments.plan import Plan, build_recorded_learner, make_plan
from jaxltl.experiments.resuming import IMPORT_RECORD
from jaxltl.game.game import BoolRewardWrapper
from jaxltl.game.profile import Profile
from jaxltl.interop.reference_checkpoints import SATISFACTION_REPORT, Checkpoint, CheckpointPaths, read_checkpoints
from jaxltl.learners.metrics import Metrics
from jaxltl.networks.policy import NeuralPolicy
from jaxltl.networks.reference_params import convert_reference_params
from jaxltl.storage.locking import OutputPath
from jaxltl.storage.records import VerifiedRecord
from jaxltl.storage.run_directory import get_seed_filename
from jaxltl.utils.numerics import use_default_numerics
from jaxltl.utils.progress import Progress, ignore_progress
from jaxltl.utils.settings import get_serializable_fields

_PER_SEED_KEYS = ("seed", "total_timesteps", "auto_resume_extra_timesteps")
"""The hyperparameters in which the checkpoints of one experiment may differ."""

_FIXED_SETTINGS = {"hidden": (64, 64), "recurrent": False, "embed_monitor": False, "share_parameters": False}
"""The reference implementation's network, where its hyperparameters do not say otherwise."""


@use_default_numerics()
def import_checkpoints(
    paths: CheckpointPaths,
    task: registry.TaskLike | None = None,
    *,
    trust: bool = False,
    numbering: Mapping[str, Any] | None = None,
    hash_seed: int | None = None,
    out: OutputPath = None,
    progress: Progress = ignore_progress,
    **settings: Any,
) -> Run:
    """Convert the reference implementation's IPPO or IQL checkpoints to a verified run, like `jaxltl import`.

    Args:
        paths: Checkpoint files, or directories that contain them: the seeds of one algorithm on one task.
        task: As in `jaxltl.run`. The default is the task in the `invocation_*.json` that is stored with them.
        trust: Allow unpickling the checkpoints. Without it, none is opened.
        numbering: For checkpoints that do not record their monitor state numbering: a fingerprint for each agent, or
            the reference implementation's permutation for each formula. By default, the numbering is recovered.
        hash_seed: An alternative to `numbering`: the `PYTHONHASHSEED` of the process that trained them.
        out: The run directory, which must be new or empty. The default is `runs/TASK`, numbered if that exists.
        progress: Progress callback, called as `progress(stage, completed, total)`.
        **settings: Fields of `Checks` that override those of the task's `reference` preset.

    Returns:
        The run, with a profile and verdicts for each checkpoint's seed.
    """
    checkpoints = read_checkpoints(paths, trust)
    _check_same_experiment(checkpoints)
    plan = _plan_import(checkpoints, task).with_checks(settings, thresholds={})
    ((label, config),) = plan.configs.items()
    template = config.learner.profile_shapes()
    profiles = [_convert_profile(checkpoint, plan.game, template) for checkpoint in checkpoints]
    game = restore_numbering(plan.game, checkpoints, profiles, numbering, hash_seed)
    learner = build_recorded_learner(config.algorithm, game, config.learner.settings)
    config = dataclasses.replace(config, learner=learner)
    plan = dataclasses.replace(plan, game=game, configs={label: config})
    with open_run_directory(plan, out, resume=False) as run_directory:
        sources = {str(checkpoint.seed): str(checkpoint.path.absolute()) for checkpoint in checkpoints}
        run_directory.write_json(IMPORT_RECORD, {"checkpoints": sources})
        for seed, profile in zip(plan.seeds, profiles, strict=True):
            run_directory.write_arrays(get_seed_filename("curves", label, seed), _make_empty_curves(len(game.agents)))
            run_directory.write_arrays(get_seed_filename("profiles", label, seed), profile)
        train_and_verify(run_directory, plan, [config], Resources(), progress)  # No seed is left to train.
        run = finalize_run(run_directory, plan)
    _warn_about_contradicted_reports(run, checkpoints)
    return run


def _check_same_experiment(checkpoints: Sequence[Checkpoint]) -> None:
    def describe_experiment(checkpoint: Checkpoint) -> dict[str, Any]:
        config = {key: value for key, value in checkpoint.config.items() if key not in _PER_SEED_KEYS}
        is_exported = checkpoint.path.parent.name == "checkpoints"
        directory = checkpoint.algorithm_directory.resolve().parts[-2:] if is_exported else None
        return {"directory": directory, **config, "monitor_state_numbering": checkpoint.numbering}

    for previous, checkpoint in itertools.pairwise(checkpoints):
        first, second = describe_experiment(previous), describe_experiment(checkpoint)
        if key := next((key for key in first | second if first.get(key) != second.get(key)), None):
            raise UsageError(
                f"{previous.path} and {checkpoint.path} differ in {key}; import one algorithm on one task at a time"
            )
        if previous.seed == checkpoint.seed:
            raise UsageError(f"{previous.path} and {checkpoint.path} both have seed {previous.seed}; omit one")


def _plan_import(checkpoints: Sequence[Checkpoint], task_name: registry.TaskLike | None) -> Plan:
    """Return the plan that describes how `checkpoints` were trained."""
    checkpoint = checkpoints[0]
    task, invocation = _resolve_task(checkpoint, task_name)
    preset_name = PRESET if PRESET in task.presets else "default"
    preset, settings = task.preset(preset_name), {"game.observe_time": False}
    if task.name in PUBLISHED_TASKS:
        with prefix_errors(checkpoint.find_invocation()):
            env_fields = translate_env_keys(invocation, task.name, preset)
        settings |= {f"env.{name}": value for name, value in env_fields.items()}
    with prefix_errors(checkpoint.path):
        block = "iql" if "network_kind" in checkpoint.config else "ippo"
        config = parse_config(
            {key: value for name, value in checkpoint.config.items() if (key := f"{block}.{name}") in KEY_TYPES}
        )
        config["num_env_steps"] = min(other.config.get("total_timesteps", 1) for other in checkpoints)
        config["reward_mode"] = invocation.get("reward_mode", "objective")
        algorithm = _identify_algorithm(checkpoint, block, task.game(preset))
        defaults = preset.settings(algorithm)
        trained = translate_block(config, block, defaults.replace(**_FIXED_SETTINGS))
    changes = get_serializable_fields(trained).items() - get_serializable_fields(defaults).items()
    settings |= {f"learner.{name}": value for name, value in changes}
    plan = make_plan(task, algorithm, preset_name, settings=settings)
    return dataclasses.replace(plan, seeds=tuple(other.seed for other in checkpoints))


def _resolve_task(checkpoint: Checkpoint, task_name: registry.TaskLike | None) -> tuple[Task, Config]:
    """Return the task, and the configuration in the checkpoint's invocation record, which is empty without one."""
    if (path := checkpoint.find_invocation()) is None:
        if task_name is None:
            raise UsageError(f"{checkpoint.path} has no invocation_*.json that names its task; give it as --task")
        return registry.task(task_name), {}
    recorded_name, invocation = read_config_file(path, registry.find_installed_task)
    task = registry.task(recorded_name if task_name is None else task_name)
    if task.name != recorded_name and task.name in PUBLISHED_TASKS:
        raise UsageError(f"task is {task.name}, but {path} says that the checkpoint was trained on {recorded_name}")
    return task, invocation


def _identify_algorithm(checkpoint: Checkpoint, block: str, game: BoolRewardWrapper) -> str:
    """Return the algorithm's name. A bundle does not record it, but a PR2 network has a wider last layer."""
    if tuple(checkpoint.layers) != game.agents:
        raise UsageError(f"its agents are {tuple(checkpoint.layers)}, and the task's are {game.agents}")
    layers = checkpoint.layers[game.agents[0]]
    last_name = max((name for name in layers if name.startswith("Dense_")), default=None)
    if last_name is None:
        raise UsageError(f"its layers are {list(layers)}; expected those of IPPO or IQL")
    is_response_aware = len(layers[last_name]["bias"]) > (1 if block == "ippo" else game.num_actions)
    name = "pr2_" * is_response_aware + block + "_cer" * bool(checkpoint.config.get("counterfactual_replay"))
    return f"hc_{name}" if checkpoint.algorithm_directory.name == f"hc_{name}" else name


def _convert_profile(checkpoint: Checkpoint, game: BoolRewardWrapper, template: Profile) -> Profile:
    """Return `template` with the checkpoint's parameters. Its other leaf, Q-learning's epsilon, is 0."""
    policies = []
    for agent, shapes in zip(game.agents, template.get_ordered_policies(game), strict=True):
        policy = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
        assert isinstance(policy, NeuralPolicy)
        try:
            params = convert_reference_params(checkpoint.layers[agent])
        except KeyError as error:
            raise UsageError(
                f"{checkpoint.path} has no {error} for {agent}; expected IPPO's or IQL's network"
            ) from None
        actual, expected = _get_shapes(params), _get_shapes(policy.params)
        if name := next((name for name in actual | expected if actual.get(name) != expected.get(name)), None):
            raise UsageError(
                f"{checkpoint.path} does not fit the task: {agent}'s {name} has shape {actual.get(name)}, expected "
                f"{expected.get(name)}; give the task and the observation that it was trained on"
            )
        policies.append(policy.replace(params=jax.tree.map(lambda leaf: np.asarray(leaf, np.float32), params)))
    return Profile.for_game(game, policies)


def _make_empty_curves(agent_count: int) -> Metrics:
    """Return curves of one update without a finished episode, which a report does not plot."""
    counts, values = jnp.zeros(1, jnp.int32), jnp.zeros((1, agent_count))
    return Metrics(counts, counts, values, values, episode_length=values[:, 0], diagnostics={})


def _get_shapes(params: Any) -> dict[str, tuple[int, ...]]:
    leaves = jax.tree.leaves_with_path(params)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): np.shape(leaf) for path, leaf in leaves}


def _warn_about_contradicted_reports(run: Run, checkpoints: Sequence[Checkpoint]) -> None:
    for record, checkpoint in zip(run.records, checkpoints, strict=True):
        if isinstance(record, VerifiedRecord) and (reported := checkpoint.read_reported_satisfaction()):
            episodes = record.joint.episodes
            successes = {agent: round(entry.sampled * episodes) for agent, entry in record.satisfaction.items()}
            if contradicts_report(reported, successes, episodes, len(checkpoints)):
                warnings.warn(
                    f"seed {record.seed} has the successes {successes} in {episodes} episodes, which contradicts "
                    f"{reported.successes} in {reported.episodes} in {SATISFACTION_REPORT}; check the task and the "
                    "numbering",
                    stacklevel=2,
                )
