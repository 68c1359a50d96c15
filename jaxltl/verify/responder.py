"""The choice of the learners that search for best responses."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jaxltl.game.env import require_copyable_state
from jaxltl.game.game import BoolRewardWrapper
from jaxltl.game.profile import Profile
from jaxltl.game.statistics import estimate_game_statistics
from jaxltl.learners.base import Learner
from jaxltl.learners.nash_q.learner import NashQ
from jaxltl.learners.nash_q.table_spec import NashQSettings
from jaxltl.learners.ppo.learner import PPO
from jaxltl.learners.ppo.settings import PPOSettings
from jaxltl.verify.checks import Checks
from jaxltl.verify.policy_iteration import PolicyIteration, PolicyIterationSettings

_MIN_POLICY_ITERATION_STATES = 200_000
"""With fewer states, a learner that starts from new weights does not repay its compilation."""


@dataclasses.dataclass(frozen=True)
class ResponderOptions:
    """The caller's candidates for the best-response learner.

    Attributes:
        learner: The learner that trained the profile, or one that the user passed.
        ppo_settings: The PPO settings of the run's preset. None outside a run, where `learner` takes their role.
        is_search_enabled: If false, no deviator is trained. That affects only the lower bounds, which cannot certify.
        load_trained_state: Returns what the published search inherits from the training of a profile, or None.
    """

    learner: Learner[Any, Any] | None = None
    ppo_settings: PPOSettings | None = None
    is_search_enabled: bool = True
    load_trained_state: Callable[[Profile], Any] = lambda profile: None


def check_simulator_methods(game: BoolRewardWrapper, checks: Checks) -> None:
    """Raise `UsageError` if `checks` names a method that steps one state several times, and `game` cannot do that."""
    if checks.nash_method == "hindsight":
        require_copyable_state(game.env, "nash_method='hindsight'", "use nash_method='auto'")
    if checks.search_family == "policy_iteration":
        require_copyable_state(game.env, "search_family='policy_iteration'", "use search_family='auto'")


def select_responders(
    game: BoolRewardWrapper, profile: Profile, checks: Checks, options: ResponderOptions
) -> list[Learner[Any, Any]]:
    """Select the learners of `checks.search_family`, in the order in which they train, each with its `steps`."""
    family, steps = checks.search_family, checks.search_steps
    if family == "auto":
        tabular_learner = NashQ(game.with_objective_reward, NashQSettings(sweeps=4))
        if (
            tabular_learner.responding(profile, 0).supports_backward_induction()
            and estimate_game_statistics(tabular_learner.game).is_joint_observation_visible
        ):
            return [_set_budget(tabular_learner, steps)]
    # It steps the simulator with every action in each state. Such a step needs no policy and no gradient, so it
    # counts as half a step.
    policy_iteration = PolicyIteration(game, PolicyIterationSettings(steps=max(2 * steps // game.num_actions, 1)))
    if family == "policy_iteration":
        return [policy_iteration]
    warm_learner = select_warm_responder(game, checks, options)
    has_budget = policy_iteration.settings.steps >= _MIN_POLICY_ITERATION_STATES
    if family in ("auto", "neural") and has_budget and not (game.is_continuous or game.is_on_host):
        return [policy_iteration, _set_budget(warm_learner, steps // 2)]
    return [_set_budget(warm_learner, steps)]


def _set_budget(learner: Learner[Any, Any], steps: int) -> Learner[Any, Any]:
    """Make `learner` train for `steps` steps, undiscounted."""
    return learner.replace(settings=learner.settings.replace(steps=steps, discount=1.0))


def select_warm_responder(game: BoolRewardWrapper, checks: Checks, options: ResponderOptions) -> Learner[Any, Any]:
    """Select the learner that starts from the agent's own policy: the one in `options` for `own`, or else PPO."""
    if options.learner is not None and (checks.search_family == "own" or options.ppo_settings is None):
        return options.learner
    settings = options.ppo_settings
    if settings is None or settings == PPOSettings(steps=settings.steps):
        settings = PPOSettings.for_pure_strategies()
    # Late restarts and averaging serve mixed strategies, and a best response need not mix.
    return PPO(game, settings.replace(late_restarts=0.0, averaging=0.0)).resolve_settings()
