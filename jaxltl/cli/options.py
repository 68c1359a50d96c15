"""Options that several commands share."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxltl.errors import UsageError
from jaxltl.utils.files import require_new_path

if TYPE_CHECKING:
    from jaxltl.experiments.loading import Run

_SETTING_GROUPS = {"steps": "learner", "nash_method": "checks", "epsilon": "checks", "delta": "checks"}
"""The settings that have a dedicated flag, and the group of settings that each belongs to."""


def add_repeatable_option(parser: argparse.ArgumentParser, flag: str, metavar: str, help: str) -> None:
    """Add an option that collects values from one occurrence of `flag` or from several."""
    parser.add_argument(flag, action="extend", nargs="+", default=[], metavar=metavar, help=help)


def check_output_file(output_path: Path | None) -> None:
    """Raise `UsageError` if `--out` exists or its parent directory does not. Call it before doing any work."""
    if output_path is None:
        return
    require_new_path(output_path)
    if not output_path.parent.is_dir():
        raise UsageError(
            f"--out is {output_path}, but {output_path.parent} is not a directory; create it, or change --out"
        )


def add_settings_arguments(parser: argparse.ArgumentParser) -> None:
    """Add `--set` and the dedicated flags of the verification settings."""
    add_repeatable_option(parser, "--set", "KEY=VALUE", "override a setting, such as episodes=1000")
    parser.add_argument(
        "--nash-method", metavar="METHOD", help="auto (exact where that applies), exact, search, hindsight or none"
    )
    parser.add_argument("--epsilon", metavar="E", help="the equilibrium claim is NashConv <= E")
    parser.add_argument("--delta", metavar="D", help="the probability that an interval excludes the true value")


def add_task_name_argument(parser: argparse.ArgumentParser) -> None:
    """Add the TASK argument."""
    parser.add_argument(
        "task", metavar="TASK", help="a name from `jaxltl list`, a .toml task file, or a .json configuration"
    )


def add_task_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the TASK argument and the `--out` directory."""
    add_task_name_argument(parser)
    add_output_directory_option(parser)


def add_output_directory_option(parser: argparse.ArgumentParser) -> None:
    """Add `--out`, the run directory."""
    parser.add_argument("--out", metavar="DIR", help="a new or empty directory (runs/TASK, numbered if it exists)")


def add_trust_option(parser: argparse.ArgumentParser) -> None:
    """Add `--trust`, which allows `load` to import user modules."""
    parser.add_argument("--trust", action="store_true", help="import the user modules that the run names")


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that `load_run` reads."""
    parser.add_argument("run_directory", type=Path, metavar="DIR", help="a run directory")
    add_trust_option(parser)


def add_profile_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that select one stored profile: the run directory, `--algorithm` and `--seed`."""
    add_run_arguments(parser)
    parser.add_argument("--algorithm", metavar="NAME", help="the profile's algorithm (the run's first)")
    parser.add_argument("--seed", type=int, metavar="N", help="the profile's training seed (the run's first)")


def load_run(args: argparse.Namespace) -> Run:
    """Load the run directory that the command line names."""
    from jaxltl.experiments.loading import load

    return load(args.run_directory, trust=args.trust)


def parse_settings(args: argparse.Namespace, qualify_flags: bool = True) -> dict[str, Any]:
    """Return the unparsed values of `--set` and of the dedicated flags, by setting name.

    Args:
        args: The parsed command line.
        qualify_flags: Prefix the setting of a dedicated flag with its group, as in `checks.epsilon`.
    """
    flags = {name: value for name in _SETTING_GROUPS if (value := getattr(args, name, None)) is not None}
    raw_values = parse_assignments("--set", [*args.set, *(f"{name}={value}" for name, value in flags.items())])
    return {
        f"{_SETTING_GROUPS[name]}.{name}" if qualify_flags and name in flags else name: raw_value
        for name, raw_value in raw_values.items()
    }


def parse_assignments(flag: str, assignments: Sequence[str]) -> dict[str, str]:
    """Parse the KEY=VALUE arguments of `flag`. Keys must be unique, ignoring case."""
    values: dict[str, str] = {}
    for assignment in assignments:
        key, separator, value = assignment.partition("=")
        if not separator:
            raise UsageError(f"{flag} has the argument {assignment!r}; expected KEY=VALUE, with no spaces")
        if key.lower() in map(str.lower, values):
            raise UsageError(f"{key} is given twice, the second time as {assignment!r}; remove one of them")
        values[key] = value
    return values
