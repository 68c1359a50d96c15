"""Testing that a profile is playable: each policy must be a function of its agent's observation history."""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Hashable, Iterable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxltl.backend.kernels import use_full_precision
from jaxltl.errors import UsageError
from jaxltl.game.game import BoolRewardWrapper, GameState
from jaxltl.game.information import NO_PAIRS, StatePairs, describe_difference, suggest_monitor_options
from jaxltl.game.joint_policy import StackedProfile
from jaxltl.game.observation import Observation
from jaxltl.game.policy import Memory, View, mask_logits
from jaxltl.game.profile import Profile
from jaxltl.game.sampled_play import EmpiricalModel, SampledPlay, make_uniform_profile, sample_window
from jaxltl.utils.hashing import to_uint64
from jaxltl.utils.tree import is_key_array, tree_where
from jaxltl.verify.exact.model import ExactModel, build_observation_graphs, get_exact_model, is_within_standard_limits
from jaxltl.verify.exact.values import iter_action_probabilities

_OUTPUT_TOLERANCE = 1e-6
_NUM_COMPARED_ACTIONS = 8
_NUM_SAMPLED_STEPS = 2**13
_MIN_SAMPLED_EPISODES = 16
_MAX_SAMPLED_HORIZON = 2**13


def explain_unplayable(
    game: BoolRewardWrapper, profile: Profile, agents: Iterable[int] | None = None, extended: bool = False
) -> str:
    """Test whether each policy reads only what its agent can know.

    The test is exhaustive for a memoryless policy on a game that can be enumerated, and sampled otherwise.

    Args:
        game: With `full_information`, every profile passes.
        profile: A profile that is bound to `game`.
        agents: Indices of the agents to test; by default all.
        extended: Also enumerate a game that only the extended limits accept, to find the agents from which nothing is
            hidden.

    Returns:
        A note that names the first agent that fails and what is hidden from it, or "".
    """
    policies = profile.get_ordered_policies(game)
    for agent in range(len(policies)) if agents is None else agents:
        if game.full_information or policies[agent].input_scope == "observation":
            continue
        if hidden := _find_hidden_input(_Subject.from_profile(game, profile), agent, extended):
            monitor_remedy = f"{options}, " if (options := suggest_monitor_options(game, hidden)) else ""
            return (
                f"no verdict is given, because the policy of {game.agents[agent]} reads {hidden}; let it read its own "
                f"observation only, {monitor_remedy}or set full_information=true to judge the game in which nothing "
                "is hidden"
            )
    return ""


@dataclasses.dataclass(frozen=True)
class _Subject:
    """A game and a profile, compared by content. The test is deterministic, so its results are cached on this key."""

    game: BoolRewardWrapper
    structure: Hashable
    parameters_digest: bytes
    profile: Profile = dataclasses.field(compare=False)

    @classmethod
    def from_profile(cls, game: BoolRewardWrapper, profile: Profile) -> Self:
        leaves, structure = jax.tree.flatten(profile)
        digest = hashlib.sha256()
        for leaf in leaves:
            array = np.asarray(jax.random.key_data(leaf) if isinstance(leaf, Array) and is_key_array(leaf) else leaf)
            digest.update(f"{array.dtype}{array.shape}".encode() + array.tobytes())
        return cls(game, structure, digest.digest(), profile)


@functools.lru_cache(maxsize=16)
def _find_hidden_input(subject: _Subject, agent: int, extended: bool) -> str:
    game, policy = subject.game, subject.profile.get_ordered_policies(subject.game)[agent]
    try:
        model = get_exact_model(game, extended)
    except UsageError:  # The game is too large, has continuous actions, or declares no valid probabilities.
        return _find_hidden_input_by_sampling(subject, agent)
    ambiguities = build_observation_graphs(game)[agent].first_ambiguities
    if not ambiguities:
        return ""
    if is_within_standard_limits(game) and not jax.tree.leaves(jax.eval_shape(type(policy).initial_memory, policy)):
        pairs = _find_inconsistent_states(game, model, subject.profile, agent)
        return f"{describe_difference(game, model.states, pairs)}, which is hidden from it" if pairs else ""
    return _find_hidden_input_by_sampling(subject, agent, describe_difference(game, model.states, ambiguities))


def _find_inconsistent_states(game: BoolRewardWrapper, model: ExactModel, profile: Profile, agent: int) -> StatePairs:
    """Find states that `agent` cannot distinguish at some time step, and in which its policy acts differently."""
    if not profile.is_memoryless(game):
        profile = make_uniform_profile(game).replace(agent, profile.get_ordered_policies(game)[agent]).bind(game)
    pairs_by_time = list(build_observation_graphs(game)[agent].iter_indistinguishable_states())
    for clocks, probabilities in iter_action_probabilities(game, model, profile):
        for clock, table in itertools.compress(
            zip(clocks, np.asarray(probabilities)[:, agent], strict=True), clocks >= 0
        ):
            pairs = pairs_by_time[clock]
            differences = np.abs(table[:, pairs.first] - table[:, pairs.second]).max(axis=0)
            if inconsistent := pairs.filter(differences > _OUTPUT_TOLERANCE):
                return inconsistent
    return NO_PAIRS


