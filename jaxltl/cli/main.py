"""The `jaxltl` command."""

import argparse
import atexit
import gc
import importlib
import os
import sys
import warnings
from collections.abc import Sequence

from jaxltl.cli.environment import configure_environment
from jaxltl.errors import TrainingInterruptedError, UsageError, match_name
from jaxltl.utils.host_errors import unwrap_host_errors

COMMANDS = (
    "run",
    "suite",
    "report",
    "curves",
    "verify",
    "explain",
    "solve",
    "synthesize",
    "query",
    "rank",
    "import",
    "export",
    "play",
    "monitor",
    "list",
)
"""Each is a module with `HELP`, `add_arguments(parser)`, and `main(args)`, which returns the exit status."""

_BROKEN_PIPE_STATUS = 141
"""128 + SIGPIPE, which a shell reports for any program whose reader exits early."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv` (by default `sys.argv[1:]`), and return its exit status."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="jaxltl", description="Train agents on temporal-logic goals, and verify them."
    )
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in COMMANDS:
        module = importlib.import_module(f"jaxltl.cli.{name}")
        subparser = subparsers.add_parser(name, help=module.HELP, description=module.HELP)
        module.add_arguments(subparser)
        subparser.set_defaults(main=module.main)
    try:
        if arguments and not arguments[0].startswith("-"):
            arguments[0] = match_name("command", arguments[0], COMMANDS)
        try:
            args = parser.parse_args(arguments or ["--help"])
            _configure_process()
            with configure_environment(), unwrap_host_errors():
                return args.main(args)
        finally:
            print(end="", flush=True)  # Report a write error here, and not during interpreter shutdown.
    except BrokenPipeError:
        # The interpreter flushes stdout again on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE_STATUS
    except (UsageError, OSError) as error:
        print(f"jaxltl: {error}", file=sys.stderr)
        return 2
    except TrainingInterruptedError as interruption:
        print(f"jaxltl: {interruption}", file=sys.stderr)
        return 128 + interruption.signal
    except KeyboardInterrupt:
        print("jaxltl: interrupted", file=sys.stderr)
        return 130


def _configure_process() -> None:
    # Importing and tracing allocate millions of long-lived objects, which every collection would traverse.
    gc.set_threshold(30_000)
    atexit.register(gc.freeze)
    warnings.formatwarning = lambda message, *args, **kwargs: f"jaxltl: note: {message}\n"
