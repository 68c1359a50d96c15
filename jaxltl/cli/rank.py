"""`jaxltl rank`: rank stored profiles by cross-play and alpha-rank."""

import argparse
import functools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from jaxltl.cli import options
from jaxltl.errors import UsageError
from jaxltl.utils.files import write_atomically

if TYPE_CHECKING:
    from rich.table import Table

    from jaxltl.experiments.ranking import Ranking

HELP = "play saved profiles against each other, and rank them with alpha-rank"

_MAX_MATRIX_STRATEGIES = 8
"""The payoff matrix of a two-agent game is printed only up to this number of strategies."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_directories", nargs="+", type=Path, metavar="DIR", help="run directories of one game")
    options.add_trust_option(parser)
    parser.add_argument("--algorithm", action="extend", nargs="+", metavar="NAME", help="only these algorithms")
    parser.add_argument("--seed", action="extend", nargs="+", type=int, metavar="N", help="only these seeds")
    parser.add_argument("--method", help="auto (exact where that applies), exact or sampled")
    parser.add_argument("--episodes", metavar="N", help="episodes per sampled combination (10000)")
    parser.add_argument("--delta", metavar="D", help="the probability that any sampled interval is wrong (0.05)")
    parser.add_argument("--alpha", metavar="A", help="the selection intensity (100)")
    parser.add_argument("--population", metavar="M", help="the size of each agent's population (50)")
    parser.add_argument("--top", type=int, default=10, metavar="N", help="combinations to list (%(default)s)")
    parser.add_argument("--out", type=Path, metavar="FILE", help="write every combination to a new JSON file")


def main(args: argparse.Namespace) -> int:
    from jaxltl.cli import display
    from jaxltl.experiments.loading import load
    from jaxltl.experiments.ranking import rank
    from jaxltl.storage.run_directory import encode_json

    if args.top < 1:
        raise UsageError(f"--top is {args.top}; expected at least 1")
    options.check_output_file(args.out)
    raw_settings = {name: getattr(args, name) for name in ("method", "episodes", "delta", "alpha", "population")}
    with display.show_progress() as progress:
        ranking = rank(
            [load(run_directory, trust=args.trust) for run_directory in args.run_directories],
            algorithms=args.algorithm or (),
            seeds=args.seed or (),
            progress=functools.partial(progress, "cross-play"),
            **{name: value for name, value in raw_settings.items() if value is not None},
        )
    try:
        if args.out:
            write_atomically(args.out, lambda path: path.write_text(encode_json(ranking.record()), encoding="utf-8"))
    finally:  # A full disk must not lose the printed results, nor a closed pipe the file.
        console = display.make_console()
        for part in _format_ranking(ranking, args.top):
            console.print(part)
    if args.out:
        print(f"\nwrote {args.out}")
    return 0


def _format_ranking(ranking: Ranking, top: int) -> Iterator[str | Table]:
    agents, strategies, cross_play = ranking.game.agents, ranking.strategies, ranking.cross_play
    yield from (f"{agent}: {goal.text}" for agent, goal in zip(agents, ranking.game.requirements, strict=True))
    if ranking.game.full_information:
        yield "These values are for the full-information game."
    yield from (f"Left out: {reason}." for reason in ranking.exclusions)

    yield f"\nCross-play of {len(strategies)} strategies in {ranking.mass.size:,} combinations ({cross_play.method})"
    if cross_play.method == "sampled":
        max_error = max((cross_play.high - cross_play.estimate).max(), (cross_play.estimate - cross_play.low).max())
        yield (
            f"With {cross_play.episodes:,} episodes each, all entries are within {max_error:.3f} "
            f"at delta {cross_play.delta:g}."
        )
    if cross_play.note:
        yield f"Note: {cross_play.note}."
    if len(agents) == 2 and len(strategies) <= _MAX_MATRIX_STRATEGIES:
        yield f"P(goal) of {agents[0]}, who follows the row, and of {agents[1]}, who follows the column:"
        rows = ([name, *map(_format_values, cross_play.estimate[:, index].T)] for index, name in enumerate(strategies))
        yield _make_table(["", *strategies], rows)

    yield f"\nAlpha-rank (alpha {ranking.evolution.alpha:g}, population {ranking.evolution.population})"
    top_combinations = ranking.record()["combinations"][:top]
    yield _make_table(
        ["rank", "mass", *agents, "P(goal)"],
        (
            [
                str(rank),
                f"{combination['mass']:.3f}",
                *combination["strategies"],
                _format_values(combination["estimate"]),
            ]
            for rank, combination in enumerate(top_combinations, start=1)
        ),
    )
    yield "\nMass on each agent's strategies"
    strategy_masses = sorted(zip(strategies, ranking.strategy_mass.T, strict=True), key=lambda entry: -entry[1].sum())
    yield _make_table(
        ["strategy", *agents], ([name, *(f"{mass:.3f}" for mass in masses)] for name, masses in strategy_masses)
    )


def _format_values(values: Iterable[float]) -> str:
    return " ".join(f"{value:.3f}" for value in values)


def _make_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    from rich import box
    from rich.table import Column, Table

    columns = (Column(header, overflow="fold") for header in headers)
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for row in rows:
        table.add_row(*row)
    return table