def _find_hidden_input_by_sampling(subject: _Subject, agent: int, known_hidden: str = "") -> str:
    game, profile = subject.game, subject.profile
    if game.horizon > _MAX_SAMPLED_HORIZON:
        return f"inputs that cannot be checked by sampling at a horizon above {_MAX_SAMPLED_HORIZON:,}"
    play = _sample_play(subject)
    clocks, observations = np.asarray(play.views.clock), to_uint64(play.observation_digests[:, :, agent])
    alias_indices = _pair_within_groups(observations)

    if profile.get_ordered_policies(game)[agent].input_scope == "joint_observation" and not game.is_continuous:
        if hidden := EmpiricalModel.from_play(play).describe_hidden_joint_observation(agent):
            return f"the joint observation, and {hidden} is hidden from it"
        joint_observations = to_uint64(play.joint_digests)
        is_aliased = joint_observations != joint_observations.ravel()[alias_indices]
        if (is_aliased & _find_unconfirmed_histories(play, agent)).any():
            return "the joint observation, and sampling cannot confirm that its history determines that"
        return ""

    is_stacked = isinstance(profile.vectorize(game), StackedProfile)
    measure_effects = _measure_traced_agent if is_stacked else _measure_static_agent

    def find_affected_steps(decoy_indices: np.ndarray) -> np.ndarray:
        return np.asarray(measure_effects(profile, play.views, decoy_indices, agent)) > _OUTPUT_TOLERANCE

    same_time_indices = _pair_within_groups(clocks)
    if not find_affected_steps(same_time_indices).any():
        return ""
    # An observation that does not repeat is no evidence that it determines any other part of the state.
    is_repeated = _is_repeated_in_uniform_play(observations[None])
    is_affected = find_affected_steps(np.where(is_repeated, alias_indices, same_time_indices))
    if not is_affected.any():
        return ""
    model = EmpiricalModel.from_play(play)
    if hidden := known_hidden or describe_difference(game, model.states, model.graphs[agent].first_ambiguities):
        return f"more than its observation, and {hidden} is hidden from it"
    if (is_affected & _find_unconfirmed_histories(play, agent)).any():
        return "more than its observation, and sampling cannot confirm that its history determines the state"
    return ""


def _find_unconfirmed_histories(play: SampledPlay, agent: int) -> np.ndarray:
    """Mark the steps whose episode so far has a transition that does not repeat, shape [time + 1, environments].

    An ambiguity shows only as two transitions with the same source, action of `agent` and observation, so a single
    sample is no evidence that these determine the next state.
    """
    is_start = np.asarray(play.views.episode_start)
    sources, actions = np.zeros((2, *is_start.shape), np.uint64)
    sources[1:], actions[1:] = to_uint64(play.state_digests)[:-1], play.action_ids[..., agent]
    transitions = np.stack([sources * ~is_start, actions * ~is_start, to_uint64(play.observation_digests[:, :, agent])])
    is_unique = ~_is_repeated_in_uniform_play(transitions)
    times = np.arange(len(is_start))[:, None]
    last_unique, last_start = (np.maximum.accumulate(np.where(mask, times, -1)) for mask in (is_unique, is_start))
    return last_unique >= last_start


