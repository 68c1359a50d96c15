"""NashConv bounds under partial observability, and without an exact model."""

import dataclasses
from collections.abc import Callable
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matching_game import MATCHING_GAME, RANDOM_RESPONDER, ContextPolicy, make_matching_profile

import jaxltl
from jaxltl.learners.nash_q.learner import NashQ
from jaxltl.verify.exact.model import find_partially_observing_agents
from jaxltl.verify.exact.values import ExactResult, compute_exact_values
from jaxltl.verify.nash_conv import measure_nash_conv
from jaxltl.verify.nash_conv_request import NashConvRequest
from jaxltl.verify.responder import ResponderOptions, select_responders

KEY = jax.random.key(0)
NO_MODEL = ExactResult(failure_reason="no model")


@dataclasses.dataclass(frozen=True)
class CoinEnv(jaxltl.ExplicitEnv):
    """One agent guesses a coin that lands on side 1 with probability 0.7. It observes `encode_side(side)`."""

    encode_side: Callable
    outcome_total: float = 1.0

    agents = ("guesser",)
    num_actions = 2
    atoms = ("right",)
    horizon = 1

    def starts(self):
        return jnp.arange(2), jnp.array([0.3, 0.7])

    def outcome_probabilities(self, state):
        return self.outcome_total * jnp.eye(2)[None]

    def apply(self, state, outcomes):
        return state, jaxltl.Events({"right": outcomes[0] == state})

    def features(self, state):
        return self.encode_side(state)

    def observe(self, state):
        return self.features(state).array()


def make_dense_features(values):
    return jaxltl.Features.from_array(jnp.reshape(values, (1, 1)))


def make_coin_game(encode_side, goal="right", **options):
    return jaxltl.BoolRewardWrapper(CoinEnv(encode_side, **options), {"guesser": goal})


def make_guess_profile(side):
    return jaxltl.Profile(("guesser",), (ContextPolicy(np.full(2, side, np.float32)),))


@pytest.fixture(scope="module")
def hidden_coin_results():
    """NashConv of guessing side 1 and of guessing side 0 of a hidden coin, with a PPO best response."""
    game, profiles = make_coin_game(lambda side: make_dense_features(0)), [make_guess_profile(1), make_guess_profile(0)]
    responder = jaxltl.learner(
        "ippo", game, num_envs=64, num_steps=1, minibatches=1, hidden=(4,), restart_probability=0
    )
    checks = jaxltl.Checks(search_steps=20_000, search_episodes=4000, search_family="own")
    exact = [ExactResult(compute_exact_values(game, profile)) for profile in profiles]
    return measure_nash_conv(NashConvRequest(game, profiles, [KEY, KEY], checks, exact, ResponderOptions(responder)))


@pytest.mark.expensive
@pytest.mark.slow
def test_gain_from_hidden_state_does_not_refute(hidden_coin_results):
    assert (hidden_coin_results[0].method, hidden_coin_results[0].verdict, hidden_coin_results[0].low) == (
        "exact+search",
        "undecided",
        0,
    )
    assert hidden_coin_results[0].high == pytest.approx(0.3, abs=1e-4)
    assert "hidden" in hidden_coin_results[0].note


@pytest.mark.slow
def test_gain_without_hidden_state_refutes(hidden_coin_results):
    assert hidden_coin_results[1].verdict == "refuted"
    assert 0.3 < hidden_coin_results[1].low <= 0.4
    assert hidden_coin_results[1].high == pytest.approx(0.7, abs=1e-4)


def test_gain_from_observed_state_refutes():
    result = jaxltl.nash_conv(make_coin_game(make_dense_features), make_guess_profile(1), KEY)
    assert (result.method, result.verdict) == ("exact", "refuted")
    assert (result.low, result.high) == pytest.approx((0.3, 0.3), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "encode_side",
    [
        pytest.param(lambda side: make_dense_features((side - 0.5) * 0.0), id="a negative number times zero is -0.0"),
        pytest.param(
            lambda side: jaxltl.Features.from_indices(jnp.array([[side, 1 - side]]), (0.0, 0.0)),
            id="marks in another order",
        ),
        pytest.param(
            lambda side: jaxltl.Features(jnp.reshape(side, (1, 1)), jnp.zeros((1, 0)), (0.0, 0.0), jnp.zeros((1, 1))),
            id="a mark of height 0",
        ),
    ],
)
def test_equal_observations_hide_state_in_any_encoding(encode_side):
    game = make_coin_game(encode_side)
    assert (game.env.observe(jnp.int32(0)) == game.env.observe(jnp.int32(1))).all()
    assert find_partially_observing_agents(game) == [0]
    profile = make_guess_profile(0.5)
    assert not isinstance(select_responders(game, profile, jaxltl.Checks(), ResponderOptions())[0], NashQ)
    # Always guessing side 1 gains 0.2, and reading the coin would gain 0.5.
    result = jaxltl.nash_conv(game, profile, KEY, method="exact")
    assert result.low <= 0.2 <= result.high


