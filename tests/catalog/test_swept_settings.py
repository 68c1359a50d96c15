import numpy as np
import pytest
from lottery_game import TASK

import jaxltl
from jaxltl.catalog.swept_settings import split_swept_settings
from jaxltl.storage.sweep_index import list_points


def split_setting(name, value):
    return split_swept_settings(TASK.preset(), {name: value}, [jaxltl.ALGORITHMS["ippo"]])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("win_probability", "0.1"),
        ("learning_rate", "1e-3,3e-3"),
        ("learning_rate", [1e-3, 3e-3]),
        ("hidden", "64,64"),
        ("hidden", "[64, 64]"),
        ("hidden", [64, 64]),
        ("hidden", ()),
        ("cells", "(1,2),(3,4)"),
        ("caption", "one, two"),
    ],
)
def test_valid_single_values_and_rates_are_unchanged(name, value):
    assert split_setting(name, value) == ({name: value}, {})


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("env.win_probability", "0,0.1,0.10", [0.0, 0.1]),
        ("env.win_probability", "[0, 1]", [0.0, 1.0]),
        ("env.win_probability", np.linspace(0, 1, 3), [0.0, 0.5, 1.0]),
        ("env.num_players", "2,3", [2, 3]),
        ("env.horizon", range(1, 3), [1, 2]),
        ("env.horizon", "100,200", [100, 200]),
        ("env.size", "small,large", ["small", "large"]),
        ("env.caption", "[a,b],[c]", ["a,b", "c"]),
        ("env.cells", "[[1,2]],[[3],[4]]", [[[1, 2]], [[3], [4]]]),
        ("game.observe_time", "true,false", [True, False]),
        ("checks.nash_method", "exact,search", ["exact", "search"]),
        ("learner.steps", "1e3,1e4", [1000, 10_000]),
        ("learner.hidden", "[64],[128,128]", [[64], [128, 128]]),
        ("learner.hidden", [(64,), (128, 128)], [[64], [128, 128]]),
    ],
)
def test_several_values_are_swept(name, value, expected):
    assert split_setting(name.partition(".")[2], value) == ({}, {name: expected})


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("win_probability", "0,25", "write 0.25"),
        ("steps", "1,000,000", "write one number as 1000000"),
        ("horizon", "2,x", "horizon is 'x'; expected a whole number"),
        ("horizon", "2,", "horizon is ''"),
        ("horizon", [], "at least one value"),
        ("hidden", "[64],[0]", "expected from 1 to 4096"),
    ],
)
def test_ambiguous_and_invalid_values_are_refused(name, value, message):
    with pytest.raises(jaxltl.UsageError, match=message):
        split_setting(name, value)


def test_point_directories_are_distinct_file_names():
    points = list_points({"env.caption": ["../a", "..?a", "../A"], "learner.hidden": [[8, 8]]})
    assert [point.directory for point in points] == [
        "caption=..-a,hidden=8,8",
        "caption=..-a,hidden=8,8-2",
        "caption=..-A,hidden=8,8-3",
    ]
