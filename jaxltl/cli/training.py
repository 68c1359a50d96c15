"""The training options, multi-process start-up and dry run that `run` and `suite` have in common."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, TextIO

from jaxltl.cli import options
from jaxltl.errors import UsageError

if TYPE_CHECKING:
    from jaxltl.experiments.checkpoints import Resources
    from jaxltl.experiments.plan import Plan


def add_arguments(parser: argparse.ArgumentParser, default_algorithms: str) -> None:
    """Add the training options. `default_algorithms` describes the default of `--algorithm` in its help."""
    options.add_repeatable_option(
        parser, "--algorithm", "NAME", f"an algorithm name or module:attribute ({default_algorithms})"
    )
    parser.add_argument("--preset", help="default, reference or smoke")
    parser.add_argument("--seeds", type=int, metavar="N", help="the number of seeds (the preset's)")
    parser.add_argument("--seed", type=int, metavar="FIRST", help="the first seed (0)")
    parser.add_argument("--steps", metavar="N", help="joint environment steps for each seed, such as 2e6")
    options.add_settings_arguments(parser)
    parser.add_argument("--overrides", metavar="FILE", help="JSON overrides in the reference implementation's format")
    parser.add_argument("--resume", action="store_true", help="resume from the checkpoints in --out, if any")
    parser.add_argument("--dry-run", action="store_true", help="print the plan and its memory use, and write nothing")
    parser.add_argument("--checkpoint-seconds", default=60, metavar="S", help="the checkpoint interval (%(default)s)")
    parser.add_argument("--memory", metavar="GB", help="the memory limit of training (half of the machine's)")
    parser.add_argument("--tensorboard", action="store_true", help="log the metrics to DIR/tensorboard")
    parser.add_argument("--wandb", metavar="PROJECT", help="log the metrics to this Weights & Biases project")
    parser.add_argument(
        "--nash-conv-points", default=0, metavar="N", help="record the exact NashConv after N intervals of training"
    )
    distributed_options = parser.add_argument_group("several hosts, each running the same command into a shared --out")
    distributed_options.add_argument(
        "--distributed", action="store_true", help="find the other processes through Slurm or Open MPI"
    )
    distributed_options.add_argument("--coordinator", metavar="HOST:PORT", help="the address of process 0")
    distributed_options.add_argument("--processes", type=int, metavar="N", help="the number of processes")
    distributed_options.add_argument("--process", type=int, metavar="I", help="the index of this process")


def initialize_distributed(args: argparse.Namespace) -> None:
    """Call `jax.distributed.initialize` if the options request it. This must precede any use of a JAX backend."""
    import jax

    cluster_arguments = (args.coordinator, args.processes, args.process)
    if cluster_arguments == (None, None, None) and not args.distributed:
        return
    # This service would catch SIGTERM and only set a flag, so the process would keep running.
    jax.config.update("jax_enable_preemption_service", False)
    device_ids = _get_local_device_ids()
    if cluster_arguments != (None, None, None):
        if (
            None in cluster_arguments
            or not 0 <= args.process < args.processes
            or not args.coordinator.rpartition(":")[2].isdigit()
        ):
            raise UsageError(
                f"got coordinator={args.coordinator}, processes={args.processes} and process={args.process}; "
                "give all of --coordinator HOST:PORT, --processes N and --process I, with 0 <= I < N"
            )
        jax.distributed.initialize(
            *cluster_arguments, local_device_ids=device_ids, coordinator_bind_address=args.coordinator
        )
    else:
        try:
            jax.distributed.initialize(local_device_ids=device_ids)
        except ValueError:
            raise UsageError("--distributed found no cluster; use srun, or give --coordinator instead") from None


def _get_local_device_ids() -> list[int] | None:
    """Return all visible GPUs if the launcher bound them to this process, or `None` to let JAX choose.

    JAX chooses the GPU whose index is the process's rank on its node. Bound GPUs are renumbered from 0 in each
    process, so that index does not exist in most of them.
    """
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES") or os.environ.get("ROCR_VISIBLE_DEVICES")
    if not visible_devices or "JAX_LOCAL_DEVICE_IDS" in os.environ:
        return None
    device_count = len(visible_devices.split(","))
    # The value of SLURM_GPUS_PER_TASK is COUNT or TYPE:COUNT.
    is_bound = str(device_count) in ("1", os.environ.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2])
    return list(range(device_count)) if is_bound else None


def parse_resources(args: argparse.Namespace) -> Resources:
    """Return the validated options that do not affect results, with the requested loggers."""
    from jaxltl.experiments.checkpoints import Resources
    from jaxltl.training.callbacks import Callback
    from jaxltl.training.loggers import TensorBoardLogger, WandbLogger
    from jaxltl.utils.settings import validate_settings

    loggers: list[Callback] = [TensorBoardLogger()] if args.tensorboard else []
    if args.wandb is not None:
        loggers.append(WandbLogger(args.wandb))
    return validate_settings(Resources(args.checkpoint_seconds, args.memory, args.nash_conv_points, loggers))


def print_notes(plans: Sequence[Plan], file: TextIO | None = None) -> None:
    """Print each distinct note of `plans` once, by default on stderr."""
    for note in dict.fromkeys(note for plan in plans for note in plan.notes):
        print(note, file=file or sys.stderr, flush=True)


def print_dry_run(plans: Sequence[Plan], resources: Resources) -> int:
    """Print each plan and its memory use, and return the exit status."""
    from jaxltl.experiments.dry_run import describe_memory_use, describe_plan

    for plan in plans:
        print(*describe_plan(plan), sep="\n", end="\n\n", flush=True)
    print_notes(plans, sys.stdout)
    for plan in plans:
        for line in describe_memory_use(plan, resources):
            print(line, flush=True)
    return 0
