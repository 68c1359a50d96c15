"""A game with closed-form values for any number of players, for the tests of sweeps."""

import dataclasses

import jax.numpy as jnp

import jaxltl


@dataclasses.dataclass(frozen=True)
class Lottery(jaxltl.ExplicitEnv):
    """On each step, a player that takes action 1 wins with `win_probability`. The other fields are only parsed."""

    num_players: int = 2
    win_probability: float = 0.5
    horizon: int = 2
    caption: str = ""
    size: str = "small"
    cells: tuple[tuple[int, ...], ...] = ()

    num_actions = 2

    def __post_init__(self):
        if self.size not in ("small", "large"):
            raise ValueError(self.size)

    @property
    def agents(self):
        return tuple(f"player_{index}" for index in range(self.num_players))

    @property
    def atoms(self):
        return tuple(f"won_{index}" for index in range(self.num_players))

    def starts(self):
        return jnp.zeros(1, jnp.int32), jnp.ones(1)

    def outcome_probabilities(self, state):
        probabilities = jnp.array([[1, 0], [1 - self.win_probability, self.win_probability]], jnp.float32)
        return jnp.broadcast_to(probabilities, (self.num_players, 2, 2))

    def apply(self, state, outcomes):
        return state, jaxltl.Events(dict(zip(self.atoms, jnp.unstack(outcomes == 1), strict=True)))

    def observe(self, state):
        return jnp.zeros((self.num_players, 1))


TASK = jaxltl.Task("lottery", Lottery(), {"player_{i}": "P[F won_{i}] >= 0.4"})
