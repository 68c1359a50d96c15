"""A verdict is given only for a profile that its agents could play, and deviators read only what they may know."""

from unittest import mock

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toy_games import HiddenCoin

import jaxltl
from jaxltl.verify import playability
from jaxltl_envs.pursuit import Pursuit

KEY = jax.random.key(0)


class SampledEnv:
    """The same dynamics without a model. With `noise`, no observation ever repeats."""

    def __init__(self, env, noise=0.0):
        self.env, self.noise = env, noise
        self.agents, self.num_actions, self.atoms, self.horizon = env.agents, env.num_actions, env.atoms, env.horizon

    def reset(self, key):
        return self.env.reset(key) | {"noise": self.noise * jax.random.uniform(jax.random.fold_in(key, 1))}

    def step(self, key, state, actions):
        return self.env.step(key, state, actions)

    def observe(self, state):
        return self.env.observe(state) + state["noise"]


def make_game(env, **options):
    return jaxltl.BoolRewardWrapper(env, dict.fromkeys(env.agents, "P[F right] >= 0.4"), **options)


class ReadsCoin(jaxltl.Policy):
    def __call__(self, memory, view, agent):
        return distrax.Categorical(probs=jax.nn.one_hot(view.env_state["coin"], 2)), memory


class ReadsCoinWithMemory(ReadsCoin):
    def initial_memory(self):
        return jnp.zeros(())


class RemembersObservation(jaxltl.Policy):
    def initial_memory(self):
        return jnp.zeros(())

    def __call__(self, memory, view, agent):
        memory = jnp.maximum(memory, view.observations[agent, 0])
        return distrax.Categorical(probs=jax.nn.one_hot(memory.astype(int), 2)), memory


def make_profile(policy):
    return jaxltl.Profile.from_policies(dict.fromkeys(HiddenCoin.agents, policy))


READS_OWN_ROW = jaxltl.Profile.from_logits(
    lambda observations: jnp.stack([0 * observations[:, 0], observations[:, 0]], 1)
)
READS_SENDER_ROW = jaxltl.Profile.from_logits(
    lambda observations: 99 * jax.nn.one_hot(observations[:1, 0].repeat(2).astype(int), 2)
)
EXPLICIT_GAME, SAMPLED_GAME = make_game(HiddenCoin()), make_game(SampledEnv(HiddenCoin()))
NOISY_GAME = make_game(SampledEnv(HiddenCoin(), noise=0.1))


@pytest.mark.slow
@pytest.mark.parametrize("game", [EXPLICIT_GAME, SAMPLED_GAME], ids=["explicit", "sampled"])
def test_nash_q_rejects_hidden_state(game):
    with pytest.raises(jaxltl.UsageError, match=r"state\['coin'\] is hidden from guesser.*full_information"):
        jaxltl.learner("nashq", game)


def test_solve_rejects_hidden_state_without_full_information():
    with pytest.raises(jaxltl.UsageError, match=r"state\['coin'\] is hidden from guesser.*full_information"):
        jaxltl.solve(EXPLICIT_GAME)
    game = make_game(HiddenCoin(), full_information=True)
    profile = jaxltl.solve(game)
    result = jaxltl.nash_conv(game, profile, KEY)
    assert (result.verdict, result.satisfaction.tolist()) == ("certified", [1, 1])
    assert jaxltl.nash_conv(EXPLICIT_GAME, profile, KEY).verdict == "undecided"


@pytest.mark.slow
@pytest.mark.parametrize("game", [EXPLICIT_GAME, SAMPLED_GAME, NOISY_GAME], ids=["explicit", "sampled", "noisy"])
@pytest.mark.parametrize(
    "profile",
    [make_profile(ReadsCoin()), make_profile(ReadsCoinWithMemory()), READS_SENDER_ROW],
    ids=["state", "state and memory", "other observation"],
)
def test_profile_reading_hidden_state_is_undecided(game, profile):
    result = jaxltl.satisfaction(game, profile, KEY, episodes=200)
    assert result.estimate.tolist() == [1, 1]
    assert (result.verdicts, result.joint_verdict) == (("undecided", "undecided"), "undecided")
    assert "full_information" in result.note


