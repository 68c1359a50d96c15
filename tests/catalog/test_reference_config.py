"""The reference implementation's JSON configurations and overrides."""

import json

import pytest

import jaxltl
from jaxltl.experiments import manifest, resuming
from jaxltl.experiments.plan import make_plan
from jaxltl.experiments.resumed_plan import plan_run
from jaxltl.experiments.suite import plan_suite
from jaxltl.storage.run_directory import MANIFEST, RunDirectory

STAG_HUNT = "matrix/stag_hunt/sustained_stag/2"
CONFIG = {
    "max_moves": 6,
    "num_env_steps": 6000,
    "seed": 7,
    "num_runs": 2,
    "br_train_iters": 5,
    "br_batch_steps": 100,
    "run_ippo": False,
    "run_ippo_cer": True,
    "run_iql": True,
    "ippo": {"num_envs": 3, "num_steps": 10, "num_minibatches": 4, "lr": 0.002, "anneal_lr": True},
    "iql": {"num_envs": 50, "num_steps": None, "network_kind": "mlp", "hidden_size": 8, "gamma": 0.5},
}
TEXT = json.dumps({"task": STAG_HUNT, "config": CONFIG}, indent=2)


@pytest.fixture
def write_file(tmp_path):
    def write(content, name="config.json"):
        content = json.dumps(content) if isinstance(content, dict) else content
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


def test_keys_and_overrides_reach_the_plan(write_file):
    overrides = write_file({"ippo": {"clip_eps": 0.3}, "num_runs": 3}, "overrides.json")
    plan = make_plan(jaxltl.task(write_file(TEXT), overrides))
    assert (plan.preset, plan.labels, plan.seeds, plan.game.horizon) == ("reference", ["ippo_cer", "iql"], (7, 8, 9), 6)
    assert (plan.checks.search_rounds, plan.checks.search_steps) == (5, 500)
    ppo, iql = (config.learner.settings for config in plan.configs.values())
    # 3 is the largest count up to 4 that divides a batch of 30.
    assert (ppo.steps, ppo.learning_rate, ppo.learning_rate_decay, ppo.clip, ppo.minibatches) == (
        6000,
        0.002,
        0,
        0.3,
        3,
    )
    # A null num_steps is 6,000 steps over 10 chunks of 50 environments.
    assert (iql.num_steps, iql.sequence_length, iql.burn_in, iql.hidden, iql.recurrent) == (12, 12, 0, (8, 8), False)
    assert (iql.discount, ppo.discount) == (0.5, 0.99)


def test_suite_follows_flags_unless_arguments_override_them(write_file):
    (plan,), _ = plan_suite([write_file(TEXT)], None, None, None, None, {})
    assert (plan.labels, plan.seeds) == (["ippo_cer", "iql"], (7, 8))
    (plan,), _ = plan_suite([write_file(TEXT)], ["ippo"], None, 1, 0, {"steps": 30})
    assert (plan.labels, plan.seeds, plan.configs["ippo"].learner.settings.steps) == (["ippo"], (0,), 30)


def test_handcrafted_reward_mode_applies_to_every_algorithm(write_file):
    plan = make_plan(jaxltl.task("stag_hunt", write_file({"reward_mode": "handcrafted"})), ["ippo_cer"])
    assert (plan.configs["ippo_cer"].learner.game.reward, plan.game.reward) == ("native", "objective")


def test_run_loads_and_resumes_without_its_files(write_file, tmp_path):
    config_path, out = write_file(TEXT), tmp_path / "run"
    plan = make_plan(jaxltl.task(config_path, write_file({"ippo": {"lr": 0.5}}, "overrides.json")))
    RunDirectory(out).write_json(MANIFEST, manifest.serialize_plan(plan))
    assert jaxltl.load(out).plan.configs["ippo_cer"].learner.settings.learning_rate == 0.5
    for task in (config_path, "stag_hunt"):
        assert resuming.check_resumable(RunDirectory(out), plan_run(task, out=out, resume=True)) == []
    edited_plan = plan_run(write_file(TEXT.replace('"gamma": 0.5', '"gamma": 0.6')), out=out, resume=True)
    with pytest.raises(jaxltl.UsageError, match=r"iql\.gamma was 0\.5 and is now 0\.6"):
        resuming.check_resumable(RunDirectory(out), edited_plan)


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("6000", "6e3"),
        TEXT.replace("6000", '"6000"').replace("0.002", '"0.002"'),
        TEXT.replace('"run_ippo": false', '"run_ippo": "False"'),
        TEXT.replace('"mlp"', '"MLP"'),
    ],
    ids=["bom", "utf-16", "crlf", "exponent", "quoted-number", "quoted-boolean", "upper-case"],
)
def test_equivalent_file_gives_the_same_task(write_file, content):
    assert jaxltl.task(write_file(content, "variant.JSON")).file == jaxltl.task(write_file(TEXT)).file


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT.replace('"seed": 7', '"seed": 7, "seed": 8'), "'seed' appears twice"),
        (TEXT.replace('"seed": 7', '"seed": 7, "Seed": 8'), "'seed' appears twice"),
        (TEXT.replace('"seed": 7,', '"seed": 7, // first'), "line 6, column 16"),
        (TEXT.replace("0.002", "NaN"), r"ippo\.lr: .*finite"),
        (TEXT.replace("stag_hunt", "stag"), "unknown task"),
        ('{"seed": 1}', "--overrides"),
        ("[]", "expected a JSON object"),
        (b'{"task": "caf\xe9"}', "save it as UTF-8"),
    ],
    ids=["duplicate", "duplicate-case", "comment", "nan", "task", "overrides", "list", "latin-1"],
)
def test_malformed_file_is_refused(write_file, content, message):
    with pytest.raises(jaxltl.UsageError, match=rf"config\.json.*{message}"):
        jaxltl.task(write_file(content))


@pytest.mark.parametrize(
    ("task", "overrides", "message"),
    [
        ("stag_hunt", {"ippo": {"clip_esp": 0.1}}, "did you mean 'ippo.clip_eps'"),
        ("stag_hunt", {"lr": 0.1}, "belongs in a block"),
        ("stag_hunt", {"ippo": 3}, "ippo is 3"),
        ("stag_hunt", {"num_runs": 2.5}, "num_runs is 2.5"),
        ("stag_hunt", {"iql": {"gamma": 2}}, "iql.gamma: "),
        ("stag_hunt", {"nashconv_auto_resume": True}, "nashconv_auto_resume=true is not supported"),
        ("stag_hunt", {"calculate_satisfaction": False}, "calculate_satisfaction=false"),
        ("stag_hunt", {"satisfaction_delta": 0.01}, "nashconv_delta=0.05"),
        ("stag_hunt", {"save_dir": "exports"}, "--out"),
        ("stag_hunt", {"run_ippo": False}, "run_ippo is false"),
        ("classic_2", {"num_agents": 3}, "num_agents=3"),
        ("classic_2", {"max_cycles": 50}, "'max_cycles' does not apply"),
        ("coins", {"regrow_rate": 0.1}, "regrow_rate=0.1"),
        ("coins", {"max_cycles": 301}, "at most 300"),
        ("corridor", {}, "overrides do not apply"),
    ],
)
def test_key_that_cannot_be_honored_is_refused_by_name(write_file, task, overrides, message):
    with pytest.raises(jaxltl.UsageError, match=message):
        make_plan(jaxltl.task(task, write_file(overrides)))
