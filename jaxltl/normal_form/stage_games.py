"""One Nash equilibrium of each game in a batch of normal-form games, inside a compiled program."""

import functools
import sys
from collections.abc import Callable
from typing import Literal, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax

from jaxltl.normal_form.barrier_homotopy import trace_barrier_path
from jaxltl.normal_form.lemke_howson import run_lemke_howson
from jaxltl.normal_form.mixed_strategies import compute_action_values
from jaxltl.normal_form.regret_matching import match_regrets
from jaxltl.normal_form.support_enumeration import enumerate_supports
from jaxltl.utils.contraction import MAX_UNROLLED_LENGTH, contract_axis, maximize_axis

Selection = Literal["payoff_dominant", "first"]
_Criteria = list[Callable[[Array], Array]]
"""Functions from values, [agents, candidates, games], to scores, which are maximized in lexicographic order."""

TOLERANCE = 1e-6
"""Payoffs that differ by less than this fraction of a game's largest absolute payoff count as equal."""
HOMOTOPY_THRESHOLD = 9e-4
"""With three or more agents, regret above this fraction of the largest absolute payoff starts the homotopy method."""
MAX_ENUMERATED_ACTIONS = 8
MAX_JOINT_ACTIONS = 1024
"""Limit on the joint actions of three or more agents."""


class Equilibria(struct.PyTreeNode):
    """The solution of each game.

    Attributes:
        strategies: Action probabilities, shape [agents, actions, games].
        values: Expected payoffs, shape [agents, games].
        regret: The largest gain of any agent from a unilateral deviation, shape [games].
    """

    strategies: Array
    values: Array
    regret: Array


class _Solver(NamedTuple):
    """A method for mixed equilibria, and the games that it runs on.

    Attributes:
        propose_candidates: Maps payoffs, action masks and, if `max_attempts > 1`, the attempt index to candidate
            profiles of shape [agents, actions, candidates, games].
        batch_size: Games per call.
        regret_threshold: Only games with a higher normalized regret are passed to the method.
        max_attempts: Limit on the calls for one game.
    """

    propose_candidates: Callable[..., Array]
    batch_size: int
    regret_threshold: float = TOLERANCE
    max_attempts: int = 1


def get_max_joint_actions(num_agents: int) -> int:
    """Return the largest number of joint actions that `solve_stage_games` supports.

    Args:
        num_agents: Number of agents in the stage game.

    Returns:
        `MAX_JOINT_ACTIONS` for three or more agents. Otherwise `sys.maxsize`, since only memory limits the size.
    """
    return MAX_JOINT_ACTIONS if num_agents > 2 else sys.maxsize


@functools.partial(jax.jit, static_argnames="selection")
def solve_stage_games(
    payoffs: Array, action_mask: Array, selection: Selection = "payoff_dominant", preference: Array | None = None
) -> Equilibria:
    """Select a pure equilibrium of each game that has one, and compute a mixed equilibrium of the others.

    With two agents the result is an equilibrium up to rounding error. With more, the target is a regret of at most
    `HOMOTOPY_THRESHOLD` times the largest absolute payoff. Iterations are bounded, so the result reports its regret.

    Args:
        payoffs: Shape [agents, *(actions for each agent), games].
        action_mask: True for legal actions, shape [agents, actions, games].
        selection: The choice among the equilibria that were found. `"payoff_dominant"` maximizes the sum of the
            values, then their minimum, then takes the first. `"first"` takes the first.
        preference: Weights on each agent's value and, last, on the minimum value, shape [agents + 1]. If given,
            `selection` applies among the equilibria that maximize that weighted sum.

    Returns:
        The strategies, values and regret of each game.
    """
    num_agents, num_actions, num_games = action_mask.shape
    chex.assert_shape(payoffs, (num_agents, *[num_actions] * num_agents, num_games))
    payoffs = jnp.where(compute_joint_action_mask(action_mask), payoffs, 0)
    scale = jnp.maximum(jnp.abs(payoffs).reshape(-1, num_games).max(axis=0), 1e-30)
    payoffs /= scale
    criteria = _make_criteria(selection, preference)
    result = select_pure_profiles(payoffs, action_mask, selection, preference=preference)
    for solver in _get_solvers(num_agents, num_actions):
        result = _run_solver(solver, payoffs, action_mask, criteria, result)
    return result.replace(values=result.values * scale, regret=result.regret * scale)


