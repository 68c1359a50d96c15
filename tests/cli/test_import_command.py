"""Importing checkpoints of the reference implementation. benchmarks/reference_checkpoints.py uses real ones."""

import json
import pickle
from pathlib import Path

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest

import jaxltl
from jaxltl.cli.main import main
from jaxltl.experiments.imported_numbering import restore_numbering
from jaxltl.game.observation import Observation
from jaxltl.interop.reference_checkpoints import read_checkpoints
from jaxltl.networks.reference_params import convert_reference_params

AGENTS = ("player_0", "player_1")
GOAL = jaxltl.task("stag_hunt").goals["player_0"].text
# The states are: no stag hunt on the last step, one stag hunt, and two in a row.
IDENTITY, SWAPPED = {GOAL: [0, 1, 2]}, {GOAL: [0, 2, 1]}

pytestmark = pytest.mark.usefixtures("skip_figure_rendering")


def make_dense(rng, input_size, output_size):
    return {"kernel": rng.normal(size=(input_size, output_size)) / 2, "bias": rng.normal(size=output_size)}


def make_threshold_layers():
    """Return an actor-critic that hunts the stag iff its monitor id is below 1.5."""
    sizes = [(6, 64), (64, 64), (64, 2), (6, 64), (64, 64), (64, 1)]
    layers = [{"kernel": np.zeros(size, np.float32), "bias": jnp.zeros(size[1])} for size in sizes]
    layers[0]["kernel"][-1, 0], layers[0]["bias"] = -10, layers[0]["bias"] + 15
    layers[1]["kernel"][0, 0], layers[2]["kernel"][0, 1] = 10, 30
    return {f"Dense_{index}": layer for index, layer in enumerate(layers)}


def write_export(directory, numbering, successes=None, seed=3):
    """Write an IPPO checkpoint on Stag Hunt with its invocation, and a report of `successes` in 100 episodes."""
    (directory / "ippo" / "checkpoints").mkdir(parents=True, exist_ok=True)
    bundle = {
        "agent_ids": list(AGENTS),
        "run_seed": seed,
        "config": {"TOTAL_TIMESTEPS": 512, "ACTIVATION": "tanh", "LR": 0.01, "SEED": seed},
        "train_states": {agent: {"params": {"params": make_threshold_layers()}} for agent in AGENTS},
    } | ({"monitor_state_numbering": numbering} if numbering else {})
    (directory / "ippo" / "checkpoints" / f"run_1_seed_{seed}.pkl").write_bytes(pickle.dumps(bundle))
    invocation = {"task": "stag_hunt", "algorithms": ["ippo"], "config": {"max_moves": 4, "save_dir": "exports"}}
    (directory / "invocation_ippo.json").write_text(json.dumps(invocation))
    if successes is not None:
        per_agent = {agent: {"successes": successes} for agent in AGENTS}
        run = {"eval_seed0": seed * 1_000_000 + 503, "eval_episodes": 100, "per_agent": per_agent}
        (directory / "ippo" / "satisfaction_report.json").write_text(json.dumps({"runs": [run]}))
    return directory / "ippo"


def import_export(path, **options):
    fast_checks = {"nash_method": "none", "satisfaction_method": "sampled", "diagnose_below": 0, "episodes": 4000}
    return jaxltl.import_checkpoints(path, trust=True, out=path.parent / "run", **fast_checks, **options)


def get_estimate(run):
    return run.records[0].satisfaction["player_0"].estimate


@pytest.mark.slow
def test_command_writes_a_run_that_loads_and_does_not_resume(tmp_path, capsys):
    out = str(tmp_path / "run")
    options = ["--nash-method", "none", "--set", "episodes=4000", "satisfaction_method=sampled", "--out", out]
    assert main(["import", str(write_export(tmp_path, "canonical")), "--trust", *options]) == 0
    run = jaxltl.load(out).verify()
    assert (run.game.horizon, run.plan.seeds, run.records[0].steps, get_estimate(run)) == (4, (3,), 512, 1)
    assert run.game.monitors[0].state_numbering == "reference"
    assert main(["run", "stag_hunt", "--out", out, "--resume"]) == 2
    assert "`jaxltl import` wrote it" in capsys.readouterr().err


