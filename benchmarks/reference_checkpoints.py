"""Train IPPO and IQL briefly in a checkout of the reference implementation, import them, and compare the scores.

    python benchmarks/reference_checkpoints.py CHECKOUT --python CHECKOUT/.venv/bin/python --exports DIR

Checkpoints that are already in `--exports` are reused. It exits with 1 if a score lies outside the reported interval.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp

import jaxltl
from jaxltl.catalog.reference_keys import PUBLISHED_TASKS

# Wide batches and high learning rates, so that the policies move far from their initialization in few steps.
OVERRIDES = {
    "calculate_conv": False,
    "satisfaction_eval_episodes": 500,
    "num_runs": 1,
    "num_env_steps": 24576,
    "ippo": {"num_envs": 96, "num_steps": 32, "lr": 0.003},
    "iql": {
        "num_envs": 32,
        "num_steps": 32,
        "lr": 0.003,
        "num_epochs": 16,
        "target_update_interval": 1,
        "buffer_size": 8192,
    },
}

# Only Nash-Q calls pygambit, which may need a compiler to install.
TRAINING_PROGRAM = """
import sys, types
sys.modules["pygambit"] = types.ModuleType("pygambit")
from src.reproduce import main
main(sys.argv[1:])
"""


def train_reference(args: argparse.Namespace, algorithm: str, scratch_directory: Path) -> None:
    (overrides_path := scratch_directory / "overrides.json").write_text(json.dumps(OVERRIDES))
    options = ["--algorithms", algorithm, "--overrides", overrides_path, "--output", args.exports]
    subprocess.run(
        [args.python, "-c", TRAINING_PROGRAM, args.task, *options],
        env=os.environ | {"PYTHONPATH": args.checkout},
        stdout=sys.stderr,
        check=True,
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout")
    parser.add_argument("--python", default=sys.executable, help="an interpreter with the checkout's dependencies")
    parser.add_argument("--exports", type=Path, required=True, help="the reference implementation's --output")
    parser.add_argument("--task", default="classic_2")
    parser.add_argument("--algorithms", nargs="+", default=["ippo", "iql"])
    args = parser.parse_args()
    failure_count = 0
    print("| Algorithm | Agent | There | Its 95% interval | Here | Uniform play |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch_name:
        for algorithm in args.algorithms:
            directory = args.exports / PUBLISHED_TASKS[jaxltl.task(args.task).name].export_path / algorithm
            if not (report_path := directory / "satisfaction_report.json").exists():
                train_reference(args, algorithm, Path(scratch_name))
            checks = {"episodes": 10_000, "satisfaction_method": "sampled", "nash_method": "none", "diagnose_below": 0}
            run = jaxltl.import_checkpoints(directory, trust=True, out=Path(scratch_name, algorithm), **checks)
            # The control shows whether the comparison could tell the checkpoint from an untrained policy.
            uniform = jaxltl.Profile.from_logits(lambda obs, size=run.game.num_actions: jnp.zeros((len(obs), size)))
            control = jaxltl.satisfaction(run.game, uniform, jax.random.key(0), method="sampled").estimate
            for record, reported in zip(run.records, json.loads(report_path.read_text())["runs"], strict=True):
                for (agent, here), uniform_estimate in zip(record.satisfaction.items(), control, strict=True):
                    there = reported["per_agent"][agent]
                    low, high = there["ci"]
                    failure_count += not low <= here.estimate <= high
                    print(
                        f"| {algorithm} | {agent} | {there['p_hat']:.3f} | {low:.3f} to {high:.3f} | "
                        f"{here.estimate:.3f} | {uniform_estimate:.3f} |",
                        flush=True,
                    )
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main())