def _make_criteria(selection: Selection, preference: Array | None) -> _Criteria:
    compute_sum, compute_minimum = (functools.partial(functools.reduce, combine) for combine in (jnp.add, jnp.minimum))
    criteria: _Criteria = [compute_sum, compute_minimum] if selection == "payoff_dominant" else []
    if preference is None:
        return criteria
    return [
        lambda values: contract_axis(values, preference[:-1], axis=0) + preference[-1] * compute_minimum(values),
        *criteria,
    ]


def _get_solvers(num_agents: int, num_actions: int) -> list[_Solver]:
    """Return the methods for mixed equilibria of games of this shape, in the order in which they run."""
    if num_agents == 1 or num_actions == 1:
        return []
    if num_agents > 2:
        return [
            _Solver(match_regrets, batch_size=256),
            _Solver(trace_barrier_path, batch_size=4, regret_threshold=HOMOTOPY_THRESHOLD, max_attempts=8),
        ]
    if num_actions > MAX_ENUMERATED_ACTIONS:
        # A batch runs as long as its longest path, which outweighs vectorization when the tableaus are large.
        return [_Solver(run_lemke_howson, batch_size=8 if num_actions <= 32 else 1, max_attempts=100)]
    return [_Solver(enumerate_supports, batch_size=32)]


def compute_joint_action_mask(action_mask: Array) -> Array:
    """Return true for legal joint actions, shape [*(actions for each agent), games]."""
    axes = set(range(len(action_mask)))
    masks = [jnp.expand_dims(mask, sorted(axes - {agent})) for agent, mask in enumerate(action_mask)]
    return functools.reduce(jnp.logical_and, masks)


def select_pure_profiles(
    payoffs: Array,
    action_mask: Array,
    selection: Selection,
    tolerance: Array | float = TOLERANCE,
    preference: Array | None = None,
) -> Equilibria:
    """Select among each game's pure profiles whose regret is at most `tolerance`, or else one of the least regret.

    The other arguments and the result are those of `solve_stage_games`. Payoffs should be of the order of 1.
    """
    num_agents, num_actions, num_games = action_mask.shape
    joint_mask = compute_joint_action_mask(action_mask)
    gains = [
        maximize_axis(jnp.where(joint_mask, agent_payoffs, -jnp.inf), agent) - agent_payoffs
        for agent, agent_payoffs in enumerate(payoffs)
    ]
    regrets = jnp.where(joint_mask, functools.reduce(jnp.maximum, gains), jnp.inf).reshape(-1, num_games)
    values = payoffs.reshape(num_agents, -1, num_games)
    indices = _select_indices(values, regrets, _make_criteria(selection, preference), tolerance)
    actions = jnp.asarray(np.indices((num_actions,) * num_agents).reshape(num_agents, -1))[:, indices]
    strategies = jax.nn.one_hot(actions, num_actions, axis=1, dtype=payoffs.dtype)
    return Equilibria(strategies, _gather_candidates(values, indices), _gather_candidates(regrets, indices))


def _run_solver(
    solver: _Solver, payoffs: Array, action_mask: Array, criteria: _Criteria, result: Equilibria
) -> Equilibria:
    """Improve `result` with `solver`, restarting on the games whose regret stays above its threshold."""
    if solver.max_attempts == 1:
        return _solve_in_batches(solver, payoffs, action_mask, criteria, result)

    def is_running(carry: tuple[Array, Equilibria]) -> Array:
        attempt, result = carry
        return (attempt < solver.max_attempts) & (result.regret > solver.regret_threshold).any()

    def run_attempt(carry: tuple[Array, Equilibria]) -> tuple[Array, Equilibria]:
        attempt, result = carry
        restarted = solver._replace(propose_candidates=functools.partial(solver.propose_candidates, attempt=attempt))
        return attempt + 1, _solve_in_batches(restarted, payoffs, action_mask, criteria, result)

    return lax.while_loop(is_running, run_attempt, (jnp.int32(0), result))[1]


