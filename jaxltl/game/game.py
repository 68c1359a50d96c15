"""The product game of an environment, a clock, and one monitor per agent."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from jaxltl.errors import UnsupportedAlgorithmError, UsageError, format_suggestion, match_name
from jaxltl.game.env import (
    Env,
    EnvState,
    Events,
    HostEnv,
    get_action_bounds,
    get_action_masks,
    get_action_shapes,
    has_matching_features,
    is_explicit,
)
from jaxltl.game.features import Features
from jaxltl.game.goal_templates import expand_agent_names, expand_goal_templates
from jaxltl.game.goals import Goal
from jaxltl.game.horizon import check_horizon
from jaxltl.game.monitor_table import MonitorTable
from jaxltl.game.observation import Observation
from jaxltl.game.teams import Teams, group_agents, normalize_teams
from jaxltl.ltlf.monitor import Monitor
from jaxltl.ltlf.specification import GoalSource
from jaxltl.utils.numerics import use_default_numerics
from jaxltl.utils.settings import get_public_fields
from jaxltl.utils.tracing import compute_trace_digest, describe_data
from jaxltl.utils.tree import canonicalize_zeros

CLOCK_ATOMS = ("timeout", "terminal")
CLOCK_SCALES = (2.0, 5.0, 12.0, 30.0)
"""With `r` steps remaining, the time features are `r / horizon` and `exp(-r / k)` for each scale `k`."""


class GameState(struct.PyTreeNode):
    """The state of the product game.

    Attributes:
        env: The environment's state.
        monitors: Each agent's monitor state id, shape [agents].
        clock: The number of steps taken in this episode, a scalar.
    """

    env: EnvState
    monitors: Array
    clock: Array


class Transition(struct.PyTreeNode):
    """The input of a handcrafted reward function.

    Attributes:
        state: The environment's state before the step.
        actions: The joint action, shape [agents].
        next_state: The environment's state after the step.
        atoms: The scalar boolean value of every atom of the game.
        native: The environment's native rewards, shape [agents].
        done: A scalar boolean, true if the episode ends on this step.
        monitors, next_monitors: Each agent's monitor state id before and after the step, shape [agents].
    """

    state: EnvState
    actions: Array
    next_state: EnvState
    atoms: Mapping[str, Array]
    native: Array
    done: Array
    monitors: Array
    next_monitors: Array


class StepResult(struct.PyTreeNode):
    """The result of one step of a game.

    Attributes:
        rewards: The rewards of the game's reward mode, shape [agents].
        native: The environment's native rewards, shape [agents].
        satisfied: True where the episode ends on this step with the agent's monitor accepting, shape [agents].
        letters: The encoded atom valuation that each monitor read, shape [agents].
        terminated: Whether the environment terminated the episode, a scalar.
        truncated: Whether the episode reached the horizon, a scalar.
        info: `info["ltlf_true_props"]` maps every atom to its value.
    """

    rewards: Array
    native: Array
    satisfied: Array
    letters: Array
    terminated: Array
    truncated: Array
    info: dict[str, Any]

    @property
    def done(self) -> Array:
        """Whether the episode ends on this step, by termination or truncation."""
        return self.terminated | self.truncated


Handcrafted = Literal["native"] | Callable[[Transition], Array]


def compute_objective_reward(done: Array, accepting: Array) -> Array:
    """Compute the objective reward as a boolean: true where an episode ends with the monitor in an accepting state.

    Args:
        done: Whether the episode ends on this step, broadcastable to `accepting`.
        accepting: Whether the monitor's state after the step is accepting, of any shape.
    """
    return done & accepting


@dataclasses.dataclass(frozen=True, eq=False)
class BoolRewardWrapper:
    """A game: an environment that rewards each agent with 1 at the end of an episode that satisfies its formula.

    Games with equal contents compare and hash equal.

    Attributes:
        env: The environment.
        goals: For every agent a `Goal`, a `Monitor`, or the text or path that `Goal.parse` takes. A team's goal is
            given under the team's name, or repeated for each member. A template, such as
            `{"user_{i}": "F sent_{i}"}`, gives a goal to every agent that matches its key.
        reward: The reward mode of `step`: "objective", "native", or a function from a `Transition` to rewards of shape
            [agents]. Satisfaction is tracked in every mode.
        temporally_extended: Append the agent's monitor state id to its observation, as the last feature.
        observe_time: Insert features of the remaining time before that id.
        observe_monitors: Insert the other agents' one-hot monitor states before the time features.
        extra_atoms: Additional atoms, each a function from the environment's state to a scalar boolean.
        handcrafted: The reward mode that the `hc_*` algorithms train on.
        exclusive: Groups of agents of which at most one can satisfy its goal. Verification reports violations.
        full_information: Allow every policy and best response to read the whole state. Observations do not change.
        teams: The members of each team, by team name. They have one goal, and deviate together in verification.
        negate_upper_bounds: Read `"P[f] <= q"` as `P[!f] >= 1 - q`. If false, the agent is rewarded for `f`, and only
            the verdict on its threshold is reversed.
        requirements: The parsed goal of each agent, in the order of `agents`. Derived from `goals`.
        monitors: The monitor of each agent, in the order of `agents`. Derived from `goals`.
    """

    env: Env
    goals: Mapping[str, GoalSource | Goal | Monitor]
    reward: Literal["objective"] | Handcrafted = "objective"
    temporally_extended: bool = True
    observe_time: bool = True
    observe_monitors: bool = False
    extra_atoms: Mapping[str, Callable[[EnvState], Array]] = dataclasses.field(default_factory=dict)
    handcrafted: Handcrafted | None = None
    exclusive: Sequence[Sequence[str]] = ()
    full_information: bool = False
    teams: Teams = dataclasses.field(default_factory=dict)
    negate_upper_bounds: bool = True

    requirements: tuple[Goal, ...] = dataclasses.field(init=False, repr=False)
    monitors: tuple[Monitor, ...] = dataclasses.field(init=False, repr=False)
    _content_key: Hashable = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.goals, Mapping):
            raise UsageError(f"goals is {self.goals!r}; expected a mapping from each of {self.agents} to its formula")
        if not self.agents or self.horizon < 1:
            raise UsageError(
                f"the environment has agents={self.agents} and horizon={self.horizon}; "
                "expected at least one agent and a horizon of at least 1"
            )
        check_horizon(self.horizon)
        object.__setattr__(self, "teams", normalize_teams(self.teams, self.agents))
        team_members = [member for team, members in self.teams.items() if team in self.goals for member in members]
        object.__setattr__(self, "goals", expand_goal_templates(self.goals, self.agents, team_members))
        object.__setattr__(self, "exclusive", tuple(expand_agent_names(group, self.agents) for group in self.exclusive))
        for name in self.goals:
            self.get_member_indices(name)
        for agent in (name for group in self.exclusive for name in group):
            self.get_agent_index(agent)
        for name in set(self.extra_atoms) & {*self.env.atoms, *CLOCK_ATOMS}:
            raise UsageError(f"the game has an atom {name!r} already; rename it in extra_atoms")
        if self.observe_monitors and not self.temporally_extended:
            raise UsageError("observe_monitors=True requires temporally_extended=True; got temporally_extended=False")
        if not callable(self.reward):
            object.__setattr__(self, "reward", match_name("reward", str(self.reward), ("objective", "native")))
        object.__setattr__(self, "requirements", tuple(self._parse_goal(agent) for agent in self.agents))
        object.__setattr__(self, "monitors", tuple(goal.compile() for goal in self.requirements))
        self._check_time_limit()
        self._check_team_goals()
        object.__setattr__(self, "_content_key", self._compute_content_key())

    def _compute_content_key(self) -> Hashable:
        """Describe the game by its contents, so that JAX reuses the programs of an equal game.

        The functions enter through their trace, which is taken now: constants that they capture may change later.
        """

        def call_functions(key: Array, state: GameState, actions: Array) -> Any:
            observed = self.features(state), self.observe_globally(state), self.action_masks(state)
            return self.reset(key), self.step(key, state, actions), observed

        try:
            key = jax.eval_shape(jax.random.key, 0)
            with use_default_numerics():
                trace_digest = compute_trace_digest(call_functions, key, self.state_shapes, get_action_shapes(self.env))
            fields = tuple((name, describe_data(value)) for name, value in get_public_fields(self.env).items())
        except Exception:  # `check_env`, or the first use of the game, reports what is wrong.
            return object()
        goals = tuple(
            (str(goal), goal.threshold, m.state_numbering, m.atoms, m.transitions.tobytes(), m.accepting.tobytes())
            for goal, m in zip(self.requirements, self.monitors, strict=True)
        )
        # A trace does not show what a host environment computes, so only the same object is equal to it.
        env: Any = (self.env if self.is_on_host else type(self.env), fields, getattr(self.env, "deterministic", False))
        handcrafted = self.handcrafted if isinstance(self.handcrafted, Hashable) else id(self.handcrafted)
        options = (self.reward if isinstance(self.reward, str) else None, handcrafted, self.full_information)
        observed = (self.temporally_extended, self.observe_time, self.observe_monitors)
        names = (self.agents, self.atoms, self.action_counts, self.horizon, tuple(map(tuple, self.exclusive)))
        return trace_digest, goals, env, options, observed, names, tuple(self.teams.items())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BoolRewardWrapper) and self._content_key == other._content_key

    def __hash__(self) -> int:
        return hash(self._content_key)

    def _check_time_limit(self) -> None:
        """Reject goals that use `timeout` if the environment's time limit ends episodes before the horizon."""
        time_limit = getattr(self.env, "max_episode_steps", self.horizon)
        for agent, monitor in zip(self.agents, self.monitors, strict=True):
            if time_limit < self.horizon and "timeout" in monitor.atoms:
                raise UsageError(
                    f"goal of {agent} uses timeout, which holds only at horizon={self.horizon}, but the environment "
                    f"has its own time limit of {time_limit} steps; set horizon to at most {time_limit}"
                )

    def _check_team_goals(self) -> None:
        """Require equal monitors within each team, so that its members' monitor states are always equal."""
        for team in self.teams:
            first, *others = self.get_member_indices(team)
            for other in others:
                if self.monitors[other].numbering_fingerprint() != self.monitors[first].numbering_fingerprint():
                    raise UsageError(
                        f"the members of team {team} have different goals: {self.agents[first]} has "
                        f"{self.requirements[first].text!r} and {self.agents[other]} has "
                        f"{self.requirements[other].text!r}; give one goal, under the name {team}"
                    )

    def _parse_goal(self, agent: str) -> Goal:
        team = next((team for team, members in self.teams.items() if agent in members and team in self.goals), None)
        if team is not None and agent in self.goals:
            raise UsageError(f"goals has entries for both team {team} and its member {agent}; remove that of {agent}")
        agent = team or agent
        goal = self.goals.get(agent)
        if not isinstance(goal, str | os.PathLike | Goal | Monitor):
            raise UsageError(f"goal of {agent} is {goal!r}; give each agent exactly one formula, joining parts with &")
        if isinstance(goal, str | os.PathLike):
            goal = Goal.parse(goal)
        elif isinstance(goal, Monitor):
            goal = Goal(goal)
        if goal.unnegated and not self.negate_upper_bounds:
            goal = goal.unnegated
        goal.check_atoms(f"goal of {agent}", self.atoms)
        return goal

    def replace(self, **changes: Any) -> Self:
        """Copy the game with other attributes.

        Args:
            **changes: New values of constructor arguments.

        Returns:
            A new game. Unless `changes` includes `goals`, it has the same monitors and therefore the same state ids.
        """
        return dataclasses.replace(self, **{"goals": self.compiled_goals, **changes})

    @property
    def compiled_goals(self) -> dict[str, Goal]:
        """Each agent's goal, with the compiled monitor as its formula."""
        entries = zip(self.agents, self.requirements, self.monitors, strict=True)
        return {agent: dataclasses.replace(goal, formula=monitor) for agent, goal, monitor in entries}

    @functools.cached_property
    def with_objective_reward(self) -> Self:
        """This game with `reward="objective"`."""
        return self if self.reward == "objective" else self.replace(reward="objective")

    @functools.cached_property
    def with_handcrafted_reward(self) -> Self:
        """This game with `reward=handcrafted`."""
        return self.replace(reward=self.handcrafted)

    @property
    def agents(self) -> tuple[str, ...]:
        """The agent names, in the order of every agent axis."""
        return tuple(self.env.agents)

    @property
    def players(self) -> dict[str, tuple[int, ...]]:
        """The agent indices of each team, and of each agent outside a team, by name, in the order of `agents`."""
        return {player: self.get_member_indices(player) for player in group_agents(self.teams, self.agents)}

    @property
    def first_member_indices(self) -> list[int]:
        """One agent index for each of `players`, so that a sum over them counts each team once."""
        return [members[0] for members in self.players.values()]

    @property
    def atoms(self) -> tuple[str, ...]:
        """The atoms that goals may use: the environment's, `extra_atoms`, `timeout` and `terminal`."""
        return (*self.env.atoms, *self.extra_atoms, *CLOCK_ATOMS)

    @property
    def horizon(self) -> int:
        """The maximum number of steps in an episode."""
        return self.env.horizon

    @property
    def action_counts(self) -> tuple[int, ...]:
        """The number of actions of each agent."""
        return tuple(np.broadcast_to(self.env.num_actions, len(self.agents)).tolist())

    @property
    def num_actions(self) -> int:
        """The size of every action axis: the largest action count. Indices beyond an agent's count are masked."""
        return max(self.action_counts)

    @functools.cached_property
    @use_default_numerics()
    def state_shapes(self) -> GameState:
        """A state whose leaves are `ShapeDtypeStruct`s."""
        return jax.eval_shape(lambda: self.reset(jax.random.key(0)))

    @functools.cached_property
    def env_observation_shape(self) -> tuple[int, ...]:
        """The shape of one agent's observation from the environment, before flattening."""
        return jax.eval_shape(lambda: self.env.observe(self.env.reset(jax.random.key(0)))).shape[1:]

    @property
    def observation_size(self) -> int:
        """The length of one agent's observation from `observe`."""
        clock_size = self.observe_time * (1 + len(CLOCK_SCALES))
        other_monitors_size = self.observe_monitors * (len(self.agents) - 1) * self.monitor_table.max_states
        return math.prod(self.env_observation_shape) + other_monitors_size + clock_size + self.temporally_extended

    @functools.cached_property
    def monitor_table(self) -> MonitorTable:
        """All monitors as flat arrays."""
        return MonitorTable(self.monitors)

    @functools.cached_property
    def action_bounds(self) -> np.ndarray | None:
        """The bounds of continuous actions, shape [2, agents, dimensions], lower first; None if they are discrete."""
        return get_action_bounds(self.env)

    @property
    def is_continuous(self) -> bool:
        """Whether each agent's action is a vector of `num_actions` real numbers."""
        return self.action_bounds is not None

    @property
    def is_on_host(self) -> bool:
        """Whether the environment runs outside the compiled program, so that its state cannot be copied."""
        return isinstance(self.env, HostEnv)

    def require_discrete_actions(self, purpose: str) -> None:
        """Raise an error that names `purpose` if the actions are continuous."""
        if self.is_continuous:
            raise UnsupportedAlgorithmError(
                f"{purpose} requires discrete actions, and this game's are continuous; ippo, mappo, sampled "
                "satisfaction and the deviation search support them"
            )

    def get_agent_index(self, agent: str | int) -> int:
        """Return the index of an agent given by name or by index, or raise `UsageError` if it is unknown."""
        if isinstance(agent, int) and 0 <= agent < len(self.agents):
            return agent
        if agent not in self.agents:
            raise UsageError(f"unknown agent {agent!r}; {format_suggestion(str(agent), self.agents)}")
        return self.agents.index(agent)

    def get_member_indices(self, name: str | int) -> tuple[int, ...]:
        """Return the indices of the members of the team `name`, or else the index of the agent `name` alone."""
        if not isinstance(name, str) or not self.teams or name in self.agents:
            return (self.get_agent_index(name),)
        if name not in self.teams:
            raise UsageError(f"unknown agent or team {name!r}; {format_suggestion(name, (*self.agents, *self.teams))}")
        return tuple(map(self.agents.index, self.teams[name]))

    def monitor_numbering_fingerprints(self) -> dict[str, Any]:
        """Return each agent's `Monitor.numbering_fingerprint`, by agent name."""
        return {agent: m.numbering_fingerprint() for agent, m in zip(self.agents, self.monitors, strict=True)}

    def supports_counterfactual_replay(self) -> bool:
        """Return whether relabelling is valid: it needs the objective reward and observed monitor states."""
        return self.reward == "objective" and self.temporally_extended

    @use_default_numerics()
    def reset(self, key: Array) -> GameState:
        """Sample an initial state.

        Args:
            key: A PRNG key.

        Returns:
            The state at time 0, with every monitor in its initial state.
        """
        return self.init_from_env_state(self.env.reset(key))

    def reset_if(self, condition: Array, key: Array, replaced: GameState) -> GameState:
        """Run `reset` for an episode that follows the state `replaced`. The result is valid only if `condition`."""
        if isinstance(self.env, HostEnv):
            return self.init_from_env_state(self.env.reset_if(condition, key, replaced.env))
        return self.reset(key)

    def init_from_env_state(self, env_state: EnvState) -> GameState:
        """Build the game state at time 0. The monitors read no letter for the initial `env_state`."""
        return GameState(env_state, jnp.zeros(len(self.agents), jnp.int32), jnp.zeros((), jnp.int32))

    @use_default_numerics()
    def step(self, key: Array, state: GameState, actions: Array) -> tuple[GameState, StepResult]:
        """Step the environment, and then every monitor on the resulting atoms. There is no automatic reset.

        Args:
            key: A PRNG key.
            state: The current state.
            actions: Integers, [agents], or floats, [agents, dimensions], which are clipped to their bounds.

        Returns:
            The next state and the step's result.
        """
        if self.is_on_host:
            return self.step_with_noise(key, state, jnp.asarray(actions))
        actions = self._clip_actions(jnp.asarray(actions))
        return self.apply_env_step(state, actions, *self.env.step(key, state.env, actions))

    def sample_step_noise(self, key: Array, shape: tuple[int, ...]) -> Array:
        """Sample the randomness of a batch of steps, with leading axes `shape`. One call is cheaper than many."""
        if is_explicit(self.env):
            return jax.random.uniform(key, (*shape, len(self.agents) + 1))
        return jax.random.split(key, shape)

    def step_with_noise(
        self, noise: Array, state: GameState, actions: Array, is_used: ArrayLike = True
    ) -> tuple[GameState, StepResult]:
        """Run `step` on one element of the batch from `sample_step_noise`. The result is valid only if `is_used`."""
        actions = self._clip_actions(actions)
        if isinstance(self.env, HostEnv):
            # `_check_time_limit` knows only the time limits that random play reaches.
            allow_truncation = not any("timeout" in monitor.atoms for monitor in self.monitors)
            return self.apply_env_step(state, actions, *self.env.step_if(is_used, state.env, actions, allow_truncation))
        env_step = self.env.step_from_uniforms if is_explicit(self.env) else self.env.step
        return self.apply_env_step(state, actions, *env_step(noise, state.env, actions))

    def _clip_actions(self, actions: Array) -> Array:
        if (bounds := self.action_bounds) is None:
            return actions
        if jnp.shape(actions) != bounds.shape[1:]:
            raise UsageError(
                f"actions has shape {jnp.shape(actions)}; expected [agents, dimensions], {bounds.shape[1:]}"
            )
        return jnp.clip(actions, *bounds)

    def apply_env_step(
        self, state: GameState, actions: Array, env_state: EnvState, events: Events
    ) -> tuple[GameState, StepResult]:
        """Complete a step: advance the clock and the monitors, and compute the rewards.

        Args:
            state: The game state before the step.
            actions: Integer actions, shape [agents].
            env_state: The environment's state after the step.
            events: The environment's events for the step.
        """
        clock = state.clock + 1
        terminated, truncated = jnp.asarray(events.terminated, bool), clock >= self.horizon
        done = terminated | truncated
        extra_atoms = {name: _validate_atom(name, predicate(env_state)) for name, predicate in self.extra_atoms.items()}
        atoms = {**events.atoms, **extra_atoms, "timeout": truncated, "terminal": done}
        table = self.monitor_table
        letters = table.encode_letters(atoms)
        monitors = table.step(table.agent_indices, state.monitors, letters)
        satisfied = compute_objective_reward(done, self.is_accepting(monitors))
        native = jnp.broadcast_to(jnp.asarray(events.rewards, jnp.float32), len(self.agents))
        if callable(self.reward):
            rewards = jnp.asarray(
                self.reward(Transition(state.env, actions, env_state, atoms, native, done, state.monitors, monitors))
            )
        else:
            rewards = satisfied if self.reward == "objective" else native
        if rewards.shape != native.shape:
            raise UsageError(
                f"the handcrafted reward has shape {rewards.shape}; expected one number per agent, shape {native.shape}"
            )
        rewards, info = rewards.astype(jnp.float32), {"ltlf_true_props": atoms}
        result = StepResult(rewards, native, satisfied, letters, terminated, truncated, info)
        return GameState(env_state, monitors, clock), result

    def is_accepting(self, monitors: Array) -> Array:
        """Return which of the monitor state ids `monitors`, shape [..., agents], are accepting."""
        return self.monitor_table.is_accepting(self.monitor_table.agent_indices, monitors)

    def is_decided(self, monitors: Array) -> Array:
        """Return which of the monitor state ids `monitors`, shape [..., agents], have a verdict that cannot change."""
        return self.monitor_table.is_decided(self.monitor_table.agent_indices, monitors)

    @use_default_numerics()
    def observe(self, state: GameState) -> Array:
        """Compute every agent's observation.

        Args:
            state: The current state.

        Returns:
            Float32 observations of shape [agents, observation_size].
        """
        return canonicalize_zeros(self.features(state).array())

    def features(self, state: GameState) -> Features:
        """Return the result of `observe` in sparse form, with a leading axis of agents."""
        return self.get_network_inputs(state).to_features()

    def observe_globally(self, state: GameState) -> Array:
        """Return a centralised critic's input: the global state or else the joint observation, and every monitor."""
        observe = getattr(self.env, "observe_global", self.env.observe)
        monitors = jax.nn.one_hot(state.monitors, self.monitor_table.max_states)
        return jnp.concatenate([jnp.ravel(observe(state.env)).astype(jnp.float32), monitors.ravel()])

    def get_network_inputs(self, state: GameState, with_clock: bool = False) -> Observation:
        """Return every agent's observation as named fields, with a leading axis of agents.

        Args:
            state: The current state.
            with_clock: Include the time features even if the game has `observe_time=False`.
        """
        num_agents = len(self.agents)
        if self._uses_env_features:
            features = self.env.features(state.env)  # type: ignore[attr-defined]
        else:
            features = Features.from_array(jnp.reshape(self.env.observe(state.env), (num_agents, -1)))
        if self.observe_monitors and num_agents > 1:
            other_monitors = state.monitors[np.nonzero(~np.eye(num_agents, dtype=bool))[1]]
            features = features.append(
                jax.nn.one_hot(other_monitors, self.monitor_table.max_states).reshape(num_agents, -1)
            )
        if self.observe_time or with_clock:
            features = features.append(jnp.tile(jnp.asarray(self._clock_features)[state.clock], (num_agents, 1)))
        return Observation(
            features, state.monitors if self.temporally_extended else None, self.monitor_table.max_states
        )

    @functools.cached_property
    def _uses_env_features(self) -> bool:
        return has_matching_features(self.env)

    @functools.cached_property
    def _clock_features(self) -> np.ndarray:
        steps_remaining = np.arange(self.horizon, -1, -1)[:, None]
        return np.hstack([steps_remaining / self.horizon, np.exp(-steps_remaining / np.array(CLOCK_SCALES))]).astype(
            np.float32
        )

    def action_masks(self, state: GameState) -> Array:
        """Compute the legal action mask.

        Args:
            state: The current state.

        Returns:
            Booleans of shape [agents, num_actions], true for legal actions.
        """
        return get_action_masks(self.env, state.env)


def _validate_atom(name: str, value: Array) -> Array:
    if jnp.shape(value):
        raise UsageError(f"the function of atom {name!r} gives shape {jnp.shape(value)}; expected one boolean")
    return jnp.asarray(value, bool)
