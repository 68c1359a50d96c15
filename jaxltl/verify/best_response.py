"""The best-response search: train one agent against frozen opponents, and score it on held-out episodes."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax

from jaxltl.backend.compilation import compile_concurrently
from jaxltl.backend.sharding import RunSharding
from jaxltl.game.game import BoolRewardWrapper
from jaxltl.game.joint_policy import UnilateralDeviation
from jaxltl.game.policy import GreedyPolicy, Policy
from jaxltl.game.profile import Profile
from jaxltl.learners.base import Learner, LearnerState
from jaxltl.learners.neural import NeuralLearner
from jaxltl.utils.tree import tree_index, tree_where
from jaxltl.verify.checks import Checks, derive_verification_key
from jaxltl.verify.episodes import evaluate_profiles, run_evaluation_episodes
from jaxltl.verify.playability import explain_unplayable
from jaxltl.verify.search_budget import SearchProgress, StoppingRule, count_selection_episodes


@dataclasses.dataclass(frozen=True)
class Deviation:
    """One agent's best candidate, compared with its baseline policy on pairs of episodes that share their keys.

    Attributes:
        policy: The candidate.
        baseline_success_count: Pairs in which the baseline policy satisfied the agent's formula.
        gained_count: Pairs in which only the candidate satisfied it.
        lost_count: Pairs in which only the baseline policy satisfied it.
    """

    policy: Policy
    baseline_success_count: int
    gained_count: int
    lost_count: int

    @classmethod
    def from_paired_episodes(cls, policy: Policy, baseline_satisfied: np.ndarray, satisfied: np.ndarray) -> Self:
        """Count the pairs, from the baseline's and the candidate's satisfaction flags, each of shape [episodes]."""
        chex.assert_equal_shape([baseline_satisfied, satisfied])
        return cls(
            policy,
            baseline_success_count=int(baseline_satisfied.sum()),
            gained_count=int((satisfied & ~baseline_satisfied).sum()),
            lost_count=int((baseline_satisfied & ~satisfied).sum()),
        )


class _SearchSpec(struct.PyTreeNode):
    """The inputs of one agent's search that all profiles have in common. `learner` names the agent."""

    learner: Learner[Any, Any]
    num_rounds: int = struct.field(pytree_node=False)
    num_selection_episodes: int = struct.field(pytree_node=False)
    num_scoring_episodes: int = struct.field(pytree_node=False)


class _SearchState(NamedTuple):
    """The carry between rounds.

    Attributes:
        learner_state: The training state.
        round_count: The number of completed rounds.
        is_training, is_finished: Whether another round of training follows, and whether no round of any kind does.
        best_policy, best_count: The best candidate, and its number of successful selection episodes.
        satisfied: The flags of the latest evaluation, shape [scoring episodes].
    """

    learner_state: LearnerState[Any]
    round_count: Array
    is_training: Array
    is_finished: Array
    best_policy: Policy
    best_count: Array
    satisfied: Array


class _SearchKeys(NamedTuple):
    training: Array
    selection: Array
    scoring: Array


def _derive_search_keys(key: Array) -> _SearchKeys:
    return _SearchKeys(*jax.random.split(derive_verification_key(key, "search"), 3))


def evaluate_baseline_profiles(
    game: BoolRewardWrapper, profiles: Sequence[Profile], keys: Sequence[Array], checks: Checks
) -> list[np.ndarray]:
    """Run each unmodified profile on the episodes that will score its deviations.

    Args:
        game: The game, which is played with the objective reward.
        profiles: Profiles of one pytree structure.
        keys: One random key for each profile.
        checks: Supplies `search_episodes`.

    Returns:
        For each profile, satisfaction flags of shape [episodes, agents].
    """
    scoring_keys = [_derive_search_keys(key).scoring for key in keys]
    return evaluate_profiles(game, _order_profiles(game, profiles), scoring_keys, checks.search_episodes)


def make_baseline_deviations(
    game: BoolRewardWrapper, profile: Profile, baseline: np.ndarray, agents: Sequence[int]
) -> dict[int, Deviation]:
    """Map each of `agents` to its unchanged policy, given the satisfaction flags `baseline`, [episodes, agents]."""
    policies = profile.get_ordered_policies(game)
    return {
        agent: Deviation.from_paired_episodes(policies[agent], baseline[:, agent], baseline[:, agent])
        for agent in agents
    }