def test_nash_conv_verdict_is_withheld_for_unplayable_profile():
    result = jaxltl.nash_conv(EXPLICIT_GAME, make_profile(ReadsCoin()), KEY)
    assert (result.verdict, result.high < 1e-3) == ("undecided", True)
    assert "guesser reads the environment's state['coin']" in result.note


@pytest.mark.expensive
@pytest.mark.slow
@pytest.mark.parametrize("game", [EXPLICIT_GAME, SAMPLED_GAME, NOISY_GAME], ids=["explicit", "sampled", "noisy"])
@pytest.mark.parametrize("profile", [READS_OWN_ROW, make_profile(RemembersObservation())], ids=["memoryless", "memory"])
def test_profile_reading_only_observations_is_certified(game, profile):
    result = jaxltl.satisfaction(game, profile, KEY, episodes=2000)
    assert (result.joint_verdict, result.note) == ("certified", "")


@pytest.mark.expensive
@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda env: env, SampledEnv], ids=["explicit", "sampled"])
def test_state_determined_by_history_is_readable(wrap):
    game = make_game(wrap(HiddenCoin(horizon=3, reveal_at=0)))
    assert jaxltl.satisfaction(game, make_profile(ReadsCoin()), KEY, episodes=200).joint_verdict == "certified"
    jaxltl.learner("nashq", game)


def test_state_is_readable_only_after_it_is_revealed():
    class ReadsCoinFrom(jaxltl.Policy):
        clock: int

        def __call__(self, memory, view, agent):
            action = view.env_state["coin"] * (view.clock >= self.clock)
            return distrax.Categorical(probs=jax.nn.one_hot(action, 2)), memory

    game = make_game(HiddenCoin(horizon=3, reveal_at=1))
    results = [jaxltl.satisfaction(game, make_profile(ReadsCoinFrom(clock)), KEY, episodes=200) for clock in (0, 1)]
    assert [result.joint_verdict for result in results] == ["undecided", "certified"]


@pytest.mark.expensive
@pytest.mark.slow
def test_responder_reading_hidden_state_does_not_refute():
    class CoinReadingLearner(jaxltl.Learner):
        def init_model(self, key):
            return jnp.zeros(())

        def policies(self, model):
            return (ReadsCoin(),)

        def learn(self, model, window, key, progress):
            return model, jnp.zeros(1)

    learner = CoinReadingLearner(SAMPLED_GAME, jaxltl.Settings(num_envs=1, num_steps=1))
    result = jaxltl.nash_conv(SAMPLED_GAME, READS_OWN_ROW, KEY, learner=learner, search_steps=1, search_episodes=500)
    assert (result.low, result.verdict) == (0, "undecided")


def test_exact_method_skips_search_and_names_hidden_field():
    game = make_game(HiddenCoin(horizon=2))
    with mock.patch.object(jaxltl.Learner, "responding", side_effect=AssertionError("trained")):
        result = jaxltl.nash_conv(game, READS_OWN_ROW, KEY, method="exact")
    assert (result.method, result.verdict, result.low) == ("exact", "undecided", 0)
    assert result.high == pytest.approx(0.5, abs=1e-4)
    assert "state['coin'] is hidden" in result.note


