"""Slotted ALOHA with a deadline: users share one channel, on which simultaneous packets collide."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxltl
from jaxltl_envs.rendering import draw_board

WAIT, TRANSMIT = 0, 1
USER_COUNTS = range(2, 1001)
"""The valid `num_users`. The upper limit bounds the joint observation, which is quadratic in it."""

TRANSMISSION_COST = 0.05


@dataclasses.dataclass(frozen=True)
class Aloha(jaxltl.ExplicitEnv):
    """The state flags the user whose packet was delivered in the last slot, shape [users].

    Only the monitors record earlier deliveries, so there are `num_users + 1` states.

    Attributes:
        num_users: Number of agents.
        success_probability: Probability that a packet is delivered if it is the only one in its slot.
        horizon: Number of slots.
    """

    num_users: int = 2
    success_probability: float = 0.9
    horizon: int = 4

    num_actions = 2

    def __post_init__(self) -> None:
        if self.num_users not in USER_COUNTS:
            raise jaxltl.UsageError(
                f"num_users is {self.num_users}; expected from {USER_COUNTS[0]} to {USER_COUNTS[-1]}"
            )
        if not 0 <= self.success_probability <= 1:
            raise jaxltl.UsageError(
                f"success_probability is {self.success_probability}; expected a probability from 0 to 1"
            )

    @property
    def agents(self) -> tuple[str, ...]:
        return tuple(f"user_{index}" for index in range(self.num_users))

    @property
    def atoms(self) -> tuple[str, ...]:
        return tuple(f"sent_{index}" for index in range(self.num_users))

    def starts(self) -> tuple[Array, Array]:
        """Return the single initial state, shape [1, users], and its probability."""
        return jnp.zeros((1, self.num_users), bool), jnp.ones(1)

    def outcome_probabilities(self, state: Array) -> Array:
        """Return P(outcome | action), shape [users, actions, outcomes]. Each outcome equals its action."""
        return jnp.broadcast_to(jnp.eye(2), (self.num_users, 2, 2))

    def nature_probabilities(self, state: Array) -> Array:
        """Return the probabilities that the channel drops (0) or delivers (1) a packet, shape [2]."""
        return jnp.array([1 - self.success_probability, self.success_probability], jnp.float32)

    def apply(self, state: Array, outcomes: Array) -> tuple[Array, jaxltl.Events]:
        """Resolve one slot. `outcomes` has the users' actions and then the channel's outcome, shape [users + 1]."""
        transmitting = outcomes[:-1] == TRANSMIT
        sent = transmitting & (transmitting.sum() == 1) & (outcomes[-1] == 1)
        return sent, jaxltl.Events(dict(zip(self.atoms, jnp.unstack(sent), strict=True)))

    def observe(self, state: Array) -> Array:
        """Return the state, rotated so that the observer's flag is first. Shape [users, users]."""
        indices = np.arange(self.num_users)
        return jnp.asarray(state, jnp.float32)[(indices[:, None] + indices) % self.num_users]

    def render(self, state: Array) -> np.ndarray:
        """Draw the users in rows, and the last slot's successful sender in the top row. Shape [height, width, 3]."""
        width = max(5, math.isqrt(self.num_users))
        positions = [divmod(width + index, width) for index in range(self.num_users)]
        terrain = np.full((positions[-1][0] + 1, width), "wall", object)
        terrain[tuple(np.transpose(positions))] = "floor"
        receiver = (0, width // 2)
        terrain[receiver] = "goal"
        labels = {receiver: "sent"}
        for sender in np.flatnonzero(state):
            positions[sender], labels = receiver, {}
        return draw_board(terrain, positions, labels)


def compute_delivery_reward(transition: jaxltl.Transition) -> Array:
    """Return 1 for a user's first delivery, less `TRANSMISSION_COST` for each transmission. Shape [users]."""
    is_first_delivery = transition.next_monitors != transition.monitors
    return is_first_delivery - TRANSMISSION_COST * (transition.actions == TRANSMIT)


_DEFAULT_PRESET = jaxltl.Preset(
    algorithm=None,
    game=jaxltl.GameOptions(observe_monitors=True),
    learners=(jaxltl.PPOSettings(steps=3_000_000),),
)


def _make_task(num_users: int) -> jaxltl.Task:
    env = Aloha(num_users, horizon=2 * num_users)
    return jaxltl.Task(
        name=f"aloha/{num_users}",
        env=env,
        goals={"user_{i}": jaxltl.Goal("F sent_{i}", 0.9)},
        handcrafted=compute_delivery_reward,
        presets={"default": _DEFAULT_PRESET},
    )


FAMILY = jaxltl.TaskFamily("aloha", _make_task, sizes=USER_COUNTS, listed_sizes=(8,))
