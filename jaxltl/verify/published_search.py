"""The published deviation search: one agent continues its training in one environment, while the others stay frozen.

The deviator keeps its learner's observation, reward, discount and trained state. Its last policy is scored as it is.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jaxltl.backend.sharding import RunSharding
from jaxltl.game.game import BoolRewardWrapper
from jaxltl.game.policy import Policy
from jaxltl.game.profile import Profile
from jaxltl.learners.base import Learner
from jaxltl.learners.nash_q.deviator import NashQDeviator
from jaxltl.learners.nash_q.learner import NashQ
from jaxltl.learners.ppo.learner import PPO
from jaxltl.learners.q_learning.learner import QLearning
from jaxltl.utils.tree import tree_index
from jaxltl.verify.best_response import Deviation, evaluate_baseline_profiles, make_baseline_deviations
from jaxltl.verify.checks import Checks, derive_verification_key
from jaxltl.verify.exact.values import NonFinitePolicyError
from jaxltl.verify.playability import explain_unplayable
from jaxltl.verify.responder import ResponderOptions

type TrainedState = Any
"""What a deviator inherits from training besides its policy: a pytree of arrays."""

MISSING_STATE_NOTE = (
    "no trained state is stored with the profile, so the published search starts from its policies alone"
)

_MAX_ROUND_STEPS = 2**16
_KEY_OFFSET = 2**29
"""`fold_in` at a small index would repeat the keys that `split` derives for the scoring episodes."""


class _Continuation:
    """How one family continues its training as a deviator. The defaults are those of the neural families."""

    def select_state(self, learner: Any, model: Any) -> TrainedState:
        """Return the part of a trained `model` that deviators inherit."""
        raise NotImplementedError

    def adapt_settings(self, settings: Any, round_count: int, round_steps: int) -> Any:
        """Return the family's changes to `settings`, which already have one environment and a window for each round."""
        raise NotImplementedError

    def restore_state(self, deviator: Any, model: Any, state: TrainedState) -> Any:
        """Return the deviator's initial `model` with the result of `select_state`."""
        raise NotImplementedError

    def make_deviator(self, learner: Any, profile: Profile, agent: int, round_count: int) -> Learner[Any, Any]:
        return learner.responding(profile, agent, warm_start=True).replace(responder_reads_clock=False)

    def get_policy(self, deviator: Any, model: Any) -> Policy:
        return deviator.stack_policies(model).get_policy(0)


class _PPOContinuation(_Continuation):
    """Each round is one minibatch, so there are `epochs` gradient steps in a round."""

    def select_state(self, learner: PPO, model: Any) -> TrainedState:
        state = {"critic": model.params.critic, "optimizer": model.optimiser}
        return None if learner.settings.share_parameters else state

    def adapt_settings(self, settings: Any, round_count: int, round_steps: int) -> Any:
        return settings.replace(minibatches=1, averaging=0.0)

    def restore_state(self, deviator: PPO, model: Any, state: TrainedState) -> Any:
        state = tree_index(state, deviator.agent_indices)
        return model.replace(params=model.params.replace(critic=state["critic"]), optimiser=state["optimizer"])


class _QContinuation(_Continuation):
    """The buffer starts empty, and each of a round's `gradient_steps` draws one sequence."""

    def select_state(self, learner: QLearning, model: Any) -> TrainedState:
        state = {"target": model.agents.target, "optimizer": model.agents.optimiser}
        return None if learner.settings.share_parameters else state

    def adapt_settings(self, settings: Any, round_count: int, round_steps: int) -> Any:
        return _round_epsilon_fraction(settings, round_count).replace(
            batch_size=1,
            learning_starts=0,
            buffer_size=max(settings.buffer_size, round_steps),
            sequence_length=min(settings.sequence_length, round_steps),
        )

    def restore_state(self, deviator: QLearning, model: Any, state: TrainedState) -> Any:
        state = tree_index(state, deviator.agent_indices)
        return model.replace(agents=model.agents.replace(target=state["target"], optimiser=state["optimizer"]))


class _NashQContinuation(_Continuation):
    """The deviator keeps the Q-values and their visit counts, and acts on each update from the next step."""

    def select_state(self, learner: NashQ, model: Any) -> TrainedState:
        return model

    def adapt_settings(self, settings: Any, round_count: int, round_steps: int) -> Any:
        return _round_epsilon_fraction(settings, round_count).replace(num_steps=1, unsolved_strategy="uniform")

    def restore_state(self, deviator: NashQDeviator, model: Any, state: TrainedState) -> Any:
        return deviator.solve_best_responses(state)

    def make_deviator(self, learner: NashQ, profile: Profile, agent: int, round_count: int) -> NashQDeviator:
        return NashQDeviator(learner.game, learner.settings, frozen=profile, deviator=agent, round_count=round_count)

    def get_policy(self, deviator: NashQDeviator, model: Any) -> Policy:
        return deviator.policies(model)[deviator.deviator]


_CONTINUATIONS: dict[type, _Continuation] = {
    PPO: _PPOContinuation(),
    QLearning: _QContinuation(),
    NashQ: _NashQContinuation(),
    NashQDeviator: _NashQContinuation(),
}