def search_deviations(
    game: BoolRewardWrapper,
    profiles: Sequence[Profile],
    keys: Sequence[Array],
    baselines: Sequence[np.ndarray],
    learners: Sequence[Learner[Any, Any]],
    checks: Checks,
    agents: Sequence[int],
    max_values: Sequence[np.ndarray] | None = None,
) -> list[dict[int, Deviation]]:
    """Train best responses to several profiles, sharded over all devices, and keep each agent's best candidate.

    Args:
        game: The game, which is played with the objective reward.
        profiles: Profiles of one pytree structure.
        keys: One random key for each profile, as passed to `evaluate_baseline_profiles`.
        baselines: The result of `evaluate_baseline_profiles`, each of shape [episodes, agents].
        learners: They train in turn, each for its own `steps`. One that is not needed is not compiled.
        checks: The verification settings.
        agents: Indices of the agents that deviate.
        max_values: For each profile, upper bounds on the best-response values, shape [agents]; by default 1. They
            decide when training stops, so they must not depend on the scoring episodes.

    Returns:
        For each profile, the deviation of each of `agents`.
    """
    profiles, search_keys = _order_profiles(game, profiles), list(map(_derive_search_keys, keys))
    deviations = [
        make_baseline_deviations(game, profile, baseline, agents)
        for profile, baseline in zip(profiles, baselines, strict=True)
    ]
    # An agent whose formula held in every scoring episode cannot show a gain.
    agents = [agent for agent in agents if not all(baseline[:, agent].all() for baseline in baselines)]
    if not agents:
        return deviations
    progress, sharding = _start_progress(game, profiles, search_keys, checks, max_values), RunSharding(len(profiles))
    inputs = sharding.stack_and_shard(list(zip(profiles, jax.tree.map(jax.random.key_data, search_keys), strict=True)))
    for learner in learners:
        rules = {agent: [entry.make_stopping_rule(agent, checks) for entry in progress] for agent in agents}
        rules = {agent: row for agent, row in rules.items() if any(rule.is_enabled for rule in row)}
        if not rules:
            break
        learner = learner.replace(game=game.with_objective_reward)
        learner.responding(profiles[0], min(rules)).check()
        for agent, (policies, counts, satisfied) in _run_searches(sharding, inputs, learner, rules, checks).items():
            for index, baseline in enumerate(baselines):
                if counts[index] <= progress[index].best_counts[agent]:
                    continue
                policy = jax.device_put(tree_index(policies, index)).unpad(game, agent)
                # A user's learner may produce a policy that reads hidden state, whose gain is not a valid lower bound.
                if not explain_unplayable(game, profiles[index].replace(agent, policy), [agent]):
                    flags = baseline[:, agent], satisfied[index]
                    deviations[index][agent] = Deviation.from_paired_episodes(policy, *flags)
                    progress[index] = progress[index].record_count(agent, counts[index])
    return deviations


def _order_profiles(game: BoolRewardWrapper, profiles: Sequence[Profile]) -> list[Profile]:
    return [Profile.for_game(game, profile.get_ordered_policies(game), profile.trace_digest) for profile in profiles]


def _start_progress(
    game: BoolRewardWrapper,
    profiles: Sequence[Profile],
    keys: Sequence[_SearchKeys],
    checks: Checks,
    max_values: Sequence[np.ndarray] | None,
) -> list[SearchProgress]:
    """Evaluate the profiles on the selection episodes, unless the search is the published one, which never stops."""
    if checks.search_family == "own":
        return [SearchProgress.without_stopping(len(game.agents), checks.search_episodes)] * len(profiles)
    baselines = evaluate_profiles(game, profiles, [key.selection for key in keys], count_selection_episodes(checks))
    max_values = max_values or [np.ones(len(game.agents))] * len(profiles)
    return [SearchProgress.from_baseline(*pair) for pair in zip(baselines, max_values, strict=True)]


