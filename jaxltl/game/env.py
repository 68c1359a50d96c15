"""The environment interface: dynamics and atoms, without goals, a clock or automatic resets."""

import abc
from collections.abc import Mapping
from typing import Any, Protocol, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from jaxltl.errors import UnsupportedAlgorithmError, UsageError
from jaxltl.utils.sampling import sample_categorical
from jaxltl.utils.tracing import compute_trace_digest

EnvState = Any
"""Any pytree of arrays."""


class Events(struct.PyTreeNode):
    """The output of one environment step, besides the next state.

    Attributes:
        atoms: A scalar boolean for each name in `Env.atoms`.
        rewards: The native rewards, shape [agents], or a scalar for all agents.
        terminated: Whether the episode terminates on this step, before the horizon.
    """

    atoms: Mapping[str, Array]
    rewards: ArrayLike = 0.0
    terminated: ArrayLike = False


class Env(Protocol):
    """The protocol of an environment: an immutable object with static attributes and three pure, unbatched functions.

    Optional members:

    - `action_masks(state)`: booleans [agents, actions], true for legal actions, with at least one per agent.
    - `render(state)`: a `uint8` image [height, width, 3], called on the host.
    - `features(state)`: the result of `observe` as `Features`, which the built-in networks process faster.
    - `action_bounds`: `(low, high)`, each broadcastable to [agents, dimensions]. It makes the actions continuous:
      arrays of that shape, where `num_actions` counts each agent's dimensions. It excludes `action_masks`.
    - `observe_global(state)`: an array that a centralised critic reads instead of the joint observation.
    - `max_episode_steps`: the environment's internal time limit. If it is below `horizon`, goals may not use `timeout`.
    - `deterministic = True`: `reset` and `step` never use their key, so exact verification applies.
    """

    @property
    def agents(self) -> tuple[str, ...]:
        """The agent names, in the order of every agent axis."""

    @property
    def num_actions(self) -> int | tuple[int, ...]:
        """The number of discrete actions or continuous dimensions: one count for all agents, or one per agent."""

    @property
    def atoms(self) -> tuple[str, ...]:
        """The atomic propositions that goals may use. The game adds `timeout` and `terminal`."""

    @property
    def horizon(self) -> int:
        """The maximum number of steps in an episode."""

    def reset(self, key: Array) -> EnvState:
        """Sample an initial state.

        Args:
            key: A PRNG key.

        Returns:
            The state, any pytree of arrays.
        """

    def step(self, key: Array, state: EnvState, actions: Array) -> tuple[EnvState, Events]:
        """Sample a transition.

        Args:
            key: A PRNG key.
            state: The current state.
            actions: Integers, shape [agents], or floats within `action_bounds`, shape [agents, dimensions].

        Returns:
            The next state and the step's `Events`.
        """

    def observe(self, state: EnvState) -> Array:
        """Compute every agent's observation.

        Args:
            state: The current state.

        Returns:
            An array of shape [agents, features], or [agents, height, width, channels] for images.
        """


class ExplicitEnv(abc.ABC):
    """A base class for environments with explicit transition probabilities, which exact verification enumerates.

    `reset` and `step` are derived from the abstract methods. Add the static attributes and `observe` to make an `Env`.
    """

    @abc.abstractmethod
    def starts(self) -> tuple[EnvState, Array]:
        """Return the initial state distribution.

        Returns:
            The initial states, stacked on a leading axis [starts], and their probabilities, shape [starts].
        """

    @abc.abstractmethod
    def outcome_probabilities(self, state: EnvState) -> Array:
        """Return the distribution of each agent's outcome given its action. Agents' outcomes are independent.

        Args:
            state: The current state.

        Returns:
            Probabilities of shape [agents, actions, outcomes].
        """

    def nature_probabilities(self, state: EnvState) -> Array | None:
        """Return the distribution of an additional chance outcome that is independent of the actions.

        Args:
            state: The current state.

        Returns:
            Probabilities of shape [nature_outcomes], or None (the default) if there is no such outcome.
        """
        return None

    @abc.abstractmethod
    def apply(self, state: EnvState, outcomes: Array) -> tuple[EnvState, Events]:
        """Apply the deterministic transition for the sampled outcomes.

        Args:
            state: The current state.
            outcomes: Integers of shape [agents], or [agents + 1] with nature's outcome last.

        Returns:
            The next state and the step's `Events`.
        """

    def reset(self, key: Array) -> EnvState:
        """Implement `Env.reset` by sampling from `starts`."""
        states, probabilities = self.starts()
        start_index = sample_categorical(probabilities, jax.random.uniform(key)) if len(probabilities) > 1 else 0
        return jax.tree.map(lambda leaf: jnp.asarray(leaf)[start_index], states)

    def step(self, key: Array, state: EnvState, actions: Array) -> tuple[EnvState, Events]:
        """Implement `Env.step` by sampling outcomes and passing them to `apply`."""
        return self.step_from_uniforms(jax.random.uniform(key, (len(actions) + 1,)), state, actions)

    def step_from_uniforms(self, uniforms: Array, state: EnvState, actions: Array) -> tuple[EnvState, Events]:
        """Run `step` on pre-sampled `uniforms` in [0, 1), shape [agents + 1], of which the last is nature's."""
        probabilities = jnp.asarray(self.outcome_probabilities(state))[jnp.arange(len(actions)), actions]
        outcomes = sample_categorical(probabilities, uniforms[:-1])
        nature_probabilities = self.nature_probabilities(state)
        if nature_probabilities is not None:
            outcomes = jnp.append(outcomes, sample_categorical(nature_probabilities, uniforms[-1]))
        return self.apply(state, outcomes)


