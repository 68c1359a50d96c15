"""The settings of verification."""

import dataclasses
from typing import Literal

import jax
from jax import Array

from jaxltl.errors import UsageError
from jaxltl.utils.settings import static, validate_fields
from jaxltl.verify.intervals import IntervalMethod


@dataclasses.dataclass(frozen=True)
class Checks:
    """Verification settings: methods, sample sizes and confidence levels.

    Attributes:
        episodes: Number of evaluation episodes in a satisfaction estimate.
        delta: Maximum probability that a confidence interval excludes the true value.
        epsilon: Tolerance of the equilibrium claim, `NashConv <= epsilon`.
        satisfaction_method: `"exact"` (backward induction), `"sampled"`, or `"auto"`: exact where that applies.
        satisfaction_interval: The interval of a sampled satisfaction. With `"hoeffding"`, a run also certifies the
            thresholds of all its profiles at once.
        nash_method: `"exact"`, `"search"` (train best responses), `"hindsight"` (a sampled upper bound alone),
            `"none"`, or `"auto"`: exact where that applies, and elsewhere hindsight and then the search.
        search_steps: Simulator steps of training for each agent's first learner. A second one gets half as many.
        search_rounds: Maximum number of candidates that each learner proposes, at equal intervals of its training.
        search_episodes: Number of held-out episodes that score the best candidate. Others select it.
        search_family: The best-response learners: `"policy_iteration"`, `"ppo"`, `"neural"` for both in turn, or
            `"own"` for the learner that trained the profile. `"auto"` is tabular if the game is small and fully
            observed, and otherwise `"neural"`. `"published"` continues the profile's training for `search_rounds`
            updates, as the reference implementation does.
        hindsight_steps: Maximum simulator steps of each agent's hindsight search. 0 disables it.
        hindsight_frontier: Maximum number of distinct states that it keeps for one episode and time step.
        diagnose_below: A run diagnoses each profile that has a satisfaction probability below this value.
        diagnosis_episodes: Number of episodes in a diagnosis.
    """

    episodes: int = static(10_000, low=1, high=10_000_000)
    delta: float = static(0.05, low=1e-12, high=0.5)
    epsilon: float = static(0.05, low=0)
    satisfaction_method: Literal["auto", "exact", "sampled"] = "auto"
    nash_method: Literal["auto", "exact", "search", "hindsight", "none"] = "auto"
    search_steps: int = static(4_000_000, low=1, high=2_000_000_000)
    search_rounds: int = static(4, low=1, high=1000)
    search_episodes: int = static(10_000, low=1, high=10_000_000)
    search_family: Literal["auto", "neural", "policy_iteration", "ppo", "own", "published"] = "auto"
    diagnose_below: float = static(0.01, low=0, high=1)
    diagnosis_episodes: int = static(256, low=1, high=65_536)
    hindsight_steps: int = static(2_000_000, low=0, high=2_000_000_000)
    hindsight_frontier: int = static(128, low=1, high=65_536)
    satisfaction_interval: IntervalMethod = "clopper_pearson"

    def __post_init__(self) -> None:
        validate_fields(self)
        if self.nash_method == "hindsight" and not self.hindsight_steps:
            raise UsageError("nash_method='hindsight' requires hindsight_steps above 0; got hindsight_steps=0")

    @property
    def requires_exact(self) -> bool:
        """Whether either method is `"exact"`, so that a game without an exact model is an error."""
        return "exact" in (self.satisfaction_method, self.nash_method)


def derive_verification_key(key: Array, purpose: Literal["satisfaction", "search", "hindsight"]) -> Array:
    """Derive a key for `purpose` that training never derives from `key`, so that both may use the same seed."""
    return jax.random.fold_in(key, 2**31 - {"satisfaction": 1, "search": 2, "hindsight": 3}[purpose])
