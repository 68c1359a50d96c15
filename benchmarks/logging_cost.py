"""Measure what the diagnostics and the loggers add to the time of training, and check that they change no result.

    python benchmarks/logging_cost.py [--steps 3e6] [--pairs 25]

W&B runs offline. The exit status is 1 if any result differs.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from unittest import mock

import jax
import numpy as np
from stopwatch import CORE_COUNT, time_call, use_all_cores

import jaxltl
from jaxltl.training.trainer import JobBatch, Trainer, TrainingJob

TASK, SEEDS = "classic_2", [0, 1]
SAMPLE_SECONDS = 0.1


class TimedCallback(jaxltl.Callback):
    """Forwards to `logger`, and records the time of its chunks, and that of starting and finishing its jobs."""

    def __init__(self, logger):
        self.logger, self.chunk_seconds, self.fixed_seconds = logger, 0.0, 0.0

    def start_job(self, job):
        self.fixed_seconds += time_call(self.logger.start_job, job).seconds

    def __call__(self, chunk):
        self.chunk_seconds += time_call(self.logger, chunk).seconds

    def finish_job(self, job):
        self.fixed_seconds += time_call(self.logger.finish_job, job).seconds


def are_equal(first, second):
    return all(map(np.array_equal, jax.tree.leaves(first), jax.tree.leaves(second), strict=True))


def compile_without_diagnostics(learner):
    """Return a trainer whose program computes neither the diagnostics nor the episode length."""

    class PlainLearner(type(learner)):
        def learn(self, *arguments):
            model, loss = super().learn(*arguments)
            return model, loss.total

    with mock.patch("jaxltl.learners.base.compute_mean_episode_length", return_value=np.float32(0)):
        return Trainer(PlainLearner(learner.game, learner.settings), len(SEEDS))


def measure_diagnostics(learner, pair_count):
    """Alternate equal chunks of both programs. Return the ratios of their times, and whether the states are equal."""
    trainers = [compile_without_diagnostics(learner), Trainer(learner, len(SEEDS))]
    batches = [JobBatch(t, [TrainingJob(t.learner, seed) for seed in SEEDS], [None] * len(SEEDS)) for t in trainers]

    def time_chunk(index, update_count):
        trainers[index].chunk_size = update_count
        return time_call(batches[index].train_chunk).seconds

    # The first updates of Q-learning only fill its buffer, so the second round gives the time of an update.
    warm_up_seconds = [time_chunk(index, 16) for index in (0, 1, 0, 1)]
    update_count = max(1, round(16 * SAMPLE_SECONDS / warm_up_seconds[-1]))
    ratios = []
    for pair_index in range(min(pair_count, batches[0].remaining_updates[0] // update_count)):
        seconds = {index: time_chunk(index, update_count) for index in (pair_index % 2, 1 - pair_index % 2)}
        ratios.append(seconds[1] / seconds[0])
    return ratios, are_equal(*([snapshot.state for snapshot in batch.get_snapshots()] for batch in batches))


def measure_loggers(learner, directory):
    """Print the cost of each logger, and return whether every result equals that without a logger."""
    baseline, are_all_equal = time_call(jaxltl.train_seeds, learner, SEEDS), True
    print(f"no logger: {baseline.seconds:.2f} s")
    for name, logger_type in {"TensorBoard": jaxltl.TensorBoardLogger, "W&B": jaxltl.WandbLogger}.items():
        start_time = time.perf_counter()
        callback = TimedCallback(logger_type(output_directory=directory))
        import_seconds = time.perf_counter() - start_time
        seconds, result = time_call(jaxltl.train_seeds, learner, SEEDS, callback)
        training_seconds = seconds - callback.fixed_seconds
        are_all_equal &= (is_equal := are_equal(result, baseline.result))
        print(
            f"{name}: {training_seconds:.2f} s ({training_seconds / baseline.seconds - 1:+.1%}), of which "
            f"{callback.chunk_seconds:.3f} s ({callback.chunk_seconds / training_seconds:.2%}) in the logger; besides, "
            f"{import_seconds:.2f} s to import and {callback.fixed_seconds:.2f} s to open and close {len(SEEDS)} "
            f"jobs; identical results: {is_equal}"
        )
    return are_all_equal


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=float, default=3e6, help="the steps of each seed")
    parser.add_argument("--pairs", type=int, default=25, help="the pairs of chunks that time the diagnostics")
    args = parser.parse_args()
    use_all_cores()
    print(f"{TASK}, {len(SEEDS)} seeds of {args.steps:,.0f} steps, {CORE_COUNT} cores")
    game, are_all_equal = jaxltl.task(TASK).game(), True
    learners = {name: jaxltl.learner(name, game, steps=int(args.steps)) for name in ("iql", "ippo")}
    for name, learner in learners.items():
        ratios, is_equal = measure_diagnostics(learner, args.pairs)
        low, median, high = (ratio - 1 for ratio in statistics.quantiles(ratios))
        are_all_equal &= is_equal
        print(
            f"{name} diagnostics: median {median:+.1%} of {len(ratios)} pairs (quartiles {low:+.1%}, {high:+.1%}); "
            f"identical results: {is_equal}"
        )
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"}
        os.environ |= {f"WANDB_{kind}_DIR": directory for kind in ("CACHE", "CONFIG", "DATA")}
        are_all_equal &= measure_loggers(learners["ippo"], directory)
    return int(not are_all_equal)


if __name__ == "__main__":
    sys.exit(main())
