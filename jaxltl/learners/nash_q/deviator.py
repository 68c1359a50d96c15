"""Nash-Q's published best response: one agent continues to learn its joint-action values against a frozen profile."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jaxltl.game.game import GameState
from jaxltl.game.policy import Policy, View
from jaxltl.learners.nash_q.estimators import RunningMeans
from jaxltl.learners.nash_q.learner import NashQ, NashQModel
from jaxltl.normal_form.mixed_strategies import compute_action_values


class NashQDeviator(NashQ):
    """Has the tables of `NashQ`, so it can start from trained ones. Only the deviator's entries stay meaningful.

    Attributes:
        deviator: The index of the agent that learns. The others follow `frozen`.
        round_count: Epsilon is constant within each of this many equal parts of training.
    """

    deviator: int = struct.field(pytree_node=False, default=0)
    round_count: int = struct.field(pytree_node=False, default=1)

    def exploring_policies(self, model: NashQModel, progress: Array) -> tuple[Policy, ...]:
        assert self.frozen is not None
        completed_rounds = jnp.floor(progress * self.round_count + 1e-5)
        policy = super().exploring_policies(model, completed_rounds / self.round_count)[self.deviator]
        return self.frozen.replace(self.deviator, policy).get_ordered_policies(self.game)

    def solve_best_responses(self, model: NashQModel) -> NashQModel:
        """Replace the equilibrium in every row of a trained `model` by the deviator's best response."""
        if not isinstance(model.estimate, RunningMeans):
            return self._run_backward_pass(model, enabled=jnp.array(True))
        spec = self.table_spec
        q_values = model.estimate.q.reshape(spec.num_times, spec.num_rows, spec.num_joint_actions, -1)

        def solve_time_step(clock: Array, model: NashQModel) -> NashQModel:
            states = model.examples.replace(clock=jnp.full(spec.num_rows, clock, jnp.int32))
            return self._update_equilibria(model, clock, q_values[clock], states)

        return lax.fori_loop(0, spec.num_times, solve_time_step, model)

    def _update_equilibria(
        self, model: NashQModel, table_index: Array | tuple[Array, Array], q_values: Array, states: GameState
    ) -> NashQModel:
        """Store the uniform distribution over the deviator's best actions, and their value."""
        frozen, agent = self.frozen, self.deviator
        assert frozen is not None
        memory, views = frozen.initial_memory(self.game), View(self.game, states, episode_start=states.clock == 0)
        probabilities = jnp.exp(jax.vmap(lambda view: frozen.act(memory, view)[0], out_axes=-1)(views))
        payoffs = q_values[..., agent].T.reshape(*self.table_spec.joint_action_shape, -1)
        action_masks = jax.vmap(self.game.action_masks)(states)[:, agent]
        action_values = jnp.where(action_masks, compute_action_values(payoffs, probabilities, agent).T, -jnp.inf)
        best_values = action_values.max(axis=1, keepdims=True)
        is_best = jnp.isclose(action_values, best_values)
        strategies = list(model.strategies)
        strategies[agent] = strategies[agent].at[table_index].set(is_best / is_best.sum(axis=1, keepdims=True))
        return model.replace(strategies=tuple(strategies), values=model.values.at[table_index].set(best_values))
