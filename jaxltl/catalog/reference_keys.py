"""The keys of the reference implementation's configurations, and their translation to a preset."""

import dataclasses
import json
import typing
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from jaxltl.catalog.task import Preset
from jaxltl.errors import UsageError, match_name, prefix_errors
from jaxltl.learners.base import Settings
from jaxltl.learners.registry import ALGORITHMS
from jaxltl.utils.settings import apply_overrides
from jaxltl.verify.checks import Checks

type Config = Mapping[str, Any]
"""Validated values by key. The key of a value in a block is dotted, as in `ippo.lr`."""

BLOCKS = ("ippo", "iql", "nashq")
"""Each block is named after an algorithm, and configures its whole family."""

FLAGGED_ALGORITHMS = tuple(
    name for base in ("ippo", "pr2_ippo", "iql", "pr2_iql", "nashq") for name in (base, f"{base}_cer", f"hc_{base}")
)


class PublishedTask(NamedTuple):
    """A task of the reference implementation.

    Attributes:
        export_path: The value of `task` in its configuration.
        fixed_values: The environment keys that have one supported value.
        horizon_key: The key that sets the horizon, if there is one.
        max_horizon: The step after which its episodes can end at random, which those here never do.
    """

    export_path: str
    fixed_values: Mapping[str, Any] = {}
    horizon_key: str | None = None
    max_horizon: int | None = None


PUBLISHED_TASKS = {
    **{
        f"pursuit/{name}": PublishedTask(f"gridworlds/pursuit/{name}")
        for name in ("classic_2", "capture_2", "classic_3", "capture_3")
    },
    "stag_hunt": PublishedTask("matrix/stag_hunt/sustained_stag/2", {}, "max_moves"),
    "coins": PublishedTask(
        "gridworlds/coins/own_coin_first/2",
        {"substrate_name": "coins", "regrow_rate": 0.005, "fully_observable": False},
        "max_cycles",
        300,
    ),
    "harvest": PublishedTask(
        "gridworlds/harvest/safe_harvest/4",
        {"substrate_name": "commons_harvest__partnership", "fully_observable": True},
        "max_cycles",
        1000,
    ),
    "territory": PublishedTask(
        "gridworlds/territory/role_claim/2", {"substrate_name": "territory__rooms"}, "max_cycles", 1000
    ),
}
"""By the name of the installed task."""

_Count = Annotated[int, msgspec.Meta(ge=1)]
_Index = Annotated[int, msgspec.Meta(ge=0)]

ENV_KEY_TYPES: dict[str, Any] = {
    **dict.fromkeys(("num_agents", "max_moves", "max_cycles"), _Count),
    "substrate_name": str,
    "regrow_rate": float,
    "fully_observable": bool,
}

_UNSUPPORTED_VALUES = {
    "calculate_satisfaction": (False, "every run estimates satisfaction; set it to true"),
    "calculate_conv_quick": (True, "every seed gets the same checks; set it to false"),
    "nashconv_auto_resume": (True, "verdicts never extend training; set it to false, and use --resume --steps"),
    "resume_partial_runs": (True, "resuming is an option of the command; set it to false, and use --resume"),
    "iql.test_during_training": (True, "learning curves come from the training episodes; set it to false"),
}

_COMMON_SETTINGS = {"num_envs": "num_envs", "gamma": "discount"}
_NEURAL_SETTINGS = {"lr": "learning_rate", "max_grad_norm": "max_grad_norm", "activation": "activation"}
_EPSILON_SETTINGS = {"eps_start": "epsilon_start", "eps_finish": "epsilon_end", "eps_decay": "epsilon_fraction"}
_RENAMED_SETTINGS = {
    "ippo": {
        **_COMMON_SETTINGS,
        **_NEURAL_SETTINGS,
        "update_epochs": "epochs",
        "gae_lambda": "gae_lambda",
        "clip_eps": "clip",
        "vf_coef": "value_weight",
        "ent_coef": "entropy_weight",
    },
    "iql": {
        **_COMMON_SETTINGS,
        **_NEURAL_SETTINGS,
        **_EPSILON_SETTINGS,
        "num_epochs": "gradient_steps",
        "buffer_size": "buffer_size",
        "buffer_batch_size": "batch_size",
        "learning_starts": "learning_starts",
        "target_update_interval": "target_interval",
        "tau": "target_rate",
    },
    "nashq": {
        **_COMMON_SETTINGS,
        **_EPSILON_SETTINGS,
        "min_alpha": "min_alpha",
        "equilibrium_selection": "selection",
        "counterfactual_max_joint_variants": "counterfactual_max_joint_variants",
    },
}
"""For each block, the setting that takes a key's value unchanged, and validates it."""

