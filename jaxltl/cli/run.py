"""`jaxltl run`: train, verify and store the profiles of one task."""

import argparse

from jaxltl.cli import options, training

HELP = "train several seeds on a task, verify each profile, and save the results"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_task_arguments(parser)
    training.add_arguments(parser, default_algorithms="the preset's")


def main(args: argparse.Namespace) -> int:
    training.initialize_distributed(args)

    from jaxltl.catalog import registry
    from jaxltl.cli import display
    from jaxltl.cli.certification import print_certification
    from jaxltl.cli.sweep import execute_and_print_sweep
    from jaxltl.experiments.execution import execute_plan
    from jaxltl.experiments.results import collect_hoeffding_claims
    from jaxltl.experiments.resumed_plan import plan_run
    from jaxltl.experiments.sweep_plan import plan_sweep
    from jaxltl.training import distributed

    resources = training.parse_resources(args)
    task, settings = registry.task(args.task, args.overrides), options.parse_settings(args)
    arguments = (task, args.algorithm or None, args.preset, args.seeds, args.seed, settings)
    if sweep_plan := plan_sweep(*arguments, out=args.out, resume=args.resume):
        if args.dry_run:
            print("A sweep of one run for each of", *(point.label for point in sweep_plan.index.points), end="\n\n")
            return training.print_dry_run(sweep_plan.plans, resources)
        if distributed.is_leader():
            training.print_notes(sweep_plan.plans)
        return execute_and_print_sweep(sweep_plan, args.out, args.resume, resources)
    plan = plan_run(*arguments, out=args.out, resume=args.resume)
    if args.dry_run:
        return training.print_dry_run([plan], resources)
    if distributed.is_leader():
        training.print_notes([plan])
    with display.show_progress() as progress:
        run = execute_plan(plan, args.out, args.resume, resources, progress)
    if distributed.is_leader():
        display.print_verdicts(run.game, run.records)
        print_certification(collect_hoeffding_claims(run.plan, run.records))
        saved_files = "results.json, the profiles and curves.png" if plan.configs else "results.json and the profile"
        print(f"\nSaved {saved_files} in {run.path}")
    return display.get_exit_status(run.records)
