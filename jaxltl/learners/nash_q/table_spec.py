"""Nash-Q's settings, and the table sizes that they imply for a game."""

import dataclasses
import math
from typing import Literal

from jaxltl.errors import UnsupportedAlgorithmError, UsageError
from jaxltl.game.game import BoolRewardWrapper
from jaxltl.game.information import HiddenInformationError
from jaxltl.game.statistics import estimate_game_statistics
from jaxltl.learners.nash_q.relabelling import count_joint_variants
from jaxltl.learners.schedules import EpsilonSettings
from jaxltl.normal_form.stage_games import Selection, get_max_joint_actions
from jaxltl.utils.settings import rate, static

MAX_BYTES = 2**31
MAX_AUTOMATIC_ROWS = 2**15

_NEURAL_REMEDY = "use a neural learner such as ippo"


class NashQSettings(EpsilonSettings):
    """Hyperparameters of tabular Nash-Q. The defaults suit a game with a few thousand joint observations.

    Attributes:
        steps: The total number of environment steps.
        restart_probability: The probability that a training episode starts from a previously visited state.
        epsilon_end: The final probability of a uniformly random action.
        capacity: The number of table rows, one per distinct joint observation, ignoring the clock. None allocates a
            row for each observation estimated from random play, with every combination of monitor states.
        selection: The equilibrium selection rule for stage games.
        min_alpha: The minimum learning rate. It applies only if the clock is not relabelled.
        counterfactual_max_joint_variants: The maximum number of joint monitor states that a step is replayed from.
            None, 0 or less is no limit. It replaces `counterfactual_variants`.
        relabel_clock: Reuse each transition at every time step. None does so whenever that is valid.
        sweeps: The number of backward induction passes in a run, if the clock is relabelled.
        successors: The capacity of the transition counts, as the mean number of distinct next rows for each row and
            joint action.
        unsolved_strategy: What an agent plays where every payoff is still 0: `"uniform"`, or its `"first"` legal
            action, which is a pure equilibrium there.
    """

    steps: int = static(4_000_000, low=1, high=2_000_000_000)
    restart_probability: float = static(0.8, low=0, high=0.99)
    epsilon_end: float = rate(0.3, high=1)
    capacity: int | None = static(None, low=1)
    selection: Selection = static("payoff_dominant")
    min_alpha: float = rate(0.1, high=1)
    counterfactual_max_joint_variants: int | None = static(1024)
    relabel_clock: bool | None = static(None)
    sweeps: int = static(8, low=1)
    successors: int = static(8, low=1)
    unsolved_strategy: Literal["uniform", "first"] = static("uniform")

    def schedules(self) -> list[str]:
        """Return the names of the settings that make an update depend on `steps`."""
        return super().schedules() + ["sweeps"] * (self.relabel_clock is not False)


