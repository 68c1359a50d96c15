"""Learn goals on two PettingZoo environments, and estimate their satisfaction on new episodes.

pip install mpe2 pygame-ce
python benchmarks/pettingzoo_tasks.py [spread] [tictactoe] [--seeds 1] [--set NAME=VALUE ...]
"""

import argparse
import time

import jax
import numpy as np

import jaxltl

SPREAD_HORIZON, LANDMARK_RADIUS = 40, 0.2


def make_spread():
    from mpe2 import simple_spread_v4

    return simple_spread_v4.parallel_env(N=2, max_cycles=SPREAD_HORIZON)


def label_spread(env, infos):
    world = env.unwrapped.world
    return {
        f"{agent.name}_at_{index}": np.linalg.norm(agent.state.p_pos - landmark.state.p_pos) < LANDMARK_RADIUS
        for agent in world.agents
        for index, landmark in enumerate(world.landmarks)
    }


def make_tictactoe():
    from pettingzoo.classic import tictactoe_v3
    from pettingzoo.utils import turn_based_aec_to_parallel

    return turn_based_aec_to_parallel(tictactoe_v3.env())


def label_tictactoe(infos, rewards):
    return {f"{agent}_loses": rewards.get(agent, 0) < 0 for agent in ("player_1", "player_2")}


SETTINGS = jaxltl.PPOSettings.for_pure_strategies(
    num_envs=64,
    num_steps=16,
    epochs=4,
    minibatches=4,
    gae_lambda=0.9,
    learning_rate_decay=0.2,
    normalise_advantages=True,
)
TASKS = {
    "spread": (
        jaxltl.PettingZooEnv(make_spread, label_spread, SPREAD_HORIZON),
        {"agent_0": "F agent_0_at_0", "agent_1": "F agent_1_at_1"},
        "ippo",
        {"steps": 250_000, "early_reward": True, "discount": 0.97},
    ),
    "tictactoe": (
        jaxltl.PettingZooEnv(make_tictactoe, label_tictactoe, horizon=9),
        {"player_1": "G !player_1_loses", "player_2": "G !player_2_loses"},
        "ippo",
        {"steps": 80_000},
    ),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="*", choices=list(TASKS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--episodes", type=int, default=1000)
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE")
    args = parser.parse_args()
    for name in args.tasks or TASKS:
        env, goals, algorithm, settings = TASKS[name]
        game = jaxltl.BoolRewardWrapper(env, goals)
        changes = {**settings, **dict(entry.split("=") for entry in args.set)}
        learner = jaxltl.learner(algorithm, game, SETTINGS, **changes)
        seeds, start_time = range(args.seed, args.seed + args.seeds), time.perf_counter()
        profiles, curves = jaxltl.train_seeds(learner, seeds)
        print(f"{name}: {algorithm}, {learner.settings.steps:,} steps, {time.perf_counter() - start_time:.0f} s")
        print("  in training:", curves.satisfaction.mean(axis=(0, 2))[:: -(-curves.steps.shape[1] // 10)].round(2))
        rows = {f"seed {seed}": profile for seed, profile in zip(seeds, profiles, strict=True)}
        # Zero weights give equal logits.
        rows["uniform play"] = jax.tree.map(np.zeros_like, profiles[0])
        for index, (row_name, profile) in enumerate(rows.items()):
            result = jaxltl.satisfaction(game, profile, jax.random.key(index), episodes=args.episodes)
            intervals = zip(game.agents, result.estimate, result.low, result.high, strict=True)
            print(f"  {row_name}:", *(f"{a} {p:.3f} [{low:.3f}, {high:.3f}]" for a, p, low, high in intervals))
        env.close()


if __name__ == "__main__":
    main()