@pytest.mark.slow
def test_inferable_monitor_gives_tight_bounds_and_playable_solution():
    goals = {"player_0": "G !goal_reached", "player_1": "F (intruder_in_gap & X X goal_reached)"}
    game = jaxltl.BoolRewardWrapper(Pursuit(horizon=6, layout="##### #1..# #^#^# #g0g# #####"), goals)
    uniform = jaxltl.Profile.from_logits(lambda _: jnp.zeros((2, 5)))
    result = jaxltl.nash_conv(game, uniform, KEY, method="exact")
    assert (result.verdict, result.low) == ("refuted", pytest.approx(result.high, abs=1e-4))
    assert "infers the monitor state of player_1 from its history" in result.note
    assert jaxltl.nash_conv(game, jaxltl.solve(game), KEY).verdict == "certified"
    deviated = jaxltl.satisfaction(game, uniform.replace(0, result.deviations[0]), KEY, episodes=100)
    np.testing.assert_allclose(deviated.estimate[0], result.best_response[0], atol=1e-6)


class ReadsCoinOnLastStep(jaxltl.Policy):
    def __call__(self, memory, view, agent):
        action = view.env_state["coin"] * (view.clock == view.game.horizon - 1)
        return distrax.Categorical(probs=jax.nn.one_hot(action, 2)), memory


class EarlyNoiseEnv(SampledEnv):
    """Noise is shown on the first step alone, and the coin is tossed on the step after it."""

    def reset(self, key):
        return super().reset(key) | {"coin": jnp.int32(0)}

    def step(self, key, state, actions):
        next_state, events = super().step(key, state, actions)
        coin = jnp.where(state["step"] == 0, jax.random.bernoulli(key), state["coin"])
        return next_state | {"coin": coin, "noise": jnp.zeros(())}, events


class RareNoiseEnv(EarlyNoiseEnv):
    """One episode in five starts with noise, and only those toss the coin."""

    def reset(self, key):
        state = super().reset(key)
        return state | {"noise": state["noise"] * jax.random.bernoulli(jax.random.fold_in(key, 2), 0.2)}

    def step(self, key, state, actions):
        next_state, events = super().step(key, state, actions)
        return next_state | {"coin": jnp.where(state["noise"] > 0, next_state["coin"], state["coin"])}, events


@pytest.mark.expensive
@pytest.mark.slow
@pytest.mark.parametrize(
    "env",
    [
        SampledEnv(HiddenCoin(horizon=600)),
        EarlyNoiseEnv(HiddenCoin(horizon=4), noise=0.1),
        RareNoiseEnv(HiddenCoin(horizon=64), noise=0.1),
    ],
    ids=["late", "noise", "rare noise"],
)
def test_sampling_detects_late_read_and_read_after_noise(env):
    result = jaxltl.satisfaction(make_game(env), make_profile(ReadsCoinOnLastStep()), KEY, episodes=64)
    assert (result.estimate[1], result.joint_verdict) == (1, "undecided")


@pytest.mark.slow
def test_observed_field_is_readable_from_state():
    class ReadsStep(jaxltl.Policy):
        def __call__(self, memory, view, agent):
            return distrax.Categorical(probs=jax.nn.one_hot(view.env_state["step"], 2)), memory

    assert jaxltl.satisfaction(SAMPLED_GAME, make_profile(ReadsStep()), KEY, episodes=2000).joint_verdict == "certified"


def test_decoy_test_of_logits_profile_is_traced_once_for_all_agents():
    function = mock.Mock(side_effect=lambda observations: observations[:, :2])
    profile = jaxltl.Profile.from_logits(lambda observations: function(observations)).bind(SAMPLED_GAME)
    assert playability.explain_unplayable(SAMPLED_GAME, profile, [0]) == ""
    function.reset_mock()
    assert playability.explain_unplayable(SAMPLED_GAME, profile, [1]) == ""
    function.assert_not_called()


def test_signed_zero_is_neither_observed_nor_hidden():
    class SignedZero(HiddenCoin):
        def starts(self):
            return jnp.array([0.0, -0.0]), jnp.full(2, 0.5)

        def apply(self, state, outcomes):
            return state, jaxltl.Events({"right": outcomes[1] == 1})

        def observe(self, state):
            return jnp.full((2, 1), state)

    game = make_game(SignedZero())
    assert not jnp.signbit(game.observe(game.init_from_env_state(jnp.float32(-0.0)))).any()
    assert jaxltl.nash_conv(game, jaxltl.solve(game), KEY).verdict == "certified"