def _is_repeated_in_uniform_play(keys: np.ndarray) -> np.ndarray:
    """Mark the steps whose key occurs at least twice in uniform play, the second half of the environments.

    The profile's own episodes do not count: they repeat without showing the states that another agent's deviation
    reaches. `keys` has shape [columns, time + 1, environments], and the result [time + 1, environments].
    """
    key_ids = np.unique(keys.reshape(len(keys), -1), axis=1, return_inverse=True)[1].reshape(keys.shape[1:])
    counts = np.bincount(key_ids[:, key_ids.shape[1] // 2 :].ravel(), minlength=key_ids.size)
    return counts[key_ids] > 1


def _pair_within_groups(group_ids: np.ndarray) -> np.ndarray:
    """Give each sample the flat index of a random other sample of its group, or its own if the group has no other."""
    ids = group_ids.ravel()
    order = np.lexsort((np.random.default_rng(0).random(len(ids)), ids))
    _, starts, sizes = np.unique(ids[order], return_index=True, return_counts=True)
    successors = np.arange(1, len(ids) + 1)
    successors[starts + sizes - 1] = starts
    partners = np.empty(len(ids), np.int32)
    partners[order] = order[successors]
    return partners.reshape(group_ids.shape)


@functools.lru_cache(maxsize=1)
def _sample_play(subject: _Subject) -> SampledPlay:
    """Sample whole episodes of the profile, and of uniformly random play, which reaches the states of deviations."""
    samples = [jax.device_get(_sample_episodes(subject.game, subject.profile, 0)), _sample_uniform_play(subject.game)]
    return jax.tree.map(lambda *leaves: np.concatenate(leaves, axis=1), *samples)


@functools.lru_cache(maxsize=2)
def _sample_uniform_play(game: BoolRewardWrapper) -> SampledPlay:
    # With the seed of the profile's episodes, every start state would occur twice and so count as repeated.
    return jax.device_get(_sample_episodes(game, None, 1))


@functools.partial(jax.jit, static_argnames="game")
def _sample_episodes(game: BoolRewardWrapper, profile: Profile | None, seed: int) -> SampledPlay:
    """Sample whole episodes of `profile`, or of uniformly random play if it is None."""
    num_envs = max(_NUM_SAMPLED_STEPS // game.horizon, _MIN_SAMPLED_EPISODES)
    behavior = make_uniform_profile(game) if profile is None else profile
    return SampledPlay.from_window(sample_window(game, behavior, num_envs, game.horizon, seed))


class _DecoyView(View):
    """A view in which everything that `agent` does not observe comes from another state."""

    true_view: View
    agent: int | Array

    @classmethod
    def from_decoy_state(cls, view: View, decoy: GameState, agent: int | Array) -> _DecoyView:
        """Combine what `agent` observes in `view` with the remainder of `decoy`."""
        game = view.game
        is_observed = game.observe_monitors | game.temporally_extended & (jnp.arange(len(game.agents)) == agent)
        state = decoy.replace(clock=view.clock, monitors=jnp.where(is_observed, view.monitors, decoy.monitors))
        return cls(game, state, view.episode_start, view, agent)

    def _keep_observed_rows(self, true_rows: Array, decoy_rows: Array) -> Array:
        return jnp.where((true_rows == true_rows[self.agent]).all(axis=1, keepdims=True), true_rows, decoy_rows)

    @property
    def observations(self) -> Array:
        return self._keep_observed_rows(self.true_view.observations, super().observations)

    @property
    def action_masks(self) -> Array:
        return self._keep_observed_rows(self.true_view.action_masks, super().action_masks)

    def get_network_inputs(self, with_clock: bool = False) -> Observation:
        is_observer = jnp.arange(len(self.game.agents)) == self.agent
        return tree_where(
            is_observer, self.true_view.get_network_inputs(with_clock), super().get_network_inputs(with_clock)
        )


def _measure_decoy_effects(profile: Profile, views: View, decoy_indices: Array, agent: Any) -> Array:
    """Measure how much the output of `agent` changes when what it does not observe is replaced.

    The output is the action probabilities, or continuous actions that are sampled with a fixed key.

    Returns:
        The largest absolute change on each step, shape [time + 1, environments].
    """
    stacked = profile.vectorize(views.game)
    if isinstance(stacked, StackedProfile):
        policy = stacked.get_policy(agent)
    else:
        policy = profile.get_ordered_policies(views.game)[agent]

    def step_policy(memory: Memory, view: View) -> tuple[Memory, Array]:
        memory = tree_where(view.episode_start, policy.initial_memory(), memory)
        distribution, memory = policy(memory, view, agent)
        if view.game.is_continuous:
            actions = distribution.sample(seed=jax.random.key(0), sample_shape=_NUM_COMPARED_ACTIONS)
            return memory, jnp.asarray(actions, jnp.float32).ravel()
        return memory, jax.nn.softmax(mask_logits(distribution.logits, view.action_masks[agent]))

    def run_trajectory(trajectory: View) -> Array:
        return lax.scan(step_policy, policy.initial_memory(), trajectory)[1]

    decoys = jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2)[decoy_indices], views.state)
    decoy_views = jax.vmap(jax.vmap(functools.partial(_DecoyView.from_decoy_state, agent=agent)))(views, decoys)
    with use_full_precision():
        true_outputs, decoy_outputs = map(jax.vmap(run_trajectory, in_axes=1, out_axes=1), (views, decoy_views))
    return jnp.nanmax(jnp.abs(true_outputs - decoy_outputs), axis=-1, initial=0)


# Stacked policies accept a traced index, so one program serves every agent.
_measure_traced_agent = jax.jit(_measure_decoy_effects)
_measure_static_agent = jax.jit(_measure_decoy_effects, static_argnames="agent")
