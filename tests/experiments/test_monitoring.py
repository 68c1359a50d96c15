"""Callbacks, loggers, NashConv curves and figures, on a learner whose metrics have closed forms."""

import json
import os
import shutil
import signal
import struct
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from user_code import Bandit

import jaxltl
from jaxltl.cli.main import main
from jaxltl.errors import TrainingInterruptedError
from jaxltl.learners.scalars import average_metrics
from jaxltl.storage.run_directory import RunDirectory
from jaxltl.storage.seed_files import read_latest_curves, stack_curves
from jaxltl.utils.tree import tree_index

pytestmark = pytest.mark.usefixtures("skip_figure_rendering")

NUM_UPDATES, STEPS_PER_UPDATE, HORIZON = 10, 128, 5
SMALL_RUN = {"preset": "smoke", "seeds": 3, "steps": 1280, "num_envs": 16, "num_steps": 8, "horizon": HORIZON}
SMALL_RUN |= {"episodes": 16, "nash_method": "exact", "diagnose_below": 0}
STORED_RUNS = Path(__file__).parents[1] / "storage"


class Counter(Bandit):
    """Its diagnostic `count` is the number of earlier updates for the first agent, and 100 more for the second."""

    def learn(self, model, window, key, progress):
        model, losses = super().learn(model, window, key, progress)
        return model, jaxltl.Loss(losses, {"count": NUM_UPDATES * progress + jnp.array([0, 100])})


def run_counter(out, **changes):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("jaxltl.training.trainer.CHUNK_SECONDS", changes.pop("chunk_seconds", 0))
        return jaxltl.run("stag_hunt", Counter, out=out, **SMALL_RUN | changes)


def call_at_update(seed, updates, action):
    """Return a callback that calls `action` when `seed` has completed `updates`."""
    expected = (seed, updates * STEPS_PER_UPDATE)
    return lambda chunk: action() if (chunk.job.seed, chunk.metrics.steps[-1]) == expected else None


def raise_error():
    raise RuntimeError("simulated crash")


def read_events(directory):
    """Return the (step, value) pairs of each tag, as TensorBoard's reader gives them."""
    events = EventAccumulator(str(directory)).Reload()
    return {tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def read_result_files(directory):
    patterns = ("*.json", "profiles/*", "curves/*", "checkpoints/*")
    return {path.relative_to(directory): path.read_bytes() for pattern in patterns for path in directory.glob(pattern)}


@pytest.fixture(scope="module")
def monitored(tmp_path_factory):
    """A run with every kind of monitoring, and the chunks that its callback received."""
    chunks = []
    callbacks = [chunks.append, jaxltl.TensorBoardLogger(max_points=3)]
    return run_counter(tmp_path_factory.mktemp("run"), callbacks=callbacks, nash_conv_points=2, chunk_seconds=9), chunks


@pytest.mark.slow
def test_chunks_concatenate_to_stored_curves(monitored):
    run, chunks = monitored
    for seed in range(3):
        parts = [chunk.metrics for chunk in chunks if chunk.job.seed == seed]
        assert len(parts) > 1
        actual = jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)
        jax.tree.map(np.testing.assert_array_equal, actual, tree_index(run.curves["Counter"], seed))
    np.testing.assert_allclose(actual.diagnostics["count"], np.arange(10)[:, None] + [0, 100], atol=1e-5)
    assert actual.episode_length.tolist() == [HORIZON] * NUM_UPDATES


@pytest.mark.slow
def test_monitoring_changes_no_result(monitored, tmp_path):
    expected = read_result_files(run_counter(tmp_path).path)
    assert len(expected) == 11
    assert read_result_files(monitored[0].path) == expected


