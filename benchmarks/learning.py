"""Satisfaction, NashConv and single-core time under the presets.

    python benchmarks/learning.py [published | all | maps | ablation] [--task NAME ...] [--algorithm NAME ...]

Each core runs one experiment at a time. Finished runs are kept in `--out`, so an interrupted table resumes; delete that
directory to measure again. Presets were tuned on seeds from 100, and these start at 0 or 10.
"""

import argparse
import csv
import dataclasses
import gc
import multiprocessing
import os
import statistics
from pathlib import Path

import jax

import jaxltl
from jaxltl.errors import UnsupportedAlgorithmError
from jaxltl.storage.locking import slugify
from jaxltl.storage.records import VerifiedRecord
from jaxltl.storage.run_directory import RESULTS, RunDirectory
from jaxltl.storage.timings import read_timings

TWO_AGENT_PURSUIT, THREE_AGENT_PURSUIT = (
    ("pursuit/classic_2", "pursuit/capture_2"),
    ("pursuit/classic_3", "pursuit/capture_3"),
)
PUBLISHED_TASKS = (*TWO_AGENT_PURSUIT, *THREE_AGENT_PURSUIT, "stag_hunt", "coins", "harvest", "territory")
TASKS = (*PUBLISHED_TASKS, "relay/8")
SHORT_SEARCH = {"nash_method": "search", "search_steps": 100_000, "search_rounds": 1}
SHORT_CHECKS = {
    "coins": SHORT_SEARCH,
    "territory": SHORT_SEARCH,
    "harvest": SHORT_SEARCH | {"episodes": 500, "search_episodes": 64},
}
"""For the three-seed experiments, which would otherwise spend most of their time on verification."""

TEN_SEED_ALGORITHMS = {
    **dict.fromkeys(TWO_AGENT_PURSUIT, ("nashq", "ippo", "ippo_cer_is")),
    **dict.fromkeys((*THREE_AGENT_PURSUIT, "coins", "harvest", "territory"), ("ippo",)),
    "stag_hunt": tuple(name for name, algorithm in jaxltl.ALGORITHMS.items() if not algorithm.handcrafted),
}

COLUMNS = (
    *("Task", "Algorithm", "Seeds", "Steps", "Training, s a seed", "In all, s", "Satisfaction: median (least)"),
    *("Thresholds met", "NashConv lower bound: median (most)", "NashConv upper bound: median (most)"),
    *("Method", "Certified", "Refuted", "Undecided"),
)


@dataclasses.dataclass(frozen=True)
class Experiment:
    """One algorithm on one task: a row of the table. `note` is appended to the algorithm's name."""

    task: str
    algorithm: str
    seeds: int = 3
    preset: str = "default"
    note: str = ""
    overrides: dict = dataclasses.field(default_factory=dict)

    @property
    def first_seed(self):
        """The first evaluation seed. Seeds 0 to 9 of PPO on two-agent Pursuit count as tuning seeds."""
        return 10 if self.task in TWO_AGENT_PURSUIT and "ippo" in self.algorithm and self.preset == "default" else 0


def iter_published_experiments():
    for name in PUBLISHED_TASKS:
        task = jaxltl.task(name)
        yield Experiment(name, task.preset().select_algorithm(task.game()), seeds=2)
        # The published search is too short to find a deviation, so these profiles get the default preset's checks.
        checks = {field.name: getattr(task.preset().checks, field.name) for field in dataclasses.fields(jaxltl.Checks)}
        yield Experiment(name, "ippo", seeds=2, preset="reference", note="`reference`", overrides=checks)


def iter_preset_experiments():
    for task in TASKS:
        for algorithm in jaxltl.ALGORITHMS:
            if algorithm in TEN_SEED_ALGORITHMS.get(task, ()):
                yield Experiment(
                    task, algorithm, seeds=10, overrides={"nash_method": "search"} if task in SHORT_CHECKS else {}
                )
            else:
                yield Experiment(task, algorithm, overrides=SHORT_CHECKS.get(task, {}))


def iter_map_experiments():
    for name, ppo_seeds in {"courtyard": 3, "warehouse": 5, "orchard": 3}.items():
        path = str(Path(__file__).with_name(f"{name}.toml"))
        task = jaxltl.task(path)
        yield Experiment(path, task.preset().select_algorithm(task.game()), seeds=10, note="the general default")
        yield Experiment(path, "ippo", seeds=ppo_seeds)


