"""Environment steps until both agents of relay/N reach satisfaction 0.8, for PPO with no, biased and corrected replay.

Each algorithm runs without and with restarts from visited states. The six configurations have the same networks,
trajectory lengths and gradient steps per environment step, and are tuned on the same hyperparameter grid. Each stage
reads the previous stage's output from benchmarks/results/.

    python benchmarks/relay_steps.py tune measure report
"""

import argparse
import csv
import functools
import itertools
import json
import math
import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypedDict

import jax
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.ticker import EngFormatter

import jaxltl

TUNING_PATH, TRIALS_PATH, PLOT_PATH = (
    Path(__file__).parent / "results" / name for name in ("relay_tuning.json", "relay_steps.json", "relay_steps.png")
)

TARGET_SATISFACTION = 0.8
EVALUATION_EPISODES = 256
EVALUATION_GROWTH = 1.1
"""A profile is evaluated from the initial state whenever its training steps have grown by this factor."""

MAX_STEPS = {"ippo": 1_024_000, "ippo_cer": 204_800, "ippo_cer_is": 204_800}
"""The step count at which a run is censored. Without replay it is five times higher, because a step is cheaper."""
LEGEND_LABELS = {"ippo": "plain", "ippo_cer": "biased replay", "ippo_cer_is": "corrected replay"}
RESTART_PROBABILITIES = (0.0, 0.8)

BASE_SETTINGS = jaxltl.PPOSettings.for_pure_strategies(
    num_envs=32, num_steps=16, epochs=1, minibatches=4, learning_rate_decay=1.0, entropy_decay=1.0, restart_pool=2048
)
HYPERPARAMETER_GRID = {"learning_rate": (0.003, 0.01), "gae_lambda": (0.6, 0.9), "entropy_weight": (0.003, 0.01)}
TUNING_SEEDS = (100, 101)
TUNING_STATIONS = (8, 4, 2)
"""A configuration is tuned on the first of these station counts at which any candidate reaches the target."""
SEEDS = {2: range(5), 4: range(5), 8: range(10), 12: range(5)}


class Trial(TypedDict):
    """One line of the results files. `steps` has one entry per seed, which is None if that seed was censored."""

    algorithm: str
    restarts: float
    rates: dict[str, float]
    stations: int
    steps: list[int | None]


@functools.cache
def make_relay_game(stations: int) -> jaxltl.BoolRewardWrapper:
    return jaxltl.task(f"relay/{stations}").game()


@jax.jit
def init_learner(learner: jaxltl.Learner[Any, Any], key: jax.Array) -> jaxltl.LearnerState[Any]:
    return learner.init(key)


@jax.jit
def train_until(learner: jaxltl.Learner[Any, Any], state: jaxltl.LearnerState[Any], updates: int) -> Any:
    return jax.lax.fori_loop(state.updates, updates, lambda _, state: learner.update(state)[0], state)


def count_steps_to_target(
    algorithm: str, restarts: float, rates: dict[str, float], stations: int, seed: int
) -> int | None:
    """Return the steps until both agents reach `TARGET_SATISFACTION`, or None if the run is censored or diverges."""
    game, key = make_relay_game(stations), jax.random.key(seed)
    learner = jaxltl.learner(
        algorithm, game, BASE_SETTINGS, steps=MAX_STEPS[algorithm], restart_probability=restarts, **rates
    )
    state, updates = init_learner(learner, key), 1
    while updates < learner.settings.num_updates:
        updates = min(math.ceil(updates * EVALUATION_GROWTH), learner.settings.num_updates)
        state = train_until(learner, state, updates)
        profile, evaluation_key = learner.profile(state), jax.random.fold_in(key, updates)
        if not all(np.isfinite(np.asarray(leaf)).all() for leaf in jax.tree.leaves(profile)):
            print(f"{algorithm} diverged on seed {seed}", flush=True)
            break
        satisfaction = jaxltl.satisfaction(
            game, profile, evaluation_key, episodes=EVALUATION_EPISODES, method="sampled"
        )
        if satisfaction.estimate.min() >= TARGET_SATISFACTION:
            return updates * BASE_SETTINGS.steps_per_update
    return None


def run_trial(algorithm: str, restarts: float, rates: dict[str, float], stations: int, seeds: Iterable[int]) -> Trial:
    steps = [count_steps_to_target(algorithm, restarts, rates, stations, seed) for seed in seeds]
    return Trial(algorithm=algorithm, restarts=restarts, rates=rates, stations=stations, steps=steps)


def sort_steps(trial: Trial) -> list[float]:
    """Return the step counts of `trial` in ascending order, with infinity for censored seeds."""
    return sorted(math.inf if steps is None else steps for steps in trial["steps"])


def select_trials(trials: list[Trial], algorithm: str, restarts: float) -> list[Trial]:
    return [trial for trial in trials if (trial["algorithm"], trial["restarts"]) == (algorithm, restarts)]