@dataclasses.dataclass(frozen=True)
class TableSpec:
    """The static sizes and modes of one Nash-Q learner's tables.

    Attributes:
        game: The game to learn.
        settings: The learner's settings.
        responder_index: The only agent that learns, for a best response, or None if all agents learn.
        can_relabel: False against a frozen policy with memory, whose action in a relabelled state is unknown.
    """

    game: BoolRewardWrapper
    settings: NashQSettings
    responder_index: int | None
    can_relabel: bool

    @property
    def monitor_sizes(self) -> list[int]:
        """The number of states that each monitor is replayed from. A responder relabels only its own monitor."""
        monitors = enumerate(self.game.monitors)
        return [monitor.num_states if self.responder_index in (None, agent) else 1 for agent, monitor in monitors]

    @property
    def num_variants(self) -> int:
        """The number of joint monitor states that each step is replayed from, including the factual one."""
        if not (self.settings.counterfactual_replay and self.can_relabel):
            return 1
        return count_joint_variants(self.monitor_sizes, self.settings.counterfactual_max_joint_variants)

    @property
    def relabels_clock(self) -> bool:
        """Whether each transition is reused at every time step."""
        return (
            self.settings.relabel_clock is not False
            and self.can_relabel
            and not self._explain_invalid_clock_relabelling()
        )

    @property
    def acting_agents(self) -> tuple[int, ...]:
        """The agents whose actions index Q. A responder without relabelling treats the others as the environment."""
        if self.responder_index is None or self.num_variants > 1 or self.relabels_clock:
            return tuple(range(len(self.game.agents)))
        return (self.responder_index,)

    @property
    def joint_action_shape(self) -> tuple[int, ...]:
        """The size of the action axis of each of `acting_agents`."""
        return (self.game.num_actions,) * len(self.acting_agents)

    @property
    def num_joint_actions(self) -> int:
        """The product of `joint_action_shape`."""
        return self.game.num_actions ** len(self.acting_agents)

    @property
    def num_rows(self) -> int:
        """`settings.capacity`, or if that is None an estimate from random play with a margin of 25%."""
        if self.settings.capacity:
            return self.settings.capacity
        sizes = [monitor.num_states for monitor in self.game.monitors]
        num_joint_states = math.prod(sizes) if self.game.temporally_extended else 1
        return max(4096, estimate_game_statistics(self.game).num_env_observations * num_joint_states * 5 // 4)

    @property
    def num_entries(self) -> int:
        """The number of (row, joint action) pairs."""
        return self.num_rows * self.num_joint_actions

    @property
    def num_times(self) -> int:
        """The size of the time axis: the horizon, or 1 if the policies do not observe the clock."""
        return self.game.horizon if self._observes_clock else 1

    @property
    def _observes_clock(self) -> bool:
        return self.game.observe_time or self.responder_index is not None

    def _explain_invalid_clock_relabelling(self) -> str | None:
        """Return the reason why relabelling the clock is invalid, or None if it is valid."""
        if not self._observes_clock:
            return "observe_time is off, so the policies cannot distinguish time steps"
        for agent, monitor in zip(self.game.agents, self.game.monitors, strict=True):
            if "timeout" in monitor.atoms:
                return f"the goal of {agent} uses timeout, so its monitor's transitions depend on the time step"
        if estimate_game_statistics(self.game).has_time_dependent_state:
            return "the environment's state contains a step counter, so its dynamics may depend on the time step"
        return None

    def validate(self) -> None:
        """Raise `UsageError` if the tables are too large, or the policies or the clock relabelling are invalid."""
        num_joint_actions = self.game.num_actions ** len(self.game.agents)
        if num_joint_actions > (limit := get_max_joint_actions(len(self.game.agents))):
            raise UnsupportedAlgorithmError(
                f"the game is too large for Nash-Q: it has {num_joint_actions:,} joint actions and the limit is "
                f"{limit:,}; {_NEURAL_REMEDY}"
            )
        if self.settings.capacity is None and self.num_rows > MAX_AUTOMATIC_ROWS:
            raise UnsupportedAlgorithmError(
                f"the game is too large for Nash-Q: random play suggests that it may need {self.num_rows:,} rows, and "
                f"the limit is {MAX_AUTOMATIC_ROWS:,} unless you set capacity; {_NEURAL_REMEDY}"
            )
        statistics = estimate_game_statistics(self.game)
        if statistics.num_joint_observations > self.num_rows:
            raise UnsupportedAlgorithmError(
                f"Nash-Q's table is too small: random play suggests at least {statistics.num_joint_observations:,} "
                f"joint observations, which exceeds capacity={self.num_rows:,}; increase capacity, or {_NEURAL_REMEDY}"
            )
        if self.responder_index is None and not self.game.full_information:
            for agent, hidden in zip(self.game.agents, statistics.hidden_from_agents, strict=True):
                if hidden:
                    raise HiddenInformationError(
                        self.game, "Nash-Q's policies read the joint observation", agent, hidden
                    )
        if self.settings.relabel_clock and (reason := self._explain_invalid_clock_relabelling()):
            raise UsageError(f"relabel_clock does not apply: {reason}; set relabel_clock=false")
        if (num_bytes := self._estimate_bytes()) > MAX_BYTES:
            raise UnsupportedAlgorithmError(
                f"Nash-Q's tables require about {num_bytes / 2**30:,.1f} GiB and the limit is {MAX_BYTES / 2**30:g} "
                f"GiB; reduce capacity ({self.num_rows:,}), successors or counterfactual_max_joint_variants, or "
                f"{_NEURAL_REMEDY}"
            )

    def _estimate_bytes(self) -> int:
        """Estimate the size of the Q estimator, the equilibria, and the stage games of one step."""
        num_agents, settings = len(self.game.agents), self.settings
        if self.relabels_clock:
            # A transition takes 7 words: 2 for its key, 1 for its count, and up to 4 hash slots.
            words_per_entry = 7 * settings.successors + 3 * num_agents
        else:
            words_per_entry = self.num_times * (num_agents + 1)
        equilibrium_words = self.num_times * self.num_rows * num_agents * (self.game.num_actions + 1)
        stage_game_words = settings.num_envs * self.num_variants * self.num_joint_actions * num_agents
        return 4 * (self.num_entries * words_per_entry + equilibrium_words + stage_game_words)
