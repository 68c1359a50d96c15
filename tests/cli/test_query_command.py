import json

import pytest

from jaxltl.cli.main import main


def run_query(*arguments):
    return main(["query", "stag_hunt", *arguments])


def test_query_prints_value_and_bounds(capsys):
    """Matching pennies, for one round. The task's own goals are unsatisfiable at this horizon."""
    assert run_query("--coalition", "player_0", "--formula", "F mirrored", "--set", "horizon=1") == 0
    *lines, bounds_line = capsys.readouterr().out.splitlines()
    assert lines == [
        "query      <<player_0>> Pmax=? [ F mirrored ]",
        "opponents  player_1",
        "horizon    1",
        "states     1",
        "value      0.500000",
    ]
    # The rounding allowance is 1e-5, and the bounds are printed rounded outwards.
    assert json.loads(bounds_line.removeprefix("bounds")) == pytest.approx([0.5 - 1e-5, 0.5 + 1e-5], abs=1.5e-6)


def test_empty_coalition_with_min_objective(capsys):
    options = ["--objective", "MIN", "--set", "horizon=1", "full_information=true"]
    assert run_query("--coalition", "--formula", "F mirrored", *options) == 0
    stdout = capsys.readouterr().out
    assert "<<>> Pmin=?" in stdout
    assert "full information" in stdout
    assert "value      1.000000" in stdout


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--set", "epsilon=0.1"], "epsilon=0.1 changes a setting of verification"),
        (["--set", "horizn=3"], "did you mean 'horizon'?"),
    ],
)
def test_invalid_option_exits_with_usage_error(options, message, capsys):
    assert run_query("--coalition", "player_0", "--formula", "F mirrored", *options) == 2
    assert message in capsys.readouterr().err