KEY_TYPES: dict[str, Any] = {
    **ENV_KEY_TYPES,
    **{f"{block}.{key}": int | float for block, settings in _RENAMED_SETTINGS.items() for key in settings},
    **{f"{block}.num_steps": _Count | None for block in BLOCKS},
    **{f"run_{name}": bool for name in FLAGGED_ALGORITHMS},
    **dict.fromkeys((*_UNSUPPORTED_VALUES, "calculate_conv", "ippo.anneal_lr"), bool),
    **dict.fromkeys(("num_env_steps", "num_runs", "progress_chunks", "satisfaction_eval_episodes"), _Count),
    **dict.fromkeys(("eval_episodes", "br_train_iters", "br_batch_steps"), _Count),
    **dict.fromkeys(("ippo.num_minibatches", "iql.hidden_size"), _Count),
    **dict.fromkeys(("satisfaction_delta", "nashconv_delta"), float),
    **dict.fromkeys(("ippo.activation", "iql.activation", "nashq.equilibrium_selection"), str),
    "nashq.counterfactual_max_joint_variants": int | None,
    "seed": _Index,
    "reward_mode": Literal["objective", "handcrafted"],
    "save_dir": str,
    "iql.network_kind": Literal["rnn", "mlp"],
    "iql.replay_sequence_length": _Count | None,
    "iql.burn_in_steps": _Index | None,
    # These have an effect only together with a value in `_UNSUPPORTED_VALUES`.
    **dict.fromkeys(("nashconv_auto_resume_threshold", "nashconv_auto_resume_step_fraction"), float),
    **dict.fromkeys(("iql.test_num_envs", "iql.test_num_steps", "iql.test_interval"), float),
}


def parse_config(content: Mapping[str, Any]) -> dict[str, Any]:
    """Flatten the blocks of a JSON configuration, and check each key's name and the type of its value."""
    entries = []
    for name, value in content.items():
        if name.lower() not in BLOCKS:
            entries.append((name, value))
        elif isinstance(value, Mapping):
            entries += [(f"{name}.{key}", block_value) for key, block_value in value.items()]
        else:
            raise UsageError(f'{name} is {_format_json(value)}; expected an object, such as {{"gamma": 0.9}}')
    config = {}
    for name, value in entries:
        if (block_keys := [key for key in KEY_TYPES if key.endswith(f".{name}")]) and name not in KEY_TYPES:
            raise UsageError(f"key {name!r} belongs in a block, as {' or '.join(block_keys)}")
        if (key := match_name("key", name, KEY_TYPES)) in config:
            raise UsageError(f"key {key!r} appears twice, the second time as {name!r}; remove one of them")
        try:
            config[key] = msgspec.convert(_normalize_text(value), KEY_TYPES[key], strict=False)
        except msgspec.ValidationError as error:
            is_literal = typing.get_origin(KEY_TYPES[key]) is Literal
            reason = f"expected {' or '.join(typing.get_args(KEY_TYPES[key]))}" if is_literal else error
            raise UsageError(f"{key} is {_format_json(value)}: {reason}") from None
    return config


def translate_config(config: Config, task_name: str, preset: Preset) -> Preset:
    """Apply `config` to the `reference` preset of a published task, or raise `UsageError` with the key at fault."""
    for key, (value, reason) in _UNSUPPORTED_VALUES.items():
        if config.get(key) == value:
            raise UsageError(f"{key}={_format_json(value)} is not supported: {reason}")
    if "save_dir" in config:
        raise UsageError("save_dir is not supported: remove it, and give the directory as --out")
    families = [preset.get_family_settings(ALGORITHMS[block].family.settings_type) for block in BLOCKS]
    return dataclasses.replace(
        preset,
        seeds=config.get("num_runs", preset.seeds),
        env=apply_overrides(preset.env, translate_env_keys(config, task_name, preset)),
        learners=tuple(translate_block(config, *pair) for pair in zip(BLOCKS, families, strict=True)),
        checks=_translate_checks(config, preset),
    )


