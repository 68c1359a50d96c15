"""PPO with a decentralised actor for each agent, and an independent (IPPO) or centralised (MAPPO) critic."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax import Array, lax

from jaxltl.backend.mapping import (
    map_leading_axis,
    map_losses,
    should_loop_over_members,
    update_agents,
    vmap_unless_singleton,
)
from jaxltl.backend.packing import ParameterPacking
from jaxltl.errors import UsageError
from jaxltl.game.observation import Observation
from jaxltl.game.policy import Memory, View
from jaxltl.game.relabelling import Variants
from jaxltl.game.rollout import Window
from jaxltl.learners.metrics import Loss
from jaxltl.learners.neural import NeuralLearner
from jaxltl.learners.optimizers import resolve_optimizer, take_gradient_step
from jaxltl.learners.ppo.critics import ResponseAwareCritic, StateValueCritic, Trajectories
from jaxltl.learners.ppo.losses import Samples, compute_policy_loss
from jaxltl.learners.ppo.settings import PPOSettings
from jaxltl.learners.schedules import get_decay_factor
from jaxltl.networks import response_aware
from jaxltl.networks.action_heads import make_action_distribution
from jaxltl.networks.network import Network, Params, unroll
from jaxltl.networks.policy import NeuralPolicy
from jaxltl.utils.sampling import sample_permutation
from jaxltl.utils.tree import tree_index, tree_where

_ADAM_EPSILON = 1e-5


class ActorCritic(struct.PyTreeNode):
    """The parameters of the two networks, or their memories."""

    actor: Params
    critic: Params


class PPOModel(struct.PyTreeNode):
    """PPO's state.

    Attributes:
        params, optimiser: The parameters and the optimizer's state, with a leading axis of groups.
        mean_actor: The actor's averaged parameters, likewise, or None without `averaging`.
        memory: The networks' memory before the next window, with the leading axes [learning agents, environments].
    """

    params: ActorCritic
    optimiser: optax.OptState
    memory: ActorCritic
    mean_actor: Params


class Steps(NamedTuple):
    """One agent's steps, which all its variants share. Leaves have the leading axes [time, environments]."""

    observations: Observation
    action_masks: Array
    actions: Array
    critic_output_indices: Array | None


class SharedSteps(NamedTuple):
    """What all agents' steps have in common, with the same leading axes."""

    episode_start: Array
    global_features: Array | None


class AgentBatch(NamedTuple):
    """What one agent's loss reads.

    Attributes:
        agent: Its index.
        steps: Leading axes [time, environments], or in a minibatch [time, sequences].
        monitors, samples: Leading axes [variants, time, environments], or in a minibatch [time, sequences].
        memory: Before the first step, with a leading axis of environments, or in a minibatch of sequences.
    """

    agent: Array
    steps: Steps
    monitors: Array
    samples: Samples
    memory: ActorCritic


