"""Response-aware heads, against a worked example and against computing every output."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from learner_games import collect_uniform_window, make_zero_arrays
from scipy.special import softmax

import jaxltl
from jaxltl.networks import response_aware
from jaxltl.networks.network import Network


def test_joint_action_index_has_first_opponent_least_significant_and_agent_most():
    game = jaxltl.task("classic_3").game()
    indices = [int(response_aware.get_joint_action_index(game, agent, jnp.array([1, 2, 3]))) for agent in range(3)]
    assert indices == [2 + 5 * 3 + 25 * 1, 1 + 5 * 3 + 25 * 2, 1 + 5 * 2 + 25 * 3]


@pytest.mark.parametrize(("action_counts", "batch_size"), [((4, 2), 4), ((4, 4, 4, 4, 2), 3000)])
def test_values_and_gradients_match_full_head(action_counts, batch_size):
    game, num_outputs = types.SimpleNamespace(action_counts=action_counts, num_actions=4), int(np.prod(action_counts))
    network, rng = Network(None, num_outputs, 1.0), np.random.default_rng(0)
    embeddings, kernel, bias = (rng.normal(size=shape) for shape in [(3, batch_size, 6), (6, num_outputs), num_outputs])
    params = {"params": {"Dense_0": {"kernel": kernel, "bias": bias}}}
    indices, outputs = rng.integers(num_outputs, size=(3, batch_size)), embeddings @ kernel + bias

    q = outputs.reshape(3, batch_size, 4, -1)
    actual = jax.jit(lambda *args: response_aware.compute_action_values(game, 0, network, *args))(params, embeddings)
    np.testing.assert_allclose(actual, (softmax(q, axis=-1) * q).sum(axis=-1), atol=1e-4)

    def compute_total(params):
        values = response_aware.compute_joint_action_values(network, params, embeddings, indices)
        return values.sum(), values

    gradient, actual = jax.jit(jax.grad(compute_total, has_aux=True))(params)
    is_taken = np.eye(num_outputs)[indices]
    np.testing.assert_allclose(actual, (outputs * is_taken).sum(axis=-1), atol=1e-4)
    expected = np.einsum("tbe,tbo->eo", embeddings, is_taken)
    np.testing.assert_allclose(gradient["params"]["Dense_0"]["kernel"], expected, atol=1e-4)


@pytest.mark.slow
def test_q_target_is_best_softmax_average_of_target_network():
    sizes = {"num_envs": 4, "num_steps": 8, "buffer_size": 64, "hidden": (2,), "discount": 0.5, "q_lambda": 0.0}
    game, key = jaxltl.task("stag_hunt").game(), jax.random.key(0)
    learner, num_actions = jaxltl.learner("pr2_iql", game, **sizes), game.num_actions
    model = make_zero_arrays(jax.eval_shape(learner.init_model, key))

    def make_constant_params(values):
        params = make_zero_arrays(model.agents.params)
        params["params"]["Dense_0"]["bias"] += values.ravel()
        return params

    # Action 0 is worth 3/4 ln(3n), against n other responses of value 0. The online network prefers the last action.
    online, target = np.arange(1.0 * num_actions**2).reshape(num_actions, -1), np.zeros((num_actions, num_actions))
    target[0, 0] = np.log(3 * (num_actions - 1))
    networks = model.agents.replace(params=make_constant_params(online), target=make_constant_params(target))

    @jax.jit
    def sample_and_compute_losses(replay, window):
        variants = jax.vmap(lambda agent: learner.variants(window, agent, key))(jnp.arange(2))
        batch = replay.add(window, variants).sample(key, 16, 8, 0)
        return batch, learner.update_networks(networks, batch, 0.0)[1].total

    batch, losses = jax.device_get(sample_and_compute_losses(model.replay, collect_uniform_window(game, 4, 8)))
    for agent in range(2):
        taken = online[batch.actions[..., agent], batch.actions[..., 1 - agent]]
        errors = taken - batch.agents.rewards[agent] - 0.5 * ~batch.done * 0.75 * target[0, 0]
        assert losses[agent] == pytest.approx(np.square(errors)[batch.agents.mask[agent]].mean(), rel=1e-5)
