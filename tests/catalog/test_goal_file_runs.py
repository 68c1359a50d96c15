"""Goal files in games, task files, commands and stored runs."""

import pytest

import jaxltl
from jaxltl.cli.main import main

EVENTUALLY_HOA = """HOA: v1
Start: 0
AP: 1 "mirrored"
Acceptance: 1 Inf(0)
--BODY--
State: 0 [!0] 0 [0] 1
State: 1 {0} [t] 1
--END--
"""
TASK_FILE = """env = "stag_hunt"

[goals]
player_0 = "goals/first.ltlf"
player_1 = { file = "goals/second", threshold = 0.25 }

[settings]
horizon = 2
"""


@pytest.fixture
def task_path(tmp_path):
    (tmp_path / "goals").mkdir()
    (tmp_path / "goals/first.ltlf").write_text("# Hunt together.\nO both_stag\n")
    (tmp_path / "goals/second").write_text(EVENTUALLY_HOA)
    (tmp_path / "hunt.toml").write_text(TASK_FILE)
    return tmp_path / "hunt.toml"


def get_fingerprints(monitors):
    return [monitor.numbering_fingerprint() for monitor in monitors]


def test_task_file_and_game_read_goal_files(task_path):
    expected = get_fingerprints(map(jaxltl.Monitor.from_formula, ["F both_stag", "F mirrored"]))
    game = jaxltl.task(task_path).game()
    assert get_fingerprints(game.monitors) == expected
    assert [goal.threshold for goal in game.requirements] == [0.5, 0.25]
    goals = {"player_0": task_path.parent / "goals/first.ltlf", "player_1": EVENTUALLY_HOA}
    assert get_fingerprints(jaxltl.BoolRewardWrapper(game.env, goals).monitors) == expected


def test_goal_file_may_be_template_over_agents(task_path):
    (task_path.parent / "each.ltlf").write_text("F both_stag # shared\n& F[0:{i}] mirrored\n")
    task_path.write_text('env = "stag_hunt"\n[goals]\n"player_{i}" = "each.ltlf"\n')
    formulas = [monitor.formula for monitor in jaxltl.task(task_path).game().monitors]
    assert formulas == ["F both_stag & F[0:0] mirrored", "F both_stag & F[0:1] mirrored"]


def test_monitor_command_reads_goal_file(task_path, capsys):
    assert main(["monitor", str(task_path.parent / "goals/second")]) == 0
    assert "atoms    mirrored\nstates   2" in capsys.readouterr().out


def test_query_reads_property_file(tmp_path, capsys):
    """One round of matching pennies has the value 0.5."""
    (tmp_path / "query.props").write_text('const int k = 1; // rounds\n<<player_0>> P<0.6 [ F<=k "mirrored" ]\n')
    assert main(["query", "stag_hunt", "--formula", str(tmp_path / "query.props"), "--set", "horizon=2"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "query      <<player_0>> Pmin=? [ F[0:0] mirrored ]"
    assert {"value      0.500000", "threshold  < 0.6: holds"} <= set(lines)


@pytest.mark.slow
@pytest.mark.usefixtures("skip_figure_rendering")
def test_run_resumes_and_verifies_or_reports_changed_goal(task_path, capsys):
    out, first, second = (task_path.parent / name for name in ("run", "goals/first.ltlf", "goals/second"))
    command = ["run", str(task_path), "--algorithm", "user_code:Bandit", "--preset", "smoke", "--out", str(out)]
    assert main([*command, "--seeds", "1", "--steps", "256", "--set", "num_envs=4", "num_steps=4", "episodes=16"]) == 0
    first.write_text("O\n  both_stag // Another comment.")
    second.write_text("/* A comment. */\n" + EVENTUALLY_HOA)
    assert main([*command, "--resume"]) == 0
    capsys.readouterr()
    second.write_text(EVENTUALLY_HOA.replace("[t] 1", "[0] 1"))
    assert main([*command, "--resume"]) == 2
    assert "goal of player_1 was 'HOA automaton" in capsys.readouterr().err
    first.write_text("H both_stag")
    assert main([*command, "--resume"]) == 2
    assert "goal of player_0 was 'O both_stag': 'H both_stag'" in capsys.readouterr().err
    first.unlink()
    second.unlink()
    assert main(["verify", str(out), "--trust"]) == 0
