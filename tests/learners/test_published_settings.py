"""The small learner settings with which the `reference` presets follow the reference implementation."""

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from q_corridor import Corridor

import jaxltl
from jaxltl.learners.nash_q.learner import NashQ
from jaxltl.learners.ppo.losses import Samples, compute_policy_loss

KEY = jax.random.key(0)
GAME = jaxltl.BoolRewardWrapper(
    Corridor(),
    {"a": "F a_right", "b": "X X X X X b_right"},
    handcrafted=lambda transition: jnp.array([-1.0, 0.5]),
    observe_time=False,
)


def test_replay_with_a_handcrafted_reward_needs_mixed_reward_replay():
    for algorithm in ("ippo_cer", "iql_cer", "nashq_cer"):
        with pytest.raises(jaxltl.UsageError, match="trains on a handcrafted one"):
            jaxltl.learner(algorithm, GAME, reward_mode="handcrafted")


@pytest.mark.slow
def test_only_the_factual_variant_has_the_handcrafted_reward():
    settings = {"reward_mode": "handcrafted", "mixed_reward_replay": True, "counterfactual_variants": None}
    learner = jaxltl.learner("iql_cer", GAME, **settings)
    profile = jaxltl.Profile.from_logits(lambda _: jnp.zeros((2, 3)))

    @jax.jit
    def collect_variants():
        window = jaxltl.rollout(profile, jaxltl.Runner.start(learner.game, profile, KEY, 16), KEY, 3)[1]
        return window.results.done, learner.variants(window, 0, KEY)

    done, variants = jax.device_get(collect_variants())
    assert (variants.rewards[0] == -1).all()
    is_accepting = np.asarray(GAME.monitors[0].accepting)
    (accepting_id,) = np.flatnonzero(is_accepting)
    np.testing.assert_array_equal(variants.rewards[1 + accepting_id], done)
    # The variant from the initial state repeats the factual states, and counts only if it earns a positive reward.
    is_rewarded = variants.rewards[1].any(axis=0)
    assert 0 < is_rewarded.sum() < len(is_rewarded)
    np.testing.assert_array_equal(variants.mask[1], is_rewarded)
    assert not variants.mask[1 + len(is_accepting) :].any()


def test_unlimited_variants_cover_a_monitor_of_more_than_16_states():
    game = jaxltl.BoolRewardWrapper(Corridor(horizon=30), {"a": "F a_right", "b": "X " * 18 + "b_right"})
    learner = jaxltl.learner("iql_cer", game, jaxltl.task("stag_hunt").preset("reference").settings("iql"))
    streams = jax.eval_shape(learner.init_model, KEY).replay.lanes.streams
    assert streams.shape[-1] == 1 + game.monitors[1].num_states > 17


def test_variance_epsilon_does_not_amplify_small_advantages():
    # The ratios are 2 and 1, so without clipping the loss is minus half the first normalised advantage.
    ones = np.ones(2, np.float32)
    samples = Samples(np.log([0.25, 0.5]), np.array([1e-6, -1e-6]), ones, ones, ones, ones > 0)

    def compute_loss(epsilon):
        distribution = distrax.Categorical(jnp.zeros((2, 2)))
        return compute_policy_loss(distribution, jnp.arange(2), samples, 10.0, 0.0, True, epsilon).total

    losses = jax.jit(lambda: [compute_loss(0.0), compute_loss(1e-8)])()
    np.testing.assert_allclose(losses, [-0.5e-6 / (1e-6 + 1e-8), -0.5e-6 / np.sqrt(1e-12 + 1e-8)], rtol=1e-4)


@pytest.mark.parametrize(("strategy", "expected"), [("uniform", [1 / 3] * 3), ("first", [1, 0, 0])])
def test_nash_q_strategy_in_an_empty_table(strategy, expected):
    learner = NashQ(GAME, jaxltl.NashQSettings(capacity=4, unsolved_strategy=strategy))

    @jax.jit
    def get_probabilities():
        view = jaxltl.View(GAME, GAME.reset(KEY), jnp.array(True))
        return learner.policies(learner.init_model(KEY))[0]((), view, 0)[0].probs

    np.testing.assert_allclose(get_probabilities(), expected, atol=1e-6)
