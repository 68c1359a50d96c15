"""Stag Hunt: two players choose hare or stag for twenty rounds."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxltl
from jaxltl_envs import published
from jaxltl_envs.overrides import match_algorithms
from jaxltl_envs.rendering import draw_board

HARE, STAG, NOT_PLAYED = 0, 1, -1


@dataclasses.dataclass(frozen=True)
class StagHunt:
    """The state is the last joint action. Hare pays 3. Stag pays 4 if both players choose it, and 0 otherwise.

    Attributes:
        horizon: Number of rounds.
    """

    horizon: int = 20

    agents = ("player_0", "player_1")
    num_actions = 2
    deterministic = True
    atoms = (
        "both_stag",
        "both_hare",
        "mirrored",
        "unmirrored",
        "player_0_hare",
        "player_0_stag",
        "player_1_hare",
        "player_1_stag",
    )

    def reset(self, key: Array) -> Array:
        """Return `NOT_PLAYED` for both players."""
        return jnp.full(2, NOT_PLAYED, jnp.int32)

    def step(self, key: Array, state: Array, actions: Array) -> tuple[Array, jaxltl.Events]:
        """Play one round with `actions`, shape [agents]."""
        chose_stag = actions == STAG
        atoms = {"both_stag": chose_stag.all(), "both_hare": ~chose_stag.any()}
        atoms |= {"mirrored": chose_stag[0] == chose_stag[1], "unmirrored": chose_stag[0] != chose_stag[1]}
        for index, agent in enumerate(self.agents):
            atoms |= {f"{agent}_hare": ~chose_stag[index], f"{agent}_stag": chose_stag[index]}
        return actions.astype(jnp.int32), jaxltl.Events(
            atoms, rewards=jnp.where(chose_stag, 4.0 * chose_stag.all(), 3.0)
        )

    def observe(self, state: Array) -> Array:
        """Return both last actions, one-hot, and whether they differed. Shape [agents, 5], equal for both players."""
        return jnp.tile(jnp.append(jax.nn.one_hot(state, 2), state[0] != state[1]), (2, 1))

    def render(self, state: Array) -> np.ndarray:
        """Draw the last joint action as a `uint8` image, shape [height, width, 3]."""
        terrain = np.array([["floor", "floor", "goal"]] * 3)
        columns = {HARE: 0, NOT_PLAYED: 1, STAG: 2}
        positions = [(1 + index, columns[int(action)]) for index, action in enumerate(state)]
        return draw_board(terrain, positions, {(0, 0): "hare", (0, 2): "stag"})


TASKS = (
    jaxltl.Task(
        name="stag_hunt",
        env=StagHunt(),
        goals=dict.fromkeys(StagHunt.agents, jaxltl.Goal("F (both_stag & X (both_stag & G !unmirrored))", 0.9)),
        handcrafted="native",
        presets={
            "default": jaxltl.Preset(
                learners=(
                    jaxltl.PPOSettings.for_pure_strategies(
                        steps=1_000_000, entropy_decay=0.005, learning_rate_decay=0.2
                    ),
                    jaxltl.QSettings(steps=300_000),
                    jaxltl.NashQSettings(steps=100_000, capacity=128),
                ),
                overrides={
                    name: {"learning_rate": 1e-3, "entropy_weight": 0.005} for name in match_algorithms("*pr2_ippo*")
                },
            ),
            "reference": published.make_reference_preset(
                learners=(
                    published.PPO.replace(steps=500_000, num_envs=8, num_steps=32),
                    published.IQL.replace(steps=500_000, num_envs=8, num_steps=32, batch_size=32, sequence_length=32),
                    jaxltl.NashQSettings(
                        steps=500_000,
                        num_envs=8,
                        num_steps=32,
                        discount=0.99,
                        restart_probability=0.0,
                        epsilon_start=1.0,
                        epsilon_end=0.05,
                        epsilon_fraction=0.5,
                        capacity=128,
                        selection="payoff_dominant",
                        min_alpha=0.001,
                        relabel_clock=False,
                        unsolved_strategy="first",
                    ),
                ),
                search_rounds=4,
                steps_per_round=512,
                search_episodes=50,
            ),
        },
    ),
)