def tune_hyperparameters() -> Iterator[Trial]:
    """Run every candidate on the first tuning seed, and those that reach the target on the second too."""
    candidates = [
        dict(zip(HYPERPARAMETER_GRID, values, strict=True))
        for values in itertools.product(*HYPERPARAMETER_GRID.values())
    ]
    for restarts, algorithm in itertools.product(RESTART_PROBABILITIES, MAX_STEPS):
        for stations in TUNING_STATIONS:
            has_converged = False
            for rates in candidates:
                trial = run_trial(algorithm, restarts, rates, stations, TUNING_SEEDS[:1])
                if None not in trial["steps"]:
                    trial["steps"] += run_trial(algorithm, restarts, rates, stations, TUNING_SEEDS[1:])["steps"]
                has_converged |= None not in trial["steps"]
                yield trial
            if has_converged:
                break


def measure_tuned_configs() -> Iterator[Trial]:
    """Run each configuration with its best tuned hyperparameters, for every station count."""
    tuning = json.loads(TUNING_PATH.read_text())
    for stations, restarts, algorithm in itertools.product(SEEDS, RESTART_PROBABILITIES, MAX_STEPS):
        best_trial = min(select_trials(tuning, algorithm, restarts), key=lambda trial: sum(sort_steps(trial)))
        yield run_trial(algorithm, restarts, best_trial["rates"], stations, SEEDS[stations])


def save_trials(trials: Iterator[Trial], path: Path) -> None:
    """Write a JSON array with one trial per line, rewriting the file after each trial."""
    lines = []
    for trial in trials:
        lines.append(json.dumps(trial))
        print(lines[-1], flush=True)
        path.write_text("[\n" + ",\n".join(lines) + "\n]\n")


def save_medians(trials: list[Trial]) -> None:
    """Write each trial's median steps, empty if censored, and the number of seeds that reached the target."""
    with TRIALS_PATH.with_suffix(".csv").open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["algorithm", "restart_probability", "stations", "median_steps", "converged_seeds", "seeds"])
        for trial in trials:
            steps = sort_steps(trial)
            median = statistics.median(steps)
            config = [trial["algorithm"], trial["restarts"], trial["stations"]]
            writer.writerow([*config, round(median) if median < math.inf else "", np.isfinite(steps).sum(), len(steps)])


def plot_trials(trials: list[Trial]) -> None:
    figure, panels = plt.subplots(1, len(RESTART_PROBABILITIES), figsize=(10, 4.4), sharey=True, layout="constrained")
    for panel, restarts in zip(panels, RESTART_PROBABILITIES, strict=True):
        for index, (algorithm, max_steps) in enumerate(MAX_STEPS.items()):
            config_trials, color, x_offset = select_trials(trials, algorithm, restarts), f"C{index}", 0.12 * (index - 1)
            for trial in config_trials:
                steps = np.array(sort_steps(trial))
                x = trial["stations"] + x_offset + 0.09 * (np.arange(len(steps)) - (len(steps) - 1) / 2)
                converged = np.isfinite(steps)
                panel.scatter(x[converged], steps[converged], s=12, color=color, alpha=0.6, linewidths=0)
                panel.scatter(
                    x[~converged], np.full_like(x[~converged], max_steps), s=22, marker="^", c="none", ec=color
                )
            medians = [statistics.median(sort_steps(trial)) for trial in config_trials]
            stations = [trial["stations"] + x_offset for trial in config_trials]
            panel.plot(stations, medians, color=color, label=f"{algorithm}: {LEGEND_LABELS[algorithm]}")
        title = f"{restarts:.0%} of episodes restart from a visited state" if restarts else "No restarts"
        panel.set(title=title, xlabel="stations, N", xticks=list(SEEDS), yscale="log")
        panel.grid(axis="y", alpha=0.3)
    panels[0].set_ylabel(f"environment steps to satisfaction {TARGET_SATISFACTION}")
    panels[0].yaxis.set_major_formatter(EngFormatter(sep=""))
    panels[0].scatter([], [], s=12, color="gray", label="one seed (lines are medians)")
    panels[0].scatter([], [], s=22, marker="^", c="none", ec="gray", label="censored: stopped here, short of it")
    panels[0].legend(loc="lower right", fontsize="small")
    figure.savefig(PLOT_PATH, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stages", nargs="+", choices=["tune", "measure", "report"])
    stages = parser.parse_args().stages
    if "tune" in stages:
        save_trials(tune_hyperparameters(), TUNING_PATH)
    if "measure" in stages:
        save_trials(measure_tuned_configs(), TRIALS_PATH)
    if "report" in stages:
        trials = json.loads(TRIALS_PATH.read_text())
        save_medians(trials)
        plot_trials(trials)


if __name__ == "__main__":
    main()
