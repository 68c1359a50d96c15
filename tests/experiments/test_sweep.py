"""A sweep over the number of agents of a user's environment. Its learner stays uniform, so values have closed forms."""

import csv
import dataclasses
import json
import shutil

import pytest
from lottery_game import TASK
from user_code import Bandit

import jaxltl
from jaxltl.cli.main import main
from jaxltl.experiments.sweep_plan import plan_sweep

pytestmark = pytest.mark.slow

TASK_FILE = """
env = "lottery_game:Lottery"
name = "<b>R&D_1% $x$"
algorithm = "user_code:Bandit"
[goals]
"player_{i}" = { formula = "F won_{i}", threshold = 0.4 }
[settings]
observe_monitors = true
"""
UNIFORM_VALUE, BEST_VALUE = 1 - 0.75**2, 1 - 0.5**2


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Interrupt a sweep before its second point, and resume it on the command line without any option."""
    directory = tmp_path_factory.mktemp("sweep")
    (task_path := directory / "task.toml").write_text(TASK_FILE)

    def interrupt_second_point(stage, completed, total):
        if (stage, completed) == ("points", 1):
            raise KeyboardInterrupt

    settings = {"num_players": [2, 1], "step_size": 0, "steps": 128, "episodes": 64, "epsilon": 0.7}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jax.clear_caches", lambda: None)  # Later tests reuse the programs.
        patch.setattr("matplotlib.figure.Figure.savefig", lambda figure, path: path.touch())
        with pytest.raises(KeyboardInterrupt):
            jaxltl.run_sweep(task_path, seeds=1, out=directory / "out", progress=interrupt_second_point, **settings)
        shutil.copytree(directory / "out", directory / "interrupted")
        assert main(["run", str(task_path), "--algorithm", "user_code:Bandit", *get_resume_options(directory)]) == 0
    return directory


@pytest.fixture(scope="module")
def sweep(directory):
    return jaxltl.load_sweep(directory / "out", trust=True)


def get_resume_options(directory):
    return ["--out", str(directory / "out"), "--resume"]


def test_resumed_sweep_matches_closed_form(sweep):
    assert sweep.points == [{"num_players": 2}, {"num_players": 1}]
    assert sweep.results == json.loads((sweep.path / "results.json").read_text())["runs"]
    assert (sweep.path / "sweep-num_players.png").exists()
    for result, player_count in zip(sweep.results, (2, 1), strict=True):
        assert (result["settings"], result["steps"]) == ({"num_players": player_count}, 128)
        estimates = [claim["estimate"] for claim in result["satisfaction"].values()]
        assert estimates == pytest.approx([UNIFORM_VALUE] * player_count)
        assert result["nash_conv"]["high"] == pytest.approx(player_count * (BEST_VALUE - UNIFORM_VALUE), abs=1e-4)
    assert sweep.get_run(num_players=1).game.agents == ("player_0",)


def test_figure_and_table_show_closed_form(sweep):
    sweep = sweep.verify(epsilon=0.5)
    curves = {" ".join(axes.get_title().split()): axes.lines[0] for axes in sweep.draw_figure().axes}
    assert list(curves["NashConv"].get_xdata()) == [1, 2]
    assert curves["NashConv"].get_ydata() == pytest.approx([0.3125, 0.625], abs=1e-4)
    assert curves["P(goal), worst agent"].get_ydata() == pytest.approx([UNIFORM_VALUE] * 2)
    assert list(curves["certified equilibria (fraction of seeds)"].get_ydata()) == [1, 0]
    assert list(curves["certified thresholds (fraction of seeds)"].get_ydata()) == [
        run.records[0].joint.verdict == "certified" for run in reversed(sweep.runs)
    ]
    assert r"Algorithm: Bandit. An equilibrium has NashConv \textless{}= 0.5 (exact)." in sweep.format_latex()
    assert r"2 & 0.438 & 0.438 & 0.625 & 1/1 & 0/1 \\" in sweep.format_latex()


def test_verify_refuses_to_override_a_swept_check(sweep):
    sweep = dataclasses.replace(sweep, points=[{"epsilon": 0.1}, {"epsilon": 0.7}])
    with pytest.raises(jaxltl.UsageError, match="sweeps epsilon"):
        sweep.verify(epsilon=0.5)


def test_notebook_output_escapes_names(sweep):
    for result in (sweep, sweep.runs[0]):
        assert "&lt;b&gt;R&amp;D_1% $x$" in result._repr_html_()
        assert "0.625" in result._repr_html_()


def test_verify_applies_threshold_template_to_every_point(directory, capsys):
    output_path = directory / "verified.json"
    arguments = [str(directory / "out"), "--trust", "--threshold", "player_{i}=0.5", "--out", str(output_path)]
    assert main(["verify", *arguments]) == 0
    claims = [claim for run in json.loads(output_path.read_text())["runs"] for claim in run["satisfaction"].values()]
    assert [claim["verdict"] for claim in claims] == ["refuted"] * 3
    assert "0.625" in capsys.readouterr().out


def test_interrupted_sweep_is_reported(directory, skip_figure_rendering):
    page = jaxltl.report(directory / "interrupted", width="column")
    assert "<b>" not in page.read_text()
    assert "(num_players=1)" in page.read_text()
    assert "which the means omit: 1." in (page.parent / "report-files/sweep-1.tex").read_text()
    assert (page.parent / "report-files/sweep-1-num_players.pdf").exists()
    with (page.parent / "report-files/seeds.csv").open() as file:
        assert [row["env.num_players"] for row in csv.DictReader(file)] == ["2", "2"]


def test_added_value_inherits_recorded_settings(directory):
    settings = {"num_players": "1,2,3"}
    plan = plan_sweep(directory / "task.toml", Bandit, settings=settings, out=directory / "out", resume=True).plans[2]
    assert [goal.text for goal in plan.game.requirements] == ["F won_0", "F won_1", "F won_2"]
    assert (plan.seeds, plan.checks.epsilon, plan.configs["Bandit"].learner.settings.steps) == ((0,), 0.7, 128)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("num_players=2,3", "it sweeps env.num_players over 2,1"),
        ("num_players=2", "it sweeps env.num_players over 2,1"),
        ("horizon=2,3", "and not env.horizon"),
        ("episodes=65", "episodes was 64 and is now 65"),
    ],
)
def test_contradicting_resume_is_refused(directory, capsys, setting, message):
    assert main(["run", str(directory / "task.toml"), "--set", setting, *get_resume_options(directory)]) == 2
    assert message in capsys.readouterr().err
    assert (directory / "out/results.json").exists()


def test_single_run_functions_name_the_sweep_functions(sweep):
    with pytest.raises(jaxltl.UsageError, match=r"num_players=2, or open all of them with jaxltl\.load_sweep"):
        jaxltl.load(sweep.path)
    with pytest.raises(jaxltl.UsageError, match=r"horizon has the values \[1, 2\].*jaxltl\.run_sweep"):
        jaxltl.run(TASK, horizon=[1, 2])
    with pytest.raises(jaxltl.UsageError, match="choose from num_players=2; num_players=1"):
        sweep.get_run(num_players=3)


def test_invalid_point_is_refused_before_any_output(tmp_path):
    with pytest.raises(jaxltl.UsageError, match=r"^horizon=0: "):
        jaxltl.run_sweep(TASK, Bandit, horizon=[2, 0], out=tmp_path / "out")
    assert not (tmp_path / "out").exists()
