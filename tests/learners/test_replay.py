"""Properties of sampled sequences, checked against a Python log of everything that was added."""

import collections
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from q_corridor import GAME

import jaxltl
from jaxltl.game.relabelling import relabel_window
from jaxltl.learners.q_learning.replay import ReplayBuffer
from jaxltl.learners.q_learning.sequence_replay import UniformSequenceBuffer
from jaxltl.utils.tree import tree_index

NUM_ENVS, WINDOW_LENGTH, NUM_UPDATES, BATCH_SIZE = 2, 4, 8, 1500
PROFILE = jaxltl.Profile.from_logits(lambda observations: jnp.zeros((2, 3)))


@dataclasses.dataclass(frozen=True)
class Sizes:
    capacity: int
    length: int
    burn_in: int


@dataclasses.dataclass(frozen=True)
class Step:
    position: int
    env: int
    variant: int
    state_id: int
    actions: list[int]
    done: bool
    episode_start: bool
    monitor: int
    next_monitor: int
    next_state_id: int
    is_unmasked: bool

    @property
    def stream(self):
        return (self.env, self.variant, self.position // WINDOW_LENGTH if self.variant else None)


@functools.cache
def collect_history():
    """Return windows with their variants, and each agent's log. Each reward is replaced by its index in that log."""

    @jax.jit
    def collect_window(runner, key):
        runner, window = jaxltl.rollout(PROFILE, runner, key, WINDOW_LENGTH)
        return runner, window, [relabel_window(window, agent, key, budget=16) for agent in range(2)]

    runner, added, logs = jaxltl.Runner.start(GAME, PROFILE, jax.random.key(0), NUM_ENVS), [], ([], [])
    for update in range(NUM_UPDATES):
        runner, window, variants = jax.device_get(collect_window(runner, jax.random.key(1 + update)))
        for agent, (agent_variants, log) in enumerate(zip(variants, logs, strict=True)):
            log_indices = len(log) + np.arange(agent_variants.states.size, dtype=np.float32).reshape(
                agent_variants.states.shape
            )
            variants[agent] = agent_variants.replace(rewards=log_indices)
            log.extend(
                Step(
                    update * WINDOW_LENGTH + time,
                    env,
                    variant,
                    window.views.env_state["state_id"][time, env],
                    window.actions[time, env].tolist(),
                    window.results.done[time, env],
                    window.views.clock[time, env] == 0,
                    agent_variants.states[variant, time, env],
                    agent_variants.next_states[variant, time, env],
                    window.next_views.env_state["state_id"][time, env],
                    agent_variants.mask[variant, env],
                )
                for variant, time, env in np.ndindex(log_indices.shape)
            )
        added.append((window, jax.tree.map(lambda *leaves: np.stack(leaves), *variants)))
    return added, logs


@dataclasses.dataclass(frozen=True)
class Sampled:
    """One agent's part of a batch. `sequences` has, for each, the rows that are trained on and their logged steps."""

    sizes: Sizes
    stored: list[Step]
    batch: object
    agent_batch: object
    sequences: list[tuple[np.ndarray, list[Step]]]

    @property
    def steps(self):
        return [step for _, steps in self.sequences for step in steps]


@pytest.fixture(scope="module", params=[Sizes(11, 3, 2), Sizes(12, 6, 3), Sizes(4, 1, 0)], ids=str)
def samples(request):
    """Batches from a buffer with one window, near its first wraparound, and after several wraparounds."""
    sizes, (added, logs), results = request.param, collect_history(), []

    @jax.jit
    def add_and_sample(replay, window, variants, key):
        replay = replay.add(window, variants)
        return replay, replay.sample(key, BATCH_SIZE, sizes.length, sizes.burn_in)

    replay = ReplayBuffer.empty(
        GAME, sizes.capacity, NUM_ENVS, WINDOW_LENGTH, num_agents=2, num_variants=1 + GAME.monitor_table.max_states
    )
    for update, (window, variants) in enumerate(added, start=1):
        replay, batch = jax.device_get(add_and_sample(replay, window, variants, jax.random.key(update)))
        if update not in (1, 3, NUM_UPDATES):
            continue
        for agent, log in enumerate(logs):
            agent_batch = tree_index(batch.agents, agent)
            stored = [
                step
                for step in log
                if step.is_unmasked and 0 < update * WINDOW_LENGTH - step.position <= sizes.capacity
            ]
            rows = [np.flatnonzero(mask) for mask in agent_batch.mask.T]
            sequences = [
                (indices, [log[int(i)] for i in agent_batch.rewards[indices, column]])
                for column, indices in enumerate(rows)
            ]
            results.append(Sampled(sizes, stored, batch, agent_batch, sequences))
    return results


def get_step_key(step):
    return step.position, step.env, step.variant


@pytest.mark.slow
def test_no_sequence_joins_two_streams_or_crosses_the_write_head(samples):
    for sampled in samples:
        stored = set(map(get_step_key, sampled.stored))
        for rows, steps in sampled.sequences:
            assert 1 <= len(rows) <= sampled.sizes.length
            assert rows.tolist() == [sampled.sizes.burn_in + index for index in range(len(rows))]
            assert [step.position for step in steps] == [steps[0].position + index for index in range(len(rows))]
            assert len({step.stream for step in steps}) == 1
            assert stored.issuperset(map(get_step_key, steps))


def test_each_step_has_its_action_observation_and_next_observation(samples):
    for sampled in samples:
        batch, state_ids = sampled.batch, sampled.batch.views.env_state["state_id"]
        for column, (rows, steps) in enumerate(sampled.sequences):
            for row, step in zip(rows, steps, strict=True):
                assert (batch.actions[row, column].tolist(), batch.done[row, column]) == (step.actions, step.done)
                assert state_ids[row : row + 2, column].tolist() == [step.state_id, step.next_state_id]
                assert sampled.agent_batch.monitors[row : row + 2, column].tolist() == [step.monitor, step.next_monitor]


def test_sampling_covers_exactly_the_unmasked_stored_steps(samples):
    assert not all(step.is_unmasked for step in collect_history()[1][0])
    for sampled in samples:
        assert set(map(get_step_key, sampled.steps)) == set(map(get_step_key, sampled.stored))


def test_synthetic_sequences_start_from_reset_memory(samples):
    for sampled in samples:
        first_rows = [
            (rows[0] - steps[0].position % WINDOW_LENGTH, column)
            for column, (rows, steps) in enumerate(sampled.sequences)
            if steps[0].variant and steps[0].position % WINDOW_LENGTH <= sampled.sizes.burn_in
        ]
        assert first_rows
        assert all(sampled.agent_batch.resets[index] for index in first_rows)


def test_memory_resets_exactly_at_episode_and_stream_starts(samples):
    """After the last reset, the burn-in rows belong to the same stream too."""
    assert any(step.episode_start and step.position % WINDOW_LENGTH for step in collect_history()[1][0])
    for sampled in samples:
        by_stream = {(step.stream, step.position): step for step in sampled.stored}
        for column, (rows, steps) in enumerate(sampled.sequences):
            for row in range(rows[-1] + 1):
                stream, position = steps[0].stream, steps[0].position + row - rows[0]
                if step := by_stream.get((stream, position)):
                    is_first_step = step.episode_start or (stream, position - 1) not in by_stream
                    assert sampled.agent_batch.resets[row, column] == is_first_step
                    assert sampled.batch.views.env_state["state_id"][row, column] == step.state_id
                    assert sampled.agent_batch.monitors[row, column] == step.monitor


def test_factual_stream_continues_across_updates(samples):
    sampled = samples[-1]
    crossings = {
        step.position
        for column, (rows, steps) in enumerate(sampled.sequences)
        for row, step in zip(rows[1:], steps[1:], strict=True)
        if step.variant == 0 and step.position % WINDOW_LENGTH == 0 and not sampled.agent_batch.resets[row, column]
    }
    oldest = min(step.position for step in sampled.stored)
    assert crossings == {
        step.position
        for step in sampled.stored
        if step.position % WINDOW_LENGTH == 0 and step.position > oldest and not step.episode_start
    }


def list_whole_sequences(log, update, capacity, length, burn_in):
    """Return the log indices of every sequence that a first-in, first-out buffer of `capacity` steps offers."""
    inserted = [index for index, step in enumerate(log) if step.is_unmasked and step.position < update * WINDOW_LENGTH]
    inserted.sort(key=lambda index: (log[index].position // WINDOW_LENGTH, log[index].env, log[index].variant))
    streams = collections.defaultdict(list)
    for index in inserted[-capacity:]:
        streams[log[index].stream].append(index)

    def is_reset(step):
        return step.episode_start or (step.variant > 0 and step.position % WINDOW_LENGTH == 0)

    return {
        tuple(stream[start : start + length])
        for stream in streams.values()
        for start in range(len(stream) - length + 1)
        if start >= burn_in or any(is_reset(log[index]) for index in stream[: start + 1])
    }


@pytest.mark.parametrize(("sizes", "has_variants"), [(Sizes(75, 3, 2), True), (Sizes(21, 5, 2), False)], ids=str)
def test_sequence_sampling_is_uniform_over_a_fifo_buffer_that_counts_variants(sizes, has_variants):
    (added, logs), batch_size = collect_history(), 4000
    num_variants = 1 + has_variants * GAME.monitor_table.max_states
    length = -(-sizes.capacity // (NUM_ENVS * WINDOW_LENGTH)) * WINDOW_LENGTH
    replay = UniformSequenceBuffer.empty(GAME, length, NUM_ENVS, WINDOW_LENGTH, 2, num_variants)
    replay = replay.replace(capacity=sizes.capacity)

    @jax.jit
    def add_and_sample(replay, window, variants, key):
        replay = replay.add(window, tree_index(variants, np.s_[:, :num_variants]))
        batch = replay.sample(key, batch_size, sizes.length, sizes.burn_in)
        steps = batch.get_agent_steps(lambda views: (jnp.stack([views.env_state["state_id"]] * 2), None))
        return replay, batch.agents, steps

    for update, (window, variants) in enumerate(added, start=1):
        replay, *batch = jax.device_get(add_and_sample(replay, window, variants, jax.random.key(update)))
        for agent, log in enumerate(logs):
            log = [
                dataclasses.replace(step, is_unmasked=step.is_unmasked and step.variant < num_variants) for step in log
            ]
            expected = list_whole_sequences(log, update, sizes.capacity, sizes.length, sizes.burn_in)
            sequences, steps = tree_index(batch, agent)
            rows = np.arange(sizes.burn_in, sizes.burn_in + sizes.length)
            assert np.flatnonzero(sequences.mask.any(axis=1)).tolist() == (rows.tolist() if expected else [])
            if not expected:
                continue
            assert sequences.mask[rows].all()
            indices = sequences.rewards[rows].astype(int)
            counts = collections.Counter(map(tuple, indices.T.tolist()))
            assert counts.keys() == expected
            assert scipy.stats.chisquare(list(counts.values())).pvalue > 1e-4
            for actual, name, offset in [
                (steps.observations, "state_id", 0),
                (steps.observations, "next_state_id", 1),
                (steps.actions, "actions", 0),
                (steps.done, "done", 0),
                (sequences.monitors, "monitor", 0),
                (sequences.monitors, "next_monitor", 1),
            ]:
                np.testing.assert_array_equal(
                    actual[rows + offset], np.array([getattr(step, name) for step in log])[indices]
                )
