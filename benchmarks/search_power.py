"""The fraction of the exact gain that the deviation search finds.

    python benchmarks/search_power.py [--tasks TASK ...] [--searches NAME ...]

The profiles are IPPO's: under the `reference` preset on the two-agent Pursuit tasks, and after 10M steps on Corridor.
The search gets no exact model. Its gain is the exact value of the deviations that it returned, so the fraction has no
sampling noise.
"""

import argparse
import time
from typing import Any, NamedTuple

import jax
import numpy as np
from stopwatch import use_all_cores

import jaxltl
from jaxltl.experiments.plan import make_plan
from jaxltl.verify.exact.values import ExactResult, compute_exact_values
from jaxltl.verify.nash_conv import measure_nash_conv
from jaxltl.verify.nash_conv_request import NashConvRequest


class Training(NamedTuple):
    preset: str
    settings: dict[str, Any]
    seed_count: int


TRAININGS = {
    "classic_2": Training("reference", {}, 10),
    "capture_2": Training("reference", {}, 10),
    "corridor": Training("default", {"steps": 10_000_000}, 2),
}
SEARCHES = {
    "auto": ("default", {}),
    "neural": ("default", {"search_family": "neural"}),
    "policy_iteration": ("default", {"search_family": "policy_iteration"}),
    "ppo": ("default", {"search_family": "ppo"}),
    "own": ("reference", {"search_family": "own"}),
}


def compute_exact_gain(game, profile, satisfaction, result):
    """Return the sum over agents of the exact, nonnegative gain from each one's policy in `result.deviations`."""
    return sum(
        max(compute_exact_values(game, profile.replace(agent, policy)).satisfaction[agent] - satisfaction[agent], 0)
        for agent, policy in enumerate(result.deviations)
        if result.gains[agent] > 0
    )


def print_task_rows(task_name, seeds, searches):
    task, training = jaxltl.task(task_name), TRAININGS[task_name]
    learner = task.learner("ippo", training.preset, **training.settings)
    game, (profiles, _) = learner.game, jaxltl.train_seeds(learner, seeds)
    keys = [jax.random.key(seed) for seed in seeds]
    exact_values = [compute_exact_values(game, profile) for profile in profiles]
    exact_gains = np.array([(values.best_response - values.satisfaction).sum() for values in exact_values])
    for search in searches:
        preset, overrides = SEARCHES[search]
        if preset not in task.presets:
            continue
        plan = make_plan(task, "ippo", preset=preset).with_checks({**overrides, "hindsight_steps": 0}, {})
        options, start_time = plan.get_responder_options("ippo"), time.process_time()
        results = measure_nash_conv(
            NashConvRequest(game, profiles, keys, plan.checks, [ExactResult()] * len(keys), options)
        )
        cpu_seconds = time.process_time() - start_time
        gain_fractions = [
            compute_exact_gain(game, profile, values.satisfaction, result)
            for profile, values, result in zip(profiles, exact_values, results, strict=True)
        ] / exact_gains
        refuted_count = sum(result.verdict == "refuted" for result in results)
        print(
            f"| {task.name} | {exact_gains.mean():.3f} | `{search}` "
            f"| {gain_fractions.mean():.2f} ({gain_fractions.min():.2f}) "
            f"| {np.mean([result.low for result in results] / exact_gains):.2f} "
            f"| {refuted_count} of {len(results)} | {cpu_seconds / len(results):.0f} |",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tasks", nargs="+", choices=TRAININGS, default=TRAININGS)
    parser.add_argument("--searches", nargs="+", choices=SEARCHES, default=SEARCHES)
    parser.add_argument("--seeds", type=int, help="profiles for each task; by default 10, and 2 on Corridor")
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    args = parser.parse_args()
    use_all_cores()

    print(
        "| Task | Exact NashConv | Search | Share of the gain found: mean (least) | Share that its lower bound proves "
        "| Refuted | CPU s a profile |\n|---|---|---|---|---|---|---|"
    )
    for task_name in args.tasks:
        seeds = range(args.seed, args.seed + (args.seeds or TRAININGS[task_name].seed_count))
        print_task_rows(task_name, seeds, args.searches)


if __name__ == "__main__":
    main()
