"""`jaxltl solve`: compute, verify and store an exact equilibrium."""

import argparse

from jaxltl.cli import options

HELP = "compute an equilibrium of an enumerable task from its exact model, check it, and save it"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_task_arguments(parser)
    options.add_settings_arguments(parser)
    parser.add_argument("--resume", action="store_true", help="recompute only what is missing or damaged in --out")


def main(args: argparse.Namespace) -> int:
    from jaxltl.catalog import registry
    from jaxltl.cli import display
    from jaxltl.cli.sweep import execute_and_print_sweep
    from jaxltl.experiments.checkpoints import Resources
    from jaxltl.experiments.execution import execute_solve
    from jaxltl.experiments.resumed_plan import plan_run
    from jaxltl.experiments.sweep_plan import plan_sweep

    task, settings = registry.task(args.task), options.parse_settings(args)
    if sweep_plan := plan_sweep(task, (), seeds=1, settings=settings, out=args.out, resume=args.resume):
        return execute_and_print_sweep(sweep_plan, args.out, args.resume, Resources())
    plan = plan_run(task, (), seeds=1, settings=settings, out=args.out, resume=args.resume)
    with display.show_progress() as progress:
        run = execute_solve(plan, args.out, progress, args.resume)
    display.print_verdicts(run.game, run.records)
    print(f"\nSaved results.json and the profile in {run.path}")
    return display.get_exit_status(run.records)
