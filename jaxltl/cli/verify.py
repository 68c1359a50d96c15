"""`jaxltl verify`: verify stored profiles again."""

import argparse
from pathlib import Path

from jaxltl.cli import options
from jaxltl.utils.files import write_atomically

HELP = "check a run's saved profiles again, with other thresholds, methods or budgets"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_run_arguments(parser)
    options.add_repeatable_option(
        parser,
        "--threshold",
        "AGENT=Q",
        "override the required probability of an agent's goal; a goal P[f] <= q that was negated takes 1 - q",
    )
    options.add_settings_arguments(parser)
    parser.add_argument("--out", type=Path, metavar="FILE", help="also write the results to a new JSON file")


def main(args: argparse.Namespace) -> int:
    from jaxltl.cli import display
    from jaxltl.cli.certification import print_certification
    from jaxltl.cli.sweep import print_sweep
    from jaxltl.experiments.results import build_results_document, collect_hoeffding_claims
    from jaxltl.experiments.sweep import Sweep, build_sweep_document, load_sweep
    from jaxltl.storage.run_directory import encode_json
    from jaxltl.storage.sweep_index import SWEEP

    options.check_output_file(args.out)
    is_sweep = (args.run_directory.expanduser() / SWEEP).exists()
    stored = load_sweep(args.run_directory, trust=args.trust) if is_sweep else options.load_run(args)
    run = stored.verify(
        options.parse_assignments("--threshold", args.threshold), **options.parse_settings(args, qualify_flags=False)
    )
    try:
        if args.out:
            content = encode_json(
                build_sweep_document(run) if isinstance(run, Sweep) else build_results_document(run.plan, run.results)
            )
            write_atomically(args.out, lambda path: path.write_text(content, encoding="utf-8"))
    finally:  # A full disk must not lose the printed results, nor a closed pipe the file.
        if isinstance(run, Sweep):
            print_sweep(run)
        else:
            display.print_verdicts(run.game, run.records)
            print_certification(collect_hoeffding_claims(run.plan, run.records))
    return display.get_exit_status(run.records)
