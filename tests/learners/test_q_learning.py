"""Training, action selection and validation in the Q-learning family."""

import functools

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from learner_games import sample_arrays
from q_corridor import GAME

import jaxltl
from jaxltl.learners.q_learning.policy import QPolicy
from jaxltl.utils.tree import tree_index

SIZES = {"steps": 160, "num_envs": 4, "num_steps": 4, "buffer_size": 64, "batch_size": 24, "sequence_length": 3}
UNIFORM = jaxltl.Profile.from_logits(lambda observations: jnp.zeros((2, 3)))
BOUNDARY_VIEW = jaxltl.View(
    GAME, GAME.init_from_env_state({"cells": np.array([0, 2]), "state_id": np.uint32(0)}), np.True_
)


class RunningSum(nn.Module):
    """A recurrent user torso without parameters. It reads two cells and the monitor id."""

    @nn.nowrap
    def initial_memory(self):
        return jnp.ones(3)

    def __call__(self, memory, observation):
        memory = memory / 2 + observation[np.array([0, 1, -1])]
        return memory, memory


@pytest.mark.expensive
@pytest.mark.slow
def test_default_preset_learns_stag_hunt():
    learner = jaxltl.task("stag_hunt").learner("pr2_iql")
    game = learner.game

    @jax.jit
    @jax.vmap
    @chex.assert_max_traces(n=1)
    def is_solved(seed):
        # The game and the final policies are deterministic, so one episode gives the exact probability.
        key = jax.random.key(seed)
        profile = learner.profile(learner.train(key)[0])
        assert profile.is_memoryless(game)
        _, window = jaxltl.rollout(profile, jaxltl.Runner.start(game, profile, key, 1), key, game.horizon)
        return window.results.satisfied[-1].all()

    chex.clear_trace_counter()
    assert is_solved(jnp.arange(5)).sum() >= 4


@functools.cache
def train_responder():
    """Train agent `b` alone with most options enabled, and return the learner, its states and its metrics."""
    options = {"burn_in": 2, "learning_starts": 32, "target_interval": 3, "restart_probability": 0.5}
    learner = jaxltl.learner(
        "pr2_iql_cer", GAME, network=RunningSum(), discount=0.9, q_lambda=0, restart_pool=16, **SIZES, **options
    ).responding(UNIFORM, "b")
    states, curves = [jax.jit(learner.init)(jax.random.key(0))], []
    update = jax.jit(learner.update).lower(states[0]).compile()
    for _ in range(10):
        state, metrics = update(states[-1])
        states.append(state)
        curves.append(metrics)
    return learner, jax.device_get(states), jax.device_get(curves)


def are_trees_equal(first, second):
    return all(jax.tree.leaves(jax.tree.map(np.array_equal, first, second)))


@pytest.mark.slow
def test_only_responder_learns_and_not_before_learning_starts():
    learner, states, curves = train_responder()
    assert learner.profile(states[-1])["a"] is UNIFORM["a"]
    assert [(metrics.loss > 0).tolist() for metrics in curves] == [[False, False]] + [[False, True]] * 9
    params = [state.model.agents.params for state in states]
    assert [are_trees_equal(current, params[0]) for current in params[:3]] == [True, True, False]


