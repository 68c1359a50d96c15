"""Over 1,000 repetitions against known values, no interval misses significantly more often than `delta` allows."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matching_game import MATCHING_GAME, NUM_CONTEXTS, RANDOM_RESPONDER, make_matching_profile

import jaxltl
from jaxltl.verify.best_response import evaluate_baseline_profiles, search_deviations
from jaxltl.verify.exact.values import ExactResult
from jaxltl.verify.nash_conv import measure_nash_conv
from jaxltl.verify.nash_conv_request import NashConvRequest
from jaxltl.verify.responder import ResponderOptions
from jaxltl.verify.satisfaction import measure_satisfaction

pytestmark = pytest.mark.slow

NUM_REPETITIONS = 1000
MAX_MISSES = 73
"""An interval that misses with probability 0.05 exceeds this about once in 1,500 tests."""

KEYS = list(jax.random.split(jax.random.key(0), NUM_REPETITIONS))
HEADS_PROBABILITIES = np.array([0.02, 0.25, 0.4, 0.5, 0.7, 0.9])
CONTINUE_PROBABILITY = 0.9
TRUE_VALUES = 1 - (1 - HEADS_PROBABILITIES) * (1 - CONTINUE_PROBABILITY * HEADS_PROBABILITIES)
"""The probability of heads on the first toss or, if there is one, on the second."""


@dataclasses.dataclass(frozen=True)
class CoinTossEnv:
    """Each agent tosses its own coin, once or twice: episodes differ in length, and the long ones succeed more."""

    agents = tuple(f"agent_{agent}" for agent in range(len(HEADS_PROBABILITIES)))
    atoms = tuple(f"heads_{agent}" for agent in range(len(HEADS_PROBABILITIES)))
    num_actions = 2
    horizon = 2

    def reset(self, key):
        return jnp.zeros(())

    def step(self, key, state, actions):
        heads = dict(zip(self.atoms, actions == 1, strict=True))
        return state, jaxltl.Events(heads, terminated=~jax.random.bernoulli(key, CONTINUE_PROBABILITY))

    def observe(self, state):
        return jnp.zeros((len(HEADS_PROBABILITIES), 1))


@pytest.fixture(scope="module")
def satisfactions():
    """Every threshold equals the true value, so every claim holds with equality."""
    env = CoinTossEnv()
    goals = [jaxltl.Goal(f"F {atom}", true_value) for atom, true_value in zip(env.atoms, TRUE_VALUES, strict=True)]
    game = jaxltl.BoolRewardWrapper(env, dict(zip(env.agents, goals, strict=True)))
    profile = jaxltl.Profile.from_logits(lambda _: np.log([1 - HEADS_PROBABILITIES, HEADS_PROBABILITIES]).T)
    # `satisfaction` traces the profile on every call, so the repetitions bind it once and share the rest of its code.
    bound_profile, checks = profile.bind(game), jaxltl.Checks(episodes=600, delta=0.05)
    results = [measure_satisfaction(game, bound_profile, key, checks, exact=None) for key in KEYS]
    public_result = jaxltl.satisfaction(game, profile, KEYS[0], episodes=600, delta=0.05)
    np.testing.assert_equal(dataclasses.asdict(public_result), dataclasses.asdict(results[0]))
    return results


def stack_field(results, name):
    return np.array([getattr(result, name) for result in results])


def count_misses(results, low, high, true_value):
    return ((stack_field(results, low) > true_value) | (stack_field(results, high) < true_value)).sum(axis=0)


def test_hoeffding_intervals_have_nominal_coverage(satisfactions):
    assert count_misses(satisfactions, "hoeffding_low", "hoeffding_high", TRUE_VALUES).max() <= MAX_MISSES


def test_clopper_pearson_intervals_have_nominal_coverage_and_are_tight(satisfactions):
    counts = count_misses(satisfactions, "low", "high", TRUE_VALUES)
    assert counts.max() <= MAX_MISSES
    assert counts.min() >= 15


def test_joint_verdict_controls_familywise_error_rate(satisfactions):
    assert (stack_field(satisfactions, "joint_verdict") == "refuted").sum() <= MAX_MISSES
    assert (stack_field(satisfactions, "verdicts") == "refuted").any(axis=1).sum() > MAX_MISSES


CHECKS = jaxltl.Checks(
    delta=0.05, epsilon=0.0, search_steps=8, search_rounds=8, search_episodes=64, search_family="own", hindsight_steps=0
)
KEY_BATCHES = [KEYS[offset : offset + 100] for offset in range(0, NUM_REPETITIONS, 100)]


def run_searches(profile):
    return [
        bound
        for keys in KEY_BATCHES
        for bound in measure_nash_conv(
            NashConvRequest(
                MATCHING_GAME,
                [profile] * len(keys),
                keys,
                CHECKS,
                [ExactResult()] * len(keys),
                ResponderOptions(RANDOM_RESPONDER),
            )
        )
    ]


def test_search_controls_false_refutation_rate():
    """Against a uniform opponent, every policy matches with probability 1/2."""
    bounds = run_searches(make_matching_profile(0.5, 0.5))
    assert (stack_field(bounds, "low") > 0).sum() <= MAX_MISSES
    assert (stack_field(bounds, "verdict") == "refuted").sum() <= MAX_MISSES
    assert "certified" not in stack_field(bounds, "verdict")


@pytest.mark.parametrize(("family", "learner_count"), [("own", 1), ("neural", 2)])
def test_candidate_selection_does_not_bias_gain(family, learner_count):
    """The lower bound has slack that would hide a small bias, so this reads the counts behind it."""
    checks = dataclasses.replace(CHECKS, search_family=family, nash_method="search")
    # The learners must differ, or they would propose the same candidates.
    settings = [RANDOM_RESPONDER.settings.replace(steps=CHECKS.search_steps * (1 + index)) for index in range(2)]
    learners = [RANDOM_RESPONDER.replace(settings=entry) for entry in settings[:learner_count]]
    profiles = [make_matching_profile(0.5, 0.5)] * len(KEY_BATCHES[0])
    deviations = []
    for keys in KEY_BATCHES[:3]:
        baselines = evaluate_baseline_profiles(MATCHING_GAME, profiles, keys, CHECKS)
        deviations += search_deviations(MATCHING_GAME, profiles, keys, baselines, learners, checks, [0, 1])
    for agent in (0, 1):
        gains = np.array([by_agent[agent].gained_count - by_agent[agent].lost_count for by_agent in deviations])
        assert gains.std() > 1
        assert abs(gains.mean()) < 4 * gains.std() / len(gains) ** 0.5


def test_search_bounds_cover_gain_when_upper_bound_is_tight():
    """Either agent could always match the other, so its gain is the fraction of contexts in which they differ."""
    bounds, gain = run_searches(make_matching_profile(0, np.arange(NUM_CONTEXTS) < 26)), 26 / NUM_CONTEXTS
    assert count_misses(bounds, "low", "high", 2 * gain) <= MAX_MISSES
    assert count_misses(bounds, "gain_low", "gain_high", gain).max() <= MAX_MISSES
    assert np.median(stack_field(bounds, "high")) < 2 * gain + 0.25
    assert (stack_field(bounds, "verdict") == "refuted").mean() > 0.5
