"""Independent Q-learning from sequence replay."""

import functools
from collections.abc import Mapping
from typing import ClassVar

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from jaxltl.backend.control_flow import repeat_if
from jaxltl.backend.mapping import map_agents
from jaxltl.errors import UsageError
from jaxltl.game.rollout import Window
from jaxltl.learners.array_ops import gather_last_axis
from jaxltl.learners.base import MAX_BATCH_STEPS
from jaxltl.learners.metrics import Loss
from jaxltl.learners.neural import NeuralLearner
from jaxltl.learners.optimizers import resolve_optimizer, take_gradient_step
from jaxltl.learners.q_learning.losses import DIAGNOSTIC_NAMES, Steps, compute_q_loss
from jaxltl.learners.q_learning.policy import QPolicy
from jaxltl.learners.q_learning.replay import NO_STREAM, AgentSequences, ReplayBuffer, Sequences, StepSequences
from jaxltl.learners.q_learning.sequence_replay import UniformSequenceBuffer
from jaxltl.learners.q_learning.settings import QSettings
from jaxltl.learners.schedules import get_decay_factor
from jaxltl.networks import response_aware
from jaxltl.networks.network import Network, Params, unroll
from jaxltl.utils.tree import tree_index

MAX_BUFFER_BYTES = 4 * 2**30

_ADAM_BETA2, _ADAM_EPSILON = 0.999, 1e-8


class QNetworks(struct.PyTreeNode):
    """The online and target parameters and the optimizer's state, with a leading axis of groups."""

    params: Params
    target: Params
    optimiser: optax.OptState


class QModel(struct.PyTreeNode):
    """Q-learning's state: the agents' networks, and one replay buffer."""

    agents: QNetworks
    replay: ReplayBuffer


