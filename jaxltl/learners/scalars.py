"""Learning curves as named series, averaged over consecutive updates, for loggers and figures."""

import numpy as np

from jaxltl.learners.metrics import Metrics


def get_bin_size(num_updates: int, max_points: int) -> int:
    """Return how many consecutive updates are averaged, so that `num_updates` give at most `max_points` points."""
    return max(-(-num_updates // max_points), 1)


def average_metrics(
    metrics: Metrics, bin_size: int, previous_episodes: int = 0
) -> tuple[np.ndarray, dict[str, np.ma.MaskedArray]]:
    """Average one seed's curves over bins of `bin_size` updates, of which the last may be shorter.

    Args:
        metrics: Leading axis [updates], which must not be empty.
        bin_size: The number of updates in a bin.
        previous_episodes: The value of `episodes` before the first update.

    Returns:
        The steps at the end of each bin, shape [bins]; and the means by metric name, shape [bins] or [bins, agents].
        The satisfaction is masked before the first episode, and the episode length in a bin without an episode.
    """
    steps, episodes = np.asarray(metrics.steps), np.asarray(metrics.episodes)
    starts = np.arange(0, len(steps), bin_size)

    def average(values: object, weights: np.ndarray) -> np.ma.MaskedArray:
        array = np.asarray(values, float)
        weights = np.broadcast_to(weights.reshape(-1, *[1] * (array.ndim - 1)), array.shape).astype(float)
        sums, totals = np.add.reduceat(array * weights, starts), np.add.reduceat(weights, starts)
        return np.ma.masked_array(sums / np.maximum(totals, 1), totals == 0)

    uniform = np.ones(len(steps))
    means = {
        "satisfaction": average(metrics.satisfaction, episodes > 0),
        "episode_length": average(metrics.episode_length, np.diff(episodes, prepend=previous_episodes)),
        "loss": average(metrics.loss, uniform),
    }
    # A diagnostic of a user's learner may have the name of a field.
    means |= {
        f"diagnostics.{name}" if name in means else name: average(values, uniform)
        for name, values in sorted(metrics.diagnostics.items())
    }
    return steps[np.minimum(starts + bin_size, len(steps)) - 1], means
