"""`jaxltl curves`: plot the metrics of a run that is finished, interrupted or still training."""

import argparse
from pathlib import Path

from jaxltl.cli import options
from jaxltl.errors import UsageError

HELP = "plot each seed's metrics against its training steps, even if the run is unfinished"

_SUFFIXES = (".png", ".pdf", ".svg")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", metavar="DIR", help="a run directory")
    options.add_repeatable_option(parser, "--metric", "NAME", "only these metrics, such as entropy or nash_conv")
    options.add_repeatable_option(parser, "--agent", "NAME", "only these agents")
    parser.add_argument("--width", default="page", help="column, page, or a number of inches (%(default)s)")
    parser.add_argument("--out", metavar="FILE", help="a new .png, .pdf or .svg file (DIR/metrics.png, replaced)")


def main(args: argparse.Namespace) -> int:
    from jaxltl.reporting.training_figures import draw_training_curves
    from jaxltl.utils.files import require_new_path, write_atomically

    path = Path(args.out or Path(args.directory) / "metrics.png").expanduser()
    if args.out:
        require_new_path(path)
    if path.suffix.lower() not in _SUFFIXES:
        raise UsageError(f"--out is {args.out!r}; expected a file name that ends in one of {', '.join(_SUFFIXES)}")
    write_atomically(path, draw_training_curves(args.directory, args.metric, args.agent, args.width).savefig)
    print(f"Wrote {path}")
    return 0
