"""Sequence replay on the device, for factual trajectories and their counterfactual variants.

The buffer is a ring with one row per time step of all the environments. A *position* counts rows from the start of
training, so the buffer holds those from `oldest` up to the write head. Game states, actions and done flags are stored
once. For each agent and variant it adds only what relabelling changes.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxltl.game.game import BoolRewardWrapper
from jaxltl.game.observation import Observation
from jaxltl.game.policy import View
from jaxltl.game.relabelling import Variants
from jaxltl.game.rollout import Window
from jaxltl.utils.sampling import sample_categorical
from jaxltl.utils.tree import tree_index

NO_STREAM = -1
"""The stream id of a variant that is padding, or repeats the factual trajectory. It is never sampled."""

type ObserveAgents = Callable[[View], tuple[Observation, Array]]
"""Maps views, [time, batch], to observations and action masks, [learning agents, time, batch]."""


class AgentBuffers(struct.PyTreeNode):
    """The agents' relabelled data, shape [learning agents, rows, environments, variants]. Variant 0 is factual.

    Attributes:
        streams: The position at which the step's contiguous stream began, which identifies it within its variant.
        monitors, next_monitors: The monitor state before the step, and before the next one.
        rewards: The rewards of the variant.
    """

    streams: Array
    monitors: Array
    next_monitors: Array
    rewards: Array


class AgentSequences(struct.PyTreeNode):
    """The agents' part of sampled sequences, shape [learning agents, time, batch].

    Attributes:
        monitors, rewards: Those of the variant that the agent drew.
        resets: Whether the memory is reset before the step, because an episode or the stream begins there.
        mask: Whether the step is trained on. The row after such a step is always its successor.
    """

    monitors: Array
    rewards: Array
    resets: Array
    mask: Array


class StepSequences(NamedTuple):
    """What relabelling leaves unchanged, with the leading axes [learning agents, time, batch]. `actions` are joint."""

    observations: Observation
    action_masks: Array
    actions: Array
    done: Array


class Sequences(struct.PyTreeNode):
    """A batch of sequences of `burn_in + length + 1` steps, of which the last is only there to bootstrap from.

    Attributes:
        views, actions, done: Leading axes [time, batch].
        agents: Each learning agent's variant.
    """

    views: View
    actions: Array
    done: Array
    agents: AgentSequences

    def get_agent_steps(self, observe: ObserveAgents) -> StepSequences:
        """Return each learning agent's steps."""
        actions, done = (jax.lax.broadcast(leaf, (len(self.agents.mask),)) for leaf in (self.actions, self.done))
        return StepSequences(*observe(self.views), actions, done)


