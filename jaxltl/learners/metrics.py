"""Learning curves: rolling means of whether each goal held at the end of an episode, and the losses."""

from typing import Self

import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxltl.game.rollout import Window
from jaxltl.learners.array_ops import compute_masked_mean

ROLLING_EPISODES = 200


class Loss(struct.PyTreeNode):
    """A loss with its diagnostics. `Learner.learn` may return one in place of the array of losses.

    Attributes:
        total: The loss. In the result of `learn`, its shape is [learning agents].
        diagnostics: Named values to record in the curves, each a scalar or of the shape of `total`.
    """

    total: Array
    diagnostics: dict[str, Array] = struct.field(default_factory=dict)


def to_loss(loss: Loss | Array) -> Loss:
    """Wrap an array as a `Loss` without diagnostics."""
    return loss if isinstance(loss, Loss) else Loss(loss)


class Metrics(struct.PyTreeNode):
    """The state of training after an update. Learning curves are these with a leading axis of updates.

    In stored curves, `episode_length` and `diagnostics` are NaN for the updates that did not record them.

    Attributes:
        steps: Joint environment steps so far.
        episodes: Episodes finished so far, not counting restarted ones.
        satisfaction: The fraction of the latest `ROLLING_EPISODES` episodes that met each goal, shape [agents].
            It is 0 before the first.
        loss: Shape [agents].
        episode_length: The mean length of the episodes that this update added to `episodes`, or 0 if it added none.
        diagnostics: The family's named values, such as PPO's `entropy`, each of shape [agents].
    """

    steps: Array
    episodes: Array
    satisfaction: Array
    loss: Array
    episode_length: Array
    diagnostics: dict[str, Array]


def compute_mean_episode_length(window: Window) -> Array:
    """Return the mean length of the episodes that end in `window`, apart from restarted ones, or 0 if none does."""
    return compute_masked_mean(window.views.clock + 1, window.results.done & window.true_start)


class RecentEpisodes(struct.PyTreeNode):
    """A ring buffer of the latest satisfaction flags, `bits` [episodes, agents], and the `count` of all episodes."""

    bits: Array
    count: Array

    @classmethod
    def empty(cls, num_agents: int) -> Self:
        return cls(jnp.zeros((ROLLING_EPISODES, num_agents), bool), jnp.zeros((), jnp.int32))

    def add(self, window: Window) -> Self:
        """Record the episodes that end in `window`, apart from restarted ones."""
        has_ended = (window.results.done & window.true_start).ravel()
        episode_indices = self.count + jnp.cumsum(has_ended, dtype=jnp.int32)
        is_recent = has_ended & (episode_indices > episode_indices[-1] - ROLLING_EPISODES)
        rows = jnp.where(is_recent, episode_indices % ROLLING_EPISODES, ROLLING_EPISODES)
        bits = self.bits.at[rows].set(window.results.satisfied.reshape(len(rows), -1), mode="drop")
        return self.replace(bits=bits, count=episode_indices[-1])

    def mean(self) -> Array:
        """Return each agent's satisfaction rate, shape [agents]."""
        return self.bits.sum(axis=0) / jnp.clip(self.count, 1, ROLLING_EPISODES)
