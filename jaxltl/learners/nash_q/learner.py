"""Tabular Nash-Q (Hu and Wellman, 2003), with optional relabelling of the monitor states and of the clock."""

import functools
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax

from jaxltl.errors import TableOverflowError, UnsupportedAlgorithmError, UsageError
from jaxltl.game.env import require_copyable_state
from jaxltl.game.game import GameState
from jaxltl.game.policy import Policy, View
from jaxltl.game.rollout import Window
from jaxltl.learners.base import Learner, LearnerState
from jaxltl.learners.nash_q.estimators import RunningMeans, TransitionCounts
from jaxltl.learners.nash_q.policy import FirstActionPolicy, NashQPolicy, compute_row_key
from jaxltl.learners.nash_q.relabelling import relabel_step, sample_joint_variants
from jaxltl.learners.nash_q.table_spec import NashQSettings, TableSpec
from jaxltl.normal_form.mixed_strategies import compute_action_values
from jaxltl.normal_form.stage_games import solve_stage_games
from jaxltl.utils.hash_table import HashTable
from jaxltl.utils.tree import tree_index, tree_stack


class NashQModel(struct.PyTreeNode):
    """The tables that Nash-Q learns. Agent axes cover only the learning agents.

    Attributes:
        rows: Assigns a row index to each joint observation.
        examples: A representative state for each row, with leading axis [rows]: the first one inserted. It supplies
            the row's action masks and the input of frozen policies.
        estimate: The estimator of the Q-values.
        strategies: For each agent, its equilibrium strategy in each stage game, shape [times, rows, actions].
        values: The equilibrium values, shape [times, rows, agents].
        regret: The largest regret of any stage-game solution: in the latest backward pass if the clock is relabelled,
            and otherwise in the whole run.
    """

    rows: HashTable
    examples: GameState
    estimate: RunningMeans | TransitionCounts
    strategies: tuple[Array, ...]
    values: Array
    regret: Array

    def insert_states(self, states: GameState, keys: Array, insert_mask: Array) -> tuple[NashQModel, Array]:
        """Look up or allocate a row for each state.

        Args:
            states: States with leading axis [batch].
            keys: Their row keys, shape [batch, 2].
            insert_mask: False for states to skip, shape [batch].

        Returns:
            The updated model, and each state's row, shape [batch]. A skipped state has the row `rows.capacity`.
        """
        table, rows = self.rows.insert(keys, insert_mask)
        old_count, indices = self.rows.count, jnp.arange(len(rows))
        new_row_offsets = jnp.where(rows >= old_count, rows - old_count, len(rows))
        first_indices = jnp.full_like(indices, len(rows)).at[new_row_offsets].min(indices, mode="drop")
        new_rows = jnp.where(old_count + indices < table.count, old_count + indices, table.capacity)
        examples = jax.tree.map(
            lambda stored, batch: stored.at[new_rows].set(batch[first_indices], mode="drop"), self.examples, states
        )
        return self.replace(rows=table, examples=examples), rows


class Samples(struct.PyTreeNode):
    """Every variant of one step of every environment, flattened to the leading axis [environments * variants].

    Attributes:
        clocks: The factual time step.
        rows: The row of the state.
        entries: The flat index of the row and the joint action.
        rewards: Shape [samples, agents]. If the clock is relabelled, [samples, 2, agents]: for a step before the
            horizon, and for one that reaches it.
        next_rows: The row of the next state.
        not_done: False where the step ends the episode.
    """

    clocks: Array
    rows: Array
    entries: Array
    rewards: Array
    next_rows: Array
    not_done: Array


class _Variant(NamedTuple):
    """A relabelled step before its row lookup. `states` and `row_keys` stack the state and the next state."""

    states: GameState
    row_keys: Array
    rewards: Array
    not_done: Array