class PPO(NeuralLearner[PPOSettings, PPOModel]):
    """The PPO family. Counterfactual replay, its importance correction and the kind of critic are settings."""

    settings_type = PPOSettings

    def check(self) -> None:
        super().check()
        settings = self.settings
        if settings.minibatches > settings.steps_per_update:
            raise UsageError(
                f"minibatches is {settings.minibatches}, but an update has only {settings.steps_per_update} steps"
            )
        if settings.importance_correction and not settings.counterfactual_replay:
            raise UsageError("importance_correction weights synthetic steps, so it needs counterfactual_replay")
        if settings.response_aware:
            response_aware.check_head_size(self.game)
        if self.actor.is_recurrent() and settings.minibatches > settings.num_envs:
            raise UsageError(
                f"minibatches is {settings.minibatches}, but a recurrent network learns from whole trajectories, of "
                f"which an update has only num_envs={settings.num_envs}"
            )

    @property
    def actor(self) -> Network:
        return Network(self.make_torso(math.sqrt(2)), self.game.num_actions, 0.01, has_log_std=self.game.is_continuous)

    @property
    def critic(self) -> StateValueCritic:
        critic_type = ResponseAwareCritic if self.settings.response_aware else StateValueCritic
        return critic_type(self.game, self.settings, self.make_torso(math.sqrt(2)))

    @property
    def _loops_over_members(self) -> bool:
        num_rows = self.settings.steps_per_update // self.settings.minibatches
        return len(self.groups.groups) == 1 < len(self.learning) and should_loop_over_members(num_rows)

    @property
    def num_parallel_updates(self) -> int:
        return len(self.learning) if self._loops_over_members else super().num_parallel_updates

    def _map_member_losses(self, compute_loss: Callable[..., Loss], params: ActorCritic, batches: AgentBatch) -> Loss:
        if not self._loops_over_members:
            return self.map_members(compute_loss, params, batches)

        def compute_member_loss(params: ActorCritic, member: Array, batch: AgentBatch) -> tuple[Array, dict]:
            loss = compute_loss(self.groups.get_member_params(params, member), batch)
            return loss.total, loss.diagnostics

        return Loss(*map_losses(compute_member_loss, params, jnp.arange(len(self.learning)), batches))

    def _make_optimizer(self, progress: Array) -> optax.GradientTransformation:
        settings = self.settings
        learning_rate = settings.learning_rate * get_decay_factor(
            settings.learning_rate_decay, progress, settings.decay
        )
        return resolve_optimizer(
            settings.optimizer, learning_rate, settings.max_grad_norm, settings.adam_beta2, _ADAM_EPSILON
        )

    def _init_memory(self, batch_size: int) -> ActorCritic:
        return ActorCritic(self.actor.make_batch_memory(batch_size), self.critic.network.make_batch_memory(batch_size))

    def _get_global_features(self, view: View) -> Array | None:
        return self.game.observe_globally(view.state) if self.settings.centralized_critic else None

    def init_model(self, key: Array) -> PPOModel:
        view = View(self.game, self.game.state_shapes, jnp.array(True))

        def init_group(key: Array) -> tuple[ActorCritic, optax.OptState]:
            actor_key, critic_key = jax.random.split(key)
            params = ActorCritic(
                self.apply_warm_start(self.init_params(self.actor, actor_key)),
                self.init_params(self.critic.network, critic_key, jax.eval_shape(self._get_global_features, view)),
            )
            return params, self._make_optimizer(jnp.zeros(())).init(params)

        params, optimizer_state = self.init_groups(init_group, key)
        memory = jax.vmap(lambda _: self._init_memory(self.settings.num_envs))(self.agent_indices)
        return PPOModel(params, optimizer_state, memory, params.actor if self.settings.averaging else None)

    def make_policy(self, params: Params, progress: Array | None = None) -> NeuralPolicy:
        return NeuralPolicy(self.actor, params, self.input_spec)

    def get_policy_params(self, model: PPOModel, is_final: bool) -> Params:
        return model.mean_actor if is_final and self.settings.averaging else model.params.actor

    def set_policy_params(self, model: PPOModel, params: Params) -> PPOModel:
        return model.replace(
            params=model.params.replace(actor=params), mean_actor=params if self.settings.averaging else None
        )

    def learn(self, model: PPOModel, window: Window, key: Array, progress: Array) -> tuple[PPOModel, Loss]:
        views = window.views_and_last
        shared_steps = SharedSteps(views.episode_start, jax.vmap(jax.vmap(self._get_global_features))(views))
        observations, action_masks = self.observe_learning_agents(views)
        agent_inputs = self.groups.group((self.agent_indices, observations, action_masks, model.memory))

        def update_group(state: tuple, weights: Array, inputs: tuple) -> tuple[tuple, tuple[ActorCritic, Loss]]:
            params, optimizer_state = state
            prepare = functools.partial(self.prepare_batch, window, shared_steps, key)
            batches, next_memory = self.map_members(prepare, params, *inputs)
            shuffle_key = _split_agent_key(key, batches.agent[0])[1]
            params, optimizer_state, losses = self._optimize(
                params, optimizer_state, weights, batches, tree_index(shared_steps, slice(-1)), shuffle_key, progress
            )
            return (params, optimizer_state), (next_memory, losses)

        (params, optimizer_state), (memory, losses) = update_agents(
            update_group, (model.params, model.optimiser), jnp.asarray(self.groups.weights), agent_inputs
        )
        mean_actor = self._update_mean_actor(model.mean_actor, params.actor, progress)
        return PPOModel(params, optimizer_state, self.groups.ungroup(memory), mean_actor), self.groups.ungroup(losses)

    def _update_mean_actor(self, mean_actor: Params, actor: Params, progress: Array) -> Params:
        """Add `actor` to the running mean. Until the averaged fraction of training begins, the mean is `actor`."""
        settings = self.settings
        if not settings.averaging:
            return None
        num_averaged = jnp.maximum(progress - (1 - settings.averaging), 0) * settings.num_updates
        return optax.incremental_update(actor, mean_actor, 1 / (num_averaged + 1))

    def _apply_networks(
        self,
        params: ActorCritic,
        agent: Array,
        observations: Observation,
        action_masks: Array,
        shared_steps: SharedSteps,
        memory: ActorCritic,
    ) -> tuple[ActorCritic, distrax.Distribution, Array]:
        """Return the final memory, the action distributions and the critic's embeddings, over [time, batch]."""
        resets, critic_observations = (
            shared_steps.episode_start,
            observations.replace(global_features=shared_steps.global_features),
        )
        actor_memory, actor_embeddings = unroll(self.actor, params.actor, observations, resets, memory=memory.actor)
        critic_memory, critic_embeddings = unroll(
            self.critic.network, params.critic, critic_observations, resets, memory=memory.critic
        )
        outputs = self.actor.apply_head(params.actor, actor_embeddings)
        policy = make_action_distribution(self.game, agent, outputs, action_masks)
        return ActorCritic(actor_memory, critic_memory), policy, critic_embeddings

    def _get_start_memory(self, memory: Memory, sequence_indices: Array) -> Memory:
        """Return the memory of sequences numbered `variant * num_envs + environment`. Synthetic ones start reset."""
        is_factual = sequence_indices < self.settings.num_envs
        return tree_where(
            is_factual, tree_index(memory, sequence_indices * is_factual), self._init_memory(len(sequence_indices))
        )

    def prepare_batch(
        self,
        window: Window,
        shared_steps: SharedSteps,
        key: Array,
        params: ActorCritic,
        agent: Array,
        observations: Observation,
        action_masks: Array,
        memory: ActorCritic,
    ) -> tuple[AgentBatch, ActorCritic]:
        """Relabel one agent's trajectories, and compute their advantages and targets.

        Args:
            window: The trajectories, [time, environments].
            shared_steps, observations, action_masks: Leading axes [time + 1, environments].
            key: The key of this update.
            params: The agent's parameters.
            agent: Its index.
            memory: Its memory before the window, [environments].

        Returns:
            Its batch, and its memory after the window.
        """
        settings, variants = self.settings, self.variants(window, agent, _split_agent_key(key, agent)[0])
        actions, behavior_log_probs = window.actions[:, :, agent], window.log_probs[:, :, agent]
        discounts = settings.discount * ~window.results.done

        def evaluate_variant(variant: Variants, sequence_indices: Array) -> Samples:
            monitors = jnp.concatenate([variant.states, variant.next_states[-1:]])
            start_memory = self._get_start_memory(memory, sequence_indices)
            _, policy, embeddings = self._apply_networks(
                params, agent, observations.with_monitor(monitors), action_masks, shared_steps, start_memory
            )
            log_probs, weights = behavior_log_probs, jnp.ones_like(behavior_log_probs)
            if settings.counterfactual_replay:
                # The last distribution has no action, so any valid one fills its row.
                log_probs = policy.log_prob(jnp.concatenate([actions, actions[-1:]]))[:-1]
            if settings.importance_correction:
                weights = jnp.minimum(jnp.exp(log_probs - behavior_log_probs), settings.max_importance_ratio)
            trajectories = Trajectories(policy, embeddings, actions, variant.rewards, discounts, weights)
            values, advantages, targets = self.critic.estimate(params.critic, agent, trajectories)
            return Samples(
                log_probs, advantages, values, targets, weights, jnp.broadcast_to(variant.mask, values.shape)
            )

        sequence_indices = jnp.arange(variants.mask.size).reshape(variants.mask.shape)
        samples = map_leading_axis(evaluate_variant, variants, sequence_indices)
        observations, action_masks, shared_steps = tree_index((observations, action_masks, shared_steps), slice(-1))
        steps = Steps(observations, action_masks, actions, self.critic.get_output_indices(agent, window.actions))
        next_memory = self._apply_networks(params, agent, observations, action_masks, shared_steps, memory)[0]
        return AgentBatch(agent, steps, variants.states, samples, memory), next_memory

    def compute_loss(self, shared_steps: SharedSteps, progress: Array, params: ActorCritic, batch: AgentBatch) -> Loss:
        """Compute one agent's scalar loss on a minibatch, whose leading axes are [time, sequences]."""
        settings, steps = self.settings, batch.steps
        observations = steps.observations.with_monitor(batch.monitors)
        _, policy, embeddings = self._apply_networks(
            params, batch.agent, observations, steps.action_masks, shared_steps, batch.memory
        )
        entropy_weight = settings.entropy_weight * get_decay_factor(settings.entropy_decay, progress, settings.decay)
        policy_loss = compute_policy_loss(
            policy,
            steps.actions,
            batch.samples,
            settings.clip,
            entropy_weight,
            settings.normalise_advantages,
            settings.advantage_variance_epsilon,
        )
        value_loss = self.critic.compute_loss(params.critic, embeddings, steps.critic_output_indices, batch.samples)
        total = policy_loss.total + settings.value_weight * value_loss
        return Loss(total, policy_loss.diagnostics | {"value_loss": value_loss})

    def _optimize(
        self,
        params: ActorCritic,
        optimizer_state: optax.OptState,
        weights: Array,
        batches: AgentBatch,
        shared_steps: SharedSteps,
        key: Array,
        progress: Array,
    ) -> tuple[ActorCritic, optax.OptState, Loss]:
        """Run the epochs of one group, whose `batches` have a leading axis of members, and return each one's loss."""
        settings, optimizer = self.settings, self._make_optimizer(progress)
        # A sequence, which is what is shuffled, is a whole trajectory for a recurrent network and otherwise one step.
        length = settings.num_steps if self.actor.is_recurrent() else 1
        num_factual = settings.steps_per_update // length
        num_sequences = batches.monitors.shape[1] * num_factual
        num_padded = num_sequences + -num_sequences % settings.minibatches

        def reshape_steps[T](steps: T) -> T:
            return jax.tree.map(lambda leaf: leaf.reshape(length, num_factual, *leaf.shape[2:]), steps)

        def reshape_batch(batch: AgentBatch) -> AgentBatch:
            monitors, samples = jax.tree.map(
                lambda leaf: leaf.reshape(len(leaf), length, -1).swapaxes(0, 1).reshape(length, -1),
                (batch.monitors, batch.samples),
            )
            return batch._replace(steps=reshape_steps(batch.steps), monitors=monitors, samples=samples)

        batches, shared_steps = jax.vmap(reshape_batch)(batches), reshape_steps(shared_steps)
        # A user's transformation may treat parameters by name or by shape.
        packing = ParameterPacking(params, not isinstance(settings.optimizer, optax.GradientTransformation))

        def update_minibatch(carry: tuple, indices: Array) -> tuple[tuple, Loss]:
            def get_minibatch(batch: AgentBatch, indices: Array) -> AgentBatch:
                monitors, samples = tree_index((batch.monitors, batch.samples), np.s_[:, indices % num_sequences])
                samples = samples.replace(mask=samples.mask & (indices < num_sequences))
                steps = tree_index(batch.steps, np.s_[:, indices % num_factual])
                return AgentBatch(batch.agent, steps, monitors, samples, self._get_start_memory(batch.memory, indices))

            # With a row of indices for each member, the gathers give the layout that the products need.
            minibatches = vmap_unless_singleton(get_minibatch, batches, jnp.tile(indices, (len(weights), 1)))
            shared_minibatch = tree_index(shared_steps, np.s_[:, indices % num_factual])
            compute_loss = functools.partial(self.compute_loss, shared_minibatch, progress)
            *updated, losses = take_gradient_step(
                optimizer,
                lambda params: self._map_member_losses(compute_loss, packing.unpack(params), minibatches),
                weights,
                *carry,
            )
            if settings.counterfactual_replay or num_padded > num_sequences:
                return tree_where(minibatches.samples.mask.any(), tuple(updated), carry), losses
            return tuple(updated), losses

        permutations = map_leading_axis(
            lambda key: sample_permutation(key, num_padded), jax.random.split(key, settings.epochs)
        )
        indices = permutations.reshape(settings.epochs * settings.minibatches, -1)
        carry, losses = lax.scan(update_minibatch, packing.pack((params, optimizer_state)), indices)
        params, optimizer_state = packing.unpack(carry)
        return params, optimizer_state, jax.tree.map(lambda values: values.mean(axis=0), losses)


def _split_agent_key(key: Array, agent: Array) -> Array:
    """Return one agent's keys for relabelling and for shuffling."""
    return jax.random.split(jax.random.fold_in(key, agent))