class ContinuousCoin(SampledEnv):
    """A positive action guesses 1."""

    action_bounds = (-1.0, 1.0)

    def __init__(self):
        super().__init__(HiddenCoin())
        self.num_actions = 1

    def step(self, key, state, actions):
        return super().step(key, state, (actions[:, 0] > 0).astype(int))


class GaussianGuess(jaxltl.Policy):
    coin_weight: float

    def __call__(self, memory, view, agent):
        mean = self.coin_weight * (2.0 * view.env_state["coin"] - 1)
        return distrax.Normal(mean[None], jnp.full(1, 0.01)), memory


@pytest.mark.slow
@pytest.mark.parametrize(("coin_weight", "probability", "verdict"), [(0.0, 0.5, "certified"), (1.0, 1, "undecided")])
def test_continuous_policy_is_certified_only_if_it_ignores_hidden_state(coin_weight, probability, verdict):
    result = jaxltl.satisfaction(
        make_game(ContinuousCoin()), make_profile(GaussianGuess(coin_weight)), KEY, episodes=2000
    )
    assert (result.estimate[1], result.joint_verdict) == (pytest.approx(probability, abs=0.05), verdict)


def test_repeated_satisfaction_calls_sample_for_playability_once():
    first = jaxltl.satisfaction(SAMPLED_GAME, make_profile(ReadsCoin()), KEY, episodes=200)
    with mock.patch.object(playability, "_find_hidden_input_by_sampling", side_effect=AssertionError("sampled again")):
        second = jaxltl.satisfaction(SAMPLED_GAME, make_profile(ReadsCoin()), jax.random.key(1), episodes=200)
    assert "state['coin'] is hidden" in second.note
    assert second.note == first.note


class HiddenActionLock:
    """Both agents observe for how many steps `guesser` has played only 1. `coin` is the last action of `sender`."""

    agents, num_actions, atoms, horizon = HiddenCoin.agents, 2, ("right",), 24

    def reset(self, key):
        return {"coin": jnp.int32(0), "count": jnp.int32(1)}

    def step(self, key, state, actions):
        count = (state["count"] + 1) * (state["count"] > 0) * actions[1]
        return {"coin": actions[0], "count": count}, jaxltl.Events({"right": count == self.horizon})

    def observe(self, state):
        return jnp.full((2, 1), state["count"], jnp.float32)


class ReadsCoinAtEndOfLock(jaxltl.Policy):
    """Uniform play reaches the step that reads the coin in one of 2**23 episodes."""

    def __call__(self, memory, view, agent):
        is_reading = (view.observations[agent, 0] == view.game.horizon) & (agent == 1)
        return distrax.Categorical(probs=jax.nn.one_hot(jnp.where(is_reading, view.env_state["coin"], 1), 2)), memory


class RareNoiseCoin(SampledEnv):
    """One episode in five shows noise, which never repeats. The coin is 0 in all others."""

    def reset(self, key):
        is_noisy = jax.random.bernoulli(jax.random.fold_in(key, 2), 0.2)
        state = self.env.reset(key) | {"noise": jax.random.uniform(jax.random.fold_in(key, 1), (2,))}
        return jax.tree.map(lambda leaf: leaf * is_noisy, state)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "policy"),
    [(HiddenActionLock(), ReadsCoinAtEndOfLock()), (RareNoiseCoin(HiddenCoin()), ReadsCoin())],
    ids=["repeated only by the profile", "never repeated"],
)
def test_read_at_observation_that_uniform_play_does_not_repeat_is_detected(env, policy):
    game = make_game(env)
    assert "guesser reads more than" in playability.explain_unplayable(game, make_profile(policy).bind(game), [1])