def translate_env_keys(config: Config, task_name: str, preset: Preset) -> dict[str, Any]:
    """Return the fields of the environment that `config` sets. Raises `UsageError` if it describes another game."""
    assert preset.env is not None
    task, fields = PUBLISHED_TASKS[task_name], {}
    fixed_values = {"num_agents": len(preset.env.agents), **task.fixed_values}
    for key in filter(config.__contains__, ENV_KEY_TYPES):
        if key == task.horizon_key:
            if task.max_horizon and config[key] > task.max_horizon:
                raise UsageError(
                    f"{key}={config[key]} is not supported: the reference implementation ends {task_name} at random "
                    f"after step {task.max_horizon}, and this library does not; set at most {task.max_horizon}"
                )
            fields["horizon"] = config[key]
        elif key not in fixed_values:
            raise UsageError(f"key {key!r} does not apply to {task_name}; remove it")
        elif config[key] != fixed_values[key]:
            raise UsageError(
                f"{key}={_format_json(config[key])} is not supported: {task_name} has "
                f"{key}={_format_json(fixed_values[key])}"
            )
    return fields


def translate_block(config: Config, block: str, settings: Settings) -> Settings:
    """Apply the keys of `block`, and those that all blocks share, to the settings of its family."""
    result: Any = settings

    def apply_key(key: str, **changes: Any) -> None:
        nonlocal result
        with prefix_errors(key):
            result = apply_overrides(result, changes)

    renamed = {f"{block}.{key}": name for key, name in _RENAMED_SETTINGS[block].items()}
    for key, name in {"num_env_steps": "steps", "reward_mode": "reward_mode", **renamed}.items():
        if key in config:
            apply_key(key, **{name: config[key]})
    if (key := f"{block}.num_steps") in config:
        steps_per_chunk = result.steps // config.get("progress_chunks", 10) // result.num_envs
        apply_key(key, num_steps=config[key] or min(max(steps_per_chunk, 1), 256))
    if block == "ippo":
        if (key := "ippo.anneal_lr") in config:
            apply_key(key, learning_rate_decay=0.0 if config[key] else 1.0)
        # The reference implementation lowers the count until it divides the batch.
        requested = min(config.get(key := "ippo.num_minibatches", result.minibatches), result.steps_per_update)
        apply_key(key, minibatches=next(n for n in range(requested, 0, -1) if result.steps_per_update % n == 0))
    if block == "iql":
        if (key := "iql.network_kind") in config:
            apply_key(key, recurrent=config[key] == "rnn")
        if (key := "iql.hidden_size") in config:
            apply_key(key, hidden=(config[key],) * 2)
        apply_key(key := "iql.replay_sequence_length", sequence_length=config.get(key) or result.num_steps)
        burn_in = config.get(key := "iql.burn_in_steps")
        apply_key(key, burn_in=min(16, result.sequence_length) * result.recurrent if burn_in is None else burn_in)
    return result


def _translate_checks(config: Config, preset: Preset) -> Checks:
    checks = preset.checks
    steps_per_round = config.get("br_batch_steps", checks.search_steps // checks.search_rounds)
    renamed = {
        "satisfaction_eval_episodes": "episodes",
        "satisfaction_delta": "delta",
        "eval_episodes": "search_episodes",
        "br_train_iters": "search_rounds",
    }
    for key in filter(config.__contains__, renamed):
        with prefix_errors(key):
            checks = apply_overrides(checks, {renamed[key]: config[key]})
    with prefix_errors("br_batch_steps"):
        checks = apply_overrides(checks, {"search_steps": checks.search_rounds * steps_per_round})
    if not config.get("calculate_conv", True):
        return apply_overrides(checks, {"nash_method": "none"})
    if (nashconv_delta := config.get("nashconv_delta", preset.checks.delta)) != checks.delta:
        raise UsageError(
            f"nashconv_delta={nashconv_delta} with satisfaction_delta={checks.delta} is not supported: "
            "a run has one delta; give both keys the same value"
        )
    return checks


def _normalize_text(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _format_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=repr)
