"""`jaxltl list`: print the tasks, algorithms and settings."""

import argparse
import itertools
import textwrap
from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jaxltl.catalog.task import Task

HELP = "show the tasks, their atoms and goals, and the algorithms"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("task", nargs="?", metavar="TASK", help="show only this task, with its settings")
    parser.add_argument("--preset", default="default", help="the preset whose settings are shown")


def main(args: argparse.Namespace) -> int:
    from jaxltl.catalog.registry import get_task_families, task, tasks
    from jaxltl.learners.registry import ALGORITHMS

    selected_tasks = [task(args.task)] if args.task else list(tasks().values())
    for selected_task in selected_tasks:
        _print_task(selected_task)
    if not args.task:
        print("task families")
        for task_family in get_task_families():
            _print_field(task_family.name, task_family.name_pattern)
        print()
    print("algorithms")
    for family, names in itertools.groupby(ALGORITHMS, key=lambda name: ALGORITHMS[name].family.__name__):
        _print_field(family, ", ".join(names))
    if args.task:
        _print_settings(selected_tasks[0], args.preset)
    return 0


def _print_task(task: Task) -> None:
    from jaxltl.catalog.task import DEFAULT_ALGORITHM_CANDIDATES
    from jaxltl.game.game import CLOCK_ATOMS
    from jaxltl.game.goal_templates import is_template
    from jaxltl.game.goals import Goal
    from jaxltl.learners.registry import find_algorithm

    print(f"{task.name} ({len(task.env.agents)} agents, horizon {task.env.horizon})")
    for agent, goal in task.goals.items():
        _print_field(agent, str(Goal.parse(goal) if isinstance(goal, str) and not is_template(agent) else goal))
    if task.teams:
        _print_field("teams", "; ".join(f"{team}: {', '.join(members)}" for team, members in task.teams.items()))
    _print_field("atoms", ", ".join((*task.env.atoms, *task.extra_atoms, *CLOCK_ATOMS)))
    preset_algorithms = {
        name: find_algorithm(preset.algorithm).name if preset.algorithm else " or ".join(DEFAULT_ALGORITHM_CANDIDATES)
        for name, preset in task.all_presets.items()
    }
    _print_field("presets", ", ".join(f"{name} ({algorithm})" for name, algorithm in preset_algorithms.items()))
    print()


def _print_settings(task: Task, preset_name: str) -> None:
    from jaxltl.utils.settings import get_serializable_fields

    preset = task.preset(preset_name)
    learner_settings = {name: preset.settings(name) for name in ("ippo", "iql", "nashq", "nashvi")}
    print(f"\nsettings of {preset_name}")
    for name, settings in {**learner_settings, "checks": preset.checks, "game": preset.game, "env": preset.env}.items():
        _print_field(name, _format_assignments(get_serializable_fields(settings)))
    if preset.overrides:
        print("\nwhere an algorithm differs from the rest of its family")
    for name, overrides in preset.overrides.items():
        _print_field(name, _format_assignments(overrides))


def _format_assignments(settings: Mapping[str, object]) -> str:
    return " ".join(f"{key}={value!r}".replace(" ", "") for key, value in settings.items())


def _print_field(label: str, text: str) -> None:
    print(textwrap.fill(text, 110, initial_indent=f"  {label:<10} ", subsequent_indent=" " * 13))
