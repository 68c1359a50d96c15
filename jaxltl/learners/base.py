"""The learner interface: `init`, `update` and `profile`, and the training loop over them."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax

from jaxltl.backend.mapping import with_sequential_vmap_on_cpu
from jaxltl.errors import UnsupportedAlgorithmError, UsageError
from jaxltl.game.game import BoolRewardWrapper
from jaxltl.game.joint_policy import JointPolicy
from jaxltl.game.policy import Policy
from jaxltl.game.profile import Profile
from jaxltl.game.relabelling import Variants, relabel_window
from jaxltl.game.rollout import Runner, Window, rollout
from jaxltl.learners.metrics import Loss, Metrics, RecentEpisodes, compute_mean_episode_length, to_loss
from jaxltl.learners.shaping import Steering, add_potential_shaping, apply_acceptance_shaping
from jaxltl.utils.numerics import use_default_numerics
from jaxltl.utils.settings import ValidatedPyTree, rate, static

MAX_BATCH_STEPS = 2**20
_UNLIMITED_VARIANTS = 2**31 - 1


class Settings(ValidatedPyTree):
    """The settings of every family. Sizes and switches are static; rates are pytree leaves, which `vmap` can sweep.

    Attributes:
        steps: Joint environment steps, rounded up to whole updates.
        num_envs, num_steps: Each update plays `num_steps` steps in each of `num_envs` environments.
        discount: The discount factor.
        counterfactual_replay: Whether each trajectory is also replayed from other monitor states.
        counterfactual_variants: The maximum number of monitor states that one agent's trajectory is replayed from.
            None is all of them.
        restart_probability: The fraction of episodes that start from a visited state, with a random clock.
        late_restarts: The fraction of those whose clock favours the last steps before the horizon.
        restart_pool: The maximum number of states kept for restarts.
        early_reward: Acceptance-based reward shaping: pay the objective reward as the changes in the monitor's
            acceptance, whose sum is the terminal reward less a constant. Without replay, an episode then ends once
            every monitor is decided.
        reward_shaping: The weight of potential-based shaping by the monitor's distance to acceptance.
        reward_mode: `"handcrafted"` makes any algorithm train on the handcrafted reward, as the `hc_` ones do.
    """

    steps: int = static(1_000_000, low=1, high=2_000_000_000)
    num_envs: int = static(256, low=1, high=2**16)
    num_steps: int = static(32, low=1, high=2**16)
    discount: float = rate(1.0, high=1)
    counterfactual_replay: bool = static(False)
    counterfactual_variants: int | None = static(16, low=1, high=4096)
    restart_probability: float = static(0.0, low=0, high=0.99)
    late_restarts: float = static(0.0, low=0, high=1)
    restart_pool: int = static(8192, low=1, high=2**20)
    early_reward: bool = static(False)
    reward_shaping: float = static(0.0, low=0)
    reward_mode: Literal["objective", "handcrafted"] = static("objective")

    @property
    def steps_per_update(self) -> int:
        return self.num_envs * self.num_steps

    @property
    def num_updates(self) -> int:
        return -(-self.steps // self.steps_per_update)

    @property
    def variant_budget(self) -> int:
        """The maximum number of synthetic variants of a trajectory."""
        return (self.counterfactual_variants or _UNLIMITED_VARIANTS) if self.counterfactual_replay else 0

    def schedules(self) -> list[str]:
        """Name the settings that make an update depend on `steps`. A run can be extended only if there are none."""
        return []


class LearnerState[ModelT](struct.PyTreeNode):
    """The training state.

    Attributes:
        key: The random key of the next update.
        updates: The number of updates so far.
        runner: The environments.
        recent: The latest episodes, for the learning curves.
        model: The family's state: parameters, optimizer states, replay buffers or tables.
    """

    key: Array
    updates: Array
    runner: Runner
    recent: RecentEpisodes
    model: ModelT


class Learner[SettingsT: Settings, ModelT](struct.PyTreeNode):
    """A family of algorithms, bound to a game. A family defines `init_model`, `policies` and `learn`.

    Attributes:
        game: The game to train on.
        settings: An instance of `settings_type`.
        network: A Flax module to use instead of the family's built-in torso.
        frozen, responder_index: If set, only the agent `responder_index` learns, observing the time features, and the
            others follow `frozen`.
        warm_start: Whether that agent starts from its policy in `frozen`, where the family can read that policy.
        initial_profile: If set, the policies that training starts from.
        steering: If set, `variants` adds the other agents' outcomes to each agent's reward.
    """

    settings_type: ClassVar[type[Settings]] = Settings

    game: BoolRewardWrapper = struct.field(pytree_node=False)
    settings: SettingsT
    network: nn.Module | None = struct.field(pytree_node=False, default=None)
    frozen: Profile | None = None
    responder_index: int | None = struct.field(pytree_node=False, default=None)
    warm_start: bool = struct.field(pytree_node=False, default=False)
    initial_profile: Profile | None = None
    steering: Steering | None = None

    # Methods that a family overrides

    def init_model(self, key: Array) -> ModelT:
        """Return the initial model, which may be any pytree of arrays."""
        raise NotImplementedError

    def policies(self, model: ModelT) -> tuple[Policy, ...]:
        """Return the final policy of each agent in `learning`."""
        raise NotImplementedError

    def exploring_policies(self, model: ModelT, progress: Array) -> tuple[Policy, ...]:
        """Return the behaviour policy of each agent in `learning`, after the fraction `progress` of the updates."""
        return self.policies(model)

    def learn(self, model: ModelT, window: Window, key: Array, progress: Array) -> tuple[ModelT, Array | Loss]:
        """Update the model from one batch of trajectories.

        Args:
            model: The current model.
            window: The trajectories, with leaves of shape [time, environments, ...].
            key: A random key.
            progress: The fraction of the updates that are done, a scalar.

        Returns:
            The new model, and the loss of each agent in `learning`, shape [learning agents]. A `Loss` in place of
            that array adds its diagnostics to the curves.
        """
        raise NotImplementedError

    def check(self) -> None:
        """Raise a `UsageError` for settings that cannot work on this game. A family adds its own conditions."""
        if (batch_steps := self.settings.steps_per_update) > MAX_BATCH_STEPS:
            raise UsageError(f"num_envs x num_steps is {batch_steps:,}; the limit is {MAX_BATCH_STEPS:,}")
        if self.settings.counterfactual_replay and not self._supports_replay():
            cause = (
                "temporally_extended is off, so the agents could not distinguish the variants"
                if not self.game.temporally_extended
                else "it recomputes the objective reward, and this learner trains on a handcrafted one"
            )
            raise UnsupportedAlgorithmError(f"counterfactual_replay does not apply: {cause}")

    def _supports_replay(self) -> bool:
        return self.game.supports_counterfactual_replay()

    def resolve_settings(self) -> Learner[SettingsT, ModelT]:
        """Return a copy whose settings include any size that is estimated from the game, so that a run records it.

        Restarts are turned off for an environment on the host.
        """
        if self.game.is_on_host:
            return self.replace(settings=self.settings.replace(restart_probability=0.0, late_restarts=0.0))
        return self

    def check_state(self, state: LearnerState[ModelT]) -> None:
        """Raise on the host if training has set an error flag in `state`, which may have any leading axes."""

    def load_profile(self, model: ModelT, profile: Profile) -> ModelT:
        """Return the initial `model` with the policies of `profile`, or raise a `UsageError` if it cannot hold them."""
        raise UnsupportedAlgorithmError(f"{type(self).__name__} cannot start from a profile; PPO and Q-learning can")

    def migrate_checkpoint(self, arrays: Mapping[str, np.ndarray], prefix: str) -> Mapping[str, np.ndarray]:
        """Convert the stored arrays of a `LearnerState`, whose keys start with `prefix`, to the current layout."""
        return arrays

    @property
    def num_parallel_updates(self) -> int:
        """The length of the axis that `learn` maps with `map_agents`, and so the most cores that a seed can use."""
        return 1

    @property
    def deciding_agent(self) -> Array | None:
        """The one agent whose decided monitor ends an episode under `early_reward`, or None to wait for all."""
        return None

    def make_behavior_policy(self, model: ModelT, progress: Array) -> JointPolicy:
        """Return what all agents follow during training."""
        return self._make_profile(self.exploring_policies(model, progress))

    # Shared methods

    @property
    def learning(self) -> tuple[int, ...]:
        """The indices of the agents that learn."""
        return tuple(range(len(self.game.agents))) if self.responder_index is None else (self.responder_index,)

    @property
    def _uses_acceptance_shaping(self) -> bool:
        return self.settings.early_reward and self.game.reward == "objective"

    def variants(self, window: Window, agent: int | Array, key: Array) -> Variants:
        """Return what one agent learns from: the factual trajectories and any counterfactual ones, with shaped rewards.

        Args:
            window: The trajectories, with leaves of shape [time, environments, ...].
            agent: The index of the agent.
            key: Selects the start states if there are more than `counterfactual_variants`.

        Returns:
            Leaves of shape [variants, time, environments], and a mask of shape [variants, environments].
        """
        settings, table, done = self.settings, self.game.monitor_table, window.results.done
        variants = relabel_window(window, agent, key, settings.variant_budget)
        if self._uses_acceptance_shaping:
            variants = apply_acceptance_shaping(table, agent, variants, done)
        if settings.reward_shaping:
            variants = add_potential_shaping(table, agent, variants, done, settings.reward_shaping, settings.discount)
        return variants if self.steering is None else self.steering.add_rewards(window, agent, variants)

    @use_default_numerics()
    def start_from(self, profile: Profile) -> Self:
        """Return a learner whose policies start as those of `profile`. Critics and optimizer states start afresh.

        Args:
            profile: Policies with this learner's network, such as those of an earlier run.

        Raises:
            UsageError: The family or its network cannot represent `profile`.
        """
        learner = self.replace(initial_profile=profile.bind(self.game))
        jax.eval_shape(_init_model, learner, jax.random.key(0))
        return learner

    @use_default_numerics()
    def responding(self, profile: Profile, agent: str | int, warm_start: bool = False) -> Self:
        """Return a learner of one agent's best response.

        Args:
            profile: The frozen policies of the other agents.
            agent: The name or index of the agent that learns.
            warm_start: Whether it starts from its policy in `profile`, where the family can read that policy.
        """
        index = self.game.get_agent_index(agent)
        return self.replace(frozen=profile.bind(self.game), responder_index=index, warm_start=warm_start)

    @use_default_numerics()
    def profile(self, state: LearnerState[ModelT]) -> Profile:
        """Return the final policies of one seed's `state`, with any frozen ones."""
        if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(state)):
            self.check_state(state)
        return self._make_profile(self.policies(state.model))

    @use_default_numerics()
    def profile_shapes(self) -> Profile:
        """Return a profile of this learner with a `ShapeDtypeStruct` in place of each array."""
        return jax.eval_shape(lambda: self._make_profile(self.policies(self.init_model(jax.random.key(0)))))

    def _make_profile(self, policies: tuple[Policy, ...]) -> Profile:
        by_agent = {} if self.frozen is None else dict(enumerate(self.frozen.get_ordered_policies(self.game)))
        by_agent.update(zip(self.learning, policies, strict=True))
        return Profile.for_game(self.game, by_agent.values())

    @use_default_numerics()
    def init(self, key: Array) -> LearnerState[ModelT]:
        """Return the initial state of one seed."""
        key, model_key, reset_key = jax.random.split(key, 3)
        model = _init_model(self, model_key)
        behavior_policy = self.make_behavior_policy(model, jnp.zeros(()))
        pool_size = self.settings.restart_pool if self.settings.restart_probability else 0
        runner = Runner.start(self.game, behavior_policy, reset_key, self.settings.num_envs, pool_size)
        return LearnerState(key, jnp.zeros((), jnp.int32), runner, RecentEpisodes.empty(len(self.game.agents)), model)

    @use_default_numerics()
    def update(self, state: LearnerState[ModelT]) -> tuple[LearnerState[ModelT], Metrics]:
        """Play `num_steps` steps in every environment and learn from them. Returns the new state and its metrics."""
        settings = self.settings
        key, rollout_key, learn_key = jax.random.split(state.key, 3)
        progress = jnp.minimum(state.updates / settings.num_updates, 1.0)
        runner, window = rollout(
            self.make_behavior_policy(state.model, progress),
            state.runner,
            rollout_key,
            settings.num_steps,
            settings.restart_probability,
            settings.late_restarts,
            stop_when_decided=self._uses_acceptance_shaping and not settings.counterfactual_replay,
            deciding_agent=self.deciding_agent,
        )
        model, losses = self.learn(state.model, window, learn_key, progress)
        loss = jax.tree.map(self._broadcast_to_agents, to_loss(losses))
        recent, updates = state.recent.add(window), state.updates + 1
        metrics = Metrics(
            steps=updates * settings.steps_per_update,
            episodes=recent.count,
            satisfaction=recent.mean(),
            loss=loss.total,
            episode_length=compute_mean_episode_length(window),
            diagnostics=loss.diagnostics,
        )
        return LearnerState(key, updates, runner, recent, model), metrics

    def _broadcast_to_agents(self, values: Array) -> Array:
        """Convert a loss or a diagnostic of `learn` to float32 of shape [agents], with 0 for the frozen agents."""
        num_agents, values = len(self.game.agents), jnp.asarray(values, jnp.float32)
        if values.shape not in ((), (1,), (num_agents,)):
            raise UsageError(
                f"{type(self).__name__}.learn returns a loss or a diagnostic of shape {values.shape}; expected a "
                "scalar, or one value for each learning agent"
            )
        if self.responder_index is not None:
            values = jnp.where(jnp.arange(num_agents) == self.responder_index, values, 0.0)
        return jnp.broadcast_to(values, num_agents)

    def run_updates(
        self, state: LearnerState[ModelT], num_updates: int | Array, max_updates: int
    ) -> tuple[LearnerState[ModelT], Metrics]:
        """Apply `update` repeatedly.

        Args:
            state: The state to start from.
            num_updates: It may be traced, so that chunks of any length share one program.
            max_updates: The number of rows of the metrics, of which the first `num_updates` are filled.

        Returns:
            The final state, and the metrics.
        """
        # The loop reuses the trace that gives the shapes of the metrics.
        update = jax.jit(lambda state: self.update(state), inline=True)
        rows = jax.tree.map(lambda leaf: jnp.zeros((max_updates, *leaf.shape), leaf.dtype), update.eval_shape(state)[1])

        def body(index: Array, carry: tuple[LearnerState[ModelT], Metrics]) -> tuple[LearnerState[ModelT], Metrics]:
            state, metrics = update(carry[0])
            return state, jax.tree.map(lambda rows, value: rows.at[index].set(value), carry[1], metrics)

        return lax.fori_loop(0, num_updates, body, (state, rows))

    @use_default_numerics()
    def train(self, key: Array) -> tuple[LearnerState[ModelT], Metrics]:
        """Train one seed. `vmap` it over keys or rates.

        Returns:
            The final state, and the learning curves, with a leading axis of updates.
        """
        return _train(self, key)


@with_sequential_vmap_on_cpu
def _init_model(learner: Learner[Any, Any], key: Array) -> Any:
    """Batches of the QR factorisations behind orthogonal weights can deadlock a CPU with few cores."""
    model = learner.init_model(key)
    return model if learner.initial_profile is None else learner.load_profile(model, learner.initial_profile)


@with_sequential_vmap_on_cpu
def _train(learner: Learner[Any, Any], key: Array) -> tuple[LearnerState[Any], Metrics]:
    return learner.run_updates(learner.init(key), learner.settings.num_updates, learner.settings.num_updates)