@pytest.mark.slow
def test_recorded_permutation_is_restored_and_a_contradicted_report_is_noted(tmp_path):
    with pytest.warns(UserWarning, match="contradicts"):
        assert get_estimate(import_export(write_export(tmp_path, SWAPPED, successes=100))) == 0


@pytest.mark.slow
@pytest.mark.parametrize(("successes", "numbering"), [(100, IDENTITY), (0, SWAPPED)])
def test_numbering_is_recovered_from_the_report(tmp_path, successes, numbering):
    run = import_export(write_export(tmp_path, None, successes))
    assert get_estimate(run) == successes / 100
    assert run.game.monitors[0].successor_state_id(0, {"both_stag"}) == numbering[GOAL][1]


@pytest.mark.slow
@pytest.mark.parametrize(("successes", "message"), [(50, "none of 2 reproduces"), (None, "--hash-seed")])
def test_unrecoverable_numbering_is_refused(tmp_path, successes, message):
    with pytest.raises(jaxltl.UsageError, match=message):
        import_export(write_export(tmp_path, "flloat", successes))
    assert not (tmp_path / "run").exists()


def test_numbering_is_given_as_fingerprints(tmp_path):
    with jaxltl.use_monitor_state_numbering(SWAPPED):
        fingerprint = jaxltl.Monitor.from_formula(GOAL).numbering_fingerprint()
    checkpoints, game = read_checkpoints(write_export(tmp_path, None), trust=True), jaxltl.task("stag_hunt").game()
    renumbered = restore_numbering(game, checkpoints, [], dict.fromkeys(AGENTS, fingerprint), None)
    assert renumbered.monitors[1].numbering_fingerprint() == fingerprint != game.monitors[1].numbering_fingerprint()


class TouchOnLoad:
    """Creates a file when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize(("options", "message"), [([], "add --trust"), (["--trust"], "not an array type")])
def test_code_in_a_pickle_never_runs(tmp_path, capsys, options, message):
    (tmp_path / "bundle.pkl").write_bytes(pickle.dumps(TouchOnLoad(tmp_path / "marker")))
    assert main(["import", str(tmp_path), *options]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "marker").exists()


def test_mismatched_inputs_are_refused(tmp_path):
    path = write_export(tmp_path, "canonical")
    with pytest.raises(jaxltl.UsageError, match="was trained on stag_hunt"):
        import_export(path, task="classic_2")
    with pytest.raises(jaxltl.UsageError, match="records its numbering"):
        import_export(path, hash_seed=0)
    (tmp_path / "invocation_ippo.json").unlink()
    with pytest.raises(jaxltl.UsageError, match="give it as --task"):
        import_export(path)
    with pytest.raises(jaxltl.UsageError, match="does not fit the task"):
        import_export(path, task="classic_2")
    with pytest.raises(jaxltl.UsageError, match="differ in monitor_state_numbering"):
        import_export(write_export(tmp_path, SWAPPED, seed=4))


def test_converted_recurrent_network_matches_flax_gru_cell():
    rng = np.random.default_rng(0)
    cell = {gate: make_dense(rng, 4, 4) for gate in ("ir", "iz", "in", "hn")}
    cell |= {gate: {"kernel": rng.normal(size=(4, 4))} for gate in ("hr", "hz")}
    first, last = make_dense(rng, 6, 4), make_dense(rng, 4, 2)
    params = convert_reference_params({"Dense_0": first, "ScannedRNN_0": {"GRUCell_0": cell}, "Dense_1": last})
    network = jaxltl.task("stag_hunt").learner("iql", "reference", hidden=(4, 4)).q_network
    memory, features = rng.normal(size=4), rng.normal(size=5)
    observation = Observation(jaxltl.Features.from_array(jnp.asarray(features)), jnp.array(2), 3)
    embedding = np.tanh(np.append(features, 2) @ first["kernel"] + first["bias"])
    expected_memory, _ = nn.GRUCell(4).apply({"params": cell}, memory, embedding)
    next_memory, values = network.apply(params, memory, observation)
    np.testing.assert_allclose(next_memory, expected_memory, atol=1e-5)
    np.testing.assert_allclose(values, expected_memory @ last["kernel"] + last["bias"], atol=1e-5)
