"""`jaxltl import`: convert the reference implementation's checkpoints to a run directory."""

import argparse
from pathlib import Path

from jaxltl.cli import options
from jaxltl.utils.json_files import read_json_object

HELP = "convert IPPO or IQL checkpoints of the reference implementation to a run, and verify them"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a .pkl checkpoint, or one algorithm's directory")
    parser.add_argument("--trust", action="store_true", help="allow unpickling the checkpoints")
    parser.add_argument("--task", metavar="TASK", help="the task that they were trained on (their invocation's)")
    options.add_output_directory_option(parser)
    options.add_settings_arguments(parser)
    numbering_options = parser.add_argument_group("checkpoints that do not record their monitor state numbering")
    numbering_options.add_argument(
        "--numbering", type=Path, metavar="FILE", help="JSON with fingerprints by agent, or permutations by formula"
    )
    numbering_options.add_argument("--hash-seed", type=int, metavar="N", help="the PYTHONHASHSEED of their training")


def main(args: argparse.Namespace) -> int:
    from jaxltl.cli import display
    from jaxltl.experiments.importing import import_checkpoints
    from jaxltl.utils.settings import apply_overrides
    from jaxltl.verify.checks import Checks

    settings = options.parse_settings(args, qualify_flags=False)
    apply_overrides(Checks(), settings)  # A name such as `task` must not reach the call as a keyword.
    with display.show_progress() as progress:
        run = import_checkpoints(
            args.paths,
            args.task,
            trust=args.trust,
            numbering=args.numbering and read_json_object(args.numbering),
            hash_seed=args.hash_seed,
            out=args.out,
            progress=progress,
            **settings,
        )
    display.print_verdicts(run.game, run.records)
    print(f"\nSaved results.json and the profiles in {run.path}")
    return display.get_exit_status(run.records)
