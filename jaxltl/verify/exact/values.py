"""Backward induction on the exact model: each agent's satisfaction probability and best-response value."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxltl.backend.compilation import jit_with_reduced_optimization
from jaxltl.errors import UsageError
from jaxltl.game.game import BoolRewardWrapper, GameState
from jaxltl.game.policy import Memory, Policy, View
from jaxltl.game.profile import Profile
from jaxltl.utils.hashing import to_uint64
from jaxltl.verify.exact import bellman
from jaxltl.verify.exact.induction import BackwardInduction
from jaxltl.verify.exact.limits import NotEnumerableError
from jaxltl.verify.exact.memory_product import MemoryProduct, build_memory_product, check_memory_is_discrete
from jaxltl.verify.exact.model import ExactModel, get_exact_model
from jaxltl.verify.exact.state_index import TablePolicy
from jaxltl.verify.exact.supports import find_certain_agents

_MAX_PROBABILITIES_PER_CHUNK = 2**22
_MIN_LOG_PROBABILITY = -200
"""A probability below this underflows to 0 in float32 by a wide margin, so the action is never sampled."""


class NonFinitePolicyError(UsageError):
    """A policy returned NaN action probabilities, or a continuous action that is not finite."""

    def __init__(self) -> None:
        super().__init__(
            "the profile gives NaN action probabilities or non-finite actions, so there is nothing to verify; its "
            "training may have diverged"
        )


@dataclasses.dataclass(frozen=True)
class ExactValues:
    """Probabilities under the initial distribution, each with an absolute error of at most `rounding`.

    Attributes:
        satisfaction: Each agent's satisfaction probability under the profile, shape [agents].
        best_response: Its maximum over the agent's policies of the history of full states, shape [agents].
        deviations: The policies that attain `best_response`. Against a memoryless profile they are `TablePolicy`s.
        rounding: The error allowance for the float32 probabilities of the environment and the policies.
        subgame_gains: Each agent's largest difference between the two values, over every state, memory and time
            step that some play can reach, shape [agents]. As a difference, it has twice the error.
        is_certain: True for an agent whose satisfaction is proved to be exactly 1, shape [agents] or a scalar. The
            proof is attempted only if some goal has the threshold 1.
    """

    satisfaction: np.ndarray
    best_response: np.ndarray
    deviations: tuple[Policy, ...]
    rounding: float
    subgame_gains: np.ndarray
    is_certain: np.ndarray | bool = False

    @property
    def satisfaction_interval(self) -> tuple[np.ndarray, np.ndarray]:
        """The lower and the upper bounds on `satisfaction`."""
        rounding = np.where(self.is_certain, 0, self.rounding)
        return np.maximum(self.satisfaction - rounding, 0), np.minimum(self.satisfaction + rounding, 1)


@dataclasses.dataclass(frozen=True)
class ExactResult:
    """The result of an optional exact computation. `ExactResult()` means that it was not attempted.

    Attributes:
        values: The exact values, or `None` if there are none.
        failure_reason: Why exact methods do not apply, if they were attempted.
    """

    values: ExactValues | None = None
    failure_reason: str = ""


def require_model(game: BoolRewardWrapper, profile: Profile, extended: bool = False) -> ExactModel:
    """Return the model of `game` alone, or raise `NotEnumerableError` if there is none or a memory is not discrete.

    Args:
        game: The game.
        profile: The policies, whose leaves may be `ShapeDtypeStruct`s.
        extended: Whether the extended limits apply.
    """
    check_memory_is_discrete(game, profile)
    model = get_exact_model(game, extended)
    for agent, policy in zip(game.agents, profile.get_ordered_policies(game), strict=True):
        if isinstance(policy, TablePolicy):
            missing = np.setdiff1d(to_uint64(model.index.digests), to_uint64(policy.index.digests), assume_unique=True)
            if len(missing):
                raise UsageError(
                    f"the table of {agent} was made for another game: it lacks {len(missing):,} of this game's states; "
                    "call solve or tabulate on this game"
                )
    return model


def require_memory_product(
    game: BoolRewardWrapper, profiles: Sequence[Profile], extended: bool = False
) -> MemoryProduct:
    """Run `require_model` on the bound `profiles`, and return the product of the game and all their memories."""
    for profile in profiles:
        require_model(game, profile, extended)
    return build_memory_product(game, profiles, extended)


def compute_exact_values(game: BoolRewardWrapper, profile: Profile, extended: bool = False) -> ExactValues:
    """Run backward induction in float64, on a profile that is bound to `game`. `extended` selects the limits."""
    product = require_memory_product(game, [profile], extended)
    (model,) = product.models
    induction = BackwardInduction(model, product.get_reachable_states(), game.horizon)
    if induction.slice_size == model.num_states:
        for clocks, probabilities in iter_action_probabilities(game, model, profile):
            induction.back_up_time_steps(clocks, probabilities)
    else:
        for clock in reversed(range(game.horizon)):
            induction.back_up_slices(clock, functools.partial(_evaluate_slice, game, model, profile, np.int32(clock)))
    start_values = np.clip(np.average(induction.values, axis=-1, weights=np.asarray(model.start, float)), 0, 1)
    if np.isnan(start_values).any():
        raise NonFinitePolicyError
    deviations = tuple(product.make_table_policy(table) for table in induction.best_actions.get_tables())
    rounding = bellman.get_rounding_allowance(game.horizon)
    is_certain: np.ndarray | bool = False
    if any(
        goal.threshold == 1 <= value + rounding
        for goal, value in zip(game.requirements, start_values[:, 0], strict=True)
    ):
        get_supports = functools.partial(_evaluate_supports, game, model, profile, size=induction.slice_size)
        is_certain = find_certain_agents(model, game.horizon, induction.slice_size, get_supports)
    satisfaction, best_response = np.where(is_certain, 1.0, start_values.T)
    return ExactValues(satisfaction, best_response, deviations, rounding, induction.subgame_gains, is_certain)


def try_compute_exact_values(game: BoolRewardWrapper, profile: Profile, required: bool) -> ExactResult:
    """Run `compute_exact_values`, under the extended limits if `required`.

    Otherwise the standard limits apply, and a `NotEnumerableError` becomes the result's `failure_reason`.
    """
    try:
        return ExactResult(compute_exact_values(game, profile, extended=required))
    except NotEnumerableError as error:
        if required:
            raise
        return ExactResult(failure_reason=error.reason)


@functools.partial(jit_with_reduced_optimization, static_argnames="game")
def compute_action_probabilities(
    game: BoolRewardWrapper, model: ExactModel, profile: Profile, clock: ArrayLike
) -> Array:
    """Evaluate `profile` in every state at the scalar time `clock`. Returns [agents, actions, states].

    If `profile` has memory, `model` must be its entry of `MemoryProduct.models`.
    """
    return jnp.exp(_compute_log_probabilities(game, model, profile, clock))


def _compute_log_probabilities(game: BoolRewardWrapper, model: ExactModel, profile: Profile, clock: ArrayLike) -> Array:
    if model.memory is None and not profile.is_memoryless(game):
        raise NotEnumerableError("a policy has memory")

    def evaluate_state(inputs: tuple[GameState, Memory]) -> Array:
        state, memory = inputs
        view = View(game, state.replace(clock=clock), episode_start=jnp.equal(clock, 0))
        return profile.act(profile.initial_memory(game) if memory is None else memory, view)[0]

    return jnp.moveaxis(lax.map(evaluate_state, (model.states, model.memory), batch_size=4096), 0, -1)


def iter_action_probabilities(
    game: BoolRewardWrapper, model: ExactModel, profile: Profile
) -> Iterator[tuple[np.ndarray, Array]]:
    """Run `compute_action_probabilities` in equal chunks of time steps from the horizon backwards.

    Yields:
        Increasing clock values, shape [time], of which the negative ones are padding; and the action probabilities,
        shape [time, agents, actions, states].
    """
    num_chunks = -(-game.horizon // max(_MAX_PROBABILITIES_PER_CHUNK // model.action_masks.size, 1))
    chunk_length = -(-game.horizon // num_chunks)
    for end in range(game.horizon, 0, -chunk_length):
        clocks = np.arange(end - chunk_length, end, dtype=np.int32)
        yield clocks, _evaluate_profile(game, model, profile, np.maximum(clocks, 0))


@functools.partial(jit_with_reduced_optimization, static_argnames="game")
def _evaluate_profile(game: BoolRewardWrapper, model: ExactModel, profile: Profile, clocks: Array) -> Array:
    return lax.map(functools.partial(compute_action_probabilities, game, model, profile), clocks)


@functools.partial(jit_with_reduced_optimization, static_argnames=("game", "size"))
def _evaluate_slice(
    game: BoolRewardWrapper, model: ExactModel, profile: Profile, clock: Array, offset: Array, size: int
) -> Array:
    return compute_action_probabilities(game, model.slice_states(offset, size), profile, clock)


@functools.partial(jit_with_reduced_optimization, static_argnames=("game", "size"))
def _evaluate_supports(
    game: BoolRewardWrapper, model: ExactModel, profile: Profile, clock: Array, offset: Array, size: int
) -> Array:
    return _compute_log_probabilities(game, model.slice_states(offset, size), profile, clock) > _MIN_LOG_PROBABILITY
