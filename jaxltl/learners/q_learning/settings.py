"""The settings of the Q-learning family."""

from typing import Literal

from jaxltl.learners.neural import NeuralSettings
from jaxltl.learners.schedules import EpsilonSettings
from jaxltl.utils.settings import rate, static


class QSettings(EpsilonSettings, NeuralSettings):
    """Settings of Q-learning. The defaults suit a sparse objective reward on a small, fully observed game.

    Attributes:
        buffer_size: The steps that the replay buffer holds.
        replay_sampling: `"steps"` draws a step and one of its variants uniformly, and `buffer_size` does not count
            variants. `"sequences"` draws whole sequences uniformly, and `buffer_size` counts each agent's variants.
        learning_starts: The joint steps that are played before the first gradient step.
        gradient_steps: The number of gradient steps in each update.
        batch_size, sequence_length: The sequences in one gradient step, and the steps that are trained on in each.
        burn_in: The steps before a sequence that only set the memory. A feed-forward network takes none.
        learning_rate, learning_rate_decay: The initial rate, and the fraction of it that a linear decay leaves.
        max_grad_norm: The global-norm clip before Adam.
        q_lambda: How far a target follows the rewards of greedy actions; 0 gives one-step targets.
        target_interval, target_rate: Every `target_interval` updates, the target network moves by `target_rate`.
        response_aware: Learn a value for each joint action, and act on the PR2 average.
    """

    num_envs: int = static(32, low=1, high=2**16)
    num_steps: int = static(16, low=1, high=2**16)
    discount: float = rate(0.99, high=1)
    buffer_size: int = static(65_536, low=1)
    learning_starts: int = static(1024, low=0, high=2_000_000_000)
    gradient_steps: int = static(4, low=1, high=10_000)
    batch_size: int = static(32, low=1)
    sequence_length: int = static(8, low=1)
    burn_in: int = static(8, low=0)
    learning_rate: float = rate(2e-3)
    learning_rate_decay: float = rate(0.1, high=1)
    max_grad_norm: float = rate(0.5, low=1e-9)
    q_lambda: float = rate(0.8, high=1)
    target_interval: int = static(4, low=1, high=2_000_000_000)
    target_rate: float = rate(1.0, high=1)
    response_aware: bool = static(False)
    replay_sampling: Literal["steps", "sequences"] = static("steps")

    def schedules(self) -> list[str]:
        return super().schedules() + ["learning_rate_decay"] * (
            self.optimizer is None and self.learning_rate_decay != 1
        )
