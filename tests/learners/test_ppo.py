"""PPO's targets and losses against NumPy loops over a small batch."""

import functools
import math
from typing import Any, NamedTuple

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from learner_games import make_zero_arrays, sample_arrays
from ppo_batches import prepare_agent_batch
from scipy.special import log_softmax, softmax
from toy_games import make_corridor_game, make_uniform_profile

import jaxltl
from jaxltl.game.relabelling import relabel_window
from jaxltl.learners.ppo.losses import Samples, compute_advantages_and_targets, compute_policy_loss, compute_value_loss
from jaxltl.utils.tree import tree_index

KEY = jax.random.key(0)
GAME = make_corridor_game()
AGENT, NUM_STEPS, NUM_ENVS, GAMMA, LAMBDA = 1, 9, 3, 0.9, 0.8
SIZES = {"hidden": (5,), "activation": "tanh", "embed_monitor": False, "num_envs": NUM_ENVS, "num_steps": NUM_STEPS}


def test_gae_matches_worked_example():
    # The TD errors are 0.35, 0.5 and -0.28, and the episode ends on the second step.
    advantages, targets = compute_advantages_and_targets(
        v_t=jnp.array([0.1, 0.5, 1.0]),
        v_tp1=jnp.array([0.5, 1.0, 0.8]),
        r_t=jnp.array([0.0, 1.0, 0.0]),
        discount_t=jnp.array([0.9, 0.0, 0.9]),
        lambda_=0.5,
        rho_t=jnp.ones(3),
    )
    assert advantages.tolist() == pytest.approx([0.575, 0.5, -0.28])
    assert targets.tolist() == pytest.approx([0.675, 1.0, 0.72])


def test_losses_match_worked_example():
    # Ratios of 2 and 0.5, with advantages of 1 and -2, are both clipped.
    samples = Samples(
        log_probs=np.log([0.25, 1.0]),
        advantages=np.array([1.0, -2.0]),
        values=np.array([0.0, 1.0]),
        targets=np.array([1.0, 1.0]),
        weights=np.array([1.0, 3.0]),
        mask=np.ones(2, bool),
    )

    @functools.partial(jax.jit, static_argnums=1)
    def compute_loss(samples, normalize):
        return compute_policy_loss(distrax.Categorical(jnp.zeros((2, 2))), jnp.arange(2), samples, 0.2, 0.1, normalize)

    entropy_bonus = 0.1 * math.log(2)
    assert compute_loss(samples, False).total == pytest.approx(-(1.2 - 3 * 1.6) / 2 - entropy_bonus)
    assert compute_loss(samples, True).total == pytest.approx(-(1.2 - 3 * 0.8) / 2 - entropy_bonus)
    # The probability ratios are 2 and 1/2, and then 2 and 1.
    assert compute_loss(samples, False).diagnostics == pytest.approx(
        {"policy_loss": -(1.2 - 3 * 1.6) / 2, "entropy": math.log(2), "kl": 0.25, "clip_fraction": 1}
    )
    diagnostics = compute_loss(samples.replace(log_probs=np.log([0.25, 0.5])), False).diagnostics
    assert (diagnostics["kl"], diagnostics["clip_fraction"]) == pytest.approx(((1 - math.log(2)) / 2, 0.5))
    assert compute_value_loss(jnp.array([0.9, 0.5]), samples, clip=0.2) == pytest.approx((0.8**2 + 0.5**2) / 4)
    assert compute_value_loss(jnp.array([0.9, 0.5]), samples, clip=None) == pytest.approx((0.1**2 + 0.5**2) / 4)


@pytest.mark.parametrize("advantage", [-1.0, 1.0])
def test_gradient_is_finite_for_vanishing_old_probability(advantage):
    ones = jnp.ones(1)
    samples = Samples(-200 * ones, advantage * ones, ones, ones, ones, ones > 0)

    def compute_loss(logits):
        return compute_policy_loss(distrax.Categorical(logits), jnp.zeros(1, int), samples, 0.2, 0.01, False).total

    loss, gradient = jax.jit(jax.value_and_grad(compute_loss))(jnp.zeros((1, 2)))
    assert np.isfinite(loss)
    assert np.isfinite(gradient).all()


class Case(NamedTuple):
    """A learner, random parameters of `AGENT`, its trajectories under them, and their prepared batch."""

    learner: Any
    params: Any
    window: Any
    variants: Any
    inputs: Any
    next_inputs: Any
    batch: Any
    shared_steps: Any