def make_game_queue(is_unsolved: Array, batch_size: int) -> Array:
    """List the indices of `is_unsolved`, shape [games], then pad with `games` to a length that `batch_size` divides.

    It equals `jnp.nonzero` with a `size`, which compiles to twice as many kernels.
    """
    num_games = len(is_unsolved)
    queue = jnp.full(num_games + -num_games % batch_size, num_games)
    positions = jnp.where(is_unsolved, is_unsolved.cumsum() - 1, len(queue))
    return queue.at[positions].set(jnp.arange(num_games), mode="drop")


def _solve_in_batches(
    solver: _Solver, payoffs: Array, action_mask: Array, criteria: _Criteria, previous: Equilibria
) -> Equilibria:
    """Gather the unsolved games into small batches, so that the cost is proportional to their number."""
    num_games = action_mask.shape[-1]
    batch_size = min(solver.batch_size, num_games)
    is_unsolved = previous.regret > solver.regret_threshold
    queue = make_game_queue(is_unsolved, batch_size)

    def solve_batch(batch_index: Array, result: Equilibria) -> Equilibria:
        game_indices = lax.dynamic_slice_in_dim(queue, batch_index * batch_size, batch_size)
        batch_payoffs, batch_mask, previous_regret = (
            jnp.take(table, game_indices, axis=-1, mode="clip") for table in (payoffs, action_mask, previous.regret)
        )
        candidates = solver.propose_candidates(batch_payoffs, batch_mask)
        mixed = _select_mixed_profile(batch_payoffs, batch_mask, candidates, criteria)
        improved_indices = jnp.where(mixed.regret < previous_regret, game_indices, num_games)
        return jax.tree.map(lambda old, new: old.at[..., improved_indices].set(new, mode="drop"), result, mixed)

    return lax.fori_loop(0, -(-is_unsolved.sum() // batch_size), solve_batch, previous)


def _select_mixed_profile(payoffs: Array, action_mask: Array, candidates: Array, criteria: _Criteria) -> Equilibria:
    chex.assert_shape(candidates, (*action_mask.shape[:2], None, action_mask.shape[2]))
    values = []
    gains: list[Array] = []
    for agent, agent_payoffs in enumerate(payoffs):
        q_values = compute_action_values(agent_payoffs[..., None, :], candidates, agent)
        values.append(contract_axis(q_values, candidates[agent], axis=0))
        action_gains = jnp.where(action_mask[agent, :, None], q_values - values[-1], 0)
        gains.extend(action_gains if len(action_gains) <= MAX_UNROLLED_LENGTH else [action_gains.max(axis=0)])
    regrets = functools.reduce(jnp.maximum, gains, jnp.zeros((), payoffs.dtype))
    evaluated = Equilibria(candidates, jnp.stack(values), regrets)
    indices = _select_indices(evaluated.values, evaluated.regret, criteria)
    return jax.tree.map(lambda leaf: _gather_candidates(leaf, indices), evaluated)


def _select_indices(values: Array, regrets: Array, criteria: _Criteria, tolerance: Array | float = TOLERANCE) -> Array:
    """Select among the equilibria, or minimize regret if there are none. Shapes end in [candidates, games]."""
    is_eligible = regrets <= jnp.maximum(regrets.min(axis=0), tolerance)
    for compute_score in criteria:
        score = jnp.where(is_eligible, compute_score(values), -jnp.inf)
        is_eligible = score >= score.max(axis=0) - TOLERANCE
    # This is `is_eligible.argmax(axis=0)`, which a CPU does not vectorise.
    num_candidates = len(is_eligible)
    indices = jnp.where(is_eligible, jnp.arange(num_candidates, dtype=jnp.float32)[:, None], num_candidates)
    return indices.min(axis=0).astype(jnp.int32) % num_candidates


def _gather_candidates(table: Array, indices: Array) -> Array:
    return table[..., indices, jnp.arange(len(indices))]
