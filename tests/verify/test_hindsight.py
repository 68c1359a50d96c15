"""The hindsight bound against closed forms and Storm."""

import csv
import dataclasses
import json
from unittest import mock

import distrax
import hidden_model
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matching_game import MATCHING_GAME, NUM_CONTEXTS, RANDOM_RESPONDER, ContextPolicy, make_matching_profile

import jaxltl
from jaxltl.cli.display import print_verdicts
from jaxltl.verify import upper_bounds
from jaxltl.verify.exact.values import NonFinitePolicyError
from jaxltl.verify.hindsight import simulator
from jaxltl.verify.hindsight.bound import BoundRequest, bound_gain_by_hindsight
from jaxltl.verify.hindsight.search import HindsightSearch
from jaxltl.verify.intervals import compute_mean_upper_bound

KEY = jax.random.key(0)


def make_search(game, profile, agent=0, max_frontier=128, steps=10**7):
    return HindsightSearch(simulator.Simulator(game, profile), agent, max_frontier, steps)


@pytest.mark.parametrize(("alpha", "beta"), [(0.02, 0.5), (0.1, 0.1), (2, 20)])
def test_mean_upper_bound_has_nominal_coverage_and_narrows_with_variance(alpha, beta):
    samples, mean = np.random.default_rng(0).beta(alpha, beta, (100, 200)), alpha / (alpha + beta)
    bounds = np.array([compute_mean_upper_bound(row, 0.1) for row in samples])
    assert (bounds < mean).mean() <= 0.1
    assert np.median(bounds) < mean + 4 * samples.std() / 200**0.5 + 4 / 200


def test_mean_upper_bound_allows_for_unseen_rare_value():
    """A variable that is 1 with this probability, and otherwise 0, gives 100 zeros with probability `delta`."""
    rare_probability = 1 - 0.05 ** (1 / 100)
    assert rare_probability <= compute_mean_upper_bound(np.zeros(100), 0.05) < 1.3 * rare_probability
    assert compute_mean_upper_bound(np.ones(100), 0.05) == 1


@dataclasses.dataclass(frozen=True)
class EchoEnv:
    """The state shows the caller's first action for one step. The last atom holds if the echo then takes action 1.

    The caller's action 3 is illegal. The state also holds a typed key, which the host cannot store as it is.
    """

    agents = ("caller", "echo")
    num_actions = 4
    atoms = ("answered",)
    horizon = 3

    def reset(self, key):
        return {"time": jnp.int32(0), "call": jnp.int32(0), "key": key}

    def step(self, key, state, actions):
        next_state = {"time": state["time"] + 1, "call": actions[0] * (state["time"] == 0), "key": key}
        return next_state, jaxltl.Events({"answered": (state["time"] == 2) & (actions[1] == 1)})

    def action_masks(self, state):
        return jnp.array([[True, True, True, False], [True] * 4])

    def observe(self, state):
        return jnp.full((2, 1), state["call"])


class RememberingPolicy(jaxltl.Policy):
    """Remembers the call, and acts with `logits[call]` from the step after it was visible."""

    logits: jax.Array

    def initial_memory(self):
        return jnp.int32(0)

    def __call__(self, memory, view, agent):
        return distrax.Categorical(jnp.asarray(self.logits)[memory]), memory + view.env_state["call"]


class StackableRememberingPolicy(RememberingPolicy):
    def pad(self, game):
        return self


ECHO_GAME = jaxltl.BoolRewardWrapper(EchoEnv(), dict.fromkeys(EchoEnv.agents, "F answered"))


def make_echo_profile(answered_call=None, nan_call=None, nan_agent=1, policy_type=RememberingPolicy):
    """The caller always takes action 0. The echo answers only `answered_call`."""
    actions = np.zeros((2, 4), int)
    actions[1] = np.arange(4) == answered_call
    logits = np.where(np.arange(4) == actions[..., None], 0, -np.inf).astype(np.float32)
    logits[nan_agent, np.arange(4) == nan_call] = np.nan
    return jaxltl.Profile(ECHO_GAME.agents, tuple(map(policy_type, logits)))


def sample_echo_gains(profile, num_samples=1, **limits):
    samples = make_search(ECHO_GAME, profile, **limits).sample_gains(0, 5, num_samples)
    return set(samples.values), set(samples.overflowed)


@pytest.mark.parametrize("policy_type", [RememberingPolicy, StackableRememberingPolicy])
@pytest.mark.parametrize(("answered_call", "expected_gain"), [(None, 0), (0, 0), (1, 1), (2, 1), (3, 0)])
def test_search_distinguishes_opponent_memories_and_obeys_masks(policy_type, answered_call, expected_gain):
    profile = make_echo_profile(answered_call, policy_type=policy_type)
    assert sample_echo_gains(profile) == sample_echo_gains(profile, num_samples=4) == ({expected_gain}, {False})