def test_rounded_probabilities_do_not_refute_true_claim():
    game = make_coin_game(make_dense_features, goal="P[right | !right] >= 1", outcome_total=0.99992)
    result = jaxltl.satisfaction(game, make_guess_profile(1), KEY, episodes=100)
    assert (result.method, result.sampled[0], result.verdicts) == ("exact", 1, ("certified",))


def run_matching_nash_conv(first_probability, second_probability, method="auto"):
    settings = {"search_steps": 1, "search_episodes": 500}
    return jaxltl.nash_conv(
        MATCHING_GAME,
        make_matching_profile(first_probability, second_probability),
        KEY,
        method=method,
        learner=RANDOM_RESPONDER,
        **settings,
    )


def test_high_satisfaction_is_certified_without_model():
    result = run_matching_nash_conv(1, 1)
    assert (result.method, result.verdict, result.low) == ("search", "certified", 0)
    assert 0 < result.high < 0.05


def test_auto_skips_search_when_upper_bound_certifies():
    searched = run_matching_nash_conv(0.998, 1, "search")
    with mock.patch("jaxltl.verify.nash_conv.search_deviations", side_effect=AssertionError("searched")):
        skipped = run_matching_nash_conv(0.998, 1)
        with pytest.raises(AssertionError, match="searched"):
            run_matching_nash_conv(0.998, 1, "search")
    assert (skipped.verdict, skipped.high) == ("certified", searched.high)
    assert "none was searched for" in skipped.note


@pytest.mark.slow
def test_unsuccessful_search_does_not_certify():
    """Agent 0 could gain 0.1 by always taking action 1, but a random policy is worse than its baseline."""
    result = run_matching_nash_conv(0.9, 1)
    assert (result.verdict, result.low, result.gains[0]) == ("undecided", 0, 0)
    assert result.high > 0.1


@pytest.mark.expensive
@pytest.mark.slow
def test_tabular_responder_requires_full_observability_and_ignores_hidden_state():
    class AsymmetricCoinEnv(CoinEnv):
        """The coin is observed only by the second agent."""

        agents = ("guesser", "observer")

        def outcome_probabilities(self, state):
            return jnp.stack([jnp.eye(2)] * 2)

    env = AsymmetricCoinEnv(lambda side: jaxltl.Features.from_array(jnp.array([[0], [side]])))
    game = jaxltl.BoolRewardWrapper(env, {"guesser": "right", "observer": "right"})
    profile = jaxltl.Profile.from_logits(lambda _: jnp.zeros((2, 2)))
    assert not isinstance(select_responders(game, profile, jaxltl.Checks(), ResponderOptions())[0], NashQ)
    assert isinstance(
        select_responders(
            make_coin_game(make_dense_features), make_guess_profile(0), jaxltl.Checks(), ResponderOptions()
        )[0],
        NashQ,
    )
    for counterfactual_replay in (False, True):
        settings = jaxltl.NashQSettings(steps=8192, capacity=16, counterfactual_replay=counterfactual_replay)
        learner = NashQ(game, settings).responding(profile, "guesser")
        deviated = learner.profile(learner.train(KEY)[0])
        assert compute_exact_values(game, deviated).satisfaction[0] == pytest.approx(0.7)


def test_always_satisfied_agent_is_not_searched():
    game = make_coin_game(make_dense_features, goal="right | !right")
    with mock.patch.object(jaxltl.Learner, "responding", side_effect=AssertionError("trained")):
        result = jaxltl.nash_conv(
            game, make_guess_profile(1), KEY, method="search", learner=RANDOM_RESPONDER, search_episodes=100
        )
    assert (result.low, result.gains[0]) == (0, 0)
    assert result.high == pytest.approx(1 - (0.05 / 3) ** (1 / 100))


@pytest.mark.slow
def test_batched_result_matches_single_profile():
    profiles, keys = (
        [make_matching_profile(1, 1), make_matching_profile(0, 1), make_matching_profile(0, 0)],
        list(jax.random.split(KEY, 3)),
    )
    checks = jaxltl.Checks(search_steps=1, search_episodes=500, search_family="own")
    batched = measure_nash_conv(
        NashConvRequest(MATCHING_GAME, profiles, keys, checks, [NO_MODEL] * 3, ResponderOptions(RANDOM_RESPONDER))
    )
    (single,) = measure_nash_conv(
        NashConvRequest(MATCHING_GAME, profiles[1:2], keys[1:2], checks, [NO_MODEL], ResponderOptions(RANDOM_RESPONDER))
    )
    assert [result.verdict for result in batched] == ["certified", "refuted", "certified"]
    assert (batched[1].low, batched[1].high, batched[1].note) == (single.low, single.high, single.note)
