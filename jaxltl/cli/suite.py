"""`jaxltl suite`: run several algorithms on several tasks."""

import argparse
import collections

from jaxltl.cli import options, training

HELP = "run every task with every algorithm that applies, and write one report"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_repeatable_option(parser, "--task", "TASK", "only these tasks or task files")
    parser.add_argument("--out", metavar="DIR", help="a new or empty directory (runs/suite, numbered if it exists)")
    training.add_arguments(parser, default_algorithms="all the built-in ones")


def main(args: argparse.Namespace) -> int:
    training.initialize_distributed(args)

    from jaxltl.catalog import registry
    from jaxltl.catalog.reference_keys import PUBLISHED_TASKS
    from jaxltl.cli import display
    from jaxltl.cli.certification import print_certification
    from jaxltl.experiments.suite import execute_suite, plan_suite, read_suite_claims
    from jaxltl.training import distributed

    resources = training.parse_resources(args)
    task_names = args.task or (PUBLISHED_TASKS if args.overrides else [])
    plans, skipped_entries = plan_suite(
        [registry.task(name, args.overrides) for name in task_names],
        args.algorithm,
        args.preset,
        args.seeds,
        args.seed,
        options.parse_settings(args),
        args.out,
        args.resume,
    )
    if args.dry_run:
        for entry in skipped_entries:
            print(f"{entry.task}, {entry.algorithm}: does not apply: {entry.reason}")
        return training.print_dry_run(plans, resources)
    with display.show_progress(keep_finished=False) as progress:
        suite = execute_suite(plans, skipped_entries, args.out, args.resume, resources, progress)
    status_counts = collections.Counter(entry.status for entry in suite.cells)
    if distributed.is_leader():
        print_certification(read_suite_claims(suite.path, plans))
        for entry in suite.cells:
            if entry.status == "failed":
                print(f"{entry.task}, {entry.algorithm} failed: {entry.reason}")
        print(
            f"{status_counts['done']} cells done, {status_counts['failed']} failed, "
            f"{status_counts['skipped']} do not apply"
        )
        print(f"Wrote {suite.report}")
    return int(status_counts["failed"] > 0)
