"""Candidates that are learned from samples: a table where one fits, and PPO with steered rewards."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jax import Array

from jaxltl.errors import TableOverflowError, UsageError
from jaxltl.game.game import BoolRewardWrapper
from jaxltl.game.profile import Profile
from jaxltl.learners import registry
from jaxltl.learners.base import Learner
from jaxltl.learners.ppo.learner import PPO
from jaxltl.learners.ppo.settings import PPOSettings
from jaxltl.learners.tabular import find_tabular_learner
from jaxltl.synthesis.candidates import Proposal
from jaxltl.synthesis.specification import Specification
from jaxltl.synthesis.steering import OWN_GOALS, group_by_monitor, make_steerings, raise_weights
from jaxltl.training.trainer import JobBatch, Trainer, TrainingHooks, TrainingJob
from jaxltl.utils.progress import Progress

_DEFAULT_SETTINGS = PPOSettings.for_pure_strategies(steps=6_000_000, early_reward=True)
_FIRST_ROUND_SIZE = 2
_MAX_SHORT_STEPS = 4_000_000
_FINE_TUNING_FACTOR = 0.3
"""Scales the learning rate and the entropy weight of a round that starts from a profile."""


class _Trained(NamedTuple):
    """A trained candidate. `satisfaction` is the end of its learning curves, shape [agents]."""

    name: str
    learner: Learner[Any, Any]
    profile: Profile
    satisfaction: np.ndarray


def require_steerable_learner(learner: Learner[Any, Any] | None) -> PPO | None:
    """Return `learner`, or raise a `UsageError` if it is neither PPO nor None."""
    if learner is None or isinstance(learner, PPO):
        return learner
    raise UsageError(f"learner is a {type(learner).__name__}; synthesis steers PPO, so pass ippo or mappo")


def iter_learned_candidates(
    game: BoolRewardWrapper,
    specification: Specification,
    key: Array,
    learner: PPO | None,
    progress: Progress,
) -> Iterator[list[Proposal]]:
    """Train rounds of candidates on demand, the cheapest first. The candidates of a round share one program.

    Args:
        game: The game.
        specification: It determines whose outcomes steer the rewards.
        key: The random key of training.
        learner: The PPO learner whose settings and network to use.
        progress: Progress callback.
    """
    learner = learner or cast(PPO, registry.learner("ippo", game.with_objective_reward, _DEFAULT_SETTINGS))
    seed = int(jax.random.randint(key, (), 0, 2**30))
    for trained in _iter_rounds(game, specification, learner, seed, progress):
        yield [Proposal(candidate.name, candidate.profile) for candidate in trained]


def _iter_rounds(
    game: BoolRewardWrapper, specification: Specification, learner: PPO, seed: int, progress: Progress
) -> Iterator[list[_Trained]]:
    if tabular_learner := find_tabular_learner(game.with_objective_reward):
        with contextlib.suppress(TableOverflowError):
            yield _train_round({"tabular learner": tabular_learner}, seed, progress)

    settings, steerings = learner.settings, make_steerings(game, specification)
    share_parameters = settings.share_parameters or (learner.network is None and group_by_monitor(game))
    short_steps = min(math.ceil(settings.steps / 2), _MAX_SHORT_STEPS)
    short_learner = learner.replace(settings=settings.replace(steps=short_steps, share_parameters=share_parameters))
    first_steerings = list(steerings.items())[:_FIRST_ROUND_SIZE]
    first_round = _train_round(
        {name: short_learner.replace(steering=steering) for name, steering in first_steerings}, seed, progress
    )
    yield first_round

    best = min(
        first_round,
        key=lambda trained: (
            specification.compute_shortfalls(trained.satisfaction).sum(),
            -specification.score(trained.satisfaction),
        ),
    )
    assert best.learner.steering is not None
    reweighted = raise_weights(best.learner.steering, specification, best.satisfaction)
    fine_tuning_settings = short_learner.settings.replace(
        learning_rate=_FINE_TUNING_FACTOR * settings.learning_rate,
        entropy_weight=_FINE_TUNING_FACTOR * settings.entropy_weight,
    )
    fine_tuner = learner.replace(settings=fine_tuning_settings).start_from(best.profile)
    continuations = {"raised weights": reweighted, OWN_GOALS: steerings[OWN_GOALS]}
    yield _train_round(
        {
            f"{best.name}, then {name}": fine_tuner.replace(steering=steering)
            for name, steering in continuations.items()
        },
        seed + 1,
        progress,
    )

    yield _train_round(
        {f"{name}, in full": learner.replace(steering=steering) for name, steering in continuations.items()},
        seed + 2,
        progress,
    )


class _ProgressHooks(TrainingHooks):
    """Reports the updates of all the jobs of a round as one stage."""

    def __init__(self, stage: str, total_updates: int, progress: Progress) -> None:
        self._stage, self._total_updates, self._progress = stage, total_updates, progress
        self._completed_updates = 0

    @contextlib.contextmanager
    def wrap_chunk(self, batch: JobBatch) -> Iterator[None]:
        remaining_before = batch.remaining_updates.sum()
        yield
        self._completed_updates += int(remaining_before - batch.remaining_updates.sum())
        self._progress(self._stage, self._completed_updates, self._total_updates)


def _train_round(learners: Mapping[str, Learner[Any, Any]], seed: int, progress: Progress) -> list[_Trained]:
    """Train `learners`, which differ only in their pytree leaves."""
    jobs = [TrainingJob(learner, seed, name) for name, learner in learners.items()]
    hooks = _ProgressHooks(
        f"training {'; '.join(learners)}", len(jobs) * jobs[0].learner.settings.num_updates, progress
    )
    return [
        _Trained(job.config_label, job.learner, profile, np.asarray(curves.satisfaction[-1]))
        for batch in Trainer(jobs[0].learner, len(jobs)).train_jobs(jobs, hooks)
        for job, profile, curves in zip(batch.jobs, batch.get_profiles(), batch.get_curves(), strict=True)
    ]
