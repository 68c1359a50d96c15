"""Task files: TOML that names an environment and defines goals and settings for it."""

import dataclasses
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from jaxltl.catalog.goal_files import inline_goal_file
from jaxltl.catalog.setting_names import apply_file_settings
from jaxltl.catalog.task import GameOptions, Preset, Task
from jaxltl.errors import UsageError, match_name, prefix_errors
from jaxltl.game.conformance import check_signatures
from jaxltl.game.goal_templates import fill_template, is_template
from jaxltl.game.goals import Goal
from jaxltl.learners.nash_q.table_spec import NashQSettings
from jaxltl.learners.registry import ALGORITHMS, find_algorithm
from jaxltl.ltlf.specification import parse_specification
from jaxltl.utils.imports import import_object, is_import_path
from jaxltl.utils.settings import apply_overrides, get_field_names
from jaxltl.verify.checks import Checks

MAX_FILE_BYTES = 2**20

_KEY_TYPES = {
    "name": str,
    "env": str,
    "algorithm": str,
    "seeds": int,
    "handcrafted": str,
    "exclusive": list,
    "teams": dict,
    "goals": dict,
    "atoms": dict,
    "settings": dict,
}
_TYPE_DESCRIPTIONS = {str: "a quoted string", int: "an integer", list: "a list", dict: "a table under a [heading]"}

FindTask = Callable[[str], Task]


def read_task_file(path: Path, find_task: FindTask) -> Task:
    """Read and validate a task file. `find_task` resolves the installed task that its `env` key names."""
    with prefix_errors(path):
        table = _parse_toml(path.expanduser())
        _reject_top_level_settings(table)
        content = _validate_entries(table, _KEY_TYPES)
        directory = str(path.expanduser().resolve().parent)
        if "goals" in content:
            content["goals"] = {name: inline_goal_file(entry, directory) for name, entry in content["goals"].items()}
        return build_task({"content": {"name": path.stem, **content}, "folder": directory}, find_task)


def list_import_paths(file: Mapping[str, Any]) -> list[str]:
    """Return every `module:attribute` that `build_task(file, ...)` would import."""
    content = file["content"]
    names = [content.get(key) for key in ("env", "algorithm", "handcrafted")]
    return [*filter(is_import_path, names), *content.get("atoms", {}).values()]


def build_task(file: Mapping[str, Any], find_task: FindTask) -> Task:
    """Build a task from `file`, which has the format of `Task.file`."""
    content, directory = file["content"], file["folder"]
    if "env" not in content:
        raise UsageError('the file names no environment; add a line such as env = "pursuit/classic_2"')
    base = _load_base_task(content["env"], directory, find_task)
    teams = content.get("teams", {})
    _reject_top_level_keys("teams", (key for key, value in teams.items() if not _is_list_of_names(value)))
    _reject_top_level_keys("goals", content.get("goals", {}).keys() - {*base.env.agents, *teams})
    _reject_top_level_keys(
        "atoms", (key for key, value in content.get("atoms", {}).items() if not is_import_path(value))
    )
    if "goals" in content:
        goals = {agent: _parse_goal(agent, raw_value) for agent, raw_value in content["goals"].items()}
        presets = {name: _clear_goal_specific_settings(preset) for name, preset in base.presets.items()}
        base = Task(base.name, base.env, goals, presets=presets, extra_atoms=base.extra_atoms)
    elif not base.goals:
        raise UsageError(f"the file has no [goals]; add a goal for each of {', '.join(base.env.agents)}")
    handcrafted = content.get("handcrafted")
    if handcrafted is not None:
        handcrafted = (
            "native" if handcrafted.lower() == "native" else _import_function("handcrafted", handcrafted, directory)
        )
    exclusive = content.get("exclusive", base.exclusive)
    if any(not isinstance(group, list | tuple) for group in exclusive):
        raise UsageError(f'exclusive is {exclusive}; expected groups of agents, such as [["player_0", "player_1"]]')
    atoms = {
        name: _import_function(f"atom {name}", raw_value, directory)
        for name, raw_value in content.get("atoms", {}).items()
    }
    preset_fields = {name: content[name] for name in ("algorithm", "seeds") if name in content}
    algorithms, settings = list(ALGORITHMS.values()), content.get("settings", {})
    if "algorithm" in preset_fields:
        preset_fields["algorithm"] = find_algorithm(preset_fields["algorithm"], directory)
        algorithms.append(preset_fields["algorithm"])
    setting_names = _get_setting_names(base.env, *(algorithm.family.settings_type for algorithm in algorithms))
    # TOML parses `env.slip = 0.2` as a table named env, which is not a misplaced key.
    scalar_keys = (key for key, value in settings.items() if not isinstance(value, dict))
    _reject_top_level_keys("settings", (key for key in scalar_keys if key.lower() not in setting_names))
    presets = {
        name: dataclasses.replace(apply_file_settings(base.preset(name), settings, algorithms), **preset_fields)
        for name in {"default": None, **base.presets}
    }
    atoms = {**base.extra_atoms, **atoms}
    handcrafted, teams = handcrafted or base.handcrafted, content.get("teams", base.teams)
    task = Task(content["name"], base.env, base.goals, handcrafted, exclusive, presets, atoms, file, teams)
    task.game()  # Validate the goals here, so that an error names the file.
    return task


