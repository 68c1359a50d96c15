"""The search for a joint deviation that needs no communication: each member trains a policy of its own observation."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxltl.game.game import BoolRewardWrapper
from jaxltl.game.joint_policy import JointPolicy, UnilateralDeviation
from jaxltl.game.observation import Observation
from jaxltl.game.policy import GreedyPolicy, View
from jaxltl.game.profile import Profile
from jaxltl.game.rollout import Window
from jaxltl.learners.base import LearnerState
from jaxltl.learners.metrics import Loss
from jaxltl.learners.ppo.learner import PPO, PPOModel
from jaxltl.learners.sharing import ParameterGroups
from jaxltl.networks.policy import InputSpec
from jaxltl.utils.tree import tree_index, tree_stack, tree_where
from jaxltl.verify.checks import Checks
from jaxltl.verify.episodes import run_evaluation_episodes
from jaxltl.verify.responder import ResponderOptions, select_warm_responder


class TeamResponder(PPO):
    """PPO in which the agents `members` learn, each with its own network, and the others follow `frozen`."""

    members: tuple[int, ...] = struct.field(pytree_node=False, default=())

    @property
    def learning(self) -> tuple[int, ...]:
        return self.members

    @property
    def agent_indices(self) -> Array:
        return jnp.array(self.members)

    @property
    def groups(self) -> ParameterGroups:
        return ParameterGroups(tuple((position,) for position in range(len(self.members))))

    @property
    def input_spec(self) -> InputSpec:
        return InputSpec(with_clock=True)

    def observe_learning_agents(self, views: View) -> tuple[Observation, Array]:
        return tree_index(super().observe_learning_agents(views), self.agent_indices)

    def make_behavior_policy(self, model: PPOModel, progress: Array) -> JointPolicy:
        assert self.frozen is not None
        stacked, behavior = self.stack_policies(model, progress), self.frozen.vectorize(self.game)
        for position, member in enumerate(self.members):
            behavior = UnilateralDeviation(behavior, stacked.get_policy(position), member)
        return behavior

    def learn(self, model: PPOModel, window: Window, key: Array, progress: Array) -> tuple[PPOModel, Loss]:
        model, losses = super().learn(model, window, key, progress)
        return model, Loss(jnp.zeros(len(self.game.agents)).at[self.agent_indices].set(losses.total))


def score_team(game: BoolRewardWrapper, profile: Profile, member: int, key: Array, num_episodes: int) -> np.ndarray:
    """Return whether the goal of `member` held, shape [episodes]. All are false if a policy's output is not finite."""
    outcomes = run_evaluation_episodes(game.with_objective_reward, profile, key, num_episodes)
    return np.asarray(outcomes.satisfied[:, member] & outcomes.finite)


def search_team_deviation(
    game: BoolRewardWrapper,
    profile: Profile,
    members: tuple[int, ...],
    key: Array,
    checks: Checks,
    options: ResponderOptions,
) -> Profile:
    """Train `members` together against the other policies of `profile`, and return the best profile found.

    Half of `checks.search_steps` start from the members' own policies, where PPO can read them. The other half start
    from random ones, because no gradient leads out of a Nash equilibrium.
    """
    if not isinstance(options.learner, PPO):
        options = dataclasses.replace(options, learner=None)
    ppo: Any = select_warm_responder(game, checks, options)
    settings = ppo.settings.replace(steps=max(checks.search_steps // 2, 1), discount=1.0, share_parameters=False)
    learner = TeamResponder(game.with_objective_reward, settings, ppo.network, profile, members=members)
    learner.check()
    num_rounds = min(checks.search_rounds, settings.num_updates)
    selection_key, *training_keys = jax.random.split(key, 3)
    best_profile, best_success_count = profile, -1
    for is_warm, training_key in zip((False, True), training_keys, strict=True):
        state = _init_state(learner, training_key, is_warm)
        for _ in range(num_rounds):
            state, candidate = _train_round(learner, state, -(-settings.num_updates // num_rounds))
            success_count = score_team(game, candidate, members[0], selection_key, checks.search_episodes).sum()
            if success_count >= best_success_count:
                best_profile, best_success_count = candidate, success_count
    return best_profile


@jax.jit
def _init_state(learner: TeamResponder, key: Array, is_warm: bool) -> LearnerState[PPOModel]:
    state = learner.init(key)
    params = state.model.params.actor
    warm_params = [
        learner.replace(responder_index=member, warm_start=True).apply_warm_start(tree_index(params, position))
        for position, member in enumerate(learner.members)
    ]
    params = tree_where(jnp.asarray(is_warm), tree_stack(warm_params), params)
    return state.replace(model=learner.set_policy_params(state.model, params))


@functools.partial(jax.jit, static_argnames="num_updates")
def _train_round(
    learner: TeamResponder, state: LearnerState[Any], num_updates: int
) -> tuple[LearnerState[Any], Profile]:
    """Return the next state, and `learner.frozen` with the members' greedy policies."""
    state, _ = learner.run_updates(state, num_updates, num_updates)
    candidate = learner.frozen
    assert candidate is not None
    for member, policy in zip(learner.members, learner.policies(state.model), strict=True):
        candidate = candidate.replace(member, GreedyPolicy(policy))
    return state, candidate