class NashQ(Learner[NashQSettings, NashQModel]):
    """Learns a Q-value for each joint observation and joint action, and plays each stage game's Nash equilibrium.

    If the clock is relabelled, it counts transitions and periodically solves the empirical model by backward
    induction. Otherwise it updates the Q-values online.
    """

    settings_type = NashQSettings

    @property
    def table_spec(self) -> TableSpec:
        """The static sizes and modes of this learner's tables."""
        can_relabel = self.frozen is None or self.frozen.is_memoryless(self.game)
        return TableSpec(self.game, self.settings, self.responder_index, can_relabel)

    def check(self) -> None:
        """Reject neural-network options, and games for which the tables are too large or invalid."""
        self.game.require_discrete_actions("Nash-Q")
        require_copyable_state(self.game.env, "Nash-Q", "train ippo or iql")
        super().check()
        if self.network is not None:
            raise UnsupportedAlgorithmError(
                f"Nash-Q is tabular and takes no network; got a {type(self.network).__name__}; omit network"
            )
        for name in ("early_reward", "reward_shaping"):
            if getattr(self.settings, name):
                raise UnsupportedAlgorithmError(
                    f"{name} does not apply: Nash-Q's table holds the values of the unshaped rewards; omit {name}"
                )
        self.table_spec.validate()

    def supports_backward_induction(self) -> bool:
        """Return whether the tables fit and the clock can be relabelled, which gives better best responses than PPO."""
        try:
            self.check()
        except UsageError:
            return False
        return self.table_spec.relabels_clock

    def resolve_settings(self) -> NashQ:
        """Return a copy whose `capacity` is the actual number of rows."""
        return self.replace(settings=self.settings.replace(capacity=self.table_spec.num_rows))

    def check_state(self, state: LearnerState[NashQModel]) -> None:
        """Raise `TableOverflowError` if a hash table overflowed during training."""
        rows, estimate = state.model.rows, state.model.estimate
        if np.any(rows.overflowed):
            raise TableOverflowError(
                f"Nash-Q's table exceeded its capacity of {rows.capacity:,} rows; increase capacity, or train ippo"
            )
        if isinstance(estimate, TransitionCounts) and np.any(estimate.transitions.overflowed):
            raise TableOverflowError(
                f"Nash-Q's transition counts exceeded their capacity of {estimate.transitions.capacity:,} transitions; "
                f"increase successors from {self.settings.successors}, or train ippo"
            )

    def init_model(self, key: Array) -> NashQModel:
        """Allocate empty tables. `key` only generates placeholder states."""
        spec, num_agents = self.table_spec, len(self.learning)
        return NashQModel(
            rows=HashTable.empty(spec.num_rows),
            examples=jax.vmap(lambda: self.game.reset(key), axis_size=spec.num_rows)(),
            estimate=self._init_estimator(),
            strategies=tuple(jnp.zeros((spec.num_times, spec.num_rows, self.game.num_actions)) for _ in self.learning),
            values=jnp.zeros((spec.num_times, spec.num_rows, num_agents)),
            regret=jnp.zeros(()),
        )

    def _init_estimator(self) -> RunningMeans | TransitionCounts:
        spec, num_agents = self.table_spec, len(self.learning)
        if spec.relabels_clock:
            capacity = spec.num_entries * self.settings.successors
            return TransitionCounts.create_empty(spec.num_entries, num_agents, capacity)
        return RunningMeans.create_empty(spec.num_times * spec.num_entries, num_agents)

    def policies(self, model: NashQModel) -> tuple[Policy, ...]:
        """Return the equilibrium policies. A warm-started responder follows its frozen policy in unsolved rows."""
        fallback_policy: Policy | None = FirstActionPolicy() if self.settings.unsolved_strategy == "first" else None
        if self.warm_start and self.frozen is not None and self.frozen.is_memoryless(self.game):
            fallback_policy = self.frozen.get_ordered_policies(self.game)[self.learning[0]]
        return tuple(
            NashQPolicy(model.rows, agent_strategies, fallback_policy, viewer=self.responder_index)
            for agent_strategies in model.strategies
        )

    def exploring_policies(self, model: NashQModel, progress: Array) -> tuple[Policy, ...]:
        """Return the equilibrium policies with epsilon-greedy exploration."""
        return tuple(policy.replace(epsilon=self.settings.get_epsilon(progress)) for policy in self.policies(model))

    def learn(self, model: NashQModel, window: Window, key: Array, progress: Array) -> tuple[NashQModel, Array]:
        """Update the tables from a batch of trajectories.

        Args:
            model: The current tables.
            window: Trajectories with leading axes [time, environments].
            key: The PRNG key for sampling joint variants.
            progress: The fraction of the updates that are complete.

        Returns:
            The new tables, and the mean squared TD error of the factual state values, shape [learning agents].
        """
        model, losses = lax.scan(self._learn_step, model, (window, jax.random.split(key, len(window.actions))))
        if self.table_spec.relabels_clock:
            num_updates = self.settings.num_updates
            updates_remaining = num_updates - 1 - jnp.round(progress * num_updates).astype(jnp.int32)
            pass_interval = -(-num_updates // self.settings.sweeps)
            model = self._run_backward_pass(model, enabled=updates_remaining % pass_interval == 0)
        return model, losses.mean(axis=0)

    def _learn_step(self, model: NashQModel, inputs: tuple[Window, Array]) -> tuple[NashQModel, Array]:
        """Learn from one step of every environment, and return the loss, shape [learning agents]."""
        step, key = inputs
        model, samples = self._build_samples(model, step, key)
        if isinstance(model.estimate, TransitionCounts):
            model = model.replace(
                estimate=model.estimate.add_transitions(
                    samples.entries, samples.rewards, samples.next_rows, samples.not_done
                )
            )
        else:
            model = self._update_online(model, model.estimate, samples)
        factual = tree_index(samples, slice(None, None, self.table_spec.num_variants))
        factual = factual.replace(rewards=step.results.rewards[:, self.learning], not_done=~step.results.done)
        targets = self._compute_targets(model, factual)
        td_errors = targets - model.values[self._get_time_indices(factual.clocks), factual.rows]
        return model, jnp.square(td_errors).mean(axis=0)

    def _build_samples(self, model: NashQModel, step: Window, key: Array) -> tuple[NashQModel, Samples]:
        """Relabel one step of every environment, and allocate rows for the states and next states."""
        spec, learning_agents = self.table_spec, np.array(self.learning)

        def build_variant(step: Window, monitors: Array) -> _Variant:
            # A step from clock -1 never reaches the horizon, even if the horizon is 1.
            clock = jnp.int32(-1) if spec.relabels_clock else step.views.clock
            state, next_state, result = relabel_step(step, monitors, clock)
            rewards = result.rewards[learning_agents]
            if spec.relabels_clock:
                last_step = relabel_step(step, monitors, jnp.int32(self.game.horizon - 1))
                rewards = jnp.stack([rewards, last_step.result.rewards[learning_agents]])
            states = [state, next_state]
            row_keys = [compute_row_key(self.game, game_state, self.responder_index) for game_state in states]
            return _Variant(tree_stack(states), jnp.stack(row_keys), rewards, ~result.done)

        def build_variants(step: Window, key: Array) -> _Variant:
            joint_monitors = sample_joint_variants(key, step.views.monitors, spec.monitor_sizes, spec.num_variants)
            if self.responder_index is not None:
                joint_monitors = jnp.where(np.array(spec.monitor_sizes) > 1, joint_monitors, step.views.monitors)
            return jax.vmap(functools.partial(build_variant, step))(joint_monitors)

        variants = _merge_leading_axes(jax.vmap(build_variants)(step, jax.random.split(key, len(step.actions))))
        insert_mask = jnp.stack([jnp.ones_like(variants.not_done), variants.not_done], axis=1)
        model, row_pairs = model.insert_states(*_merge_leading_axes((variants.states, variants.row_keys, insert_mask)))
        rows, next_rows = row_pairs.reshape(-1, 2).T
        actions = step.actions[:, spec.acting_agents]
        joint_actions = jnp.ravel_multi_index(tuple(actions.T), spec.joint_action_shape, mode="clip")
        entries = rows * spec.num_joint_actions + jnp.repeat(joint_actions, spec.num_variants)
        clocks = jnp.repeat(step.views.clock, spec.num_variants)
        return model, Samples(clocks, rows, entries, variants.rewards, next_rows, variants.not_done)

    def _get_time_indices(self, clocks: Array) -> Array:
        return jnp.minimum(clocks, self.table_spec.num_times - 1)

    def _compute_targets(self, model: NashQModel, samples: Samples) -> Array:
        """Compute the one-step TD targets, shape [samples, learning agents]."""
        next_values = model.values[self._get_time_indices(samples.clocks + 1), samples.next_rows]
        chex.assert_equal_shape([samples.rewards, next_values])
        return samples.rewards + jnp.where(samples.not_done[:, None], self.settings.discount * next_values, 0)

    def _update_online(self, model: NashQModel, means: RunningMeans, samples: Samples) -> NashQModel:
        """Move the Q-values towards the TD targets of `samples`, and solve the affected stage games."""
        spec, time_indices, rows = self.table_spec, self._get_time_indices(samples.clocks), samples.rows
        q_indices = time_indices * spec.num_entries + samples.entries
        means = means.update(q_indices, self._compute_targets(model, samples), self.settings.min_alpha)
        q_values = means.q.reshape(spec.num_times, spec.num_rows, spec.num_joint_actions, -1)[time_indices, rows]
        states = tree_index(model.examples, rows).replace(clock=samples.clocks)
        return self._update_equilibria(model.replace(estimate=means), (time_indices, rows), q_values, states)

    def _run_backward_pass(self, model: NashQModel, enabled: Array) -> NashQModel:
        """If the scalar `enabled` is true, solve the empirical model by backward induction from the horizon."""
        counts, spec = model.estimate, self.table_spec
        assert isinstance(counts, TransitionCounts)

        def solve_time_step(iteration: Array, model: NashQModel) -> NashQModel:
            clock, is_last_step = spec.num_times - 1 - iteration, iteration == 0
            next_values = jnp.where(is_last_step, 0, self.settings.discount * model.values[clock + 1])
            q_values = counts.compute_q_values(next_values, is_last_step)
            states = model.examples.replace(clock=jnp.full(spec.num_rows, clock, jnp.int32))
            q_values = q_values.reshape(spec.num_rows, spec.num_joint_actions, -1)
            return self._update_equilibria(model, clock, q_values, states)

        # Under `vmap`, a loop of zero iterations is still skipped, whereas `lax.cond` evaluates both branches.
        return lax.fori_loop(
            0, enabled * spec.num_times, solve_time_step, model.replace(regret=model.regret * ~enabled)
        )

    def _update_equilibria(
        self, model: NashQModel, table_index: Array | tuple[Array, Array], q_values: Array, states: GameState
    ) -> NashQModel:
        """Solve a batch of stage games, and store their equilibrium strategies and values.

        Args:
            model: The current tables.
            table_index: Where to store them: a scalar time index for all rows, or time and row indices, each [games].
            q_values: The payoffs, shape [games, joint_actions, learning agents].
            states: A state of each stage game, with leading axis [games].
        """
        spec = self.table_spec
        chex.assert_shape(q_values, (len(states.clock), spec.num_joint_actions, len(self.learning)))
        payoffs = q_values.T.reshape(len(self.learning), *spec.joint_action_shape, -1)
        if self.frozen is not None and len(spec.acting_agents) > 1:
            frozen, memory = self.frozen, self.frozen.initial_memory(self.game)
            views = View(self.game, states, episode_start=states.clock == 0)
            probabilities = jnp.exp(jax.vmap(lambda view: frozen.act(memory, view)[0], out_axes=-1)(views))
            payoffs = compute_action_values(payoffs[0], probabilities, self.learning[0])[None]
        action_masks = jax.vmap(self.game.action_masks, out_axes=-1)(states)[np.array(self.learning)]
        solution = solve_stage_games(payoffs, action_masks, self.settings.selection)
        # A game whose payoffs are all 0 stores zeros, which make `NashQPolicy` use its fallback.
        strategies = solution.strategies * payoffs.reshape(-1, len(q_values)).any(axis=0)
        return model.replace(
            strategies=tuple(
                old.at[table_index].set(new.T) for old, new in zip(model.strategies, strategies, strict=True)
            ),
            values=model.values.at[table_index].set(solution.values.T),
            regret=jnp.maximum(model.regret, solution.regret.max()),
        )


def _merge_leading_axes(tree: Any) -> Any:
    """Merge the first two axes of every leaf."""
    return jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), tree)
