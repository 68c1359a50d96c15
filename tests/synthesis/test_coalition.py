import dataclasses
import itertools

import jax
import jax.numpy as jnp
import pytest
from coalition_games import LTLF, SMALL_GAMES, WET, HideOrRun, Matching, MediumAccess, compute_oracle_value
from toy_games import HiddenCoin, Lottery

import jaxltl
from jaxltl import compute_coalition_value
from jaxltl.normal_form import zero_sum


def assert_value(result, expected):
    assert result.value == pytest.approx(expected, abs=1e-6)
    assert result.low - 1e-12 <= expected <= result.high + 1e-12
    assert 0 <= result.low <= result.value <= result.high <= 1
    assert result.high - result.low < 3e-5


@pytest.mark.parametrize("horizon", [5, 100])
def test_hide_or_run_matches_prism_games(horizon):
    assert_value(compute_coalition_value(HideOrRun(horizon), ["runner"], "F home"), (horizon - 1) / horizon)


@pytest.mark.parametrize(
    ("coalition", "formula", "objective", "expected"),
    [
        (["thrower"], "F home", "min", 0.8),
        (["thrower"], "F home", "max", 0.8),  # The stage game is symmetric.
        (["thrower", "runner"], "F home", "max", 1),
        ([], "F home", "max", 0),
        ([], "F home", "min", 1),
        ([0], jaxltl.Monitor.from_formula("F[0:2] home"), "max", 2 / 3),
        ([], "true", "max", 1),
    ],
)
def test_hide_or_run_coalitions_and_objectives(coalition, formula, objective, expected):
    assert_value(compute_coalition_value(HideOrRun(), coalition, formula, objective), expected)


def test_medium_access_grand_coalition_matches_prism_games_equilibrium():
    """The published best equilibrium, (0.81, 0.81), alternates the users. No joint strategy is better for either."""
    env = MediumAccess()
    assert_value(compute_coalition_value(env, env.agents, "F done_0"), 0.81)
    assert_value(compute_coalition_value(env, env.agents, "F done_0 & F done_1"), 0.81**2)


def test_members_correlate_their_actions():
    """Independent members would guarantee only 1/4."""
    result = compute_coalition_value(Matching(), ["right", "left"], "win")
    assert_value(result, 1 / 2)
    assert (result.coalition, result.opponents, result.num_states) == (("left", "right"), ("guesser",), 1)
    assert_value(compute_coalition_value(Matching(), ["guesser"], "!win"), 1 / 2)


def make_random_query(seed, num_actions, horizon, num_draws):
    env = SMALL_GAMES["make_random_env"](seed, num_actions, horizon, num_draws, num_states=3, num_outcomes=3)
    return env, SMALL_GAMES["sample_formulas"](seed, env)[seed % len(num_actions)]


@pytest.mark.expensive
@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "num_actions", "horizon", "num_draws"),
    [(0, (3, 4), 3, 2), (1, (4, 4), 3, 0), (3, (4, 2, 3), 2, 2)],
)
def test_random_games_match_linear_programming(seed, num_actions, horizon, num_draws):
    env, tree = make_random_query(seed, num_actions, horizon, num_draws)
    agents, mixing_gains = range(len(num_actions)), []
    coalitions = [members for size in range(len(agents) + 1) for members in itertools.combinations(agents, size)]
    for coalition in coalitions:
        objective = ("max", "min")[seed % 2]
        expected = compute_oracle_value(env, coalition, tree, objective)
        assert_value(compute_coalition_value(env, coalition, LTLF["format_formula_tree"](tree), objective), expected)
        pure_value = compute_oracle_value(env, coalition, tree, objective, lambda payoffs: payoffs.min(axis=1).max())
        mixing_gains.append(abs(expected - pure_value))
    assert max(mixing_gains) > 1e-3


def test_bounds_hold_for_suboptimal_stage_strategies(monkeypatch):
    def get_uniform_strategies(payoffs, masks):
        return zero_sum.ActionArrays(*(mask / mask.sum(axis=0) for mask in masks))

    monkeypatch.setattr(zero_sum, "solve_zero_sum_games", get_uniform_strategies)
    result = compute_coalition_value(HideOrRun(), ["runner"], "F home")
    # The thrower's best response throws at once. The runner's hides for four steps, and then runs if it has to.
    assert (result.low, result.high) == pytest.approx((1 / 2 - 1e-5, 1 - 1 / 2**5 + 1e-5), abs=1e-9)


def test_game_supplies_extra_atoms_and_its_goals_are_ignored():
    goals = {"runner": "G !home", "thrower": "X X home"}
    game = jaxltl.BoolRewardWrapper(HideOrRun(), goals, extra_atoms={"dry": lambda state: state != WET})
    with jax.enable_x64(True):
        assert_value(compute_coalition_value(game, ["runner"], "G dry & F home"), 0.8)


def test_hidden_state_requires_full_information():
    with pytest.raises(jaxltl.UsageError, match=r"state\['coin'\] is hidden from guesser; set full_information=true"):
        compute_coalition_value(HiddenCoin(), ["guesser"], "F right")
    assert_value(compute_coalition_value(HiddenCoin(), ["guesser"], "F right", full_information=True), 1)
    game = jaxltl.BoolRewardWrapper(HiddenCoin(), dict.fromkeys(HiddenCoin.agents, "F right"), full_information=True)
    assert_value(compute_coalition_value(game, ["guesser"], "F right"), 1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"coalition": ["runer"]}, "unknown agent 'runer'; did you mean 'runner'"),
        ({"coalition": "runner"}, r"expected a list of agents, such as \['runner'\]"),
        ({"coalition": None}, "coalition is None"),
        ({"coalition": ["runner", 0]}, "'runner' more than once"),
        ({"formula": "F hom"}, "the formula uses atom 'hom'; did you mean 'home'"),
        ({"formula": "F (home"}, r"F \(home"),
        ({"formula": "P[F home] <= 0.5"}, "has a threshold"),
        ({"formula": '<<thrower>>Pmax=? [ F "home" ]'}, "but the property has <<thrower>>"),
        ({"formula": 'Pmin=? [ F "home" ]', "objective": "max"}, "the property asks for Pmin"),
        ({"formula": None}, "formula is None"),
        ({"objective": "best"}, "unknown objective 'best'; choose from max, min"),
        ({"full_information": "false"}, "expected True or False"),
        ({"env": "stag_hunt"}, "environment"),
        ({"env": Lottery(), "coalition": [], "formula": "F win"}, "can be enumerated, but the environment is neither"),
        ({"env": Matching(33), "coalition": [1], "formula": "win"}, "33 and 1,089 joint actions"),
    ],
)
def test_invalid_argument_raises_usage_error(changes, message):
    with pytest.raises(jaxltl.UsageError, match=message):
        compute_coalition_value(**{"env": HideOrRun(), "coalition": ["runner"], "formula": "F home", **changes})


def test_oversized_stage_games_raise_usage_error(monkeypatch):
    monkeypatch.setattr("jaxltl.synthesis.coalition.MAX_TRANSITIONS", 7)
    with pytest.raises(jaxltl.UsageError, match="8 joint actions; the limit of a coalition query with 1 states is 7"):
        compute_coalition_value(Matching(), [], "win")


def test_state_without_legal_action_raises_usage_error():
    @dataclasses.dataclass(frozen=True)
    class Deadlock(HideOrRun):
        def action_masks(self, state):
            return jnp.ones((2, 2), bool).at[1].set(state != WET)

    with pytest.raises(jaxltl.UsageError, match="gives thrower no legal action"):
        compute_coalition_value(Deadlock(), ["runner"], "F home")
