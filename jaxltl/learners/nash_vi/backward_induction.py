"""Backward induction on the product of the counted transitions and the monitors.

A stage game has the flat index `row * num_joint_monitors + joint_monitor`.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax

from jaxltl.game.game import BoolRewardWrapper, GameState
from jaxltl.game.policy import View
from jaxltl.game.profile import Profile
from jaxltl.learners.nash_vi.counts import EMPTY_SLOT, OutcomeCounts
from jaxltl.learners.nash_vi.outcomes import get_joint_action_shape
from jaxltl.learners.nash_vi.policy import WEIGHT_DTYPE, get_joint_monitor_shape, get_table_shape, to_weights
from jaxltl.normal_form.mixed_strategies import compute_action_values
from jaxltl.normal_form.stage_games import Equilibria, make_game_queue, select_pure_profiles, solve_stage_games
from jaxltl.utils.tree import tree_index

_PAYOFFS_PER_BLOCK = 2**17
"""Stage games are built and solved in blocks of rows that stay in a CPU's cache."""
_MIXED_BATCH_SIZE = 64
_UNROLLED_SLOTS = 4


class Solution(struct.PyTreeNode):
    """An equilibrium of the learned model. Agent axes cover only the learning agents.

    Attributes:
        weights: Each agent's `NashVIPolicy.weights`.
        values: The values at time 0, shape [agents, rows, joint monitor states].
        regret: The largest regret of any stage-game solution, a scalar.
    """

    weights: tuple[Array, ...]
    values: Array
    regret: Array

    @classmethod
    def create_empty(cls, game: BoolRewardWrapper, num_rows: int, num_agents: int) -> Solution:
        """Create the solution in which every row is unsolved."""
        shape = get_table_shape(game, num_rows)
        weights = tuple(jnp.zeros(shape, WEIGHT_DTYPE) for _ in range(num_agents))
        return cls(weights, jnp.zeros((num_agents, *shape[1:3])), jnp.zeros(()))


class _Stage(NamedTuple):
    """A time step, and the value of each outcome in it, shape [learning agents, outcomes, joint monitor states]."""

    clock: Array
    outcome_values: Array


