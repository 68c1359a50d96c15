"""`jaxltl query`: the probability of a formula that a coalition can guarantee."""

import argparse
import math
import operator

from jaxltl.cli import options
from jaxltl.errors import UsageError

HELP = "compute the probability of a formula that a coalition can guarantee against all other agents"

_DECIMALS = 6
_COMPARISONS = {">=": operator.ge, ">": operator.gt, "<=": operator.le, "<": operator.lt}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_task_name_argument(parser)
    parser.add_argument(
        "--coalition",
        action="extend",
        nargs="*",
        metavar="AGENT",
        help="agents or teams, who choose their actions jointly; without names, the empty coalition. "
        "Required unless the formula starts with <<...>>",
    )
    parser.add_argument(
        "--formula",
        required=True,
        help="a goal over the task's atoms in single quotes, such as 'F delivered', a PRISM property, or a goal file",
    )
    parser.add_argument(
        "--objective",
        type=str.lower,
        choices=("max", "min"),
        help="whether the coalition maximizes or minimizes the probability; the others do the opposite (max)",
    )
    options.add_repeatable_option(
        parser,
        "--set",
        "KEY=VALUE",
        "override a setting of the environment or the game, such as horizon=10 or full_information=true",
    )


def main(args: argparse.Namespace) -> int:
    from jaxltl.experiments.plan import make_plan
    from jaxltl.game.conformance import check_env
    from jaxltl.game.goals import Goal
    from jaxltl.ltlf.specification import parse_specification
    from jaxltl.synthesis.coalition import compute_coalition_value
    from jaxltl.synthesis.query import resolve_query

    specification = parse_specification(args.formula)
    if args.coalition is None and specification.coalition is None:
        raise UsageError("--coalition is required, unless the formula is a property such as <<robot>>Pmax=? [ ... ]")
    coalition, objective = resolve_query(specification, args.coalition, args.objective)
    goal = Goal(specification.formula)
    plan = make_plan(args.task, (), settings=options.parse_assignments("--set", args.set))
    if plan.checks != plan.task.preset().checks:
        raise UsageError(
            f"--set {' '.join(args.set)} changes a setting of verification, which query does not run; "
            "give only settings of the environment or the game"
        )
    game = plan.game
    check_env(game.env)
    result = compute_coalition_value(game, coalition, goal.formula, objective)
    # Rounding outwards keeps the printed bounds valid.
    scale = 10**_DECIMALS
    low, high = math.floor(result.low * scale) / scale, math.ceil(result.high * scale) / scale
    print(f"query      <<{', '.join(result.coalition)}>> P{objective}=? [ {goal.text} ]")
    print(f"opponents  {', '.join(result.opponents) or 'none'}")
    print(f"horizon    {game.horizon:,}")
    print(f"states     {result.num_states:,}{' (full information)' if game.full_information else ''}")
    print(f"value      {result.value:.{_DECIMALS}f}")
    print(f"bounds     [{low:.{_DECIMALS}f}, {high:.{_DECIMALS}f}]")
    if specification.threshold is not None:
        compare = _COMPARISONS[specification.comparison]
        verdicts = {compare(bound, float(specification.threshold)) for bound in (result.low, result.high)}
        verdict = "undecided" if len(verdicts) == 2 else "holds" if True in verdicts else "fails"
        print(f"threshold  {specification.comparison} {specification.threshold}: {verdict}")
    return 0