@functools.partial(jax.jit, static_argnums=0)
def collect_window(game, policy):
    """Return a window in which `AGENT` follows `policy`, and its observations and masks before and after each step."""
    profile = make_uniform_profile(game).replace(AGENT, policy)
    _, window = jaxltl.rollout(profile, jaxltl.Runner.start(game, profile, KEY, NUM_ENVS), KEY, NUM_STEPS)
    observe = jax.vmap(jax.vmap(lambda view: (view.observations[AGENT], view.action_masks[AGENT])))
    return window, observe(window.views), observe(window.next_views)


@functools.cache
def make_case(algorithm):
    learner = jaxltl.learner(algorithm, GAME, discount=GAMMA, gae_lambda=LAMBDA, normalise_advantages=True, **SIZES)
    model = sample_arrays(jax.eval_shape(learner.init_model, KEY), seed=1)
    window, inputs, next_inputs = collect_window(learner.game, learner.exploring_policies(model, 0.0)[AGENT])

    @jax.jit
    def prepare(model, window):
        variants = relabel_window(window, AGENT, KEY, learner.settings.variant_budget)
        return variants, *prepare_agent_batch(learner, model, window, AGENT)

    variants, batch, shared_steps = prepare(model, window)
    arrays = jax.device_get((window, variants, inputs, next_inputs, batch, shared_steps))
    return Case(learner, tree_index(model.params, AGENT), *arrays)


def apply_reference_network(params, observation, monitor):
    layer, head = params["params"]["torso"]["input_layer"], params["params"]["Dense_0"]
    hidden = np.tanh(np.append(observation[:-1], monitor) @ layer["kernel"] + layer["bias"])
    return hidden @ head["kernel"] + head["bias"]


def get_joint_action_values(outputs):
    """Return `Q[action, opponent action]`. The head is padded to three opponent actions, of which two exist."""
    return outputs.reshape(3, 3)[:, :2]


def evaluate_reference_step(params, observation, action_mask, monitor):
    """Return the log-probabilities, the response-aware action values if the critic has them, and the state value."""
    log_probs = log_softmax(np.where(action_mask, apply_reference_network(params.actor, observation, monitor), -np.inf))
    outputs = apply_reference_network(params.critic, observation, monitor)
    if len(outputs) == 1:
        return log_probs, None, outputs[0]
    q = np.array([softmax(row) @ row for row in get_joint_action_values(outputs)])
    return log_probs, q, np.exp(log_probs) @ q


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["hc_ippo", "ippo_cer", "ippo_cer_is", "pr2_ippo", "pr2_ippo_cer_is"])
def test_advantages_and_targets_match_definitions(algorithm):
    _, params, window, variants, inputs, next_inputs, batch, _ = make_case(algorithm)
    assert window.results.done[:-1].any()
    assert len(variants.states) == (4 if "cer" in algorithm else 1)
    for variant, env in np.ndindex(variants.mask.shape):
        rows = []
        for t in range(NUM_STEPS):
            monitor, next_monitor = variants.states[variant, t, env], variants.next_states[variant, t, env]
            log_probs, q, value = evaluate_reference_step(params, *tree_index(inputs, (t, env)), monitor)
            next_value = evaluate_reference_step(params, *tree_index(next_inputs, (t, env)), next_monitor)[2]
            action, discount = window.actions[t, env, AGENT], GAMMA * (not window.results.done[t, env])
            ratio = np.exp(log_probs[action] - window.log_probs[t, env, AGENT]) if algorithm.endswith("_is") else 1
            backup = variants.rewards[variant, t, env] + discount * next_value
            rows.append((log_probs[action], value, backup, discount, min(ratio, 4), 0 if q is None else q[action]))
        log_probs, values, backups, discounts, rho, q = np.array(rows).T
        if "pr2" in algorithm:
            advantages, targets = q - values, backups
        else:
            deltas, traces = backups - values, LAMBDA * discounts * np.minimum(rho, 1)
            corrections = [
                sum(traces[t:u].prod() * rho[u] * deltas[u] for u in range(t, NUM_STEPS)) for t in range(NUM_STEPS + 1)
            ]
            advantages, targets = deltas + LAMBDA * discounts * corrections[1:], values + corrections[:-1]
        samples = tree_index(batch.samples, np.s_[variant, :, env])
        actual = [samples.log_probs, samples.advantages, samples.targets, samples.weights]
        np.testing.assert_allclose(actual, [log_probs, advantages, targets, rho], atol=2e-4)


