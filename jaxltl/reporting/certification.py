"""Hoeffding certificates with a Bonferroni correction over agents, over a task's profiles, and over all tasks."""

import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from jaxltl.game.goals import Goal
from jaxltl.reporting.comparison_groups import ComparisonGroup
from jaxltl.storage.certificate_records import FamilyCertificate, SeedCertificate
from jaxltl.storage.records import Record, VerifiedRecord
from jaxltl.verify.intervals import compute_hoeffding_interval
from jaxltl.verify.satisfaction import decide_jointly

COLUMN_TITLES = {
    "task": "Task",
    "algorithm": "Algorithm",
    "seeds": "Seeds",
    "certified_per_seed": "Certified per seed",
    "certified_over_task": "Over the task",
    "certified_over_tasks": "Over all tasks",
    "mean_joint_margin": "Mean joint margin",
    "max_joint_margin": "Best joint margin",
}


@dataclasses.dataclass(frozen=True)
class TaskClaims:
    """The threshold claims of one task.

    Attributes:
        goals: The goal of each agent.
        seed_counts: The planned seeds of each configuration. Failed and unfinished ones keep their share of `delta`.
        records: The records of each configuration.
    """

    title: str
    goals: Sequence[Goal]
    delta: float
    seed_counts: Mapping[str, int]
    records: Mapping[str, Sequence[Record]]

    @classmethod
    def from_groups(cls, groups: Sequence[ComparisonGroup]) -> list[Self]:
        """Return the claims of those configurations in `groups` that were verified with Hoeffding intervals."""
        claims = []
        for group in groups:
            configs = [
                entry for entry in group.configs if entry.manifest.checks["satisfaction_interval"] == "hoeffding"
            ]
            if configs:
                goals = [goal.to_goal() for goal in group.goals.values()]
                seed_counts = {config.name: len(config.manifest.seeds) for config in configs}
                records = {config.name: config.records for config in configs}
                claims.append(cls(group.title, goals, configs[0].manifest.checks["delta"], seed_counts, records))
        return claims

    @property
    def profile_count(self) -> int:
        return sum(self.seed_counts.values())

    def certify(self, profile_count: int, name: str | None = None) -> FamilyCertificate:
        """Decide the profiles of the configuration `name`, or of all, with `delta / profile_count` for each."""
        records = [record for key, records in self.records.items() if name in (None, key) for record in records]
        seeds = [
            self._certify_seed(record, self.delta / profile_count)
            for record in records
            if isinstance(record, VerifiedRecord)
        ]
        return FamilyCertificate(self.delta, profile_count, seeds)

    def _certify_seed(self, record: VerifiedRecord, delta: float) -> SeedCertificate:
        scores, episode_count = list(record.satisfaction.values()), record.joint.episodes
        if scores[0].method == "exact":
            low, high = np.array([(score.low, score.high) for score in scores]).T
        else:
            successes = np.rint([score.sampled * episode_count for score in scores])
            low, high = compute_hoeffding_interval(successes, episode_count, delta / len(scores))
        verdict, margin = decide_jointly(self.goals, low, high)
        # A note means that the verdicts are withheld.
        return SeedCertificate(record.label, record.seed, "undecided" if record.joint.note else verdict, margin)


def summarize_certification(tasks: Sequence[TaskClaims]) -> list[dict[str, Any]]:
    """Return a row with the keys of `COLUMN_TITLES` for each configuration. The margins are those of single seeds."""
    total_count, rows = sum(task.profile_count for task in tasks), []
    for task in tasks:
        profile_counts = {"per_seed": 1, "over_task": task.profile_count}
        profile_counts |= {"over_tasks": total_count} if len(tasks) > 1 else {}
        for name, seed_count in task.seed_counts.items():
            row: dict[str, Any] = {"task": task.title, "algorithm": name, "seeds": seed_count}
            for scope, count in profile_counts.items():
                row[f"certified_{scope}"] = sum(seed.verdict == "certified" for seed in task.certify(count, name).seeds)
            margins = [seed.margin for seed in task.certify(1, name).seeds]
            row["mean_joint_margin"] = statistics.fmean(margins) if margins else None
            rows.append(row | {"max_joint_margin": max(margins, default=None)})
    return rows


def format_certification(tasks: Sequence[TaskClaims]) -> tuple[str, list[list[str]]]:
    """Return a caption, and the table of `summarize_certification` as text, with its header first."""

    def format_value(value: object) -> str:
        return "n/a" if value is None else f"{value:+.3f}" if isinstance(value, float) else str(value)

    rows = summarize_certification(tasks)
    scope = "the task" if len(tasks) == 1 else "a task or of all tasks"
    caption = (
        "All thresholds at once, by Hoeffding intervals. Delta is divided among a seed's agents, and then also among "
        f"the profiles of {scope} ({sum(task.profile_count for task in tasks)} in total). A seed's joint margin is the "
        "least by which an agent's interval clears its threshold."
    )
    return caption, [[COLUMN_TITLES[key] for key in rows[0]], *([*map(format_value, row.values())] for row in rows)]
