"""The share of the trained-on steps that are synthetic, in `iql_cer` on `classic_2` under the `reference` preset.

Usage: python benchmarks/replay_share.py [replay_sampling]
"""

import sys

import jax
import jax.numpy as jnp

import jaxltl

UPDATE_COUNT, SEQUENCE_COUNT = 100, 20_000
"""The updates fill the buffer under either sampling."""


def main(replay_sampling: str = "sequences") -> None:
    learner = jaxltl.task("classic_2").learner("iql_cer", "reference", replay_sampling=replay_sampling)
    settings = learner.settings

    @jax.jit
    def measure_share(key: jax.Array) -> jax.Array:
        replay = learner.run_updates(learner.init(key), UPDATE_COUNT, UPDATE_COUNT)[0].model.replay
        # Each reward is replaced by a flag, which the sampler then returns.
        is_synthetic = jnp.ones_like(replay.lanes.rewards).at[..., 0].set(0)
        replay = replay.replace(lanes=replay.lanes.replace(rewards=is_synthetic))
        batch = replay.sample(key, SEQUENCE_COUNT, settings.sequence_length, settings.burn_in).agents
        return batch.rewards.mean(axis=(1, 2), where=batch.mask)

    for agent, share in zip(learner.game.agents, measure_share(jax.random.key(0)).tolist(), strict=True):
        print(f"{agent}: {share:.1%} synthetic")


if __name__ == "__main__":
    main(*sys.argv[1:])
