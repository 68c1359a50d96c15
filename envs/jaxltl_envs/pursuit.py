"""Pursuit: a guard and one or two intruders move simultaneously on a slippery grid."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

import jaxltl
from jaxltl_envs import published
from jaxltl_envs.overrides import make_step_overrides
from jaxltl_envs.rendering import draw_board

MAP = """
#########
#.1...2.#
#.......#
#.......#
##^###^##
#ggg0ggg#
#ggggggg#
#ggggggg#
#########
"""
"""`#` is a wall, `g` the goal region and `^` a gap. Digits are start cells; `0` is also a goal cell."""

MOVES = ((0, -1), (0, 1), (-1, 0), (1, 0), (0, 0))
"""Left, right, up, down and stay, as changes in (row, column)."""


class PursuitState(struct.PyTreeNode):
    """The state of `Pursuit`.

    Attributes:
        cells: `width * row + column` for each agent, shape [agents].
        collision_ever: Whether two agents have shared a cell in this episode. Scalar.
        pending: Whether the next step terminates the episode. Scalar.
    """

    cells: Array
    collision_ever: Array
    pending: Array


@dataclasses.dataclass(frozen=True)
class Pursuit(jaxltl.ExplicitEnv):
    """The episode ends one step after an intruder first enters the goal region or two agents first share a cell.

    Attributes:
        num_agents: Agent 0 is the guard, and the others are intruders.
        observation: `"grid"` is the published encoding, with channels for walls, the goal region and each agent.
            `"compact"` is each agent's cell, one-hot over the cells that are not walls.
        slip: Probability of moving to a random neighbouring cell, whatever the action.
        horizon: Maximum episode length in steps.
        layout: The map, as whitespace-separated rows in the notation of `MAP`.
    """

    num_agents: int = 2
    observation: Literal["compact", "grid"] = "compact"
    slip: float = 0.1
    horizon: int = 100
    layout: str = MAP

    num_actions = len(MOVES)
    atoms = (
        "goal_reached",
        "collision",
        "collision_ever",
        "guard_intruder_collision",
        "intruder_intruder_collision",
        "intruder_in_gap",
    )

    def __post_init__(self) -> None:
        if not 0 <= self.slip <= 1:
            raise jaxltl.UsageError(f"slip is {self.slip}; expected a probability from 0 to 1")
        if self.num_agents < 2 or any(
            self.layout.count(str(agent_index)) != 1 for agent_index in range(self.num_agents)
        ):
            raise jaxltl.UsageError(
                f"num_agents is {self.num_agents}; expected at least 2, each with one start cell in layout"
            )
        rows = self.layout.split()
        border = rows[0] + rows[-1] + "".join(row[0] + row[-1] for row in rows)
        if len(set(map(len, rows))) > 1 or set(border) != {"#"}:
            raise jaxltl.UsageError(f"layout has the rows {rows}; it must be a rectangle with walls all around ('#')")

    @property
    def agents(self) -> tuple[str, ...]:
        return tuple(f"player_{agent_index}" for agent_index in range(self.num_agents))

    @functools.cached_property
    def _grid(self) -> np.ndarray:
        return np.array([list(row) for row in self.layout.split()])

    def _get_cell_mask(self, symbols: str) -> np.ndarray:
        return np.isin(self._grid.ravel(), list(symbols))

    @functools.cached_property
    def _targets(self) -> np.ndarray:
        """The next cell for each cell and move, shape [cells, moves]."""
        cells = np.arange(self._grid.size)[:, None]
        targets = (cells + np.array(MOVES) @ (self._grid.shape[1], 1)) % self._grid.size
        return np.where(self._get_cell_mask("#")[targets], cells, targets).astype(np.int32)

    @functools.cached_property
    def _move_probabilities(self) -> np.ndarray:
        """P(move | cell, action), shape [cells, actions, moves]. A slip always changes the cell."""
        changes_cell = self._targets != np.arange(self._grid.size)[:, None]
        slip_probabilities = self.slip * changes_cell / np.maximum(changes_cell.sum(axis=1, keepdims=True), 1)
        intended_probabilities = (1 - slip_probabilities.sum(axis=1))[:, None, None] * np.eye(len(MOVES))
        return (intended_probabilities + slip_probabilities[:, None, :]).astype(np.float32)

    def starts(self) -> tuple[PursuitState, Array]:
        """Return the single initial state, with a leading axis of size 1, and its probability."""
        cells = [[self._get_cell_mask(str(agent_index)).argmax() for agent_index in range(self.num_agents)]]
        return PursuitState(jnp.array(cells, jnp.int32), jnp.zeros(1, bool), jnp.zeros(1, bool)), jnp.ones(1)

    def outcome_probabilities(self, state: PursuitState) -> Array:
        """Return P(move | action) for each agent, shape [agents, actions, moves]."""
        return jnp.asarray(self._move_probabilities)[state.cells]

    def apply(self, state: PursuitState, outcomes: Array) -> tuple[PursuitState, jaxltl.Events]:
        """Apply the sampled moves `outcomes`, shape [agents], and label the resulting positions."""
        cells = jnp.asarray(self._targets)[state.cells, outcomes]
        guard, intruders = cells[0], cells[1:]
        caught = intruders == guard
        shares_cell = (intruders[:, None] == intruders).sum(axis=1) > 1
        goal_reached = jnp.asarray(self._get_cell_mask("g0"))[intruders].any()
        collision = (caught | shares_cell).any()
        atoms = {
            "goal_reached": goal_reached,
            "collision": collision,
            "collision_ever": state.collision_ever | collision,
            "guard_intruder_collision": caught.any(),
            "intruder_intruder_collision": (shares_cell & ~caught).any(),
            "intruder_in_gap": jnp.asarray(self._get_cell_mask("^"))[intruders].any(),
        }
        next_state = PursuitState(cells, atoms["collision_ever"], goal_reached | collision)
        return next_state, jaxltl.Events(atoms, terminated=state.pending)

    def features(self, state: PursuitState) -> jaxltl.Features:
        """Return the observations as sparse features. All agents have the same observation."""
        agent_indices, walls = np.arange(self.num_agents), self._get_cell_mask("#")
        if self.observation == "grid":
            hot = state.cells * (2 + self.num_agents) + 2 + agent_indices
            background = np.column_stack(
                [walls, self._get_cell_mask("g0"), np.zeros((len(walls), self.num_agents))]
            ).ravel()
        else:
            hot = jnp.asarray(np.cumsum(~walls) - 1)[state.cells] + agent_indices * np.sum(~walls)
            background = np.zeros(self.num_agents * np.sum(~walls))
        return jaxltl.Features.from_indices(jnp.tile(hot, (self.num_agents, 1)), tuple(background.tolist()))

    def observe(self, state: PursuitState) -> Array:
        """Return the dense observations, shape [agents, features]."""
        return self.features(state).array()

    def render(self, state: PursuitState) -> np.ndarray:
        """Draw the grid as a `uint8` image, shape [height, width, 3]."""
        terrain = np.select([self._get_cell_mask("#"), self._get_cell_mask("g0")], ["wall", "goal"], "floor").reshape(
            self._grid.shape
        )
        return draw_board(terrain, [divmod(int(cell), self._grid.shape[1]) for cell in state.cells])


def compute_classic_reward(transition: jaxltl.Transition) -> Array:
    """Return the published handcrafted reward of the `classic` tasks, shape [agents]."""
    goal, collision = transition.atoms["goal_reached"], transition.atoms["collision"]
    return _assign_by_role(transition, guard=jnp.where(goal, -1.0, transition.done), intruder=1.0 * goal - collision)


def compute_capture_reward(transition: jaxltl.Transition) -> Array:
    """Return the published handcrafted reward of the `capture` tasks, shape [agents]."""
    guard = jnp.where(transition.atoms["guard_intruder_collision"], 1.0, -0.5 * transition.done)
    return _assign_by_role(
        transition, guard=guard, intruder=jnp.where(transition.atoms["collision_ever"], -1.0, transition.done)
    )


def _assign_by_role(transition: jaxltl.Transition, guard: Array, intruder: Array) -> Array:
    return jnp.where(jnp.arange(len(transition.actions)) == 0, guard, intruder)


class _TaskFamily(NamedTuple):
    guard_formula: str
    intruder_formula: str
    handcrafted_reward: Callable[[jaxltl.Transition], Array]


_FAMILIES = {
    "classic": _TaskFamily("G !goal_reached", "(F goal_reached) & (G !collision_ever)", compute_classic_reward),
    "capture": _TaskFamily(
        "F guard_intruder_collision", "(G !guard_intruder_collision) & (G !collision_ever)", compute_capture_reward
    ),
}


def _make_two_agent_preset(ippo_steps: int, learning_rate: float, entropy_decay: float) -> jaxltl.Preset:
    ppo = jaxltl.PPOSettings(
        steps=ippo_steps,
        hidden=(32, 32),
        activation="tanh",
        early_reward=True,
        discount=0.999,
        learning_rate=learning_rate,
        entropy_decay=entropy_decay,
    )
    return jaxltl.Preset(
        "nashq",
        learners=(jaxltl.NashQSettings(steps=5_000_000, sweeps=6, epsilon_end=0.35, capacity=2048), ppo),
        overrides={
            **make_step_overrides({"pr2_ippo": 8_000_000, "*ippo_cer*": 3_000_000, "hc_*ippo": 5_000_000}),
            "nashq_cer": {"steps": 4_000_000, "capacity": None},
            "ippo_cer_is": {"steps": 22_000_000, "counterfactual_variants": 1, "max_importance_ratio": 1.0},
        },
    )


_TWO_AGENT_PRESETS = {
    "classic": _make_two_agent_preset(34_000_000, learning_rate=8e-3, entropy_decay=0.004),
    "capture": _make_two_agent_preset(26_000_000, learning_rate=5e-3, entropy_decay=0.006),
}
_THREE_AGENT_PRESET = jaxltl.Preset(
    seeds=2,
    learners=(
        jaxltl.PPOSettings(
            steps=20_000_000,
            hidden=(32, 32),
            early_reward=True,
            restart_probability=0.9,
            late_restarts=0.0,
            averaging=0.0,
        ),
    ),
    overrides=make_step_overrides({"pr2_ippo": 5_000_000, "*ippo_cer*": 3_000_000, "hc_*ippo": 3_000_000}),
)


def _make_task(family: str, num_agents: int, guard_threshold: float, intruder_threshold: float) -> jaxltl.Task:
    env = Pursuit(num_agents)
    guard, *intruders = env.agents
    guard_formula, intruder_formula, reward = _FAMILIES[family]
    steps, search_rounds, search_episodes = (1_000_000, 6, 64) if num_agents == 2 else (1_500_000, 8, 96)
    return jaxltl.Task(
        name=f"pursuit/{family}_{num_agents}",
        env=env,
        goals={guard: jaxltl.Goal(guard_formula, guard_threshold)}
        | dict.fromkeys(intruders, jaxltl.Goal(intruder_formula, intruder_threshold)),
        handcrafted=reward,
        exclusive=[(guard, intruder) for intruder in intruders],
        presets={
            "default": _TWO_AGENT_PRESETS[family] if num_agents == 2 else _THREE_AGENT_PRESET,
            "reference": published.make_reference_preset(
                env=dataclasses.replace(env, observation="grid"),
                learners=(
                    published.PPO.replace(steps=steps, num_envs=4, num_steps=64),
                    published.IQL.replace(steps=steps, num_envs=4, num_steps=64, batch_size=16, sequence_length=64),
                ),
                search_rounds=search_rounds,
                steps_per_round=1024,
                search_episodes=search_episodes,
            ),
        },
    )


TASKS = (
    _make_task("classic", 2, 0.1, 0.75),
    _make_task("classic", 3, 0.5, 0.1),
    _make_task("capture", 2, 0.3, 0.5),
    _make_task("capture", 3, 0.05, 0.8),
)
