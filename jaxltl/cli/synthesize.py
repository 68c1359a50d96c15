"""`jaxltl synthesize`: find an equilibrium that meets the required thresholds, or prove that there is none."""

import argparse

from jaxltl.cli import options

HELP = "find an equilibrium in which the required goals meet their thresholds, or prove that there is none"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_task_arguments(parser)
    options.add_repeatable_option(parser, "--require", "AGENT", "an agent or team whose threshold must hold (all)")
    parser.add_argument(
        "--maximize", default="welfare", metavar="OBJECTIVE", help="welfare, fairness or AGENT (%(default)s)"
    )
    parser.add_argument("--concept", default="nash", help="nash or subgame-perfect (%(default)s)")
    parser.add_argument("--method", default="auto", help="auto (exact where that decides), exact or learn")
    parser.add_argument("--preset", help="default, reference or smoke")
    parser.add_argument("--seed", type=int, metavar="N", help="the seed of training and verification (0)")
    parser.add_argument("--steps", metavar="N", help="joint environment steps for each PPO candidate, such as 2e6")
    options.add_settings_arguments(parser)


def main(args: argparse.Namespace) -> int:
    from jaxltl.cli import display
    from jaxltl.experiments.synthesizing import execute_synthesis
    from jaxltl.reporting.synthesis_summary import summarize_synthesis

    with display.show_progress(keep_finished=False) as progress:
        run, record = execute_synthesis(
            args.task,
            require=args.require or None,
            maximize=args.maximize,
            concept=args.concept,
            method=args.method,
            preset=args.preset,
            seed=args.seed,
            settings=options.parse_settings(args),
            out=args.out,
            progress=progress,
        )
    display.print_verdicts(run.game, run.records)
    summary, console = summarize_synthesis(record), display.make_console()
    console.print(f"\n{summary.problem}")
    if summary.candidates:
        console.print(summary.heading, *(f"  {line}" for line in summary.candidates), sep="\n")
    console.print(f"\n{summary.verdict}", style="bold")
    print(f"\nSaved results.json{' and the profile' * bool(run.profiles)} in {run.path}")
    return 0
