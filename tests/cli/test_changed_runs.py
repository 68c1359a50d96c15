"""Resuming, verifying, ranking and reporting runs whose files or task have changed since they were written."""

import csv
import dataclasses
import json
import shutil
from pathlib import Path
from unittest import mock

import jax.numpy as jnp
import pytest
from toy_games import Corridor
from untrained_runs import save_untrained_run
from user_code import Bandit

import jaxltl
from jaxltl.cli import display
from jaxltl.cli.main import main
from jaxltl.experiments import execution
from jaxltl.storage.run_directory import RunDirectory

pytestmark = pytest.mark.usefixtures("skip_figure_rendering")

GOALS = {"left": "F left_far", "right": "F right_far"}
TASK = jaxltl.Task("corridor", Corridor(), GOALS)
OPTIONS = {"preset": "smoke", "seeds": 3, "seed": 4, "steps": 256, "episodes": 16, "horizon": 5}
SOLVED_RUN = Path(__file__).parents[1] / "storage/format-1-solved"


def reverse_moves(monkeypatch):
    step = Corridor.step
    monkeypatch.setattr(
        Corridor, "step", lambda self, key, state, actions: step(self, key, state, jnp.array([1, 0, 2])[actions])
    )


def edit_json(path, edit):
    content = json.loads(path.read_text())
    edit(content)
    path.write_text(json.dumps(content))


