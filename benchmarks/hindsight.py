"""Whether the sampled bounds contain the exact NashConv, and how wide they are, with the model hidden.

    python benchmarks/hindsight.py random     # random tabular games, against Storm
    python benchmarks/hindsight.py tasks      # built-in tasks, against the exact check
    python benchmarks/hindsight.py plot       # draw results/hindsight.csv, whose rows `--save` replaces

The first two call `nash_conv` with `method="auto"` on a plain `Env`. An excess is an upper bound minus the
exact NashConv.
"""

import argparse
import csv
import dataclasses
import sys
import tempfile
import time
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np

import jaxltl
from jaxltl.verify.intervals import compute_lower_bound

sys.path.append(str(Path(__file__).parents[1] / "tests" / "verify"))
import hidden_model

SHAPES = (
    {"num_actions": (2, 2), "horizon": 2},
    {"num_actions": (3, 2), "horizon": 3, "num_draws": 2},
    {"num_actions": (2, 2, 2), "horizon": 3},
    {"num_actions": (2, 3), "horizon": 4},
)
TASKS = ("pursuit/classic_2", "stag_hunt")
UNIFORM_WEIGHTS = (0.0, 0.1, 0.5)
RESULTS_PATH = Path(__file__).parent / "results" / "hindsight.csv"
HEADER = "| Profiles | Exact NashConv | Misses | Lower bound | Excess | Excess of the failure rates | CPU s |"


class PlainEnv:
    """Exposes only the members of `Env`, so that no exact method applies."""

    def __init__(self, env):
        for name in ("agents", "num_actions", "atoms", "horizon", "reset", "step", "observe", "action_masks"):
            if hasattr(env, name):
                setattr(self, name, getattr(env, name))


class PerturbedPolicy(jaxltl.Policy):
    """Takes a uniformly random action with probability `uniform_weight`, and otherwise follows `policy`."""

    policy: jaxltl.Policy
    uniform_weight: jax.Array

    def __call__(self, memory, view, agent):
        distribution, memory = self.policy(memory, view, agent)
        probabilities = (1 - self.uniform_weight) * distribution.probs + self.uniform_weight / view.game.num_actions
        return type(distribution)(probs=probabilities), memory


def measure_bounds(game, profile, exact_gains, seed, settings):
    """Return one profile's entries of the columns of `HEADER`. A miss of any agent's interval counts."""
    start_time, checks = time.process_time(), jaxltl.Checks(**settings)
    result = jaxltl.nash_conv(game, profile, jax.random.key(seed), **settings)
    assert "exact" not in result.gain_high_sources
    is_missed = np.any((result.gain_low > exact_gains + 1e-6) | (result.gain_high < exact_gains - 1e-6))
    count, delta = checks.search_episodes, checks.delta / (3 * len(game.agents))
    failure_bound = np.sum(1 - compute_lower_bound(np.round(result.satisfaction * count), count, delta))
    exact = exact_gains.sum()
    return exact, is_missed, result.low, result.high - exact, failure_bound - exact, time.process_time() - start_time


def print_row(name, rows):
    """Print the means of `rows`, and return them as a row of the CSV file."""
    exact, misses, low, excess, failure_excess, seconds = np.array(rows, float).T
    print(
        f"| {name} | {len(rows)} | {exact.mean():.3f} | {misses.sum():.0f} | {low.mean():.3f} | {excess.mean():.3f} "
        f"| {failure_excess.mean():.3f} | {np.median(seconds):.1f} |",
        flush=True,
    )
    return [name, len(rows), *(f"{values.mean():.3f}" for values in (exact, excess, failure_excess))]


def check_random_games(first_seed, game_count, settings):
    all_rows, count = [], game_count // len(SHAPES)
    for shape_index, shape in enumerate(SHAPES):
        seed = first_seed + shape_index * count
        with tempfile.TemporaryDirectory() as directory:
            rows = [
                measure_bounds(case.game, case.profile, case.gains, seed + index, settings)
                for index, case in enumerate(hidden_model.iter_cases(seed, count, Path(directory), **shape))
            ]
        yield print_row(f"{len(shape['num_actions'])} agents, {shape['horizon']} steps", rows)
        all_rows += rows
    print_row("All", all_rows)


def check_tasks(names, seed, settings):
    """Check the profile of `solve`, and its mixtures with uniformly random play."""
    for name in names:
        game = jaxltl.task(name).game().replace(full_information=True)
        policies, hidden_game = jaxltl.solve(game).get_ordered_policies(game), game.replace(env=PlainEnv(game.env))
        for weight in UNIFORM_WEIGHTS:
            profile = jaxltl.Profile.for_game(
                game, [PerturbedPolicy(policy, np.float32(weight)) for policy in policies]
            )
            exact = jaxltl.nash_conv(game, profile, jax.random.key(seed), method="exact")
            yield print_row(
                f"{name}, {weight:.0%} random", [measure_bounds(hidden_game, profile, exact.gains, seed, settings)]
            )


def read_results():
    with RESULTS_PATH.open(newline="") as file:
        return list(csv.reader(file))


def save_results(new_rows):
    """Replace the CSV rows of the same games, and append the others."""
    rows = {row[0]: row for row in (*read_results(), *new_rows)}
    with RESULTS_PATH.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(rows.values())


def plot_results():
    games, _, _, excess, failure_excess = np.array(read_results()[1:]).T
    positions = np.arange(len(games))
    figure, axes = plt.subplots(figsize=(7.5, 4), layout="constrained")
    axes.barh(positions - 0.2, failure_excess.astype(float), 0.4, color="#E69F00", label="failure rates alone")
    axes.barh(positions + 0.2, excess.astype(float), 0.4, color="#0072B2", label="with hindsight (auto)")
    axes.axvline(jaxltl.Checks().epsilon, color="black", linestyle=":", label="default epsilon")
    axes.set_yticks(positions, games)
    axes.set(xlabel="upper bound minus exact NashConv", ylim=(len(games) - 0.4, -0.6))
    axes.legend(loc="center right")
    figure.savefig(RESULTS_PATH.with_suffix(".png"), dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suite", choices=("random", "tasks", "plot"))
    parser.add_argument("--save", action="store_true", help=f"write the results to {RESULTS_PATH.name}")
    parser.add_argument("--games", type=int, default=200, help="the number of random games")
    parser.add_argument("--tasks", nargs="+", default=TASKS)
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--search-steps", type=int, help="by default 20,000 on random games, and 500,000 on tasks")
    for field in dataclasses.fields(jaxltl.Checks):
        if field.name.startswith("hindsight_"):
            parser.add_argument(f"--{field.name.replace('_', '-')}", type=int, default=field.default)
    args = parser.parse_args()
    if args.suite == "plot":
        plot_results()
        return
    settings = {name: value for name, value in vars(args).items() if name.startswith("hindsight_")}
    settings["search_steps"] = args.search_steps or (20_000 if args.suite == "random" else 500_000)
    print(f"| Game {HEADER}\n{'|---' * HEADER.count('|')}|")
    if args.suite == "random":
        rows = list(check_random_games(args.seed, args.games, settings))
    else:
        rows = list(check_tasks(args.tasks, args.seed, settings))
    if args.save:
        save_results(rows)


if __name__ == "__main__":
    main()
