"""Nash value iteration (Kearns, Mansour and Singh, 2000) on a model that is counted from environment steps."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax

from jaxltl.errors import TableOverflowError, UnsupportedAlgorithmError, UsageError
from jaxltl.game.env import require_copyable_state
from jaxltl.game.information import HiddenInformationError
from jaxltl.game.policy import Policy
from jaxltl.game.rollout import Window
from jaxltl.game.statistics import estimate_game_statistics
from jaxltl.learners.base import MAX_BATCH_STEPS, Learner, LearnerState
from jaxltl.learners.nash_vi.allocation import compute_entry_weights, sample_entries
from jaxltl.learners.nash_vi.backward_induction import ProductSolver, Solution
from jaxltl.learners.nash_vi.counts import Capacities, OutcomeCounts
from jaxltl.learners.nash_vi.outcomes import get_joint_action_shape, sample_outcomes
from jaxltl.learners.nash_vi.policy import (
    NashVIPolicy,
    find_disabled_observations,
    get_table_shape,
    make_observation_policies,
)
from jaxltl.learners.nash_vi.settings import NashVISettings
from jaxltl.learners.nash_vi.sizing import estimate_capacities
from jaxltl.normal_form.stage_games import get_max_joint_actions
from jaxltl.utils.tree import tree_index

MAX_BYTES = 2**31
MAX_AUTOMATIC_ENTRIES = 2**19
"""Without `state_capacity`, the limit on states x joint actions, at which the default `steps` still cover each."""
MAX_AUTOMATIC_STAGE_GAMES = 2**23
"""Likewise the limit on states x joint monitor states x horizon."""
MAX_AUTOMATIC_PAYOFFS = 2**31
"""Likewise the limit on stage games x joint actions x agents, which bounds the time of a backward pass."""

_MAX_ENTRIES = MAX_BYTES // 128
"""Bounds the search for capacities: more entries, of 16 slots each, would exceed `MAX_BYTES`."""
_PLAY_DECAY = 0.25
"""The factor on the play counts of earlier solutions after each backward pass."""
_NEURAL_REMEDY = "use a neural learner such as ippo"
_CAPACITY_NAMES = ("state_capacity", "outcome_capacity", "successor_capacity")


class NashVIModel(struct.PyTreeNode):
    """The tables that Nash value iteration learns.

    Attributes:
        counts: The transition counts.
        solution: The result of the latest backward pass.
        plays: The decayed number of times that solutions played each entry with a goal undecided, shape [entries].
        solve_count: The number of backward passes so far.
    """

    counts: OutcomeCounts
    solution: Solution
    plays: Array
    solve_count: Array


class NashVI(Learner[NashVISettings, NashVIModel]):
    """Counts the environment's transitions, forms their product with the monitors exactly, and solves it backwards.

    It uses only `reset` and `step`. Most samples are single steps from visited states, and the training episodes
    determine which entries get more of them.
    """

    settings_type = NashVISettings

    def check(self) -> None:
        """Reject settings that do not apply, games that hide the state, and games that are too large."""
        self.game.require_discrete_actions("nashvi")
        require_copyable_state(self.game.env, "nashvi", "train ippo or iql")
        self._check_settings()
        super().check()
        self._check_game_options()
        if not self.game.full_information:
            hidden_parts = estimate_game_statistics(self.game).state_hidden_from_agents
            for index in self.learning:
                if hidden := hidden_parts[index]:
                    agent = self.game.agents[index]
                    raise HiddenInformationError(
                        self.game, "the policies of nashvi read the whole state", agent, hidden
                    )
        if (num_bytes := self._estimate_bytes()) > MAX_BYTES:
            raise UnsupportedAlgorithmError(
                f"the tables of nashvi require about {num_bytes / 2**30:,.1f} GiB and the limit is "
                f"{MAX_BYTES / 2**30:g} GiB; reduce {', '.join(_CAPACITY_NAMES)}, or {_NEURAL_REMEDY}"
            )

    def _check_settings(self) -> None:
        if self.network is not None:
            raise UnsupportedAlgorithmError(
                f"nashvi is tabular and takes no network; got a {type(self.network).__name__}; omit network"
            )
        for name in ("counterfactual_replay", "restart_probability", "late_restarts", "early_reward", "reward_shaping"):
            if getattr(self.settings, name):
                raise UnsupportedAlgorithmError(
                    f"{name} does not apply: nashvi computes the objective's values at every visited state, monitor "
                    f"state and time step; omit {name}"
                )
        if self.steering is not None:
            raise UnsupportedAlgorithmError("nashvi solves for the agents' own goals and takes no steering; omit it")
        if (num_steps := self.settings.steps_per_update) > MAX_BATCH_STEPS:
            raise UsageError(
                f"num_envs x num_steps + restart_entries x samples_per_entry is {num_steps:,}; the limit is "
                f"{MAX_BATCH_STEPS:,}"
            )
        if self.frozen is not None and not self.frozen.is_memoryless(self.game):
            raise UnsupportedAlgorithmError(f"nashvi cannot respond to a policy with memory; {_NEURAL_REMEDY}")

    def _check_game_options(self) -> None:
        game = self.game
        if game.reward != "objective":
            raise UnsupportedAlgorithmError(f"nashvi requires reward='objective'; got reward={game.reward!r}")
        for name, subject in (("observe_time", "clock"), ("temporally_extended", "monitor states")):
            if not getattr(game, name):
                raise UnsupportedAlgorithmError(
                    f"the policies of nashvi read the {subject}, but {name}=False; set {name}=true, or {_NEURAL_REMEDY}"
                )
        for name in find_disabled_observations(game) if self.settings.index_by_observation else ():
            raise UnsupportedAlgorithmError(f"index_by_observation=True requires {name}=True; got {name}=False")
        if self._num_joint_actions > (limit := get_max_joint_actions(len(game.agents))):
            raise UnsupportedAlgorithmError(
                f"the game is too large for nashvi: it has {self._num_joint_actions:,} joint actions and the limit is "
                f"{limit:,}; {_NEURAL_REMEDY}"
            )

    @property
    def _num_joint_actions(self) -> int:
        return math.prod(get_joint_action_shape(self.game))

    @property
    def _max_states(self) -> int:
        """The number of environment states beyond which the game is refused."""
        if self.settings.state_capacity:
            return min(self.settings.state_capacity, _MAX_ENTRIES // self._num_joint_actions)
        games_per_state = math.prod(get_table_shape(self.game, 1)[:3])
        return min(
            MAX_AUTOMATIC_ENTRIES // self._num_joint_actions,
            MAX_AUTOMATIC_STAGE_GAMES // games_per_state,
            MAX_AUTOMATIC_PAYOFFS // (games_per_state * self._num_joint_actions * len(self.game.agents)),
        )

    @property
    def capacities(self) -> Capacities:
        """The capacities in the settings, with an estimate for each that is None."""
        configured = [getattr(self.settings, name) for name in _CAPACITY_NAMES]
        if all(configured):
            return Capacities(*configured)
        max_states = self._max_states
        # The random walk's estimate is cheaper than the search, and may be too high by a small factor.
        may_fit = estimate_game_statistics(self.game).num_env_observations <= 2 * max_states
        if not may_fit or (estimated := estimate_capacities(self.game, max_states)) is None:
            raise UnsupportedAlgorithmError(
                f"the game is too large for nashvi: sampling found more states or outcomes than a table of "
                f"{max_states:,} environment states holds; set a larger state_capacity, or {_NEURAL_REMEDY}"
            )
        return Capacities(*(value or estimate for value, estimate in zip(configured, estimated, strict=True)))

    def _estimate_bytes(self) -> int:
        """Estimate the size of the counts, the strategies, the outcome values, and the states of one update."""
        capacities, num_agents = self.capacities, len(self.game.agents)
        table_shape = get_table_shape(self.game, capacities.states)
        state_size = sum(leaf.size for leaf in jax.tree.leaves(self.game.state_shapes))
        count_words = capacities.states * self._num_joint_actions * 2 * (capacities.successors + 1)
        value_words = capacities.outcomes * table_shape[2] * num_agents
        state_words = state_size * (capacities.states + self.settings.restarts_per_update)
        return 4 * (count_words + value_words + state_words) + 2 * num_agents * math.prod(table_shape)

    def resolve_settings(self) -> NashVI:
        """Return a copy whose settings have the actual capacities and `index_by_observation`."""
        capacities = dict(zip(_CAPACITY_NAMES, self.capacities, strict=True))
        return self.replace(
            settings=self.settings.replace(**capacities, index_by_observation=self._indexes_by_observation)
        )

    @property
    def _indexes_by_observation(self) -> bool:
        if self.settings.index_by_observation is not None:
            return self.settings.index_by_observation
        return not find_disabled_observations(self.game) and estimate_game_statistics(self.game).is_state_observed

    def check_state(self, state: LearnerState[NashVIModel]) -> None:
        """Raise `TableOverflowError` if a table overflowed during training."""
        counts = state.model.counts
        flags = (counts.rows.overflowed, counts.outcomes.overflowed, counts.slots_overflowed)
        subjects = ("environment states", "distinct outcomes", "outcomes of one state and joint action")
        for name, capacity, flag, subject in zip(_CAPACITY_NAMES, self.capacities, flags, subjects, strict=True):
            if np.any(flag):
                raise TableOverflowError(
                    f"nashvi found more {subject} than {name}={capacity}; increase {name}, or {_NEURAL_REMEDY}"
                )

    def init_model(self, key: Array) -> NashVIModel:
        """Allocate empty tables. `key` only generates placeholder states."""
        counts = OutcomeCounts.create_empty(self.game, key, self.capacities)
        solution = Solution.create_empty(self.game, counts.rows.capacity, len(self.learning))
        return NashVIModel(counts, solution, jnp.zeros(len(counts.visits)), jnp.zeros((), jnp.int32))

    def policies(self, model: NashVIModel) -> tuple[Policy, ...]:
        """Return the policies of the latest backward pass."""
        counts = model.counts
        if not self._indexes_by_observation:
            return tuple(NashVIPolicy(weights, counts.rows) for weights in model.solution.weights)
        weights_by_agent = dict(zip(self.learning, model.solution.weights, strict=True))
        return make_observation_policies(self.game, weights_by_agent, counts.states, counts.rows.count)

    def exploring_policies(self, model: NashVIModel, progress: Array) -> tuple[Policy, ...]:
        """Return the solution with occasional random actions.

        In the learned model the solution is a best response in every subgame, so the steps after a random action are
        those that a deviating agent would take.
        """
        epsilon = self.settings.deviation_probability
        return tuple(NashVIPolicy(weights, model.counts.rows, epsilon) for weights in model.solution.weights)

    def learn(self, model: NashVIModel, window: Window, key: Array, progress: Array) -> tuple[NashVIModel, Array]:
        """Record what was played, sample a batch of entries, and solve the model if a backward pass is due.

        Args:
            model: The current tables.
            window: Trajectories with the leading axes [time, environments].
            key: A PRNG key.
            progress: The fraction of the updates that are complete.

        Returns:
            The new tables, and as the loss of every agent the largest stage-game regret of the latest pass.
        """
        settings = self.settings
        model = self._sample_transitions(self._record_plays(model, window), key)
        updates_remaining = settings.num_updates - 1 - jnp.round(progress * settings.num_updates).astype(jnp.int32)
        is_due = updates_remaining % -(-settings.num_updates // settings.num_solves) == 0
        stage_tolerance = settings.regret_tolerance / self.game.horizon
        solver = ProductSolver(self.game, model.counts, settings.discount, stage_tolerance, self.learning, self.frozen)
        model = model.replace(
            solution=solver.update_solution(model.solution, is_due),
            plays=model.plays * jnp.where(is_due, _PLAY_DECAY, 1),
            solve_count=model.solve_count + is_due,
        )
        return model, jnp.full(len(self.learning), model.solution.regret)

    def _record_plays(self, model: NashVIModel, window: Window) -> NashVIModel:
        states, actions = jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), (window.views.state, window.actions))
        counts, rows = model.counts.insert_states(states.env, states.clock, jnp.ones(len(actions), bool))
        joint_actions = jnp.ravel_multi_index(tuple(actions.T), get_joint_action_shape(self.game), mode="clip")
        is_relevant = (model.solve_count > 0) & ~self.game.is_decided(states.monitors)[:, self.learning].all(axis=1)
        plays = model.plays.at[rows * self._num_joint_actions + joint_actions].add(is_relevant, mode="drop")
        return model.replace(counts=counts, plays=plays)

    def _sample_transitions(self, model: NashVIModel, key: Array) -> NashVIModel:
        settings, counts = self.settings, model.counts
        entry_key, step_key = jax.random.split(key)
        weights = compute_entry_weights(model.plays, get_joint_action_shape(self.game))
        shape = (settings.restart_entries, settings.samples_per_entry)
        entry_mask = counts.compute_entry_mask(self.game)
        entries = sample_entries(entry_key, counts.visits, weights, entry_mask, settings.focus, shape)
        rows, joint_actions = jnp.divmod(entries, self._num_joint_actions)
        samples = sample_outcomes(self.game, step_key, tree_index(counts.states, rows), joint_actions, shape[1])
        return model.replace(counts=counts.add_samples(entries, samples))