def select_minibatch(case, indices):
    """Return the shared steps and the minibatch of single steps with these `indices` into the flattened samples."""
    variant, t, env = np.unravel_index(indices[None], case.batch.monitors.shape)
    monitors, samples = tree_index((case.batch.monitors, case.batch.samples), (variant, t, env))
    batch = case.batch._replace(steps=tree_index(case.batch.steps, (t, env)), monitors=monitors, samples=samples)
    return tree_index(case.shared_steps, (t, env)), batch


def test_response_aware_critic_fits_taken_joint_action():
    case = make_case("pr2_ippo")
    errors = []
    for index in np.ndindex(NUM_STEPS, NUM_ENVS):
        outputs = apply_reference_network(case.params.critic, case.inputs[0][index], case.variants.states[0][index])
        opponent_action, action = case.window.actions[index]
        errors.append(get_joint_action_values(outputs)[action, opponent_action] - case.batch.samples.targets[0][index])
    shared_steps, batch = select_minibatch(case, np.arange(NUM_STEPS * NUM_ENVS))

    @jax.jit
    def compute_loss(value_weight):
        learner = case.learner.replace(settings=case.learner.settings.replace(value_weight=value_weight))
        return learner.compute_loss(shared_steps, 0.0, case.params, batch).total

    assert compute_loss(1.0) - compute_loss(0.0) == pytest.approx(np.mean(np.square(errors)) / 2, rel=1e-4)


@pytest.mark.parametrize("algorithm", ["ippo_cer", "pr2_ippo_cer_is"])
def test_masked_padding_changes_no_gradient(algorithm):
    case = make_case(algorithm)
    mask = case.batch.samples.mask.ravel()
    shared_steps, padded = select_minibatch(case, np.tile(np.arange(mask.size), 2))
    is_padding, samples = np.arange(2 * mask.size) < mask.size, padded.samples
    samples = samples.replace(
        advantages=samples.advantages + 50 * is_padding,
        targets=samples.targets - 50 * is_padding,
        log_probs=samples.log_probs - 200 * is_padding,
        mask=samples.mask & ~is_padding,
    )

    @jax.jit
    def compute_gradient(shared_steps, batch):
        gradient = jax.grad(lambda params: case.learner.compute_loss(shared_steps, 0.0, params, batch).total)
        return jax.tree.leaves(gradient(case.params))

    expected = compute_gradient(*select_minibatch(case, np.flatnonzero(mask)))
    assert all(np.abs(leaf).max() > 1e-3 for leaf in expected)
    for actual, expected_leaf in zip(
        compute_gradient(shared_steps, padded._replace(samples=samples)), expected, strict=True
    ):
        np.testing.assert_allclose(actual, expected_leaf, atol=1e-5)


@pytest.mark.slow
def test_fully_masked_minibatch_takes_no_optimizer_step():
    # One step has four variants, and each is a minibatch. One repeats the factual step, and one pads the first agent.
    learner = jaxltl.learner("ippo_cer", GAME, **SIZES)
    learner = learner.replace(settings=learner.settings.replace(num_envs=1, num_steps=1, minibatches=4))
    window = tree_index(make_case("ippo_cer").window, np.s_[:1, :1])
    model, _ = jax.jit(learner.learn)(make_zero_arrays(jax.eval_shape(learner.init_model, KEY)), window, KEY, 0.0)
    assert model.optimiser[1].count.tolist() == [2, 3]


def test_warm_started_responder_gains_clock_and_keeps_its_policy():
    game = make_corridor_game(observe_time=False)
    learner = jaxltl.learner("ippo", game, **SIZES)

    @jax.jit
    def evaluate_profiles(profile):
        responder = learner.responding(profile, "right", warm_start=True)
        deviated = profile.replace("right", responder.policies(responder.init_model(KEY))[0])
        view = jaxltl.View(game, jaxltl.GameState(jnp.array([1, 2]), jnp.array([0, 2]), jnp.array(3)), False)
        return [(p.act(((), ()), view)[0], p["right"].params["params"]["torso"]) for p in (profile, deviated)]

    (expected, old_torso), (actual, new_torso) = evaluate_profiles(sample_arrays(learner.profile_shapes()))
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)
    assert (len(old_torso["input_layer"]["kernel"]), len(new_torso["input_layer"]["kernel"])) == (3, 8)