def _round_epsilon_fraction(settings: Any, round_count: int) -> Any:
    """Make epsilon fall over a whole number of rounds, and at least one."""
    return settings.replace(epsilon_fraction=max(int(settings.epsilon_fraction * round_count), 1) / round_count)


def supports_published_search(game: BoolRewardWrapper, learner: Learner[Any, Any] | None) -> bool:
    """Return whether `learner` is of a published family and has the agents of `game`, which merged teams do not."""
    return learner is not None and type(learner) in _CONTINUATIONS and learner.game.agents == game.agents


def select_trained_state(learner: Learner[Any, Any], model: Any) -> TrainedState | None:
    """Return what the published search inherits from a trained `model`, or None if it inherits only the policies."""
    return _CONTINUATIONS[type(learner)].select_state(learner, model) if type(learner) in _CONTINUATIONS else None


def make_published_deviator(
    game: BoolRewardWrapper, learner: Learner[Any, Any], profile: Profile, agent: int, checks: Checks
) -> Learner[Any, Any]:
    """Return the learner of one agent's deviation from `profile`, which `learner` trained."""
    round_steps = min(-(-checks.search_steps // checks.search_rounds), _MAX_ROUND_STEPS)
    round_count, continuation = -(-checks.search_steps // round_steps), _CONTINUATIONS[type(learner)]
    settings = learner.settings.replace(steps=checks.search_steps, num_envs=1, num_steps=round_steps)
    learner = learner.replace(
        game=game.with_objective_reward if learner.game.reward == "objective" else game.with_handcrafted_reward,
        settings=continuation.adapt_settings(settings, round_count, round_steps),
        initial_profile=None,
    )
    return continuation.make_deviator(learner, profile, agent, round_count)


def run_published_search(
    game: BoolRewardWrapper,
    profiles: Sequence[Profile],
    keys: Sequence[Array],
    baselines: Sequence[np.ndarray],
    options: ResponderOptions,
    checks: Checks,
    agents: Sequence[int],
) -> tuple[list[dict[int, Deviation]], list[str]]:
    """Train one deviator for each profile and agent, and score it on the episodes of `baselines`.

    Args:
        game: The game, whose formulas are scored.
        profiles: Profiles of one pytree structure.
        keys: One random key for each profile, as passed to `evaluate_baseline_profiles`.
        baselines: The result of `evaluate_baseline_profiles`, each of shape [episodes, agents].
        options: The learner that trained the profiles, and the source of their trained states.
        checks: The verification settings.
        agents: Indices of the agents that deviate.

    Returns:
        For each profile, the deviation of each of `agents`; and for each profile, a note or "".
    """
    assert options.learner is not None
    profiles = [Profile.for_game(game, entry.get_ordered_policies(game), entry.trace_digest) for entry in profiles]
    states = [options.load_trained_state(profile) for profile in profiles]
    deviations = [make_baseline_deviations(game, *pair, agents) for pair in zip(profiles, baselines, strict=True)]
    for agent in agents:
        for has_state in (True, False):
            # An agent whose formula held in every scoring episode cannot show a gain.
            indices = [
                index
                for index, (state, baseline) in enumerate(zip(states, baselines, strict=True))
                if (state is not None) == has_state and not baseline[:, agent].all()
            ]
            if not indices:
                continue
            deviators = [make_published_deviator(game, options.learner, profiles[i], agent, checks) for i in indices]
            policies = _train_deviators(deviators, [states[i] for i in indices], [keys[i] for i in indices], agent)
            for index, policy in zip(indices, policies, strict=True):
                deviated = profiles[index].replace(agent, policy)
                if explain_unplayable(game, deviated, [agent]):
                    continue
                with contextlib.suppress(NonFinitePolicyError):  # A deviator that diverged shows no gain.
                    (satisfied,) = evaluate_baseline_profiles(game, [deviated], [keys[index]], checks)
                    flags = baselines[index][:, agent], satisfied[:, agent]
                    deviations[index][agent] = Deviation.from_paired_episodes(policy, *flags)
    return deviations, [MISSING_STATE_NOTE * (state is None) for state in states]


def _train_deviators(
    deviators: Sequence[Learner[Any, Any]], states: Sequence[TrainedState], keys: Sequence[Array], agent: int
) -> list[Policy]:
    deviators[0].check()
    keys = [jax.random.fold_in(derive_verification_key(key, "search"), _KEY_OFFSET + agent) for key in keys]
    sharding = RunSharding(len(deviators))
    inputs = sharding.stack_and_shard(list(zip(deviators, states, map(jax.random.key_data, keys), strict=True)))
    policies = jax.device_get(sharding.jit_sharded(_train_deviator)(*inputs))
    return [jax.device_put(tree_index(policies, index)).unpad(deviators[0].game, agent) for index in range(len(keys))]


def _train_deviator(deviator: Learner[Any, Any], trained_state: TrainedState | None, key_data: Array) -> Policy:
    continuation, state = _CONTINUATIONS[type(deviator)], deviator.init(jax.random.wrap_key_data(key_data))
    if trained_state is not None:
        state = state.replace(model=continuation.restore_state(deviator, state.model, trained_state))
    state = lax.fori_loop(0, deviator.settings.num_updates, lambda _, state: deviator.update(state)[0], state)
    return continuation.get_policy(deviator, state.model)
