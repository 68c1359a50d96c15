import dataclasses

import pytest
from lottery_game import Lottery

import jaxltl
from jaxltl.game.goals import parenthesize_stored_goal


def get_goal_texts(goals, num_players=3, **options):
    return list(map(str, jaxltl.BoolRewardWrapper(Lottery(num_players), goals, **options).requirements))


def test_template_fills_in_own_index_and_cyclic_neighbours():
    assert get_goal_texts({"player_{i}": "P[!won_{i-1} U (won_{i} & won_{i + 1})] > 0.25"}) == [
        "P[!won_2 U (won_0 & won_1)] > 0.25",
        "P[!won_0 U (won_1 & won_2)] > 0.25",
        "P[!won_1 U (won_2 & won_0)] > 0.25",
    ]


def test_own_goal_and_team_goal_override_template():
    goals = {"player_{i}": jaxltl.Goal("F won_{i}", 0.9), "player_0": "G won_1", "pair": "X won_0"}
    assert get_goal_texts(goals, 4, teams={"pair": ["player_1", "player_2"]}) == [
        "P[G won_1] >= 0.5",
        *["P[X won_0] >= 0.5"] * 2,
        "P[F won_3] >= 0.9",
    ]


def test_unnegated_upper_bound_follows_template_and_new_threshold():
    goal = dataclasses.replace(jaxltl.Goal.parse("P[F won_{i}] <= 0.1"), threshold=0.75)
    assert get_goal_texts({"player_{i}": goal}, 1) == ["P[!(F won_0)] >= 0.75"]
    assert get_goal_texts({"player_{i}": goal}, 1, negate_upper_bounds=False) == ["P[F won_0] <= 0.25"]


def test_teams_and_exclusive_groups_accept_templates():
    game = jaxltl.BoolRewardWrapper(
        Lottery(3), {"all": "F won_0"}, teams={"all": ["player_{i}"]}, exclusive=[["player_{i}"]]
    )
    assert list(game.teams["all"]) == list(game.exclusive[0]) == ["player_0", "player_1", "player_2"]


@pytest.mark.parametrize(
    ("goals", "message"),
    [
        ({"user_{i}": "F won_{i}"}, "matches no agent; the agents are player_0"),
        ({"player_{i}": "F won_{i}", "{i}": "true"}, "player_0 matches both"),
        ({"player_0": "F won_{i}"}, "its key has no {i}"),
        ({"player_{i}": "F lost_{i}"}, "goal of player_0 uses atom 'lost_0'"),
    ],
)
def test_invalid_template_is_refused(goals, message):
    with pytest.raises(jaxltl.UsageError, match=message):
        get_goal_texts(goals)


def test_stored_template_with_quoted_atom_is_not_parsed():
    goals = {"player_{i}": 'F ("timeout" & won_{i})'}
    assert parenthesize_stored_goal(goals) == goals
