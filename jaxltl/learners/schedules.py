"""Schedules over training progress, and epsilon-greedy exploration."""

from typing import Literal

import jax.numpy as jnp
from jax import Array

from jaxltl.learners.base import Settings
from jaxltl.utils.settings import rate

Decay = Literal["geometric", "linear"]


def get_decay_factor(final_fraction: float, progress: Array, decay: Decay = "linear") -> Array:
    """Interpolate from 1 at `progress=0` to `final_fraction` at `progress=1`.

    optax's schedules require static parameters, whereas these are traced when they are swept.
    """
    return final_fraction**progress if decay == "geometric" else _interpolate(1.0, final_fraction, progress)


def _interpolate(start: float, end: float, progress: Array) -> Array:
    return start + progress * (end - start)


def mix_with_uniform(probabilities: Array, action_mask: Array, epsilon: Array | float) -> Array:
    """Return the epsilon-greedy mixture of `probabilities` and the uniform distribution over the legal actions."""
    return probabilities + epsilon * (action_mask / action_mask.sum() - probabilities)


class EpsilonSettings(Settings):
    """The settings of epsilon-greedy exploration.

    Attributes:
        epsilon_start, epsilon_end: The initial and the final probability of a uniformly random action.
        epsilon_fraction: The fraction of training over which that probability falls linearly.
    """

    epsilon_start: float = rate(1.0, high=1)
    epsilon_end: float = rate(0.01, high=1)
    epsilon_fraction: float = rate(0.3, high=1)

    def schedules(self) -> list[str]:
        return ["epsilon_fraction"] if self.epsilon_fraction and self.epsilon_start != self.epsilon_end else []

    def get_epsilon(self, progress: Array) -> Array:
        """Return epsilon after the fraction `progress` of training."""
        fraction = jnp.where(progress < self.epsilon_fraction, progress / self.epsilon_fraction, 1.0)
        return _interpolate(self.epsilon_start, self.epsilon_end, fraction)