def test_frontier_overflow_counts_as_success():
    """Three calls give three states. On the next step, nine sequences merge into three."""
    assert sample_echo_gains(make_echo_profile(), max_frontier=3) == ({0}, {False})
    assert sample_echo_gains(make_echo_profile(), max_frontier=2) == ({1}, {True})


def test_memory_limit_counts_as_success():
    """The limit holds the first step's 3 edges, but not the second step's 9."""
    with mock.patch("jaxltl.verify.hindsight.search._MAX_BATCH_BYTES", 1000):
        assert sample_echo_gains(make_echo_profile()) == ({1}, {True})


@pytest.mark.parametrize("chunk_count", range(6))
def test_step_limit_counts_as_success_and_is_not_exceeded(chunk_count):
    """The baseline and the deviator each need one chunk for each of three steps."""
    search = make_search(ECHO_GAME, make_echo_profile(), steps=chunk_count * simulator.CHUNK_SIZE + 1)
    samples = search.sample_gains(0, 5, 1)
    assert (set(samples.values), set(samples.overflowed), search.remaining_steps) == ({1}, {True}, 1)


def test_nan_policy_is_an_error_on_path_and_a_success_off_path():
    with pytest.raises(NonFinitePolicyError):
        sample_echo_gains(make_echo_profile(nan_call=0))
    assert sample_echo_gains(make_echo_profile(nan_call=2)) == ({1}, {False})
    assert sample_echo_gains(make_echo_profile(nan_call=2, nan_agent=0)) == ({0}, {False})


def test_agents_profiles_and_sample_counts_share_programs():
    sample_echo_gains(make_echo_profile())
    programs = (simulator._reset, simulator._evaluate_policies, simulator._step)
    cache_sizes = [program._cache_size() for program in programs]
    make_search(ECHO_GAME, make_echo_profile(2), agent=1, max_frontier=500).sample_gains(1, 300, 4)
    assert [program._cache_size() for program in programs] == cache_sizes


def run_matching_nash_conv(*probabilities, **settings):
    settings = {"learner": RANDOM_RESPONDER, "search_steps": 1, "search_episodes": 500, **settings}
    return jaxltl.nash_conv(MATCHING_GAME, make_matching_profile(*probabilities), KEY, **settings)


@pytest.fixture
def searched_agents():
    """Replace the deviation search by one that finds nothing, and collect the agents that it is asked for."""
    calls = []

    def record_search(game, profiles, keys, baselines, learner, checks, agents, *_):
        calls.extend(agents)
        return [
            jaxltl.verify.best_response.make_baseline_deviations(game, profile, baseline, agents)
            for profile, baseline in zip(profiles, baselines, strict=True)
        ]

    with mock.patch("jaxltl.verify.nash_conv.search_deviations", record_search):
        yield calls


def test_more_draws_remove_the_gain_from_foreseeing_a_mixed_strategy():
    """One draw reveals the opponent's action. The true gain is 0.6 - (0.3 * 0.6 + 0.7 * 0.4) = 0.14."""
    search = make_search(MATCHING_GAME, make_matching_profile(0.3, 0.6).bind(MATCHING_GAME))
    assert search.sample_gains(0, 4000, 1).values.mean() == pytest.approx(0.54, abs=0.03)
    assert search.sample_gains(0, 4000, 16).values.mean() == pytest.approx(0.14, abs=0.01)


@pytest.mark.slow
def test_upper_bound_has_nominal_coverage():
    """The true gain is 0.14, and each repetition has its own pilot."""
    profile, checks = make_matching_profile(0.3, 0.6).bind(MATCHING_GAME), jaxltl.Checks(search_episodes=200)
    request = BoundRequest(0, failure_rate=0.54, known_bound=1, negligible_gain=0, is_certifiable=True, delta=0.3)
    game_simulator, rng = simulator.Simulator(MATCHING_GAME, profile), np.random.default_rng(0)
    with mock.patch("jaxltl.verify.hindsight.bound._SAMPLE_COUNTS", (1, 4)):
        bounds = np.array([bound_gain_by_hindsight(game_simulator, request, rng, checks) for _ in range(100)])
    assert (bounds < 0.14).mean() <= 0.3
    assert np.median(bounds) < 0.25


@pytest.mark.slow
def test_auto_certifies_mixed_equilibrium_without_deviator(searched_agents):
    result = run_matching_nash_conv(0.5, 0.5)
    assert (result.verdict, result.gain_high_sources, searched_agents) == ("certified", ("hindsight",) * 2, [])
    assert result.gain_low_sources == ("none", "none")
    disabled = run_matching_nash_conv(0.5, 0.5, hindsight_steps=0)
    assert (disabled.verdict, disabled.gain_high_sources) == ("undecided", ("failure_rate",) * 2)


@pytest.mark.slow
def test_agent_with_negligible_upper_bound_gets_no_deviator(searched_agents):
    """Agent 1 already plays its best response, and agent 0 could gain all that it fails."""
    result = run_matching_nash_conv(0.7, 1, epsilon=0.1)
    assert (result.gain_high_sources, searched_agents) == (("failure_rate", "hindsight"), [0])