class QLearning(NeuralLearner[QSettings, QModel]):
    """The Q-learning family. Recurrence, response-aware values and counterfactual replay are settings."""

    settings_type = QSettings
    checkpoint_fill_values: ClassVar[Mapping[str, int]] = {"streams": NO_STREAM}

    def check(self) -> None:
        self.game.require_discrete_actions("Q-learning")
        super().check()
        settings = self.settings
        if settings.response_aware:
            response_aware.check_head_size(self.game)
        total_length = self._burn_in + settings.sequence_length
        if settings.batch_size * total_length > MAX_BATCH_STEPS:
            raise UsageError(
                f"batch_size x (burn_in + sequence_length) is {settings.batch_size * total_length:,}; "
                f"the limit is {MAX_BATCH_STEPS:,}"
            )
        min_buffer_size = settings.num_envs * max(settings.num_steps, total_length)
        if settings.buffer_size < min_buffer_size:
            raise UsageError(
                f"buffer_size is {settings.buffer_size:,}; it must be at least {min_buffer_size:,}, to hold a window "
                f"and a sequence from each of the {settings.num_envs:,} environments"
            )
        has_whole_variants = settings.replay_sampling == "steps" or settings.sequence_length <= settings.num_steps
        if settings.counterfactual_replay and not has_whole_variants:
            raise UsageError(
                f"replay_sampling='sequences' would never draw a variant, because sequence_length="
                f"{settings.sequence_length} exceeds num_steps={settings.num_steps}; reduce sequence_length"
            )
        num_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(jax.eval_shape(self._init_buffer)))
        if num_bytes > MAX_BUFFER_BYTES:
            raise UsageError(
                f"the replay buffer would take {num_bytes / 2**30:,.1f} GiB for each seed; the limit is "
                f"{MAX_BUFFER_BYTES / 2**30:g} GiB, so lower buffer_size from {settings.buffer_size:,}"
            )

    @property
    def q_network(self) -> Network:
        game, is_response_aware = self.game, self.settings.response_aware
        return Network(
            self.make_torso(1.0), response_aware.get_head_size(game) if is_response_aware else game.num_actions, 1.0
        )

    @property
    def _burn_in(self) -> int:
        return self.settings.burn_in if self.q_network.is_recurrent() else 0

    def _make_optimizer(self, progress: Array) -> optax.GradientTransformation:
        settings = self.settings
        learning_rate = settings.learning_rate * get_decay_factor(settings.learning_rate_decay, progress)
        return resolve_optimizer(settings.optimizer, learning_rate, settings.max_grad_norm, _ADAM_BETA2, _ADAM_EPSILON)

    def _init_buffer(self) -> ReplayBuffer:
        settings = self.settings
        num_variants = 1 + min(settings.variant_budget, self.game.monitor_table.max_states)
        sizes = settings.num_envs, settings.num_steps, len(self.learning), num_variants
        if settings.replay_sampling == "steps":
            return ReplayBuffer.empty(self.game, settings.buffer_size // settings.num_envs, *sizes)
        length = -(-settings.buffer_size // settings.steps_per_update) * settings.num_steps
        return UniformSequenceBuffer.empty(self.game, length, *sizes).replace(capacity=settings.buffer_size)

    def init_model(self, key: Array) -> QModel:
        def init_group(key: Array) -> QNetworks:
            params = self.apply_warm_start(self.init_params(self.q_network, key))
            return QNetworks(params, jax.tree.map(jnp.copy, params), self._make_optimizer(jnp.zeros(())).init(params))

        return QModel(self.init_groups(init_group, key), self._init_buffer())

    def make_policy(self, params: Params, progress: Array | None = None) -> QPolicy:
        epsilon = jnp.zeros(()) if progress is None else self.settings.get_epsilon(progress)
        return QPolicy(self.q_network, params, self.input_spec, epsilon, self.settings.response_aware)

    def set_policy_params(self, model: QModel, params: Params) -> QModel:
        return model.replace(agents=model.agents.replace(params=params, target=params))

    def get_policy_params(self, model: QModel, is_final: bool) -> Params:
        return model.agents.params

    def learn(self, model: QModel, window: Window, key: Array, progress: Array) -> tuple[QModel, Loss]:
        settings, keys = self.settings, jax.random.split(key, 1 + len(self.learning))
        replay = model.replay.add(
            window, jax.vmap(functools.partial(self.variants, window))(self.agent_indices, keys[1:])
        )

        def sample_and_update(index: Array, carry: tuple[QNetworks, Loss]) -> tuple[QNetworks, Loss]:
            batch_key = jax.random.fold_in(keys[0], index)
            batch = replay.sample(batch_key, settings.batch_size, settings.sequence_length, self._burn_in)
            networks, losses = self.update_networks(carry[0], batch, progress)
            return networks, jax.tree.map(lambda mean, x: mean + x / settings.gradient_steps, carry[1], losses)

        has_started = replay.head * settings.num_envs >= settings.learning_starts
        zeros = jnp.zeros(len(self.learning))
        carry = (model.agents, Loss(zeros, dict.fromkeys(DIAGNOSTIC_NAMES, zeros)))
        networks, losses = repeat_if(has_started, settings.gradient_steps, sample_and_update, carry)
        target_step = settings.target_rate * (replay.head // settings.num_steps % settings.target_interval == 0)
        networks = networks.replace(target=optax.incremental_update(networks.params, networks.target, target_step))
        diagnostics = losses.diagnostics | {"epsilon": zeros + settings.get_epsilon(progress)}
        return QModel(networks, replay), Loss(losses.total, diagnostics)

    def update_networks(self, networks: QNetworks, batch: Sequences, progress: Array) -> tuple[QNetworks, Loss]:
        """Take one gradient step for each group, and return each learning agent's loss before the step."""
        agent_steps = batch.get_agent_steps(self.observe_learning_agents)
        agent_inputs = self.groups.group((self.agent_indices, agent_steps, batch.agents))
        optimizer, compute_loss = self._make_optimizer(progress), self._compute_loss

        def update_group(networks: QNetworks, weights: Array, inputs: tuple) -> tuple[Params, optax.OptState, Loss]:
            def compute_losses(params: Params) -> Loss:
                return self.map_members(compute_loss, (params, networks.target), *inputs)

            return take_gradient_step(optimizer, compute_losses, weights, networks.params, networks.optimiser)

        params, optimizer_state, losses = map_agents(
            update_group, networks, jnp.asarray(self.groups.weights), agent_inputs
        )
        return QNetworks(params, networks.target, optimizer_state), self.groups.ungroup(losses)

    def _compute_loss(
        self,
        online_and_target: tuple[Params, Params],
        agent: Array,
        batch: StepSequences,
        sequences: AgentSequences,
    ) -> Loss:
        settings, network, (params, target) = self.settings, self.q_network, online_and_target
        observations, action_masks = batch.observations, batch.action_masks
        if settings.counterfactual_replay:
            observations = observations.with_monitor(sequences.monitors)
        embeddings, target_embeddings = (
            unroll(network, weights, observations, sequences.resets, self._burn_in)[1] for weights in online_and_target
        )
        discounts = settings.discount * ~batch.done
        steps = Steps(action_masks, batch.actions[..., agent], sequences.rewards, discounts, sequences.mask)
        steps, joint_actions = tree_index((steps, batch.actions), slice(self._burn_in, None))
        if settings.response_aware:
            indices = response_aware.get_joint_action_index(self.game, agent, joint_actions)
            taken_values = response_aware.compute_joint_action_values(network, params, embeddings, indices)
            target_values = response_aware.compute_action_values(self.game, agent, network, target, target_embeddings)
            selector_values = target_values
        else:
            selector_values = network.apply_head(params, embeddings)
            target_values = network.apply_head(target, target_embeddings)
            taken_values = gather_last_axis(selector_values, steps.actions)
        return compute_q_loss(taken_values, selector_values, target_values, steps, settings.q_lambda)
