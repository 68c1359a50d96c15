"""Hoeffding certificates over agents, seeds and tasks, against the closed form of the interval."""

import dataclasses
import math

import numpy as np
import pytest

import jaxltl
from jaxltl.cli.certification import print_certification
from jaxltl.experiments.manifest import UserObjects, deserialize_plan, serialize_plan
from jaxltl.experiments.plan import make_plan
from jaxltl.reporting.certification import TaskClaims, summarize_certification
from jaxltl.storage.records import AgentSatisfaction, FailedRecord, JointRecord, VerifiedRecord
from jaxltl.synthesis.specification import Specification
from jaxltl.verify.satisfaction import compute_satisfaction_from_outcomes

EPISODES, DELTA = 1000, 0.05
GOALS = {"a": jaxltl.Goal("F p", 0.5), "b": jaxltl.Goal("F q", 0.2)}


def compute_half_width(claim_count):
    return math.sqrt(math.log(2 * claim_count / DELTA) / (2 * EPISODES))


def make_record(seed, mean, note="", method="sampled"):
    """Agent `a` has the sample mean `mean`, and `b` is far above its threshold."""
    satisfaction = {
        agent: AgentSatisfaction(value, value, value, "undecided", method, goal.threshold, 0.0, value, [0.0, 1.0])
        for (agent, goal), value in zip(GOALS.items(), (mean, 0.9), strict=True)
    }
    common = {"algorithm": "ippo", "label": "ippo", "rates": {}, "seed": seed, "steps": 1}
    joint = JointRecord("undecided", EPISODES, [], 0, note)
    return VerifiedRecord(**common, satisfaction=satisfaction, joint=joint, nash_conv=None)


def make_claims(title, records, seed_count):
    return TaskClaims(title, list(GOALS.values()), DELTA, {"ippo": seed_count}, {"ippo": records})


@pytest.mark.parametrize(
    ("success_count", "verdict", "joint_verdict"),
    [(535, "undecided", "undecided"), (545, "certified", "undecided"), (547, "certified", "certified")],
)
def test_joint_verdict_divides_delta_among_agents(success_count, verdict, joint_verdict):
    satisfied = np.arange(EPISODES)[:, None] < [success_count, 900]
    result = compute_satisfaction_from_outcomes(GOALS, satisfied, DELTA, interval="hoeffding")
    assert (result.verdicts[0], result.joint_verdict) == (verdict, joint_verdict)
    assert result.low[0] == pytest.approx(success_count / EPISODES - compute_half_width(1))
    assert result.joint_margin == pytest.approx(success_count / EPISODES - compute_half_width(2) - 0.5)


def test_each_wider_family_certifies_fewer_seeds(capsys):
    # The half-widths are 0.0468 for one seed, 0.0547 for the task's 5 and 0.0644 for all 50.
    records = [make_record(seed, mean) for seed, mean in enumerate([0.546, 0.554, 0.564, 0.565])]
    records.append(FailedRecord(algorithm="ippo", label="ippo", rates={}, seed=4, steps=1, failed="diverged"))
    tasks = [make_claims("first", records, 5), make_claims("unfinished", [], 45)]
    first, unfinished = summarize_certification(tasks)
    assert [first[f"certified_{scope}"] for scope in ("per_seed", "over_task", "over_tasks")] == [3, 2, 1]
    assert first["max_joint_margin"] == pytest.approx(0.065 - compute_half_width(2))
    assert (unfinished["certified_per_seed"], unfinished["mean_joint_margin"]) == (0, None)
    assert tasks[0].certify(50).seeds[0].margin == pytest.approx(0.046 - compute_half_width(100))
    print_certification(tasks)
    assert "first ippo 5 3 2 1 +0.010 +0.018" in " ".join(capsys.readouterr().out.split())


def test_withheld_verdict_stays_undecided_and_exact_value_needs_no_correction():
    records = [make_record(0, 0.9, note="reads hidden state"), make_record(1, 0.501, method="exact")]
    records.append(make_record(2, 0.3))
    verdicts = [seed.verdict for seed in make_claims("task", records, 3).certify(3).seeds]
    assert verdicts == ["undecided", "certified", "refuted"]


@pytest.mark.parametrize(("success_count", "verdict"), [(200, "certified"), (300, "undecided"), (400, "refuted")])
def test_upper_bound_is_certified_from_the_upper_end_of_the_interval(success_count, verdict):
    goals = {"a": jaxltl.Goal("F p", 0.3, is_upper_bound=True)}
    satisfied = np.arange(EPISODES)[:, None] < success_count
    result = compute_satisfaction_from_outcomes(goals, satisfied, DELTA, interval="hoeffding")
    assert (result.verdicts, result.joint_verdict) == ((verdict,), verdict)
    assert result.joint_margin == pytest.approx(0.3 - success_count / EPISODES - compute_half_width(1))
    assert np.sign(result.margin[0]) == np.sign(300 - success_count)


@pytest.mark.slow
def test_reference_preset_rewards_the_formula_of_an_upper_bound():
    goals = {"player_0": "P[F both_stag] <= 0.25", "player_1": "P[F both_stag] < 0.25"}
    task = dataclasses.replace(jaxltl.task("stag_hunt"), goals=goals)
    default_game, reference_game = task.game(), task.game("reference").replace(observe_time=True)
    assert [str(goal) for goal in reference_game.requirements] == list(goals.values())
    assert str(default_game.requirements[0]) == "P[!(F both_stag)] >= 0.75"
    assert [game.monitors[0].accepts([{"both_stag"}]) for game in (default_game, reference_game)] == [False, True]
    plan = make_plan(task, "ippo", "reference")
    restored = deserialize_plan(serialize_plan(plan), UserObjects(task))
    assert list(map(str, restored.game.requirements)) == list(goals.values())
    with pytest.raises(jaxltl.UsageError, match="synthesis requires lower bounds"):
        Specification.for_game(reference_game)