class ReplayBuffer(struct.PyTreeNode):
    """The ring buffer.

    Attributes:
        views, actions, done: Leading axes [rows, environments]. The row at `head` has a view, and no action yet.
        lanes: The agents' buffers.
        head: The position of the write head.
        window_length: The number of rows that `add` appends.
    """

    views: View
    actions: Array
    done: Array
    lanes: AgentBuffers
    head: Array
    window_length: int = struct.field(pytree_node=False)

    @classmethod
    def empty(
        cls, game: BoolRewardWrapper, length: int, num_envs: int, window_length: int, num_agents: int, num_variants: int
    ) -> Self:
        """Allocate `length` steps of each environment, for `num_agents` learning agents."""
        shape = (length + 1, num_envs)
        states = jax.tree.map(lambda leaf: jnp.zeros((*shape, *leaf.shape), leaf.dtype), game.state_shapes)
        dtypes = (jnp.int32, jnp.int32, jnp.int32, jnp.float32)
        return cls(
            views=View(game, states, jnp.zeros(shape, bool)),
            actions=jnp.zeros((*shape, len(game.agents)), jnp.int32),
            done=jnp.zeros(shape, bool),
            lanes=AgentBuffers(*(jnp.zeros((num_agents, *shape, num_variants), dtype) for dtype in dtypes)),
            head=jnp.zeros((), jnp.int32),
            window_length=window_length,
        )

    @property
    def oldest(self) -> Array:
        """The position of the oldest row."""
        return jnp.maximum(self.head + 1 - len(self.done), 0)

    def add(self, window: Window, variants: Variants) -> Self:
        """Append a window. Its factual steps continue their streams, and each synthetic variant starts a new one.

        Args:
            window: Leaves of shape [time, environments, ...].
            variants: Leaves of shape [learning agents, variants, time, environments], and a mask without time.
        """

        def write_rows(ring: Array, rows: Array) -> Array:
            return ring.at[(self.head + jnp.arange(len(rows))) % len(ring)].set(rows.astype(ring.dtype))

        streams = jnp.where(variants.mask, self.head, NO_STREAM).at[:, 0].set(0)
        streams = jnp.broadcast_to(streams[:, :, None], variants.states.shape)
        agent_rows = AgentBuffers(streams, variants.states, variants.next_states, variants.rewards)
        agent_rows = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 1, -1), agent_rows)
        return self.replace(
            views=jax.tree.map(write_rows, self.views, window.views_and_last),
            actions=write_rows(self.actions, window.actions),
            done=write_rows(self.done, window.results.done),
            lanes=jax.tree.map(jax.vmap(write_rows), self.lanes, agent_rows),
            head=self.head + self.window_length,
        )

    def sample(self, key: Array, batch_size: int, length: int, burn_in: int) -> Sequences:
        """Draw steps uniformly, and return a sequence around each.

        All agents get the same steps, so that observations are computed once, and each reads a variant of its own.
        """
        # One draw serves all four choices, since every call to the generator is slow to compile.
        bits = jax.random.bits(key, (4, batch_size), jnp.uint32)
        limits = jnp.array([self.head - self.oldest, self.done.shape[1], length, 2**24], jnp.uint32)
        rows, envs, offsets, fractions = (bits % limits[:, None]).astype(jnp.int32)
        gather = functools.partial(self._gather_sequence, length=length, burn_in=burn_in)
        out_axes = Sequences(1, 1, 1, 2)  # type: ignore[arg-type]
        return jax.vmap(gather, out_axes=out_axes)(self.oldest + rows, envs, offsets, fractions / 2**24)

    def _gather_sequence(
        self, anchor: Array, env: Array, offset: Array, uniform: Array, length: int, burn_in: int
    ) -> Sequences:
        """Gather the sequence that starts `offset` steps before `anchor`, shifted if that avoids padding."""
        agents = jnp.arange(len(self.lanes.streams))[:, None]
        stream_ids = self.lanes.streams[:, anchor % len(self.done), env]
        variants = sample_categorical(1.0 * (stream_ids != NO_STREAM), uniform)[:, None]
        streams = stream_ids[agents, variants]
        end = jnp.where(variants.any(), streams.max() + self.window_length, self.head)
        start = jnp.maximum(jnp.minimum(anchor - offset, end - length), jnp.maximum(streams.max(), self.oldest))
        return self.read_sequence(agents, variants, streams, env, start, self.oldest, length, burn_in)

    def read_sequence(
        self,
        agents: Array,
        variants: Array,
        streams: Array,
        env: Array,
        start: Array,
        oldest: Array,
        length: int,
        burn_in: int,
    ) -> Sequences:
        """Read one sequence, without a batch axis.

        Args:
            agents: Positions among the learning agents, shape [agents, 1].
            variants, streams: The variant that each reads and its stream id, likewise.
            env: The environment.
            start: The position of the first step that is trained on.
            oldest: The position before which nothing is read.
            length, burn_in: The number of steps that are trained on, and of those before them.
        """
        positions = start + jnp.arange(-burn_in, length + 1)
        rows = jnp.clip(positions, oldest, self.head) % len(self.done)
        views, steps = tree_index(self.views, (rows, env)), tree_index(self.lanes, (agents, rows, env, variants))
        is_in_stream = (steps.streams == streams) & (positions < self.head)
        agent_sequences = AgentSequences(
            monitors=jnp.where(is_in_stream, steps.monitors, jnp.roll(steps.next_monitors, 1, axis=1)),
            rewards=steps.rewards,
            resets=views.episode_start | (positions <= jnp.maximum(streams, oldest)),
            mask=is_in_stream & (start <= positions) & (positions < start + length),
        )
        return Sequences(views, self.actions[rows, env], self.done[rows, env], agent_sequences)
