"""A best-response learner that tries every action in each visited state, by stepping the simulator."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array, lax

from jaxltl.backend.control_flow import solve_backward_recurrence
from jaxltl.backend.mapping import map_leading_axis
from jaxltl.game.game import GameState
from jaxltl.game.observation import Observation
from jaxltl.game.rollout import Window
from jaxltl.learners.array_ops import gather_last_axis
from jaxltl.learners.neural import NeuralLearner, NeuralSettings
from jaxltl.learners.optimizers import resolve_optimizer, take_gradient_step
from jaxltl.learners.q_learning.losses import select_greedy_actions
from jaxltl.learners.schedules import get_decay_factor
from jaxltl.networks.action_heads import MaskedCategorical
from jaxltl.networks.network import Network, Params
from jaxltl.networks.policy import NeuralPolicy
from jaxltl.utils.settings import rate, static
from jaxltl.utils.tree import tree_index

_TORSO_GAIN = 2**0.5
_ADAM_BETA2, _ADAM_EPSILON, _MAX_GRAD_NORM = 0.99, 1e-8, 10.0
_PRIOR_LOGIT_RANGE = 4.0
"""The initial value logit rises by this much from a shaping potential of 0 to one of 1."""


class PolicyIterationSettings(NeuralSettings):
    """Settings of `PolicyIteration`. The networks are feed-forward, and `steps` counts the states that are visited.

    Attributes:
        discount: With the remaining probability, a step ends the episode and pays the monitor's shaping potential.
        minibatches: Gradient steps in each update. It must divide `num_envs`.
        learning_rate, temperature: Their initial values. The entropy's weight is `temperature` times the root mean
            square of the advantages, so it does not depend on how likely success is.
        learning_rate_decay, temperature_decay: The fraction of the initial value that a geometric decay leaves.
        trace_decay: How far a value target follows the steps on which the greedy action was taken.
        averaging: The time constant of the final policy's moving average of parameters, as a fraction of training.
    """

    num_envs: int = static(128, low=1, high=2**16)
    num_steps: int = static(16, low=1, high=2**16)
    discount: float = rate(0.998, high=1)
    restart_probability: float = static(0.7, low=0, high=0.99)
    restart_pool: int = static(4096, low=1, high=2**20)
    early_reward: bool = static(True)
    minibatches: int = static(4, low=1)
    learning_rate: float = rate(5e-3)
    learning_rate_decay: float = rate(0.12, high=1)
    temperature: float = rate(0.5)
    temperature_decay: float = rate(0.06, high=1)
    trace_decay: float = rate(0.4, high=1)
    averaging: float = static(0.02, low=0, high=1)


class _Networks(NamedTuple):
    policy: Params
    value: Params


class PolicyIterationModel(struct.PyTreeNode):
    """The parameters of both networks, the optimizer's state, and a moving average of the policy's parameters."""

    params: _Networks
    optimizer_state: optax.OptState
    mean_policy: Params


class _Batch(NamedTuple):
    """What the loss reads. Leaves have the leading axis [samples], and two of them a last axis of actions."""

    observations: Observation
    action_masks: Array
    monitors: Array
    advantages: Array
    value_targets: Array


class PolicyIteration(NeuralLearner[PolicyIterationSettings, PolicyIterationModel]):
    """Approximate policy iteration for the agent `responder_index`, from new weights.

    From each visited state it steps the simulator once for each action, with the same actions of the other agents and
    the same noise, so that most of the variance cancels in the advantages. The policy ascends their exact expectation
    plus its entropy. The value function is that of the greedy policy, which is the one that the search scores, so
    exploration does not make a strategy that needs many exact steps look worthless.

    Training reads whole states, but both networks read the agent's observation only.
    """

    settings_type = PolicyIterationSettings

    def check(self) -> None:
        self.game.require_discrete_actions("search_family='policy_iteration'")
        super().check()

    @property
    def deciding_agent(self) -> Array:
        return self.responder_index

    @property
    def _policy_network(self) -> Network:
        return Network(self.make_torso(_TORSO_GAIN), self.game.num_actions, 0.01)

    @property
    def _value_network(self) -> Network:
        return Network(self.make_torso(_TORSO_GAIN), 1, 0.1)

    def _make_optimizer(self, progress: Array) -> optax.GradientTransformation:
        settings = self.settings
        learning_rate = settings.learning_rate * get_decay_factor(settings.learning_rate_decay, progress, "geometric")
        return resolve_optimizer(settings.optimizer, learning_rate, _MAX_GRAD_NORM, _ADAM_BETA2, _ADAM_EPSILON)

    def init_model(self, key: Array) -> PolicyIterationModel:
        networks = self._policy_network, self._value_network
        params = _Networks(*map(self.init_params, networks, jax.random.split(key), strict=True))
        return PolicyIterationModel(params, self._make_optimizer(jnp.zeros(())).init(params), params.policy)

    def make_policy(self, params: Params, progress: Array | None = None) -> NeuralPolicy:
        return NeuralPolicy(self._policy_network, params, self.input_spec)

    def get_policy_params(self, model: PolicyIterationModel, is_final: bool) -> Params:
        return tree_index(model.mean_policy if is_final else model.params.policy, None)

    def learn(
        self, model: PolicyIterationModel, window: Window, key: Array, progress: Array
    ) -> tuple[PolicyIterationModel, Array]:
        settings, optimizer = self.settings, self._make_optimizer(progress)
        temperature = settings.temperature * get_decay_factor(settings.temperature_decay, progress, "geometric")
        envs_per_minibatch = settings.num_envs // settings.minibatches

        def split_by_environment(leaf: Array) -> Array:
            leaf = leaf.reshape(settings.num_steps, settings.minibatches, envs_per_minibatch, *leaf.shape[1:])
            return lax.collapse(leaf.swapaxes(0, 1), 1, 3)

        def update_minibatch(model: PolicyIterationModel, batch: _Batch) -> tuple[PolicyIterationModel, Array]:
            params, optimizer_state, losses = take_gradient_step(
                optimizer,
                lambda params: self._compute_loss(params, batch, temperature)[None],
                jnp.ones(1),
                model.params,
                model.optimizer_state,
            )
            return model.replace(params=params, optimizer_state=optimizer_state), losses

        minibatches = jax.tree.map(split_by_environment, self._prepare_batch(model.params, window, key))
        model, losses = lax.scan(update_minibatch, model, minibatches)
        step_size = 1 / max(settings.averaging * settings.num_updates, 1)
        mean_policy = optax.incremental_update(model.params.policy, model.mean_policy, step_size)
        return model.replace(mean_policy=mean_policy), losses.mean(axis=0)

    def compute_action_values(self, value_params: Params, states: GameState, actions: Array, key: Array) -> Array:
        """Step the simulator with each action of the responder in place of its own in `actions`, [samples, agents].

        Returns:
            One sample of the value of each action, shape [samples, actions]. An illegal action repeats the taken one.
        """
        game, agent, table = self.game, self.responder_index, self.game.monitor_table
        noise, action_masks = game.sample_step_noise(key, (len(actions),)), jax.vmap(game.action_masks)(states)

        def evaluate_action(action: Array) -> Array:
            is_replaced = (jnp.arange(len(game.agents)) == agent) & action_masks[:, :, action]
            next_states, results = jax.vmap(game.step_with_noise)(
                noise, states, jnp.where(is_replaced, action, actions)
            )
            monitors, discount = next_states.monitors[:, agent], self.settings.discount
            values = jax.nn.sigmoid(self._compute_value_logits(value_params, self._observe(next_states), monitors))
            return jnp.where(
                results.done | table.is_decided(agent, monitors),
                table.is_accepting(agent, monitors),
                discount * values + (1 - discount) * table.get_potential(agent, monitors),
            )

        return map_leading_axis(evaluate_action, jnp.arange(game.num_actions)).T

    def _observe(self, states: GameState) -> Observation:
        def observe_state(state: GameState) -> Observation:
            return tree_index(self.game.get_network_inputs(state, with_clock=True), self.responder_index)

        return jax.vmap(observe_state)(states)

    def _compute_value_logits(self, params: Params, observations: Observation, monitors: Array) -> Array:
        prior = _PRIOR_LOGIT_RANGE * (self.game.monitor_table.get_potential(self.responder_index, monitors) - 0.5)
        return prior + _apply_network(self._value_network, params, observations)[:, 0]

    def _prepare_batch(self, params: _Networks, window: Window, key: Array) -> _Batch:
        """Compute normalised advantages and Watkins's lambda-returns, with the axes [time, environments] merged."""
        settings, agent, done = self.settings, self.responder_index, window.results.done
        states, actions = jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), (window.views.state, window.actions))
        observations, monitors = self._observe(states), states.monitors[:, agent]
        action_masks = jax.vmap(self.game.action_masks)(states)[:, agent]
        action_values = self.compute_action_values(params.value, states, actions, key)
        chex.assert_equal_shape([action_values, action_masks])

        logits = _apply_network(self._policy_network, params.policy, observations)
        greedy_actions = select_greedy_actions(logits, action_masks)
        greedy_values = gather_last_axis(action_values, greedy_actions)
        advantages = (action_values - greedy_values[:, None]) * action_masks
        advantages /= jnp.sqrt(jnp.mean(advantages**2)) + 1e-6

        values = jax.nn.sigmoid(self._compute_value_logits(params.value, observations, monitors))
        is_traced = (actions[:, agent] == greedy_actions).reshape(done.shape) & ~done
        corrections = solve_backward_recurrence(
            (greedy_values - values).reshape(done.shape), settings.trace_decay * settings.discount * is_traced
        )
        return _Batch(observations, action_masks, monitors, advantages, values + corrections.ravel())

    def _compute_loss(self, params: _Networks, batch: _Batch, temperature: Array) -> Array:
        logits = _apply_network(self._policy_network, params.policy, batch.observations)
        policy = MaskedCategorical(logits, batch.action_masks)
        objective = (policy.probs * batch.advantages).sum(axis=-1) + temperature * policy.entropy()
        value_logits = self._compute_value_logits(params.value, batch.observations, batch.monitors)
        value_loss = optax.sigmoid_binary_cross_entropy(value_logits, batch.value_targets)
        # A restart can begin where the agent's monitor is decided already.
        is_undecided = ~self.game.monitor_table.is_decided(self.responder_index, batch.monitors)
        return jnp.mean(is_undecided * (value_loss - objective))


def _apply_network(network: Network, params: Params, observations: Observation) -> Array:
    """Map observations, with the leading axis [samples], to outputs of shape [samples, outputs]."""
    return jax.vmap(lambda observation: jnp.asarray(network.apply(params, (), observation)[1]))(observations)
