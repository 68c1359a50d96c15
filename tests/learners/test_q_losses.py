"""Q-learning's targets and losses against worked examples, and the GRU against Flax's cell in a Python loop."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from learner_games import assert_trees_close, sample_arrays

from jaxltl import Features
from jaxltl.game.observation import Observation
from jaxltl.learners.q_learning.losses import Steps, compute_q_loss, compute_q_targets
from jaxltl.networks.encoders import InputLayer
from jaxltl.networks.network import Network, unroll
from jaxltl.networks.torsos import Gru, Mlp

ONLINE = np.array([[1.0, 2.0], [5.0, 3.0], [0.0, 4.0], [6.0, 1.0]])
TARGET = np.array([[9.0, 9.0], [2.0, 8.0], [7.0, 6.0], [10.0, 20.0]])
STEPS = Steps(
    action_masks=np.ones((4, 2), bool),
    actions=np.array([1, 0, 0, 0]),
    rewards=np.array([1.0, 0.0, 2.0, 99.0]),
    discounts=np.full(4, 0.5),
    mask=np.array([True, True, True, False]),
)
"""The greedy actions are 1, 0, 1, 0, so step 2 explores, and the next states are worth 2, 6 and 10."""

GREEDY = STEPS.replace(actions=np.array([1, 0, 1, 0]))


@pytest.mark.parametrize(
    ("steps", "lambda_", "expected"),
    [
        pytest.param(STEPS, 0.0, [1 + 2 / 2, 6 / 2, 2 + 10 / 2], id="double_q"),
        pytest.param(STEPS.replace(discounts=np.array([0.5, 0, 0.5, 0.5])), 0.0, [2, 0, 7], id="episode_end"),
        pytest.param(
            STEPS.replace(action_masks=np.array([[1, 1], [0, 1], [1, 0], [1, 1]], bool)), 0.0, [5, 3.5, 7], id="masks"
        ),
        pytest.param(GREEDY, 1.0, [1 + 3.5 / 2, 7 / 2, 7], id="lambda_1"),
        pytest.param(GREEDY, 0.5, [1 + (2 + 3.25) / 4, (6 + 7) / 4, 7], id="lambda_half"),
        pytest.param(STEPS, 1.0, [1 + 3 / 2, 3, 7], id="exploration_cuts_trace"),
        pytest.param(GREEDY.replace(mask=np.array([1, 1, 0, 0], bool)), 1.0, [2.5, 3, 7], id="padding_cuts_trace"),
    ],
)
def test_targets_match_worked_example(steps, lambda_, expected):
    np.testing.assert_allclose(jax.jit(compute_q_targets)(ONLINE, TARGET, steps, lambda_), expected)


@jax.jit
def compute_loss_and_gradients(steps):
    def compute_loss(online, target):
        return compute_q_loss(online[np.arange(4), steps.actions], online, target, steps, 0.0).total

    return jax.value_and_grad(compute_loss, argnums=(0, 1))(ONLINE, TARGET)


def test_loss_is_mean_squared_error_evaluate_with_gradient_only_for_taken_actions():
    # The values taken are 2, 5 and 0, against the targets 2, 3 and 7.
    loss, (online, target) = compute_loss_and_gradients(STEPS)
    assert loss == pytest.approx((0 + 4 + 49) / 3)
    np.testing.assert_allclose(online, [[0, 0], [4 / 3, 0], [-14 / 3, 0], [0, 0]], rtol=1e-6)
    assert not target.any()


def test_diagnostics_are_mean_value_and_mean_absolute_error():
    loss = jax.jit(compute_q_loss)(np.array([2.0, 5.0, 1.0, 50.0]), ONLINE, TARGET, STEPS, 0.0)
    assert loss.diagnostics == pytest.approx({"q_value": (2 + 5 + 1) / 3, "td_error": (0 + 2 + 6) / 3})


def test_padding_changes_neither_the_loss_nor_its_count():
    steps = STEPS.replace(mask=np.array([True, True, False, False]))
    assert compute_loss_and_gradients(steps)[0] == pytest.approx(4 / 2)


def test_gru_matches_flax_cell_and_burn_in_stops_gradient():
    network, rng = Network(Gru(Mlp(InputLayer(4, 1.0), (), "tanh"), 3), 2, 1.0), np.random.default_rng(0)
    observations = rng.normal(size=(5, 2, 6)).astype(np.float32)
    resets = np.array([[0, 0], [0, 1], [0, 0], [1, 0], [0, 0]], bool)
    inputs = Observation(Features.from_array(observations), monitor=None, max_monitor_states=1)
    shapes = jax.eval_shape(
        network.init, jax.random.key(0), jnp.zeros(3), Observation(Features.from_array(observations[0, 0]), None, 1)
    )
    params = sample_arrays(shapes, seed=1)

    def apply_reference(params):
        torso, head = params["params"]["torso"], params["params"]["Dense_0"]
        layer, from_input, from_memory = torso["encoder"]["input_layer"], torso["from_input"], torso["from_memory"]
        cell = {}
        for gate, part in zip("rzn", (slice(0, 3), slice(3, 6), slice(6, 9)), strict=True):
            # Flax has one bias for each of the first two gates, on the side of the input.
            merged_bias = from_memory["bias"][part] * (gate != "n")
            cell[f"i{gate}"] = {"kernel": from_input["kernel"][:, part], "bias": from_input["bias"][part] + merged_bias}
            cell[f"h{gate}"] = {"kernel": from_memory["kernel"][:, part], "bias": from_memory["bias"][part]}
        memory, outputs = jnp.zeros((2, 3)), []
        for time in range(5):
            memory = (jax.lax.stop_gradient(memory) if time == 2 else memory) * ~resets[time, :, None]
            encoded = jnp.tanh(observations[time] @ layer["kernel"] + layer["bias"])
            memory, _ = nn.GRUCell(3).apply({"params": cell}, memory, encoded)
            outputs.append(memory @ head["kernel"] + head["bias"])
        return jnp.stack(outputs[2:])

    def evaluate_with_gradient(function):
        return jax.jit(lambda params: (function(params), jax.grad(lambda p: function(p).sum())(params)))(params)

    def apply_network(params):
        return network.apply_head(params, unroll(network, params, inputs, resets, burn_in=2)[1])

    assert_trees_close(evaluate_with_gradient(apply_network), evaluate_with_gradient(apply_reference), atol=1e-4)
