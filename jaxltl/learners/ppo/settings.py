"""The settings of the PPO family."""

from typing import Any, Self

from jaxltl.learners.neural import NeuralSettings
from jaxltl.learners.schedules import Decay
from jaxltl.utils.settings import rate, static


class PPOSettings(NeuralSettings):
    """Settings of PPO. The defaults suit a sparse objective reward on a game that is cheap to step.

    Attributes:
        epochs, minibatches: Passes over each batch, and gradient steps in each pass.
        learning_rate, entropy_weight: Their initial values.
        learning_rate_decay, entropy_decay: The fraction of the initial value that remains at the end of training.
        decay: The form of both schedules.
        averaging: The last fraction of training, over which the final policy averages the actor's parameters. Learners
            cycle around a mixed equilibrium, so their mean is nearer to it than their last iterate.
        adam_beta2, max_grad_norm: Adam's second-moment decay, and the global-norm clip before it.
        gae_lambda: The trace parameter of generalised advantage estimation.
        clip: The clipping range of the probability ratio and of the value.
        value_weight: The weight of the value loss.
        normalise_advantages: Whether each agent's advantages are standardised in each minibatch.
        advantage_variance_epsilon: Added to their variance, so that advantages near zero are not amplified.
        centralized_critic: Whether the critic also reads the global state and every monitor state, as in MAPPO.
        response_aware: Whether the critic is a PR2 head, whose advantage replaces GAE.
        importance_correction: Whether synthetic steps are weighted by their importance ratios.
        max_importance_ratio: Where those ratios are truncated.
    """

    steps: int = static(30_000_000, low=1, high=2_000_000_000)
    restart_probability: float = static(0.5, low=0, high=0.99)
    late_restarts: float = static(0.6, low=0, high=1)
    epochs: int = static(1, low=1, high=1000)
    minibatches: int = static(8, low=1)
    learning_rate: float = rate(3e-3)
    learning_rate_decay: float = rate(0.05, high=1)
    entropy_weight: float = rate(0.06)
    entropy_decay: float = rate(0.006, high=1)
    decay: Decay = static("geometric")
    averaging: float = static(0.3, low=0, high=1)
    adam_beta2: float = rate(0.99, high=0.999999)
    max_grad_norm: float = rate(0.5, low=1e-9)
    gae_lambda: float = rate(0.5, high=1)
    clip: float = rate(0.2)
    value_weight: float = rate(0.5)
    normalise_advantages: bool = static(False)
    centralized_critic: bool = static(False)
    response_aware: bool = static(False)
    importance_correction: bool = static(False)
    max_importance_ratio: float = rate(4.0, low=1)
    advantage_variance_epsilon: float = static(0.0, low=0)

    @classmethod
    def for_pure_strategies(cls, **changes: Any) -> Self:
        """Return settings for a best response or a cooperative game, where no agent has to mix.

        Args:
            changes: Further settings, applied on top.
        """
        pure = cls(restart_probability=0.8, late_restarts=0.0, entropy_weight=0.02, entropy_decay=0.05, averaging=0.0)
        return pure.replace(**changes)

    def schedules(self) -> list[str]:
        constant_values = {"learning_rate_decay": 1, "entropy_decay": 1, "averaging": 0}
        if self.optimizer is not None:
            del constant_values["learning_rate_decay"]
        return [name for name, value in constant_values.items() if getattr(self, name) != value]
