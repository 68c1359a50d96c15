"""The exact equilibrium check at equal intervals of training."""

import math

import jax
import numpy as np

from jaxltl.errors import UsageError
from jaxltl.experiments.plan import Plan, TrainingConfig
from jaxltl.game.game import BoolRewardWrapper
from jaxltl.game.profile import Profile
from jaxltl.storage.nash_conv_curves import NashConvCurve, read_nash_conv_curve, write_nash_conv_curve
from jaxltl.storage.run_directory import RunDirectory
from jaxltl.training.trainer import JobBatch
from jaxltl.verify.checks import Checks
from jaxltl.verify.exact.limits import NotEnumerableError
from jaxltl.verify.exact.values import ExactResult, NonFinitePolicyError, compute_exact_values, require_model
from jaxltl.verify.nash_conv import measure_nash_conv
from jaxltl.verify.nash_conv_request import NashConvRequest
from jaxltl.verify.responder import ResponderOptions
from jaxltl.verify.teams.gains import check_team_sizes


def check_nash_conv_tracking(plan: Plan, config: TrainingConfig) -> None:
    """Raise `UsageError` unless the exact check applies to the profiles of `config` within the standard limits."""
    check_team_sizes(plan.game)
    try:
        require_model(plan.game, config.learner.profile_shapes())
    except NotEnumerableError as error:
        raise UsageError(
            f"nash_conv_points requires the exact check, which does not apply to {config.label} on {plan.task.name}, "
            f"because {error.reason}"
        ) from None


class NashConvTracker:
    """Measures the profiles of one batch of jobs at a time, before training and after each of `num_points` intervals.

    Attributes:
        curves: The points of each job of the current batch, including those from before it was resumed.
    """

    def __init__(self, run_directory: RunDirectory, game: BoolRewardWrapper, num_updates: int, num_points: int) -> None:
        self._run_directory, self._game, self._num_updates = run_directory, game, num_updates
        num_points = min(num_points, num_updates)
        self._updates = np.arange(num_points + 1) * num_updates // num_points if num_points else np.zeros(0, int)
        self._trace_digest = ""
        self.curves: list[NashConvCurve] = []

    def restore_curves(self, batch: JobBatch) -> None:
        """Read each job's stored points, without those after its checkpoint."""
        self.curves = []
        for job, steps in zip(batch.jobs, self._count_steps(batch), strict=True):
            curve = read_nash_conv_curve(self._run_directory, job.config_label, job.seed)
            self.curves.append(curve.select_points(curve.steps <= steps))

    def count_updates_to_next_point(self, batch: JobBatch) -> np.ndarray:
        """Return how many updates each job may run before it is measured, shape [jobs]."""
        completed = self._num_updates - batch.remaining_updates
        stops = np.append(self._updates, self._num_updates)
        return stops[np.searchsorted(self._updates, completed, side="right")] - completed

    def measure_due_points(self, batch: JobBatch) -> None:
        """Add a point to the curve of each job that is at the end of an interval."""
        steps = self._count_steps(batch)
        is_due = np.isin(self._num_updates - batch.remaining_updates, self._updates)
        if indices := [index for index in np.flatnonzero(is_due) if steps[index] not in self.curves[index].steps]:
            profiles = batch.get_profiles()
            for index in indices:
                self.curves[index] = self.curves[index].add_point(steps[index], *self._measure_profile(profiles[index]))

    def write_curves(self, batch: JobBatch) -> None:
        """Write the curve of each job of `batch`, unless no point is requested."""
        for job, curve in zip(batch.jobs, self.curves, strict=True) if len(self._updates) else ():
            write_nash_conv_curve(self._run_directory, job.config_label, job.seed, curve)

    def _count_steps(self, batch: JobBatch) -> np.ndarray:
        return (self._num_updates - batch.remaining_updates) * batch.jobs[0].learner.settings.steps_per_update

    def _measure_profile(self, profile: Profile) -> tuple[float, float]:
        game, profile = self._game, jax.device_put(profile)
        self._trace_digest = self._trace_digest or profile.bind(game).trace_digest
        profile = Profile.for_game(game, profile.policies, self._trace_digest)
        try:
            exact = ExactResult(compute_exact_values(game, profile))
            (result,) = measure_nash_conv(
                NashConvRequest(
                    game, [profile], [jax.random.key(0)], Checks(nash_method="exact"), [exact], ResponderOptions()
                )
            )
        except NonFinitePolicyError, NotEnumerableError:
            return math.nan, math.nan
        return result.low, result.high