def _is_list_of_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(entry, str) for entry in value)


def _get_setting_names(*owners: Any) -> set[str]:
    """Return the fields of the checks, the game options and `owners`, in lower case."""
    return {name.lower() for owner in (Checks, GameOptions, *owners) for name in get_field_names(owner)}


def _reject_top_level_settings(keys: Iterable[str]) -> None:
    setting_names = (
        _get_setting_names(*(algorithm.family.settings_type for algorithm in ALGORITHMS.values())) - _KEY_TYPES.keys()
    )
    for key in keys:
        if key.lower() in setting_names:
            raise UsageError(f"{key} is a setting, but is at the top level; move it under [settings]")


def _reject_top_level_keys(section: str, unknown_keys: Iterable[str]) -> None:
    """TOML assigns a key to the preceding heading, so a line that is appended to a file joins its last section."""
    for key in unknown_keys:
        if key.lower() in _KEY_TYPES:
            raise UsageError(f"{key} is a top-level key, but is under [{section}]; move it above the first [heading]")


def _clear_goal_specific_settings(preset: Preset) -> Preset:
    """Clear the algorithm and the Nash-Q table capacity, which were preset_fields for the base task's goals."""
    learners = tuple(
        settings.replace(capacity=None) if isinstance(settings, NashQSettings) else settings
        for settings in preset.learners
    )
    return dataclasses.replace(preset, algorithm=None, learners=learners)


def _parse_toml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise UsageError(f"the file is larger than {MAX_FILE_BYTES:,} bytes, the limit for a task file")
        text = path.read_text(encoding="utf-8-sig")
        return tomllib.loads(text)
    except OSError as error:
        raise UsageError(f"cannot read the file: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError("the file is not UTF-8 text; save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        line_match = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(line_match[1]) - 1] if line_match else text.strip().rpartition("\n")[2]
        raise UsageError(
            f"{error}, in {line.strip()[:100]!r}; TOML takes one key = value a line, with text in straight quotes, "
            "true and false in lower case, and a decimal point"
        ) from None


def _validate_entries(table: Mapping[str, Any], types: Mapping[str, type]) -> dict[str, Any]:
    """Return `table` with its keys spelt as in `types`, and check the type of each value."""
    entries = {}
    for raw_key, value in table.items():
        key = match_name("key", raw_key, types)
        if key in entries:
            raise UsageError(f"{key} is given twice; remove the duplicate")
        if not isinstance(value, types[key]):
            raise UsageError(f"{key} is {value!r}; expected {_TYPE_DESCRIPTIONS[types[key]]}")
        entries[key] = value
    return entries


def _load_base_task(name: str, directory: str, find_task: FindTask) -> Task:
    if not is_import_path(name):
        return find_task(name)
    imported = import_object(name, directory)
    if isinstance(imported, Task):
        return imported
    try:
        env = imported() if callable(imported) else imported
    except TypeError as error:
        raise UsageError(f"{name} cannot be called without arguments ({error}); name an instance instead") from error
    check_signatures(env)
    return Task(name, env, {})


def _parse_goal(agent: str, raw_value: Any) -> Goal | str:
    """Parse an entry of `[goals]`. A template's text is left to the game, which knows the agents."""
    if isinstance(raw_value, str):
        return raw_value if is_template(agent) or is_template(raw_value) else Goal.parse(raw_value)
    if not isinstance(raw_value, dict):
        raise UsageError(f"goal of {agent} is {raw_value!r}; expected one formula in quotes, joining its parts with &")
    entries = _validate_entries(raw_value, {"formula": str, "threshold": object, "strict": object})
    if "formula" not in entries:
        raise UsageError(f"goal of {agent} has no formula")
    goal = _parse_goal(agent, formula := entries.pop("formula"))
    if not entries:
        return goal
    if parse_specification(fill_template(formula, ["0"], 0)).operator:
        raise UsageError(f"goal of {agent} has both P[...] and a threshold; remove one of them")
    return apply_overrides(Goal(goal) if isinstance(goal, str) else goal, entries)


def _import_function(description: str, name: Any, directory: str) -> Callable[..., Any]:
    imported = import_object(name, directory) if is_import_path(name) else None
    if not callable(imported):
        raise UsageError(f"{description} is {name!r}; expected a function, as module:attribute")
    return imported