@pytest.mark.slow
def test_tensorboard_reads_means_over_bins(monitored):
    run, _ = monitored
    events = read_events(run.path / "tensorboard/Counter/seed-2")
    np.testing.assert_allclose(events["count/player_1"], [(512, 101.5), (1024, 105.5), (1280, 108.5)], rtol=1e-6)
    assert events["episode_length"] == [(512, HORIZON), (1024, HORIZON), (1280, HORIZON)]
    expected = run.curves["Counter"].satisfaction[2, 4:8, 0].mean()
    assert events["satisfaction/player_0"][1] == pytest.approx((1024, expected))
    curve = run.read_nash_conv_curve(seed=2)
    np.testing.assert_allclose(events["nash_conv/high"], np.column_stack([curve.steps, curve.high]), rtol=1e-6)


@pytest.mark.slow
def test_nash_conv_curve_matches_checks_of_profiles_at_its_steps(monitored, tmp_path):
    run, _ = monitored
    curve, half_run = run.read_nash_conv_curve(seed=1), run_counter(tmp_path, steps=640)
    uniform = jax.tree.map(jnp.zeros_like, run.profile())
    results = (
        jaxltl.nash_conv(run.game, uniform, jax.random.key(0)),
        half_run.records[1].nash_conv,
        run.records[1].nash_conv,
    )
    assert curve.steps.tolist() == [0, 640, 1280]
    assert len({round(result.high, 4) for result in results}) == 3
    np.testing.assert_allclose([curve.low, curve.high], np.transpose([(x.low, x.high) for x in results]), atol=1e-6)
    (axes,) = jaxltl.draw_training_curves(run.path, "nash_conv").axes
    expected_mean = np.mean([run.read_nash_conv_curve(seed=seed).high for seed in range(3)], axis=0)
    np.testing.assert_allclose(axes.lines[0].get_xydata(), np.column_stack([curve.steps, expected_mean]))
    assert (run.path / "nash_conv.png").exists()


