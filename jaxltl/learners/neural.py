"""What PPO and Q-learning share: networks with a leading axis of parameter groups."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeGuard

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax import Array

from jaxltl.backend.mapping import map_leading_axis, vmap_unless_singleton
from jaxltl.errors import UsageError
from jaxltl.game.joint_policy import JointPolicy, StackedProfile, UnilateralDeviation
from jaxltl.game.observation import Observation
from jaxltl.game.policy import Policy, View
from jaxltl.game.profile import Profile
from jaxltl.learners.base import Learner, Settings
from jaxltl.learners.migrations import stack_agent_arrays
from jaxltl.learners.optimizers import Optimizer
from jaxltl.learners.sharing import ParameterGroups, ShareParameters
from jaxltl.networks.encoders import InputLayer
from jaxltl.networks.network import Network, Params
from jaxltl.networks.policy import InputSpec, NeuralPolicy
from jaxltl.networks.torsos import Activation, Gru, Mlp
from jaxltl.utils.settings import static
from jaxltl.utils.tree import tree_index, tree_stack


class NeuralSettings(Settings):
    """The settings of the networks and their optimizer.

    Attributes:
        hidden: The width of each hidden layer.
        activation: Their activation function.
        recurrent: Whether the last hidden layer is a GRU.
        embed_monitor: Learn a vector for each monitor state, instead of reading the id as a magnitude.
        share_parameters: True for one network for all agents, or groups of names of agents that share one.
        optimizer: An optax transformation, which replaces clipping, Adam and the learning rate; or an optax schedule,
            which replaces the learning rate and its decay.
        mixed_reward_replay: Allow counterfactual replay with a handcrafted reward. The factual trajectory keeps that
            reward, and its variants have the objective one.
    """

    hidden: tuple[int, ...] = static((64, 64), low=1, high=4096)
    activation: Activation = static("relu")
    recurrent: bool = static(False)
    embed_monitor: bool = static(True)
    share_parameters: ShareParameters = static(False)
    optimizer: Optimizer | None = static(None)
    mixed_reward_replay: bool = static(False)


def _is_schedule(candidate: Any) -> bool:
    """Return whether `candidate` maps a step count to a scalar. An uncalled constructor like `optax.adam` does not."""
    try:
        return jax.eval_shape(lambda count: jnp.asarray(candidate(count)), 0).shape == ()
    except TypeError, ValueError:
        return False


def _has_same_network(policy: Policy | None, template: NeuralPolicy) -> TypeGuard[NeuralPolicy]:
    return (
        isinstance(policy, NeuralPolicy)
        and policy.network == template.network
        and policy.input_spec.with_agent_id == template.input_spec.with_agent_id
    )


class NeuralLearner[SettingsT: NeuralSettings, ModelT](Learner[SettingsT, ModelT]):
    """A learner whose agents are an array axis, so that its program does not grow with their number.

    Attributes:
        responder_index: Here a pytree leaf, so that one program trains the best response of any agent.
        responder_reads_clock: Whether that agent reads the time features even if the game hides them.
    """

    checkpoint_fill_values: ClassVar[Mapping[str, int]] = {}
    """For leaves that gain padding when a checkpoint is migrated: its value by leaf name, where that is not 0."""

    responder_index: Any = None
    responder_reads_clock: bool = struct.field(pytree_node=False, default=True)

    # Methods that a family overrides

    def make_policy(self, params: Params, progress: Array | None = None) -> NeuralPolicy:
        """Wrap one agent's padded parameters as its behaviour policy at `progress`, or else as its final policy."""
        raise NotImplementedError

    def get_policy_params(self, model: ModelT, is_final: bool) -> Params:
        """Return the parameters of the final or the behaviour policies, with a leading axis of groups."""
        raise NotImplementedError

    def set_policy_params(self, model: ModelT, params: Params) -> ModelT:
        """Return an initial `model` whose policies have `params`, with a leading axis of groups."""
        raise NotImplementedError

    # Shared methods

    def check(self) -> None:
        super().check()
        settings, optimizer = self.settings, self.settings.optimizer
        if len(settings.hidden) < 1 + settings.recurrent:
            required = "a dense layer and then of the GRU" if settings.recurrent else "at least one layer"
            raise UsageError(f"setting hidden is {settings.hidden}; give the width of {required}")
        if not (optimizer is None or isinstance(optimizer, optax.GradientTransformation) or _is_schedule(optimizer)):
            raise UsageError(f"optimizer is {optimizer!r}; expected an optax GradientTransformation or schedule")
        ParameterGroups.from_setting(self.game, settings.share_parameters, self.network is None)

    def _supports_replay(self) -> bool:
        return self.game.temporally_extended if self.settings.mixed_reward_replay else super()._supports_replay()

    @property
    def groups(self) -> ParameterGroups:
        if self.responder_index is not None:
            return ParameterGroups(((0,),))
        return ParameterGroups.from_setting(self.game, self.settings.share_parameters, self.network is None)

    @property
    def num_parallel_updates(self) -> int:
        # Every core of a seed plays the whole window, which would repeat the steps of a host environment.
        return 1 if self.game.is_on_host else len(self.groups.groups)

    @property
    def agent_indices(self) -> Array:
        """The indices of the agents that learn, shape [learning agents]."""
        return jnp.arange(len(self.game.agents)) if self.responder_index is None else jnp.array([self.responder_index])

    @property
    def input_spec(self) -> InputSpec:
        is_shared_torso = self.network is not None and bool(self.settings.share_parameters)
        with_clock = self.responder_index is not None and self.responder_reads_clock
        return InputSpec(with_clock=with_clock, with_agent_id=is_shared_torso)

    def make_torso(self, gain: float) -> nn.Module:
        """Return the user's torso, or build the one that the settings describe."""
        if self.network is not None:
            return self.network
        settings, shape = self.settings, self.game.env_observation_shape
        first_width, *widths = settings.hidden
        input_layer = InputLayer(first_width, gain, shape if len(shape) == 3 else None, settings.embed_monitor)
        if settings.recurrent:
            return Gru(Mlp(input_layer, tuple(widths[:-1]), settings.activation), widths[-1])
        return Mlp(input_layer, tuple(widths), settings.activation)

    def observe_learning_agents(self, views: View) -> tuple[Observation, Array]:
        """Map views, [time, batch], to observations and action masks, [learning agents, time, batch]."""
        inputs = jax.vmap(jax.vmap(lambda view: (self.input_spec.observe(view), view.action_masks)))(views)
        inputs = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 2, 0), inputs)
        return inputs if self.responder_index is None else tree_index(inputs, self.agent_indices)

    def map_members[T](self, function: Callable[..., T], params: Params, *inputs: Any) -> T:
        """Call `function(member's parameters, *member's inputs)` for each member of a group, and stack the results."""
        if self.groups.members.shape[1] == 1:
            return vmap_unless_singleton(functools.partial(function, self.groups.get_member_params(params, 0)), *inputs)
        return jax.vmap(function, (self.groups.get_member_axes(params), *[0] * len(inputs)))(params, *inputs)

    def init_groups[T](self, init_group: Callable[[Array], T], key: Array) -> T:
        """Call `init_group` with a key for each group, and stack the results."""
        first_members = self.groups.group(self.agent_indices)[:, 0]
        return map_leading_axis(lambda agent: init_group(jax.random.fold_in(key, agent)), first_members)

    def init_params(self, network: Network, key: Array, global_features: Array | None = None) -> Params:
        """Initialise the parameters of one group. `global_features` is an example of those that `network` reads."""
        view = View(self.game, self.game.state_shapes, jnp.array(True))
        shapes: Observation = jax.eval_shape(lambda view: tree_index(self.input_spec.observe(view), 0), view)
        observation = jax.tree.map(jnp.zeros_like, shapes.replace(global_features=global_features))
        return self.groups.add_member_axis(network.init(key, network.initial_memory(), observation))

    def apply_warm_start(self, params: Params) -> Params:
        """Replace a responder's initial policy parameters by those of its frozen policy, if that has its network."""
        if not self.warm_start or self.frozen is None:
            return params
        template, policies = self.make_policy(params), self.frozen.get_ordered_policies(self.game)
        candidates = [self._adapt_params(policy.pad(self.game), template) for policy in policies]
        return tree_index(tree_stack(candidates), self.responder_index)

    def load_profile(self, model: ModelT, profile: Profile) -> ModelT:
        template, policies = self.stack_policies(model).get_policy(0), profile.get_ordered_policies(self.game)
        assert isinstance(template, NeuralPolicy)
        padded_policies = [policy.pad(self.game) or policy for policy in policies]
        for name, policy in zip(self.game.agents, padded_policies, strict=True):
            if not _has_same_network(policy, template):
                raise UsageError(
                    f"cannot start from the policy of {name}, a {type(policy).__name__} with another network than "
                    "this learner's; use the algorithm family, hidden, activation and network that trained it"
                )
        params = tree_stack([self._adapt_params(policy, template) for policy in padded_policies])
        return self.set_policy_params(model, self.groups.from_agent_axis(tree_index(params, self.agent_indices)))

    def _adapt_params(self, policy: Policy | None, template: NeuralPolicy) -> Params:
        """Return the parameters of `policy` in the shapes of `template`, or else those of `template`."""
        if not _has_same_network(policy, template):
            return template.params
        trailing_features = self.game.temporally_extended + template.input_spec.with_agent_id * len(self.game.agents)

        def insert_clock_rows(new: Array, old: Array) -> Array:
            """Insert zero rows for the time features, so that the policy acts as before."""
            if new.shape == old.shape:
                return old
            index = len(old) - trailing_features
            return jnp.concatenate([old[:index], jnp.zeros_like(new[len(old) :]), old[index:]])

        return jax.tree.map(insert_clock_rows, template.params, policy.params)

    def stack_policies(self, model: ModelT, progress: Array | None = None) -> StackedProfile:
        """Return the padded policies of the learning agents: behaviour policies at `progress`, or else final ones."""
        params, has_agent_axis = self.groups.to_agent_axis(self.get_policy_params(model, is_final=progress is None))
        policy = self.make_policy(params, progress)
        flags = jax.tree.map(lambda _: False, policy).replace(params=has_agent_axis)
        return StackedProfile(policy, tuple(jax.tree.leaves(flags)))

    def _unstack_policies(self, stacked: StackedProfile) -> tuple[Policy, ...]:
        agents = enumerate(map(int, self.learning))
        return tuple(stacked.get_policy(position).unpad(self.game, agent) for position, agent in agents)

    def policies(self, model: ModelT) -> tuple[Policy, ...]:
        return self._unstack_policies(self.stack_policies(model))

    def exploring_policies(self, model: ModelT, progress: Array) -> tuple[Policy, ...]:
        return self._unstack_policies(self.stack_policies(model, progress))

    def make_behavior_policy(self, model: ModelT, progress: Array) -> JointPolicy:
        stacked = self.stack_policies(model, progress)
        if self.frozen is None:
            return stacked
        return UnilateralDeviation(self.frozen.vectorize(self.game), stacked.get_policy(0), self.responder_index)

    def migrate_checkpoint(self, arrays: Mapping[str, np.ndarray], prefix: str) -> Mapping[str, np.ndarray]:
        if not any("/0/params/" in key for key in arrays):
            return arrays
        shapes = jax.eval_shape(self.init, jax.eval_shape(jax.random.key, 0))
        return stack_agent_arrays(arrays, prefix, shapes, self.game, self.checkpoint_fill_values)