@dataclasses.dataclass(frozen=True)
class ProductSolver:
    """Solves the product game of `counts`.

    Attributes:
        game: Supplies the monitors, the action masks and the horizon.
        counts: The learned model. An entry without samples has the value 0.
        discount: The discount factor.
        stage_tolerance: The regret up to which a pure profile counts as an equilibrium of a stage game.
        learning: The indices of the agents to solve for: all of them, or one if `frozen` is set.
        frozen: The memoryless policies of the other agents, for a best response.
    """

    game: BoolRewardWrapper
    counts: OutcomeCounts
    discount: Array | float
    stage_tolerance: Array | float
    learning: tuple[int, ...]
    frozen: Profile | None

    def update_solution(self, solution: Solution, enabled: Array) -> Solution:
        """If the scalar `enabled` is true, overwrite `solution` from the horizon backwards."""

        def solve_time_step(iteration: Array, solution: Solution) -> Solution:
            clock = self.game.horizon - 1 - iteration
            stage = _Stage(clock, self._compute_outcome_values(solution.values, is_last_step=iteration == 0))
            equilibria = self._select_pure_profiles(stage)
            if len(self.learning) > 1:
                equilibria = self._solve_remaining_games(stage, equilibria)
            weights = tuple(
                table.at[clock].set(to_weights(strategies.T).reshape(table.shape[1:]))
                for table, strategies in zip(solution.weights, equilibria.strategies, strict=True)
            )
            values = equilibria.values.reshape(solution.values.shape)
            return Solution(weights, values, jnp.maximum(solution.regret * (iteration > 0), equilibria.regret.max()))

        # Under `vmap`, a loop of zero iterations is still skipped, whereas `lax.cond` evaluates both branches.
        return lax.fori_loop(0, enabled * self.game.horizon, solve_time_step, solution)

    @functools.cached_property
    def _joint_monitors(self) -> np.ndarray:
        """Every combination of monitor state ids, shape [joint monitor states, agents]."""
        return np.indices(get_joint_monitor_shape(self.game), np.int32).reshape(len(self.game.agents), -1).T

    @property
    def _num_joint_actions(self) -> int:
        return math.prod(get_joint_action_shape(self.game))

    def _compute_outcome_values(self, next_values: Array, is_last_step: Array) -> Array:
        """Step every joint monitor state on every outcome's letters, and look up the value of the result."""
        counts, table = self.counts, self.game.monitor_table
        letters = jnp.where(is_last_step, counts.last_letters, counts.letters)
        monitors = [
            table.step(agent, self._joint_monitors[:, agent], letters[:, agent, None])
            for agent in range(len(self.game.agents))
        ]
        joint_monitors = jnp.ravel_multi_index(monitors, get_joint_monitor_shape(self.game), mode="clip")
        is_done = is_last_step | (counts.next_rows == counts.rows.capacity)
        rewards = jnp.stack([table.is_accepting(agent, monitors[agent]) for agent in self.learning])
        continuation = next_values.at[:, counts.next_rows[:, None], joint_monitors].get(mode="clip")
        return jnp.where(is_done[:, None], rewards, self.discount * continuation)

    def _compute_expectations(self, rows: Array, get_values: Callable[[Array], Array]) -> Array:
        """Average over the counted outcomes of each joint action in `rows`.

        Args:
            rows: Shape [batch].
            get_values: Maps outcome indices, [joint_actions, batch], to [agents, joint_actions, batch, columns].

        Returns:
            Payoffs of shape [agents, *(actions of each agent), batch * columns].
        """
        entries = rows * self._num_joint_actions + jnp.arange(self._num_joint_actions)[:, None]
        padding = ((0, 0), (0, 0), (0, -self.counts.successors.shape[1] % _UNROLLED_SLOTS))
        successors = jnp.pad(self.counts.successors[entries], padding, constant_values=EMPTY_SLOT)
        probabilities = jnp.pad(self.counts.counts[entries], padding) / self.counts.visits[entries, None].clip(min=1)
        num_used_slots = (successors != EMPTY_SLOT).any(axis=(0, 1)).sum()
        successors = jnp.maximum(successors, 0)

        def sum_slots(start: Array | int) -> Array:
            slots = [start + offset for offset in range(_UNROLLED_SLOTS)]
            terms = [probabilities[..., slot, None] * get_values(successors[..., slot]) for slot in slots]
            return functools.reduce(jnp.add, terms)

        num_groups = -(-num_used_slots // _UNROLLED_SLOTS)
        payoffs = lax.fori_loop(1, num_groups, lambda i, total: total + sum_slots(i * _UNROLLED_SLOTS), sum_slots(0))
        return payoffs.reshape(len(payoffs), *get_joint_action_shape(self.game), -1)

    def _get_states(self, stage: _Stage, game_indices: Array) -> GameState:
        rows, columns = jnp.divmod(game_indices, len(self._joint_monitors))
        monitors = jnp.asarray(self._joint_monitors)[columns]
        return GameState(tree_index(self.counts.states, rows), monitors, jnp.full_like(rows, stage.clock))

    def _get_action_masks(self, states: GameState) -> Array:
        return jax.vmap(self.game.action_masks, out_axes=-1)(states)[np.array(self.learning)]

    def _average_over_frozen_policies(self, payoffs: Array, states: GameState) -> Array:
        if (frozen := self.frozen) is None:
            return payoffs
        memory, views = frozen.initial_memory(self.game), View(self.game, states, episode_start=states.clock == 0)
        probabilities = jnp.exp(jax.vmap(lambda view: frozen.act(memory, view)[0], out_axes=-1)(views))
        return compute_action_values(payoffs[0], probabilities, self.learning[0])[None]

    def _select_pure_profiles(self, stage: _Stage) -> Equilibria:
        """Select the best pure profile of every stage game of the visited rows. Other games get zeros."""
        num_agents, capacity, num_columns = len(self.learning), self.counts.rows.capacity, len(self._joint_monitors)
        block_size = int(
            np.clip(_PAYOFFS_PER_BLOCK // (num_agents * self._num_joint_actions * num_columns), 1, capacity)
        )

        def solve_block(block_index: Array, equilibria: Equilibria) -> Equilibria:
            first_row = jnp.minimum(block_index * block_size, capacity - block_size)
            payoffs = self._compute_expectations(
                first_row + jnp.arange(block_size),
                lambda outcomes: stage.outcome_values.at[:, outcomes].get(mode="clip", wrap_negative_indices=False),
            )
            states = self._get_states(stage, first_row * num_columns + jnp.arange(block_size * num_columns))
            payoffs = self._average_over_frozen_policies(payoffs, states)
            # A single agent has no welfare to gain from a suboptimal action.
            tolerance = self.stage_tolerance * (num_agents > 1)
            block = select_pure_profiles(payoffs, self._get_action_masks(states), "payoff_dominant", tolerance)
            return jax.tree.map(
                lambda old, new: lax.dynamic_update_slice_in_dim(old, new, first_row * num_columns, -1),
                equilibria,
                block,
            )

        num_games = capacity * num_columns
        shapes = ((num_agents, self.game.num_actions, num_games), (num_agents, num_games), (num_games,))
        num_blocks = -(-jnp.minimum(self.counts.rows.count, capacity) // block_size)
        return lax.fori_loop(0, num_blocks, solve_block, Equilibria(*map(jnp.zeros, shapes)))

    def _solve_remaining_games(self, stage: _Stage, equilibria: Equilibria) -> Equilibria:
        """Compute mixed equilibria of the games whose regret exceeds the tolerance, in full batches."""
        num_games = len(equilibria.regret)
        is_unsolved = equilibria.regret > self.stage_tolerance
        queue = make_game_queue(is_unsolved, _MIXED_BATCH_SIZE)

        def solve_batch(batch_index: Array, equilibria: Equilibria) -> Equilibria:
            game_indices = lax.dynamic_slice_in_dim(queue, batch_index * _MIXED_BATCH_SIZE, _MIXED_BATCH_SIZE)
            valid_indices = jnp.minimum(game_indices, num_games - 1)
            rows, columns = jnp.divmod(valid_indices, len(self._joint_monitors))
            payoffs = self._compute_expectations(
                rows, lambda outcomes: stage.outcome_values[:, outcomes, columns, None]
            )
            action_masks = self._get_action_masks(self._get_states(stage, valid_indices))
            batch = solve_stage_games(payoffs * (game_indices < num_games), action_masks)
            return jax.tree.map(lambda old, new: old.at[..., game_indices].set(new, mode="drop"), equilibria, batch)

        return lax.fori_loop(0, -(-is_unsolved.sum() // _MIXED_BATCH_SIZE), solve_batch, equilibria)