class HostEnv(abc.ABC):
    """A base class for environments that run outside the compiled program, and whose state cannot be copied.

    The key of `reset` fixes all the randomness of an episode, so a state has one successor for each joint action.
    Stepping any state but an episode's latest is correct, but replays the episode.
    """

    @abc.abstractmethod
    def reset_if(self, condition: ArrayLike, key: Array, replaced: EnvState | None) -> EnvState:
        """Sample an initial state. If the scalar `condition` is false, no work is done and the result is arbitrary.

        Args:
            condition: Whether the result is used.
            key: A PRNG key.
            replaced: The last state of an episode that will not be continued, or None.
        """

    @abc.abstractmethod
    def step_if(
        self, condition: ArrayLike, state: EnvState, actions: Array, allow_truncation: bool = True
    ) -> tuple[EnvState, Events]:
        """Apply `actions`. If the scalar `condition` is false, no work is done and the result is arbitrary.

        Unless `allow_truncation`, a step that reaches a time limit below the horizon raises a `UsageError`.
        """

    def reset(self, key: Array) -> EnvState:
        """Implement `Env.reset`."""
        return self.reset_if(True, key, None)

    def step(self, key: Array, state: EnvState, actions: Array) -> tuple[EnvState, Events]:
        """Implement `Env.step`. `key` is unused."""
        return self.step_if(True, state, actions)


def require_copyable_state(env: Env, purpose: str, remedy: str) -> None:
    """Raise an error that names `purpose` and `remedy` if `env` is a `HostEnv`."""
    if isinstance(env, HostEnv):
        raise UnsupportedAlgorithmError(
            f"{purpose} requires a state that can be copied, and a {type(env).__name__} keeps its state in a worker "
            f"process; {remedy}"
        )


def find_sampling_override(env: ExplicitEnv) -> str | None:
    """Return the name of the first derived sampling method of `ExplicitEnv` that `env` overrides, or None."""
    names = ("reset", "step", "step_from_uniforms")
    overridden = (
        name for name in names if getattr(getattr(env, name), "__func__", None) is not getattr(ExplicitEnv, name)
    )
    return next(overridden, None)


def is_explicit(env: Env) -> TypeGuard[ExplicitEnv]:
    """Return whether `env` declares the probabilities that its `reset` and `step` sample from."""
    return isinstance(env, ExplicitEnv) and find_sampling_override(env) is None


def has_matching_features(env: Env) -> bool:
    """Return whether `env.features` can replace `env.observe`.

    It cannot if a subclass or a wrapper overrides only `observe`, with a different computation.
    """
    if not hasattr(env, "features"):
        return False
    namespaces = [getattr(env, "__dict__", {}), *map(vars, type(env).__mro__)]
    most_derived = next((names for names in namespaces if "features" in names or "observe" in names), None)
    if most_derived is None or "features" in most_derived:
        return True
    state = jax.eval_shape(lambda: env.reset(jax.random.key(0)))
    features_digest = compute_trace_digest(lambda state: env.features(state).array(), state)
    return compute_trace_digest(env.observe, state) == features_digest


def get_action_bounds(env: Env) -> np.ndarray | None:
    """Return the bounds of continuous actions, shape [2, agents, dimensions], or None if the actions are discrete.

    Dimensions beyond an agent's own count have the bounds [0, 0].
    """
    if (bounds := getattr(env, "action_bounds", None)) is None:
        return None
    exists = _get_existing_actions(env)
    try:
        low, high = (
            np.where(exists, np.broadcast_to(np.asarray(bound, np.float32), exists.shape), 0) for bound in bounds
        )
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"action_bounds is {bounds!r}; expected (low, high), each broadcastable to [agents, dimensions], which is "
            f"{exists.shape}"
        ) from error
    if not (low < high)[exists].all():
        raise UsageError(f"action_bounds is {bounds!r}; expected low < high in every dimension")
    return np.stack([low, high])


def get_sampling_bounds(env: Env) -> np.ndarray | None:
    """Return `get_action_bounds` for sampling: a dimension with an infinite bound gets a range of width 2."""
    if (bounds := get_action_bounds(env)) is None:
        return None
    low, high = bounds
    low = np.where(np.isfinite(low), low, np.where(np.isfinite(high), high - 2, -1))
    return np.stack([low, np.where(np.isfinite(high), high, low + 2)])


def get_action_shapes(env: Env) -> jax.ShapeDtypeStruct:
    """Return the shape and dtype of a joint action."""
    if (bounds := get_action_bounds(env)) is None:
        return jax.ShapeDtypeStruct((len(env.agents),), jnp.int32)
    return jax.ShapeDtypeStruct(bounds.shape[1:], jnp.float32)


def _get_existing_actions(env: Env) -> np.ndarray:
    counts = np.broadcast_to(env.num_actions, len(env.agents))
    return np.arange(counts.max()) < counts[:, None]


def get_action_masks(env: Env, state: EnvState) -> Array:
    """Return the legal action mask, shape [agents, max_actions]. Indices beyond an agent's action count are false."""
    in_range = jnp.asarray(_get_existing_actions(env))
    compute_masks = getattr(env, "action_masks", None)
    return in_range if compute_masks is None else in_range & compute_masks(state)


def depends_on_rng_key(env: Env) -> bool:
    """Return whether any output of `env.reset` or `env.step` depends on the PRNG key."""

    def reset_and_step(key: Array, state: EnvState, actions: Array) -> Any:
        return env.reset(key), env.step(key, state, actions)

    key, actions = jax.eval_shape(jax.random.key, 0), get_action_shapes(env)
    exported = jax.export.export(jax.jit(reset_and_step))(key, jax.eval_shape(env.reset, key), actions)
    # Exporting prunes unused arguments, and the key is argument 0.
    return 0 in exported.module_kept_var_idx
