"""What a synthesized profile must satisfy, and the objective that ranks such profiles."""

import dataclasses
from collections.abc import Iterable
from typing import Literal, Self, cast, get_args

import numpy as np
from numpy.typing import ArrayLike

from jaxltl.errors import UsageError, match_name
from jaxltl.game.game import BoolRewardWrapper

Concept = Literal["nash", "subgame-perfect"]
Objective = Literal["welfare", "fairness"] | int


@dataclasses.dataclass(frozen=True)
class Specification:
    """A rational synthesis problem on a game.

    Attributes:
        required: Indices of the agents whose thresholds must hold, in increasing order.
        thresholds: The threshold of every agent's goal, whether or not it is required.
        strict: For every agent, whether its satisfaction must exceed the threshold.
        maximize: `"welfare"` for the sum of the satisfaction probabilities, `"fairness"` for their minimum, or the
            index of one agent.
        concept: The equilibrium concept.
    """

    required: tuple[int, ...]
    thresholds: tuple[float, ...]
    strict: tuple[bool, ...]
    maximize: Objective = "welfare"
    concept: Concept = "nash"

    @classmethod
    def for_game(
        cls,
        game: BoolRewardWrapper,
        require: Iterable[str | int] | None = None,
        maximize: str | int = "welfare",
        concept: str = "nash",
    ) -> Self:
        """Validate the arguments of `synthesize_profile`, and take the thresholds from the goals of `game`."""
        for agent, goal in zip(game.agents, game.requirements, strict=True):
            if goal.is_upper_bound:
                raise UsageError(
                    f"synthesis requires lower bounds, but {agent} has {goal}; set negate_upper_bounds=true"
                )
        if require is None:
            require = game.agents
        if isinstance(require, str) or not isinstance(require, Iterable):
            raise UsageError(f"require is {require!r}; expected a list of agents, such as [{game.agents[0]!r}]")
        if isinstance(maximize, str):
            maximize = match_name("objective", maximize, (*game.agents, *game.teams, "welfare", "fairness"))
        if maximize not in ("welfare", "fairness"):
            maximize = game.get_member_indices(maximize)[0]
        return cls(
            required=tuple(sorted({agent for name in require for agent in game.get_member_indices(name)})),
            thresholds=tuple(goal.threshold for goal in game.requirements),
            strict=tuple(goal.strict for goal in game.requirements),
            maximize=cast(Objective, maximize),
            concept=cast(Concept, match_name("concept", str(concept), get_args(Concept))),
        )

    @property
    def required_thresholds(self) -> np.ndarray:
        """The thresholds, with 0 for each agent that is not required, shape [agents]."""
        return np.where(np.isin(np.arange(len(self.thresholds)), self.required), self.thresholds, 0.0)

    def score(self, satisfaction: ArrayLike) -> np.ndarray:
        """Compute the objective from satisfaction probabilities of shape [..., agents]. Returns shape [...]."""
        satisfaction = np.asarray(satisfaction)
        if isinstance(self.maximize, int):
            return satisfaction[..., self.maximize]
        return satisfaction.sum(axis=-1) if self.maximize == "welfare" else satisfaction.min(axis=-1)

    def compute_shortfalls(self, satisfaction: ArrayLike) -> np.ndarray:
        """Compute how far each required agent is below its threshold. Both shapes are [..., agents]."""
        return np.maximum(self.required_thresholds - np.asarray(satisfaction), 0)