@pytest.mark.slow
def test_scoring_episodes_are_fresh_and_budget_is_respected():
    with (
        mock.patch.object(
            HindsightSearch, "sample_gains", autospec=True, side_effect=HindsightSearch.sample_gains
        ) as sample,
        mock.patch.object(simulator, "_step", wraps=simulator._step) as step,
    ):
        result = run_matching_nash_conv(0.3, 0.6, method="hindsight", hindsight_steps=20_000, search_episodes=500)
    assert (result.method, result.gain_high_sources) == ("hindsight", ("hindsight",) * 2)
    assert np.all(result.gain_high >= [0.14, 0.24])
    assert step.call_count * simulator.CHUNK_SIZE <= 2 * 20_000
    seeds = [call.args[1] for call in sample.call_args_list]
    for agent in (0, 1):
        scoring_seed = [call.args[1] for call in sample.call_args_list if call.args[0].agent == agent][-1]
        assert seeds.count(scoring_seed) == 1


class UniformLearner(jaxltl.Learner):
    """Keeps the mixed equilibrium of the matching game, in which each agent fails half of the time."""

    settings_type = jaxltl.Settings

    def init_model(self, key):
        return jnp.full(NUM_CONTEXTS, 0.5)

    def policies(self, model):
        return (ContextPolicy(model),) * 2

    def learn(self, model, window, key, progress):
        return model, jnp.zeros(2)


@pytest.mark.slow
@pytest.mark.usefixtures("skip_figure_rendering")
def test_outputs_name_the_source_of_each_bound(tmp_path, capsys):
    task = jaxltl.Task("matching", MATCHING_GAME.env, dict.fromkeys(MATCHING_GAME.agents, "matched"))
    settings = {"seeds": 1, "steps": 1, "num_envs": 1, "num_steps": 1, "episodes": 500, "search_episodes": 500}
    run = jaxltl.run(task, UniformLearner, out=tmp_path / "run", **settings)
    (record,) = json.loads((run.path / "results.json").read_text())["runs"]
    gain = record["nash_conv"]["agents"]["ann"]
    assert (gain["low_source"], gain["high_source"]) == ("none", "hindsight")
    print_verdicts(run.game, run.records)
    assert f"at most {gain['high']:.4f} (hindsight)" in capsys.readouterr().out
    page = jaxltl.report(run.path)
    assert "Upper: hindsight 2. Lower: none 2." in page.read_text()
    with (page.with_name("report-files") / "seeds.csv").open() as file:
        row = next(csv.DictReader(file))
    assert (float(row["gain_high"]), row["gain_high_source"]) == (gain["high"], "hindsight")


def test_auto_gives_up_after_one_probe_if_searches_overflow():
    baseline, checks = np.zeros((100, 2), bool), jaxltl.Checks(hindsight_frontier=1)
    baseline[:, 1] = True
    with mock.patch.object(simulator, "_step", wraps=simulator._step) as step:
        bounds = upper_bounds.bound_gains(ECHO_GAME, make_echo_profile(), KEY, baseline, checks)
    assert (bounds[0], step.call_count) == (upper_bounds.UpperBound(1, "failure_rate"), 1)


@pytest.mark.parametrize("uses_hindsight", [False, True])
def test_delta_shares_sum_to_delta(uses_hindsight):
    shares = upper_bounds.split_delta(jaxltl.Checks(delta=0.06), 3, uses_hindsight)
    assert 3 * ((1 + uses_hindsight) * shares.upper + 2 * shares.lower) == pytest.approx(0.06)


def test_hindsight_method_rejects_zero_budget():
    with pytest.raises(jaxltl.UsageError, match="requires hindsight_steps above 0"):
        run_matching_nash_conv(1, 1, method="hindsight", hindsight_steps=0)


@pytest.mark.slow
def test_bounds_contain_storm_gains_of_random_games(tmp_path):
    """These have masks, early termination and a `<=` goal. `benchmarks/hindsight.py` checks 200 more."""
    excess_gains, failure_excess_gains = [], []
    for case in hidden_model.iter_cases(100, 8, tmp_path, num_actions=(2, 3), horizon=3, num_draws=2):
        result = jaxltl.nash_conv(
            case.game, case.profile, KEY, method="hindsight", hindsight_steps=200_000, search_episodes=2000
        )
        assert np.all(result.gain_high >= case.gains)
        excess_gains.append(result.gain_high - case.gains)
        failure_excess_gains.append(1 - case.satisfaction - case.gains)
        for agent, gain in enumerate(case.gains):
            gains = make_search(case.game, case.profile.bind(case.game), agent).sample_gains(0, 200, 16).values
            margin = 4 * gains.std() / 200**0.5 + 0.005
            assert gains.min() >= 0
            assert gain - margin <= gains.mean() <= gain + margin + 0.06
    assert np.mean(excess_gains) < np.mean(failure_excess_gains) / 2