@pytest.mark.slow
def test_target_network_is_copied_every_target_interval():
    history = [state.model.agents for state in train_responder()[1]]
    for update, networks in enumerate(history):
        assert are_trees_equal(networks.target, history[update // 3 * 3].params)


@pytest.mark.slow
def test_exploration_respects_masks_and_restart_resets_memory_but_not_monitor():
    states = train_responder()[1][4:]
    assert all(set(state.model.replay.views.env_state["cells"].flat) == {0, 1, 2} for state in states)
    views = [state.model.replay.views for state in states]
    assert any((view.episode_start & (view.monitors[..., 1] != 0)).any() for view in views)
    for runner in (state.runner for state in states):
        assert ((runner.memory[1] == 1).all(axis=1) == runner.view.episode_start).all()


@pytest.mark.slow
def test_loss_of_sampled_batch_matches_python_loop():
    learner, states, _ = train_responder()
    model = states[-1].model

    @jax.jit
    def sample_and_update(model):
        batch = model.replay.sample(jax.random.key(1), 24, 3, 2)
        return batch, learner.update_networks(model.agents, batch, 0.0)[1].total

    batch, losses = jax.device_get(sample_and_update(model))
    sequences, networks, errors = tree_index(batch.agents, 0), tree_index(model.agents, 0), []
    assert (sequences.monitors != batch.views.monitors[..., 1])[sequences.mask].any()

    def compute_values(params, memory):
        head = params["params"]["Dense_0"]
        return (memory @ head["kernel"] + head["bias"]).reshape(3, 3)

    for column in range(24):
        memories, cells = [], batch.views.env_state["cells"][:, column]
        for row, (opponent_cell, cell) in enumerate(cells):
            previous = np.ones(3) if row == 0 or sequences.resets[row, column] else memories[-1]
            memories.append(previous / 2 + [cell - 1, opponent_cell - 1, sequences.monitors[row, column]])
        for row in np.flatnonzero(sequences.mask[:, column]):
            legal_actions = [action for action in range(3) if 0 <= cells[row + 1, 1] + action - 1 <= 2]
            best = max(
                np.average(q, weights=np.exp(q))
                for q in compute_values(networks.target, memories[row + 1])[legal_actions]
            )
            target = sequences.rewards[row, column] + (0 if batch.done[row, column] else 0.9 * best)
            opponent_action, action = batch.actions[row, column]
            errors.append(compute_values(networks.params, memories[row])[action, opponent_action] - target)
    assert losses[0] == pytest.approx(np.mean(np.square(errors)), rel=1e-4)


@jax.jit
def compute_log_probs(profile, view):
    return profile.act(profile.initial_memory(GAME), view)[0]


def make_constant_profile(values, epsilon):
    """Build a profile in which both agents have these action values everywhere."""
    network = jaxltl.learner("iql", GAME, network=RunningSum()).q_network
    params = {"params": {"Dense_0": {"kernel": np.zeros((3, 3), np.float32), "bias": np.array(values, np.float32)}}}
    return jaxltl.Profile.from_policies(dict.fromkeys(GAME.agents, QPolicy(network, params, epsilon=epsilon)))


@pytest.mark.parametrize(
    ("values", "epsilon", "expected"),
    [
        ([3, 1, 2], 0.0, [[0, 0, 1], [1, 0, 0]]),
        ([3, 1, 2], 0.2, [[0, 0.1, 0.9], [0.9, 0.1, 0]]),
        ([-3e6, -2e6, -1e6], 0.0, [[0, 0, 1], [0, 1, 0]]),
        ([1, np.nan, 2], 0.0, np.full((2, 3), np.nan)),
    ],
)
def test_policy_is_epsilon_greedy_over_legal_actions_and_propagates_nan(values, epsilon, expected):
    np.testing.assert_allclose(
        np.exp(compute_log_probs(make_constant_profile(values, epsilon), BOUNDARY_VIEW)), expected, atol=1e-6
    )


@pytest.mark.parametrize(("fraction", "expected"), [(0.5, [1.0, 0.6, 0.2, 0.2]), (0.0, [0.2] * 4)])
def test_epsilon_decays_linearly_over_epsilon_fraction(fraction, expected):
    settings = jaxltl.QSettings(epsilon_start=1.0, epsilon_end=0.2, epsilon_fraction=fraction)
    np.testing.assert_allclose(settings.get_epsilon(jnp.array([0, 0.25, 0.5, 1])), expected, rtol=1e-6)


def test_warm_started_recurrent_responder_gains_clock_and_keeps_its_values():
    learner = jaxltl.learner("iql", GAME, recurrent=True, hidden=(4, 4), **SIZES)
    frozen = sample_arrays(learner.profile_shapes())
    assert not frozen.is_memoryless(GAME)

    @jax.jit
    def compute_outputs(frozen):
        responder = learner.responding(frozen, "a", warm_start=True)
        (policy,) = responder.policies(responder.init_model(jax.random.key(0)))
        assert policy.input_spec.with_clock
        view = BOUNDARY_VIEW.replace(state=BOUNDARY_VIEW.state.replace(monitors=jnp.ones(2, jnp.int32)))
        return [candidate.compute_outputs(jnp.ones(4), view, 0)[1] for candidate in (policy, frozen["a"])]

    np.testing.assert_allclose(*compute_outputs(frozen), atol=1e-5)


def test_rates_sweep_without_host_callback():
    def train(rate):
        rates = dict.fromkeys(["learning_rate", "q_lambda", "target_rate", "epsilon_end", "discount"], rate)
        learner = jaxltl.learner("iql_cer", GAME, recurrent=True, **SIZES, **rates)
        return learner.train(jax.random.key(0))[1].loss

    program = jax.make_jaxpr(jax.vmap(train))(jnp.array([0.1, 0.2]))
    assert program.out_avals[0].shape == (2, 10, 2)
    assert "callback" not in str(program)


@pytest.mark.slow
def test_training_updates_buffer_in_place():
    sizes = {**SIZES, "steps": 2**18, "buffer_size": 2**18}
    learner = jaxltl.learner("iql_cer", GAME, network=RunningSum(), **sizes).responding(UNIFORM, "a")
    state = jax.eval_shape(learner.init, jax.random.key(0))
    program = jax.jit(lambda state: learner.run_updates(state, 2, 2), donate_argnums=0).lower(state).compile()
    # A copy of even the smallest array of the buffer would take one byte for each step.
    assert program.memory_analysis().temp_size_in_bytes < 2**18


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden": ()}, "width of at least one layer"),
        ({"hidden": 64, "recurrent": True}, "a dense layer and then of the GRU"),
        ({"num_envs": 8, "num_steps": 16, "buffer_size": 127}, "at least 128"),
        ({"num_envs": 8, "recurrent": True, "burn_in": 20, "sequence_length": 30, "buffer_size": 399}, "at least 400"),
        ({"batch_size": 2**20, "sequence_length": 2}, "is 2,097,152"),
        # A step has 24 bytes of state, 8 of actions, 2 of flags and 16 for each agent.
        ({"steps": 2**30, "buffer_size": 2**30}, "66.0 GiB"),
    ],
)
def test_invalid_settings_are_refused(changes, message):
    with pytest.raises(jaxltl.UsageError, match=message):
        jaxltl.learner("iql", GAME, **changes)
