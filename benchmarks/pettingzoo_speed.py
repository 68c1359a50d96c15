"""Compare IPPO's speed on the reference implementation's own Pursuit environment: there, and through `PettingZooEnv`.

    python benchmarks/pettingzoo_speed.py CHECKOUT [--python INTERPRETER]

Both train one seed of `classic_2` with the settings of the checkout's configs/classic_2.json, one after the other.
The reference runs under its own interpreter, which also runs this file. This environment needs pygame-ce.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

TASK, HORIZON = "classic_2", 100
ENV_OPTIONS = {"num_agents": 2, "max_steps": HORIZON}
SETTING_NAMES = {
    "num_envs": "num_envs",
    "num_steps": "num_steps",
    "num_minibatches": "minibatches",
    "update_epochs": "epochs",
    "lr": "learning_rate",
    "max_grad_norm": "max_grad_norm",
    "activation": "activation",
    "gamma": "discount",
    "gae_lambda": "gae_lambda",
    "clip_eps": "clip",
    "vf_coef": "value_weight",
    "ent_coef": "entropy_weight",
}
WARM_UP_UPDATES = 2


def read_config(checkout):
    return json.loads((checkout / "configs" / f"{TASK}.json").read_text())["config"]


def measure_reference(checkout, seconds):
    """Return the seconds until the end of the warm-up, and after it the steps a second and a CPU second."""
    start_time = time.perf_counter()
    from src.environments.gridworlds.pursuit import PursuitEvasion
    from src.environments.gridworlds.pursuit.wrappers.constraints import PEClassicConstraint
    from src.rl.ippo import make_train

    config = {name.upper(): value for name, value in read_config(checkout)["ippo"].items()}
    batch_size, update_times = config["NUM_ENVS"] * config["NUM_STEPS"], []
    config["TOTAL_TIMESTEPS"] = read_config(checkout)["num_env_steps"] // batch_size * batch_size
    train = make_train(config, lambda seed: PEClassicConstraint(PursuitEvasion(**ENV_OPTIONS, seed=seed), HORIZON))

    def record_update(*_):
        update_times.append((time.perf_counter(), time.process_time()))
        if len(update_times) > WARM_UP_UPDATES and update_times[-1][0] - update_times[WARM_UP_UPDATES - 1][0] > seconds:
            raise TimeoutError

    with contextlib.suppress(TimeoutError):
        train(0, on_update=record_update)
    (warm_time, warm_cpu_time), (end_time, end_cpu_time) = update_times[WARM_UP_UPDATES - 1], update_times[-1]
    step_count = (len(update_times) - WARM_UP_UPDATES) * batch_size
    return warm_time - start_time, step_count / (end_time - warm_time), step_count / (end_cpu_time - warm_cpu_time)


def get_total_cpu_seconds():
    """Return the CPU time of this process and its workers."""
    import psutil

    return sum(sum(process.cpu_times()[:2]) for process in (psutil.Process(), *psutil.Process().children()))


def make_pursuit():
    """Return the reference's environment with its labelling method, but without its monitors."""
    from src.environments.gridworlds.pursuit import PursuitEvasion
    from src.environments.gridworlds.pursuit.wrappers.mix_in import PELabelMixin

    class LabelledPursuit(PELabelMixin, PursuitEvasion):
        @property
        def env(self):
            return self

    return LabelledPursuit(**ENV_OPTIONS)


def measure_jaxltl(checkout, seconds, workers):
    """Return the results of `measure_reference` for jaxltl, and the last satisfaction rates of its training."""
    start_time = time.perf_counter()
    import jaxltl
    from jaxltl.training.trainer import JobBatch, Trainer, TrainingJob

    task, config = jaxltl.task(f"pursuit/{TASK}"), read_config(checkout)["ippo"]
    settings = {name: config[reference_name] for reference_name, name in SETTING_NAMES.items()}
    settings["steps"] = read_config(checkout)["num_env_steps"]
    env = jaxltl.PettingZooEnv(make_pursuit, None, HORIZON, workers=workers)
    game = task.game("reference", env=env, handcrafted=None)
    learner = jaxltl.learner("ippo", game, task.preset("reference").settings("ippo"), **settings)
    batch = JobBatch(Trainer(learner, 1), [TrainingJob(learner, 0)], [None])
    batch.train_chunk()
    warm_time, warm_cpu_time = time.perf_counter(), get_total_cpu_seconds()
    warm_remaining_updates = int(batch.remaining_updates[0])
    while batch.remaining_updates.any() and time.perf_counter() - warm_time < seconds:
        batch.train_chunk()
    step_count = (warm_remaining_updates - int(batch.remaining_updates[0])) * learner.settings.steps_per_update
    rate = step_count / (time.perf_counter() - warm_time)
    cpu_rate = step_count / (get_total_cpu_seconds() - warm_cpu_time)
    return warm_time - start_time, rate, cpu_rate, batch.get_curves()[0].satisfaction[-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--python", type=Path, help="the reference's interpreter (CHECKOUT/.venv/bin/python)")
    parser.add_argument("--seconds", type=float, default=30, help="how long each trains after its warm-up (30)")
    parser.add_argument("--workers", type=int)
    parser.add_argument("--as-reference", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    checkout = args.checkout.resolve()
    sys.path.insert(0, str(checkout))
    if args.as_reference:
        print(json.dumps(measure_reference(checkout, args.seconds)))
        return
    interpreter = args.python or checkout / ".venv" / "bin" / "python"
    if not interpreter.exists():
        parser.error(f"{interpreter} does not exist; run `uv sync --locked` in the checkout, or give --python")
    command = [interpreter, "-B", __file__, checkout, "--as-reference", f"--seconds={args.seconds}"]
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    output = subprocess.run(command, env=variables, stdout=subprocess.PIPE, text=True, check=True).stdout
    results = {"reference": json.loads(output.splitlines()[-1])}
    *results["jaxltl"], satisfaction = measure_jaxltl(checkout, args.seconds, args.workers)

    total_steps = read_config(checkout)["num_env_steps"]
    totals = {name: start_seconds + total_steps / rate for name, (start_seconds, rate, _) in results.items()}
    for name, (start_seconds, rate, cpu_rate) in results.items():
        print(
            f"{name:<10}{rate:>9,.0f} steps/s ({cpu_rate:,.0f} for each CPU second) after {start_seconds:.1f} s of "
            f"start-up and compilation; {total_steps:,} steps would take {totals[name]:,.0f} s"
        )
    print(f"speed-up: {results['jaxltl'][1] / results['reference'][1]:.1f} in steps/s, ", end="")
    print(f"{totals['reference'] / totals['jaxltl']:.1f} for {total_steps:,} steps with start-up")
    print(f"jaxltl's satisfaction at the end of that training: {satisfaction.round(2)}")


if __name__ == "__main__":
    main()