def _run_searches(
    sharding: RunSharding,
    inputs: tuple[Profile, _SearchKeys],
    learner: Learner[Any, Any],
    rules: Mapping[int, Sequence[StoppingRule]],
    checks: Checks,
) -> dict[int, tuple[Policy, np.ndarray, np.ndarray]]:
    """Run `_train_best_response` for each agent in `rules`. Its results have a leading axis of profiles."""
    num_rounds = min(checks.search_rounds, learner.settings.num_updates)
    arguments = {}
    for agent, row in rules.items():
        spec = _SearchSpec(
            learner.replace(responder_index=agent), num_rounds, count_selection_episodes(checks), checks.search_episodes
        )
        padding = row[0]._replace(is_enabled=np.False_)
        arguments[agent] = *inputs, sharding.stack_and_shard([spec]), sharding.stack_and_shard(row, padding)
    # A neural learner's agent is traced, so its arguments have one structure and share one program.
    distinct_arguments = {jax.tree.structure(entry): entry for entry in arguments.values()}
    train = sharding.jit_sharded(_train_best_response)
    compiled = compile_concurrently(train.lower(*entry) for entry in distinct_arguments.values())
    programs = dict(zip(distinct_arguments, compiled, strict=True))
    return {agent: jax.device_get(programs[jax.tree.structure(entry)](*entry)) for agent, entry in arguments.items()}


def _train_best_response(
    profile: Profile, key_data: _SearchKeys, spec: _SearchSpec, rule: StoppingRule
) -> tuple[Policy, Array, Array]:
    """Train in rounds until `rule` stops, and select the greedy policy with the most successful selection episodes.

    Returns:
        That policy; that number, or -1 if there is no candidate; and, if the number exceeds `rule.incumbent_count`,
        the policy's satisfaction flags on the scoring episodes, shape [episodes].
    """
    agent: Any = spec.learner.responder_index
    learner = spec.learner.replace(frozen=profile, warm_start=True)
    baseline, keys = profile.vectorize(learner.game), _SearchKeys(*map(jax.random.wrap_key_data, key_data))
    updates_per_round = -(-learner.settings.num_updates // spec.num_rounds)

    def get_candidate(learner_state: LearnerState[Any]) -> Policy:
        if isinstance(learner, NeuralLearner):
            return GreedyPolicy(learner.stack_policies(learner_state.model).get_policy(0))
        return GreedyPolicy(learner.policies(learner_state.model)[0])

    def run_round(state: _SearchState) -> _SearchState:
        # Scoring is an extra round without updates, so that the evaluation loop is compiled only once.
        is_training = state.is_training
        learner_state, _ = learner.run_updates(state.learner_state, is_training * updates_per_round, updates_per_round)
        policy, key, limit = tree_where(
            is_training,
            (get_candidate(learner_state), keys.selection, spec.num_selection_episodes),
            (state.best_policy, keys.scoring, spec.num_scoring_episodes),
        )
        deviation = (
            UnilateralDeviation(baseline, policy, agent)
            if isinstance(learner, NeuralLearner)
            else profile.replace(agent, policy)
        )
        outcomes = run_evaluation_episodes(learner.game, deviation, key, spec.num_scoring_episodes, limit, agent)
        # A NaN action can make every atom false, which would count as satisfying a safety goal.
        satisfied = outcomes.satisfied[:, agent] & outcomes.finite
        count = jnp.where(is_training & outcomes.finite, satisfied.sum(dtype=jnp.int32), -1)
        best_count, round_count = jnp.maximum(count, state.best_count), state.round_count + 1
        continues = is_training & (round_count < spec.num_rounds) & (best_count < rule.target_count)
        return _SearchState(
            learner_state=learner_state,
            round_count=round_count,
            is_training=continues,
            is_finished=~is_training | (~continues & (best_count <= rule.incumbent_count)),
            best_policy=tree_where(count >= state.best_count, policy, state.best_policy),
            best_count=best_count,
            satisfied=satisfied,
        )

    learner_state = learner.init(jax.random.fold_in(keys.training, agent))
    initial_state = _SearchState(
        learner_state=learner_state,
        round_count=jnp.int32(0),
        is_training=jnp.array(True),
        is_finished=jnp.logical_not(rule.is_enabled),
        best_policy=get_candidate(learner_state),
        best_count=jnp.int32(-1),
        satisfied=jnp.zeros(spec.num_scoring_episodes, bool),
    )
    final_state = lax.while_loop(lambda state: ~state.is_finished, run_round, initial_state)
    return final_state.best_policy, final_state.best_count, final_state.satisfied
