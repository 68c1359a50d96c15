"""The published replay: each agent draws whole sequences uniformly from its latest steps, variants included.

An agent inserts each window environment by environment: the factual trajectory, and then each distinct variant. It
keeps the last `capacity` steps of that order. The storage is that of `ReplayBuffer`, and evicted steps are never drawn.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxltl.game.policy import View
from jaxltl.learners.q_learning.replay import NO_STREAM, ObserveAgents, ReplayBuffer, Sequences, StepSequences
from jaxltl.utils.tree import tree_index


class SeparateSequences(Sequences):
    """Sequences that each agent drew for itself, so `views`, `actions` and `done` have a leading axis of agents."""

    def get_agent_steps(self, observe: ObserveAgents) -> StepSequences:
        def observe_own_views(position: Array, views: View) -> tuple:
            return tree_index(observe(views), position)

        observations, action_masks = jax.vmap(observe_own_views)(jnp.arange(len(self.done)), self.views)
        return StepSequences(observations, action_masks, self.actions, self.done)


class _Streams(NamedTuple):
    """The part of each stream that one agent keeps. Fields have shape [windows, environments, variants].

    An environment's factual stream is listed under the newest window.

    Attributes:
        oldest: The position of its oldest step.
        first_start: The first position at which a sequence can start.
        start_count: The number of consecutive positions at which one can.
    """

    oldest: Array
    first_start: Array
    start_count: Array


class UniformSequenceBuffer(ReplayBuffer):
    """Draws uniformly from all whole sequences.

    A factual stream offers a sequence at nearly every step, and a variant only those that fit in its one window.

    Attributes:
        capacity: The number of steps that each agent keeps.
    """

    capacity: int = struct.field(pytree_node=False, default=0)

    def sample(self, key: Array, batch_size: int, length: int, burn_in: int) -> Sequences:
        """Draw `batch_size` sequences for each agent. They are masked if the agent has no whole sequence."""
        num_agents, num_variants = len(self.lanes.streams), self.lanes.streams.shape[-1]
        sample_agent = functools.partial(self._sample_agent, length=length, burn_in=burn_in)
        if num_variants == 1:
            # All agents keep the same steps, so they share one draw and its observations.
            return sample_agent(jnp.arange(num_agents), jax.random.bits(key, (batch_size,), jnp.uint32))
        bits = jax.random.bits(key, (num_agents, batch_size), jnp.uint32)
        batch = jax.vmap(sample_agent)(jnp.arange(num_agents)[:, None], bits)
        return SeparateSequences(batch.views, batch.actions, batch.done, tree_index(batch.agents, (slice(None), 0)))

    def _sample_agent(self, agents: Array, bits: Array, length: int, burn_in: int) -> Sequences:
        """Draw one sequence for each of `bits`, shape [batch], for `agents` that keep the same steps."""
        streams = self._find_streams(agents[0], length, burn_in)
        cumulative_counts = streams.start_count.ravel().cumsum()
        total_count = cumulative_counts[-1]
        draws = (bits % jnp.maximum(total_count, 1).astype(jnp.uint32)).astype(jnp.int32)

        def gather(draw: Array) -> Sequences:
            flat_index = jnp.argmax(cumulative_counts > draw)
            index = _, env, variant = jnp.unravel_index(flat_index, streams.oldest.shape)
            stream = tree_index(streams, index)
            start = stream.first_start + draw - (cumulative_counts[flat_index] - stream.start_count)
            stream_ids = self.lanes.streams[agents[:, None], start % len(self.done), env, variant]
            return self.read_sequence(agents[:, None], variant, stream_ids, env, start, stream.oldest, length, burn_in)

        batch = jax.vmap(gather, out_axes=Sequences(1, 1, 1, 2))(draws)  # type: ignore[arg-type]
        return batch.replace(agents=batch.agents.replace(mask=batch.agents.mask & (total_count > 0)))

    def _find_streams(self, agent: Array, length: int, burn_in: int) -> _Streams:
        num_rows, num_envs = self.done.shape
        window_starts = self.head - self.window_length * jnp.arange((num_rows - 1) // self.window_length, 0, -1)
        window_starts = window_starts[:, None, None]
        stream_ids = self.lanes.streams[agent, window_starts[:, 0, 0] % num_rows]
        is_inserted = (stream_ids != NO_STREAM) & (window_starts >= 0)
        newer_count = is_inserted.sum() - is_inserted.cumsum().reshape(is_inserted.shape)
        kept_steps = is_inserted * jnp.clip(self.capacity - newer_count * self.window_length, 0, self.window_length)
        kept_steps = kept_steps.at[..., 0].set(0).at[-1, :, 0].set(kept_steps[..., 0].sum(axis=0))
        ends = window_starts + self.window_length
        oldest = ends - kept_steps

        # A sequence needs a whole burn-in, unless the memory is reset within the kept steps before it.
        positions = oldest[..., None] + jnp.arange(burn_in)
        is_reset = self.views.episode_start[positions % num_rows, jnp.arange(num_envs)[:, None, None]]
        is_whole_variant = (kept_steps == self.window_length) & (jnp.arange(kept_steps.shape[-1]) > 0)
        first_start = oldest + (is_reset.cumsum(axis=-1) == 0).sum(axis=-1) * ~is_whole_variant
        return _Streams(oldest, first_start, jnp.maximum(ends - length - first_start + 1, 0))
