import runpy
from pathlib import Path

import pytest

EXAMPLE_DIRECTORY = Path(__file__).parents[1] / "examples"


def run_example(name):
    return runpy.run_path(str(EXAMPLE_DIRECTORY / f"{name}.py"), run_name="__main__")


@pytest.mark.parametrize("path", sorted(EXAMPLE_DIRECTORY.glob("*.py")), ids=lambda path: path.stem)
def test_example_is_tested_and_listed(path):
    assert f"test_{path.stem}" in globals()
    assert f"({path.name})" in (EXAMPLE_DIRECTORY / "README.md").read_text(encoding="utf-8")


@pytest.mark.slow
def test_vmap_hyperparameters():
    low_rate_values, high_rate_values = run_example("vmap_hyperparameters")["satisfaction"]
    assert low_rate_values.max() < high_rate_values.min()


@pytest.mark.slow
def test_verify_controller():
    variables = run_example("verify_controller")
    nash, pair = variables["nash"], variables["pair"]
    assert (nash.method, nash.verdict) == ("exact", "refuted")
    assert nash.best_response[1] == pytest.approx(1, abs=1e-4)  # Always hunting the stag never triggers the other.
    assert pair.deviation.satisfied["player_1"]
    assert not pair.baseline.satisfied["player_1"]


@pytest.mark.slow
def test_custom_learner():
    variables = run_example("custom_learner")
    assert [result["joint"]["verdict"] for result in variables["run"].results] == ["certified"] * 2
    assert variables["ranking"].strategies == ("Reinforce/0", "Reinforce/1")


@pytest.mark.slow
def test_jaxmarl_environment():
    assert (run_example("jaxmarl_environment")["curves"].satisfaction[-1] > 0.9).all()


@pytest.mark.slow
def test_custom_training_loop():
    satisfaction = run_example("custom_training_loop")["satisfaction"]
    assert satisfaction[:5].mean() < 0.2
    assert satisfaction[-5:].mean() > 0.7