@pytest.mark.slow
def test_interrupted_run_is_drawn_and_resumes_with_equal_logs(monitored, tmp_path):
    options = {"nash_conv_points": 2, "resume": True}
    logger = jaxltl.TensorBoardLogger(max_points=3)
    stop = call_at_update(2, 3, lambda: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(TrainingInterruptedError, match=r"interrupted\.png"):
        run_counter(tmp_path, callbacks=[logger, stop], **options)
    assert (tmp_path / "interrupted.png").exists()
    figure = jaxltl.draw_training_curves(tmp_path, "count", "player_1")
    assert [len(line) for line in figure.axes[0].collections[0].get_segments()] == [10, 10, 3]
    np.testing.assert_allclose(figure.axes[0].lines[0].get_xydata(), [(128, 100), (256, 101), (384, 102)], rtol=1e-6)
    assert figure.legends[0].get_texts()[0].get_text() == "Counter (2 of 3 seeds finished)"
    assert main(["curves", str(tmp_path), "--metric", "loss"]) == 0
    assert (tmp_path / "metrics.png").exists()
    # This attempt logs updates that no checkpoint holds, so the next one repeats them.
    with pytest.raises(RuntimeError):
        run_counter(tmp_path, callbacks=[logger, call_at_update(2, 9, raise_error)], **options)
    chunks = []
    run_counter(tmp_path, callbacks=[logger, chunks.append], **options)
    assert [(chunk.is_restored, len(chunk.metrics.steps)) for chunk in chunks] == [(True, 3)] + [(False, 1)] * 7
    for name in ("tensorboard/Counter/seed-0", "tensorboard/Counter/seed-2"):
        assert read_events(tmp_path / name) == read_events(monitored[0].path / name)
    assert not (tmp_path / "interrupted.png").exists()


def read_wandb_records(path):
    """Parse W&B's log: a 7-byte header, then fragments of records in blocks of 32 KiB, each with a 7-byte header."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, offset, fragments, records = path.read_bytes(), 7, b"", []
    while offset + 7 <= len(content):
        if (padding := -offset % 32768) < 7:
            offset += padding
        _, length, kind = struct.unpack_from("<IHB", content, offset)
        fragments, offset = fragments + content[offset + 7 : offset + 7 + length], offset + 7 + length
        if kind in (1, 4):  # A whole record, or its last fragment.
            records.append(Record.FromString(fragments))
            fragments = b""
    return records


@pytest.mark.slow
def test_wandb_logs_one_offline_run_for_each_seed_and_keeps_its_id(tmp_path, monkeypatch):
    variables = {"MODE": "offline", "ERROR_REPORTING": "false"}
    variables |= {f"{kind}_DIR": str(tmp_path / kind) for kind in ("CACHE", "CONFIG", "DATA")}
    for name, value in variables.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    import wandb

    logger, out = jaxltl.WandbLogger("tests", max_points=2), tmp_path / "run"
    try:
        with pytest.raises(RuntimeError):
            run_counter(out, seeds=2, checkpoint_seconds=0, callbacks=[logger, call_at_update(1, 7, raise_error)])
        run_counter(out, seeds=2, resume=True, callbacks=logger)
    finally:
        wandb.teardown()
    run_ids = []
    for seed in range(2):
        paths = sorted(out.glob(f"wandb/Counter/seed-{seed}/wandb/offline-run-*/*.wandb"))
        run_ids += {path.stem for path in paths}
        records = read_wandb_records(paths[-1])
        (run,) = [record.run for record in records if record.HasField("run")]
        assert (run.project, run.run_group) == ("tests", "stag_hunt/run/Counter")
        assert {item.key: item.value_json for item in run.config.update}["seed"] == str(seed)
        rows = [
            {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
            for record in records
            if record.HasField("history")
        ]
        np.testing.assert_allclose([(row["_step"], row["count/player_0"]) for row in rows], [(640, 2), (1280, 7)], 1e-6)
    assert len(run_ids) == len(set(run_ids)) == 2


def test_episode_length_is_weighted_by_episode_counts():
    zeros = np.zeros((5, 1))
    metrics = jaxltl.Metrics(np.arange(1, 6), np.array([0, 0, 1, 4, 4]), zeros, zeros, np.array([0, 0, 2, 6, 0]), {})
    steps, means = average_metrics(metrics, bin_size=2)
    assert steps.tolist() == [2, 4, 5]
    assert means["episode_length"].tolist() == [None, (2 + 3 * 6) / 4, None]
    assert means["satisfaction"].tolist() == [[None], [0], [0]]


def test_curves_stored_without_diagnostics_are_read_and_drawn(tmp_path):
    directory = shutil.copytree(STORED_RUNS / "format-1-unfinished/iql", tmp_path / "run")
    curves = read_latest_curves(RunDirectory(directory), "iql", 0)
    assert curves.steps.tolist() == [128, 256, 384]
    assert np.isnan(curves.episode_length).all()
    stacked = stack_curves([curves, curves.replace(diagnostics={"q_value": np.ones((3, 2))})])
    np.testing.assert_array_equal(stacked.diagnostics["q_value"][:, 0, 0], [np.nan, 1])
    labels = [axes.get_ylabel() for axes in jaxltl.draw_training_curves(directory).axes]
    assert labels == ["satisfaction"] * 2 + ["loss"] * 2
    assert "Each seed during training" in jaxltl.report(directory).read_text()
    for metric, message in [("nash_conv", "--nash-conv-points"), ("los", "did you mean 'loss'")]:
        with pytest.raises(jaxltl.UsageError, match=message):
            jaxltl.draw_training_curves(directory, metric)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"callbacks": "tensorboard"}, "callbacks contains 'tensorboard'"),
        ({"callbacks": [jaxltl.TensorBoardLogger]}, "an instance of a Callback"),
        ({"nash_conv_points": -1}, "nash_conv_points is -1"),
        ({"nash_conv_points": 2, "recurrent": True}, "does not apply to ippo on stag_hunt"),
    ],
)
def test_invalid_option_is_refused_before_training(options, message, tmp_path):
    with pytest.raises(jaxltl.UsageError, match=message):
        jaxltl.run("stag_hunt", "ippo", preset="smoke", out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_missing_package_names_its_extra(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert main(["run", "stag_hunt", "--wandb", "tests"]) == 2
    assert "pip install 'jaxltl[wandb]'" in capsys.readouterr().err
