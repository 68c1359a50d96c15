"""What each platform-specific optimisation gains: one workload with it on and off, in alternating runs.

    python benchmarks/optimizations.py [NAME ...]

An optimisation is off when the functions that implement it take the other platform's branch, or when its compiler
option is omitted. The gain is the time without it over the time with it.
"""

import argparse
import contextlib
import functools
import sys
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import jax
from stopwatch import time_call, use_all_cores
from throughput import make_matched_learner

import jaxltl
from jaxltl.backend import control_flow, kernels, mapping, packing, platform, sharding
from jaxltl.training.trainer import Trainer, TrainingHooks, TrainingJob

NUM_REPEATS = 5


class Optimization(NamedTuple):
    """`disable` returns a context in which it is off. `prepare_workload` returns a function to time."""

    disable: Callable
    prepare_workload: Callable


def invert_platform(module, *function_names):
    """Make the functions of `module` whose qualified names start with `function_names` see the other platform."""

    def is_cpu_backend():
        return platform.is_cpu_backend() != sys._getframe(1).f_code.co_qualname.startswith(function_names)

    return lambda: mock.patch.object(module, "is_cpu_backend", is_cpu_backend)


def omit_compiler_option(name):
    def jit(*args, compiler_options=None, original_jit=jax.jit, **options):
        remaining_options = {key: value for key, value in (compiler_options or {}).items() if key != name}
        return original_jit(*args, compiler_options=remaining_options, **options)

    return lambda: mock.patch("jax.jit", jit)


def prepare_training(make_learner, num_seeds):
    learner = make_learner()
    trainer, jobs = Trainer(learner, num_seeds), [TrainingJob(learner, seed) for seed in range(num_seeds)]
    return lambda: list(trainer.train_jobs(jobs, TrainingHooks()))


def use_preset(task, steps, num_seeds=2, algorithm="ippo"):
    return lambda: prepare_training(lambda: jaxltl.task(task).learner(algorithm, steps=steps), num_seeds)


def use_published_settings(task, shape, steps, num_seeds=2):
    return lambda: prepare_training(lambda: make_matched_learner(task, "ippo", *shape, steps, True), num_seeds)


def prepare_vmap():
    # A learner's own `train` is wrapped when its module is imported.
    learner = make_matched_learner("classic_2", "ippo", 4, 64, 8_000, False)
    keys = jax.random.split(jax.random.key(0), 4)
    states = jax.jit(lambda keys: jax.lax.map(learner.init, keys))(keys)
    run_updates = mapping.with_sequential_vmap_on_cpu(lambda state: learner.run_updates(state, 32, 32))
    return functools.partial(jax.jit(jax.vmap(run_updates)), states)


def prepare_evaluation():
    learner = jaxltl.task("territory").learner("ippo")
    profile = learner.profile(jax.jit(learner.init)(key := jax.random.key(0)))
    num_envs = control_flow.get_max_evaluation_envs()

    def evaluate():
        with mock.patch("jaxltl.verify.episodes.get_max_evaluation_envs", return_value=num_envs):
            return jaxltl.satisfaction(learner.game, profile, key, episodes=1000).estimate

    return evaluate


PURSUIT = use_preset("classic_2", 400_000)
OPTIMIZATIONS = {
    "optimization_level": Optimization(omit_compiler_option("xla_backend_optimization_level"), PURSUIT),
    "vector_width": Optimization(omit_compiler_option("xla_cpu_prefer_vector_width"), PURSUIT),
    "single_threaded_kernels": Optimization(omit_compiler_option("xla_disable_hlo_passes"), PURSUIT),
    "agent_sharding": Optimization(invert_platform(sharding, "RunSharding"), use_preset("classic_2", 400_000, 1)),
    "agent_mapping": Optimization(invert_platform(mapping, "map_agents", "update_agents"), PURSUIT),
    "variant_mapping": Optimization(
        invert_platform(mapping, "map_leading_axis"), use_preset("relay/8", 50_000, algorithm="ippo_cer_is")
    ),
    "member_mapping": Optimization(
        invert_platform(mapping, "should_loop_over_members"), use_published_settings("mpe", (16, 128), 60_000, 1)
    ),
    "seed_mapping": Optimization(invert_platform(mapping, "with_sequential_vmap_on_cpu"), prepare_vmap),
    "sparse_first_layer": Optimization(invert_platform(kernels, "multiply_sparse"), use_preset("coins", 120_000)),
    "transposed_head": Optimization(invert_platform(kernels, "multiply_dense"), PURSUIT),
    "fused_products": Optimization(
        invert_platform(kernels, "fuse_small_products"), use_published_settings("mpe", (4, 64), 40_000)
    ),
    "resets": Optimization(
        invert_platform(control_flow, "hoist_from_scan", "replace_where"),
        use_published_settings("coins", (4, 64), 25_000),
    ),
    "rollout_unrolling": Optimization(invert_platform(control_flow, "scan_steps"), PURSUIT),
    "advantage_scan": Optimization(invert_platform(control_flow, "solve_backward_recurrence"), PURSUIT),
    "parameter_packing": Optimization(invert_platform(packing, "ParameterPacking"), PURSUIT),
    "evaluation_batch": Optimization(invert_platform(control_flow, "get_max_evaluation_envs"), prepare_evaluation),
}


@functools.cache
def compile_workload(prepare_workload, disable=contextlib.nullcontext):
    """Return the workload and the seconds until its first run has ended."""
    jax.clear_caches()
    sharding._build_sharded_program.cache_clear()
    with disable():
        prepare_seconds, workload = time_call(prepare_workload)
        return workload, prepare_seconds + time_call(workload).seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", choices=OPTIMIZATIONS, metavar="NAME")
    names = parser.parse_args().names or OPTIMIZATIONS
    use_all_cores()
    print("| Optimisation | On, s | Off, s | Gain | Gain with compilation |\n|---|---|---|---|---|")
    for name in names:
        disable, prepare_workload = OPTIMIZATIONS[name]
        run_on, cold_on = compile_workload(prepare_workload)
        run_off, cold_off = compile_workload(prepare_workload, disable)
        rounds = [(time_call(run_on).seconds, time_call(run_off).seconds) for _ in range(NUM_REPEATS)]
        on, off = map(min, zip(*rounds, strict=True))
        print(f"| `{name}` | {on:.2f} | {off:.2f} | {off / on:.2f} | {cold_off / cold_on:.2f} |", flush=True)


if __name__ == "__main__":
    main()