def read_rows(page, name):
    with (page.parent / "report-files" / f"{name}.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def original_run(tmp_path_factory):
    return jaxltl.run(TASK, Bandit, out=tmp_path_factory.mktemp("original"), **OPTIONS)


@pytest.fixture
def run_directory(original_run, tmp_path):
    return shutil.copytree(original_run.path, tmp_path / "copy")


@pytest.mark.slow
def test_changed_dynamics_are_refused_and_never_merged(run_directory, tmp_path, monkeypatch):
    reverse_moves(monkeypatch)
    with pytest.raises(jaxltl.UsageError, match="the environment changed in its dynamics"):
        jaxltl.run(TASK, Bandit, out=run_directory, resume=True)
    with pytest.raises(jaxltl.UsageError, match="the environment changed in its dynamics"):
        jaxltl.load(run_directory, TASK, algorithms=Bandit)
    other_directory = save_untrained_run(tmp_path / "other", TASK, [Bandit], preset="smoke", horizon=5)
    assert len({row["task"] for row in read_rows(jaxltl.report([run_directory, other_directory]), "summary")}) == 2


def test_rank_refuses_different_atoms_in_either_order(tmp_path):
    runs = []
    for position in (1, 2):
        atoms = {"at": lambda positions, position=position: positions[0] == position}
        task = dataclasses.replace(TASK, goals=dict.fromkeys(GOALS, "F at"), extra_atoms=atoms)
        runs.append(jaxltl.load(save_untrained_run(tmp_path / str(position), task, [Bandit]), task, algorithms=Bandit))
    for ordered_runs in (runs, runs[::-1]):
        with pytest.raises(jaxltl.UsageError, match="changed in its atom at"):
            jaxltl.rank(ordered_runs)


def test_resume_takes_omitted_options_from_the_manifest(original_run, run_directory):
    (run_directory / "profiles/Bandit-5.safetensors").unlink()
    assert jaxltl.run(TASK, Bandit, out=run_directory, resume=True).results == original_run.results


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*curves")
def test_resume_keeps_a_recorded_sweep(tmp_path):
    save_untrained_run(tmp_path, TASK, [Bandit], seeds=1, preset="smoke", step_size=[0.5, 0.25])
    run = jaxltl.run(TASK, Bandit, out=tmp_path, resume=True)
    assert [record["rates"] for record in run.results] == [{"step_size": 0.5}, {"step_size": 0.25}]


def test_resume_refuses_an_edit_to_the_users_task(tmp_path):
    save_untrained_run(tmp_path, TASK, [Bandit])
    for overrides, message in [
        ({"env": Corridor(horizon=7)}, "env horizon was 6 and is now 7"),
        ({"goals": GOALS | {"left": "P[F left_far] >= 0.9"}}, "left threshold was 0.5 and is now 0.9"),
    ]:
        with pytest.raises(jaxltl.UsageError, match=message):
            jaxltl.run(dataclasses.replace(TASK, **overrides), Bandit, out=tmp_path, resume=True)


@pytest.mark.slow
def test_suite_resumes_an_unstarted_task_with_the_recorded_options(tmp_path):
    def interrupt(stage, completed, total):
        raise KeyboardInterrupt

    tasks = [TASK, dataclasses.replace(TASK, name="second")]
    with pytest.raises(KeyboardInterrupt):
        jaxltl.suite(tasks, Bandit, out=tmp_path, progress=interrupt, **OPTIONS)
    assert [entry.status for entry in jaxltl.suite(tasks, Bandit, out=tmp_path, resume=True).cells] == ["done"] * 2
    results = json.loads((tmp_path / "second/results.json").read_text())["runs"]
    assert [(record["seed"], record["steps"], record["joint"]["episodes"]) for record in results] == [
        (seed, 256, 16) for seed in (4, 5, 6)
    ]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*Bandit-5")
@pytest.mark.parametrize(
    ("source_seed", "length", "message"), [(5, -9, "is missing or damaged"), (4, None, "is not the profile that")]
)
def test_invalid_profile_does_not_affect_other_seeds(original_run, run_directory, source_seed, length, message):
    content = (run_directory / f"profiles/Bandit-{source_seed}.safetensors").read_bytes()
    (run_directory / "profiles/Bandit-5.safetensors").write_bytes(content[:length])
    with pytest.warns(UserWarning, match=f"Bandit-5.safetensors {message}"):
        run = jaxltl.load(run_directory, TASK, algorithms=Bandit)
    assert run.results == original_run.results[::2]
    verified = run.verify().results
    assert verified[::2] == original_run.results[::2]
    assert message in verified[1]["failed"]
    ranking = jaxltl.rank(run, method="sampled", episodes=16)
    assert ranking.strategies == ("Bandit/4", "Bandit/6")
    assert message in ranking.exclusions[0]
    assert {row["seed"] for row in read_rows(jaxltl.report(run_directory), "seeds")} == {"4", "6"}
    assert jaxltl.run(TASK, Bandit, out=run_directory, resume=True).results == original_run.results
    assert (run_directory / "profiles/Bandit-5.safetensors.invalid").read_bytes() == content[:length]


def test_damaged_curves_do_not_affect_other_seeds(run_directory):
    (run_directory / "curves/Bandit-5.safetensors").write_bytes(b"")
    with pytest.warns(UserWarning, match="Bandit-5.safetensors"):
        assert read_rows(jaxltl.report(run_directory), "curves")


def test_damaged_field_is_named(original_run, run_directory):
    edit_json(run_directory / "verdicts/Bandit-5.json", lambda record: record.pop("joint"))
    with pytest.warns(UserWarning, match="Bandit-5.json is damaged: .*`joint`"):
        assert jaxltl.run(TASK, Bandit, out=run_directory, resume=True).results == original_run.results
    edit_json(run_directory / "run.json", lambda manifest: manifest.update(seeds=3))
    for open_run in (jaxltl.load, jaxltl.report, lambda out: jaxltl.run(TASK, Bandit, out=out, resume=True)):
        with pytest.raises(jaxltl.UsageError, match=r"run.json is damaged: .*\$.seeds"):
            open_run(run_directory)


def test_verdict_file_missing_on_leader_is_an_error(run_directory):
    list_files, hidden_file = RunDirectory.list_files, "verdicts/Bandit-5.json"
    (run_directory / "results.json").unlink()
    with (
        mock.patch.object(RunDirectory, "list_files", lambda *args: list_files(*args) - {hidden_file}),
        mock.patch.object(execution, "_verify_seeds"),  # Another host has verified that seed.
        pytest.raises(jaxltl.UsageError, match=f"1 of 3 verdict files .* {hidden_file}"),
    ):
        jaxltl.run(TASK, Bandit, out=run_directory, resume=True)
    assert not (run_directory / "results.json").exists()


def test_undecided_nash_conv_shows_its_bound_and_its_notes(tmp_path, capsys):
    def make_undecided(record):
        record["nash_conv"] |= {"low": 0.0, "high": 2.0, "verdict": "undecided", "note": "nothing was found"}
        record["joint"]["note"] = "nothing was found"

    run_directory = shutil.copytree(SOLVED_RUN, tmp_path / "run")
    edit_json(run_directory / "verdicts/solve-0.json", make_undecided)
    page = jaxltl.report(run_directory)
    rows = {row["measure"]: row for row in read_rows(page, "summary")}
    assert [float(rows[f"NashConv {bound} bound"]["mean"]) for bound in ("lower", "upper")] == [0, 2]
    assert {row["equilibria_undecided"] for row in rows.values()} == {"1"}
    assert {row["notes"] for row in read_rows(page, "seeds")} == {"nothing was found"}
    assert "<td>2.000" in page.read_text(encoding="utf-8")
    assert page.read_text(encoding="utf-8").count("nothing was found") == 1
    run = jaxltl.load(run_directory)
    display.print_verdicts(run.game, run.records)
    stdout = capsys.readouterr().out
    assert "at most 2.0000" in stdout
    assert "(exact): certified on 0 of 1 seeds, undecided on 1." in stdout
    assert stdout.count("Note: nothing was found.") == 1


@pytest.mark.slow
def test_full_information_is_marked_and_never_merged(tmp_path, capsys):
    full_directory, partial_directory = tmp_path / "full", tmp_path / "partial"
    for out, value in ((partial_directory, "false"), (full_directory, "true")):
        capsys.readouterr()
        settings = ["horizon=3", "episodes=16", f"full_information={value}"]
        assert main(["solve", "stag_hunt", "--out", str(out), "--set", *settings]) == 0
    verdict_lines = [line for line in capsys.readouterr().out.splitlines() if "certified" in line]
    assert len(verdict_lines) == 4
    assert all("full information" in line.replace("-", " ") for line in verdict_lines)
    assert json.loads((full_directory / "results.json").read_text())["runs"][0]["full_information"] is True
    page = jaxltl.report([full_directory, partial_directory])
    markers = {(row["full_information"], "full-information" in row["task"]) for row in read_rows(page, "summary")}
    assert markers == {("True", True), ("False", False)}
    with pytest.raises(jaxltl.UsageError, match="full_information was True and is now False"):
        jaxltl.rank([full_directory, partial_directory])