def iter_ablation_experiments():
    no_clock = {"observe_time": False}
    ablations = {
        "no clock": no_clock,
        "no restarts": {"restart_probability": 0},
        "no late restarts": {"late_restarts": 0},
        "no averaging": {"averaging": 0},
    }
    for note, overrides in ablations.items():
        yield Experiment(TWO_AGENT_PURSUIT[0], "ippo", note=note, overrides=overrides)
    for note, overrides in {"no clock": no_clock, "no clock relabelling": {"relabel_clock": False}}.items():
        yield Experiment(TWO_AGENT_PURSUIT[0], "nashq", note=note, overrides=overrides)


def run_experiment(experiment, output_directory):
    """Run or resume `experiment`, and return its table row, or None if the algorithm does not support the task."""
    run_directory = output_directory / slugify(
        f"{jaxltl.task(experiment.task).name} {experiment.algorithm} {experiment.note}"
    )
    options = {
        "preset": experiment.preset,
        "seeds": experiment.seeds,
        "seed": experiment.first_seed,
        **experiment.overrides,
        "diagnose_below": 0,
    }
    try:
        if not (run_directory / RESULTS).exists():
            jaxltl.run(experiment.task, experiment.algorithm, out=run_directory, resume=True, **options)
    except UnsupportedAlgorithmError:
        return None
    run = jaxltl.load(run_directory, experiment.task)
    seconds = read_timings(RunDirectory(run_directory))[experiment.algorithm]
    records = [record for record in run.records if isinstance(record, VerifiedRecord)]
    satisfaction_by_agent = [[record.satisfaction[agent].estimate for record in records] for agent in run.game.agents]
    claims = [record.nash_conv for record in records]
    bounds = [claim.low for claim in claims], [claim.high for claim in claims]
    diverged_count = experiment.seeds - len(records)
    columns = [
        run.plan.task.name,
        ", ".join(filter(None, [f"`{experiment.algorithm}`", experiment.note])),
        f"{experiment.seeds}, of which {diverged_count} diverged" if diverged_count else experiment.seeds,
        f"{records[0].steps / 1e6:.2g}M",
        f"{seconds['training'] / experiment.seeds:.1f}",
        f"{sum(seconds.values()):.0f}",
        ", ".join(f"{statistics.median(estimates):.3f} ({min(estimates):.3f})" for estimates in satisfaction_by_agent),
        sum(record.joint.verdict == "certified" for record in records),
        *(f"{statistics.median(bound):.4f} ({max(bound):.4f})" for bound in bounds),
        " or ".join(dict.fromkeys(claim.method for claim in claims)),
        *(sum(claim.verdict == verdict for claim in claims) for verdict in ("certified", "refuted", "undecided")),
    ]
    return list(map(str, columns))


def pin_worker_to_core(core_queue):
    os.sched_setaffinity(0, {core_queue.get()})
    gc.set_threshold(30_000)  # As the command line does.
    jax.config.update("jax_num_cpu_devices", 1)


def _run_job(job):
    try:
        return run_experiment(*job)
    finally:
        jax.clear_caches()


def main():
    tables = {
        "published": iter_published_experiments,
        "all": iter_preset_experiments,
        "maps": iter_map_experiments,
        "ablation": iter_ablation_experiments,
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", nargs="?", choices=tables, default="published")
    parser.add_argument("--task", nargs="+", choices=TASKS)
    parser.add_argument("--algorithm", nargs="+", default=list(jaxltl.ALGORITHMS))
    parser.add_argument("--out", type=Path, default=Path("runs/learning"))
    parser.add_argument("--csv", type=Path, metavar="FILE", help="also write the table to this file")
    args = parser.parse_args()
    experiments = [experiment for experiment in tables[args.table]() if experiment.algorithm in args.algorithm]
    experiments = [experiment for experiment in experiments if not args.task or experiment.task in args.task]

    context, available_cores = multiprocessing.get_context("spawn"), os.sched_getaffinity(0)
    core_queue = context.SimpleQueue()
    for core in available_cores:
        core_queue.put(core)
    rows = [COLUMNS]
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    with context.Pool(len(available_cores), pin_worker_to_core, (core_queue,)) as pool:
        for row in filter(None, pool.imap(_run_job, [(experiment, args.out) for experiment in experiments])):
            rows.append([cell.replace("`", "") for cell in row])
            print(f"| {' | '.join(row)} |", flush=True)
    if args.csv:
        with args.csv.open("w", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows(rows)


if __name__ == "__main__":
    main()
