"""Joint environment steps per second of jaxltl's learners and JaxMARL's, on the same workload and the same cores.

    python benchmarks/throughput.py --jaxmarl CHECKOUT [--algorithm ippo|mappo|iql] [--task NAME ...]

Both train on the same game with the published observation, networks and batches. On `mpe` and `mpe_8`, JaxMARL
steps its own environment directly, while jaxltl also labels and monitors it.
jaxltl trains as in `jaxltl run`. JaxMARL's agents share parameters, so the same work is `share_parameters=True`.
Compilation is timed separately. The IQL baseline needs `pip install flashbax`.
"""

import argparse
import functools
import itertools
import statistics

import jax
import peers
from jaxmarl_tasks import TASK_FACTORIES
from stopwatch import time_call, use_all_cores

import jaxltl

NUM_REPEATS = 2
IPPO_STEPS = {"classic_2": 300_000, "coins": 80_000, "mpe": 160_000}
"""The steps of one timed IPPO run, summed over its seeds."""
OTHER_IPPO_STEPS, MAPPO_STEPS, IQL_UPDATES = 60_000, 20_000, 48


def make_matched_learner(task, algorithm, num_envs, num_steps, steps, share_parameters):
    """Return a learner with the `reference` settings and the same workload as JaxMARL's baseline."""
    reference_task = jaxltl.task("classic_2" if task in TASK_FACTORIES else task)
    if task in TASK_FACTORIES:
        game = TASK_FACTORIES[task]().game(reward="native", observe_time=False, temporally_extended=False)
    else:
        game = reference_task.game("reference")
    overrides = {"num_envs": num_envs, "num_steps": num_steps, "steps": steps, "share_parameters": share_parameters}
    if algorithm == "mappo":
        # The baseline has the same three layers, with its GRU second instead of last.
        overrides |= {"recurrent": True, "hidden": (128, 128, 128), "activation": "relu"}
    if algorithm == "iql":
        # The baseline has no burn-in, and computes num_steps - 1 targets per trajectory.
        steps_per_update, batch_size = num_envs * num_steps, 16
        overrides |= {
            "steps": IQL_UPDATES * steps_per_update,
            "burn_in": 0,
            "sequence_length": num_steps - 1,
            "batch_size": batch_size,
        }
        overrides |= {
            "learning_starts": batch_size * steps_per_update,
            "buffer_size": IQL_UPDATES * steps_per_update,
            "activation": "relu",
        }
    return jaxltl.learner(algorithm, game, reference_task.preset("reference").settings(algorithm), **overrides)


def time_trainers(trainers, steps):
    """Return each trainer's steps per second and compile time, from the fastest of several alternating runs."""
    cold_seconds = [time_call(run).seconds for run in trainers]
    warm_seconds = [
        min(times)
        for times in zip(*([time_call(run).seconds for run in trainers] for _ in range(NUM_REPEATS)), strict=True)
    ]
    return [(steps / warm, cold - warm) for cold, warm in zip(cold_seconds, warm_seconds, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    peers.add_checkout_option(parser)
    parser.add_argument("--algorithm", choices=peers.BASELINE_SCRIPTS, default="ippo")
    parser.add_argument("--task", nargs="+", default=list(IPPO_STEPS))
    parser.add_argument("--shape", nargs="+", default=["4x64", "16x128"], help="environments x window")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 10])
    parser.add_argument("--updates", type=int, help="updates per PPO seed; an accelerator needs more than the default")
    args = parser.parse_args()

    use_all_cores()
    peers.import_baseline(args.jaxmarl, args.algorithm)
    print(f"jax {jax.__version__}, {jax.local_device_count()} x {jax.devices()[0].device_kind}\n")
    print(
        "| Task | Environments x window | Seeds | JaxMARL, steps/s | Shared | Ratio | Separate | Ratio | Compiling, s |"
    )
    print("|---|---|---|---|---|---|---|---|---|")
    ratios = []
    for task, shape, num_seeds in itertools.product(args.task, args.shape, args.seeds):
        num_envs, num_steps = map(int, shape.split("x"))
        total_steps = MAPPO_STEPS if args.algorithm == "mappo" else IPPO_STEPS.get(task, OTHER_IPPO_STEPS)
        steps = args.updates * num_envs * num_steps if args.updates else total_steps // num_seeds
        learners = [
            make_matched_learner(task, args.algorithm, num_envs, num_steps, steps, is_shared)
            for is_shared in (True, False)
        ]
        trainers = [peers.make_trainer(args.jaxmarl, args.algorithm, learners[0], num_seeds)]
        trainers += [functools.partial(jaxltl.train_seeds, learner, range(num_seeds)) for learner in learners]
        total_steps = num_seeds * learners[0].settings.num_updates * learners[0].settings.steps_per_update
        (baseline_speed, *speeds), compile_seconds = zip(*time_trainers(trainers, total_steps), strict=True)
        ratios.append([speed / baseline_speed for speed in speeds])
        cells = " | ".join(f"{speed:,.0f} | {speed / baseline_speed:.2f}" for speed in speeds)
        print(
            f"| {task} | {num_envs} x {num_steps} | {num_seeds} | {baseline_speed:,.0f} | {cells} "
            f"| {compile_seconds[0]:.1f} and {compile_seconds[1]:.1f} |",
            flush=True,
        )
    shared, separate = map(statistics.geometric_mean, zip(*ratios, strict=True))
    print(f"\ngeometric-mean ratio: {shared:.2f} with shared parameters, and {separate:.2f} with separate ones")


if __name__ == "__main__":
    main()
