"""Optimal strategies of rectangular zero-sum games, on the host. The row player maximizes.

Games lie along the last axis. Payoffs have shape [rows, columns, games], and are finite even for illegal actions.
"""

from typing import NamedTuple

import chex
import numpy as np

MAX_ACTIONS = 1024
"""Limit on either player's actions if both have several: it bounds the time of the simplex method."""

_SADDLE_POINT_TOLERANCE = 1e-8
_MAX_PAYOFFS_PER_BATCH = 2**18
_PERTURBATION, _PIVOT_TOLERANCE = 1e-9, 1e-10
_PIVOTS_PER_ACTION = 50


class ActionArrays(NamedTuple):
    """A legal action mask or a mixed strategy for each player.

    Attributes:
        rows: Shape [rows, games].
        columns: Shape [columns, games].
    """

    rows: np.ndarray
    columns: np.ndarray


def solve_zero_sum_games(payoffs: np.ndarray, masks: ActionArrays) -> ActionArrays:
    """Return a saddle point of each game that has one, and mixed strategies from the simplex method for the others.

    The strategies are float64 distributions over the legal actions. They are optimal up to rounding error, which
    `compute_lower_values` and `compute_upper_values` measure.
    """
    num_rows, num_columns, num_games = payoffs.shape
    chex.assert_shape(masks.rows, (num_rows, num_games))
    chex.assert_shape(masks.columns, (num_columns, num_games))
    row_minima = np.where(masks.rows, payoffs.min(axis=1, where=masks.columns, initial=np.inf), -np.inf)
    column_maxima = np.where(masks.columns, payoffs.max(axis=0, where=masks.rows[:, None], initial=-np.inf), np.inf)
    strategies = ActionArrays(
        rows=(np.arange(num_rows)[:, None] == row_minima.argmax(axis=0)).astype(float),
        columns=(np.arange(num_columns)[:, None] == column_maxima.argmin(axis=0)).astype(float),
    )

    batch_size = max(_MAX_PAYOFFS_PER_BATCH // (num_rows * num_columns), 1)
    mixed_indices = np.flatnonzero(column_maxima.min(axis=0) - row_minima.max(axis=0) > _SADDLE_POINT_TOLERANCE)
    for offset in range(0, len(mixed_indices), batch_size):
        indices = mixed_indices[offset : offset + batch_size]
        batch_masks = ActionArrays(masks.rows[:, indices], masks.columns[:, indices])
        strategies.rows[:, indices], strategies.columns[:, indices] = _run_simplex(payoffs[..., indices], batch_masks)
    return strategies


def compute_lower_values(payoffs: np.ndarray, masks: ActionArrays, strategies: ActionArrays) -> np.ndarray:
    """Compute the payoff of the row strategy against a best response, shape [games]."""
    return np.einsum("rcg,rg->cg", payoffs, strategies.rows).min(axis=0, where=masks.columns, initial=np.inf)


def compute_upper_values(payoffs: np.ndarray, masks: ActionArrays, strategies: ActionArrays) -> np.ndarray:
    """Compute the payoff of a best response to the column strategy, shape [games]."""
    return np.einsum("rcg,cg->rg", payoffs, strategies.columns).max(axis=0, where=masks.rows, initial=-np.inf)


def _run_simplex(payoffs: np.ndarray, masks: ActionArrays) -> ActionArrays:
    """Solve non-constant games with the simplex method.

    With positive payoffs, the column strategy is proportional to the `y >= 0` that maximizes `sum(y)` subject to
    `payoffs @ y <= 1`, and the row strategy to the dual solution.
    """
    num_rows, num_columns, num_games = payoffs.shape
    is_legal = masks.rows[:, None] & masks.columns
    payoffs = payoffs - payoffs.min(axis=(0, 1), where=is_legal, initial=np.inf)
    # The last row is the objective and the last column the right-hand side. Illegal actions are 0, and never pivot.
    tableaus = np.zeros((num_games, num_rows + 1, num_columns + 1))
    scale = payoffs.max(axis=(0, 1), where=is_legal, initial=0)
    tableaus[:, :-1, :-1] = np.where(is_legal, 1 + payoffs / scale, 0).transpose(2, 0, 1)
    tableaus[:, -1, :-1] = -1.0 * masks.columns.T
    # A generic perturbation breaks the ties of the ratio test, so that degenerate games cannot cycle.
    tableaus[:, :-1, -1] = 1 + _PERTURBATION * np.random.default_rng(0).random(num_rows)
    # A variable's label is its column's index, or `num_columns` plus the index of the row whose slack it is.
    nonbasic_labels, basic_labels = np.split(
        np.tile(np.arange(num_columns + num_rows), (num_games, 1)), [num_columns], axis=1
    )
    for _ in range(_PIVOTS_PER_ACTION * (num_rows + num_columns)):
        (games,) = np.nonzero(tableaus[:, -1, :-1].min(axis=1) < -_PIVOT_TOLERANCE)
        if not len(games):
            break
        tableaus[games], rows, columns = _pivot_tableaus(tableaus[games])
        entering_labels = nonbasic_labels[games, columns]
        nonbasic_labels[games, columns], basic_labels[games, rows] = basic_labels[games, rows], entering_labels
    primal, dual = np.zeros((2, num_games, num_columns + num_rows))
    np.put_along_axis(primal, basic_labels, tableaus[:, :-1, -1].clip(min=0), axis=1)
    np.put_along_axis(dual, nonbasic_labels, tableaus[:, -1, :-1].clip(min=0), axis=1)
    weights = dual[:, num_columns:].T, primal[:, :num_columns].T
    return ActionArrays(*(side_weights / side_weights.sum(axis=0) for side_weights in weights))


def _pivot_tableaus(tableaus: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Exchange one basic variable of each tableau for the one of least reduced cost.

    Args:
        tableaus: The columns of the nonbasic variables, shape [games, rows + 1, columns + 1].

    Returns:
        The new tableaus, and the row and column indices of the pivots, each of shape [games].
    """
    games, columns = np.arange(len(tableaus)), tableaus[:, -1, :-1].argmin(axis=1)
    pivot_columns = tableaus[games, :, columns]
    is_limiting = pivot_columns > _PIVOT_TOLERANCE
    ratios = np.divide(tableaus[..., -1], pivot_columns, out=np.full(pivot_columns.shape, np.inf), where=is_limiting)
    rows = ratios.argmin(axis=1)
    # The leaving variable takes the column of the entering one, and starts there as a unit vector.
    tableaus[games, :, columns] = 0
    tableaus[games, rows, columns] = 1
    pivot_rows = tableaus[games, rows] / pivot_columns[games, rows, None]
    tableaus -= pivot_columns[:, :, None] * pivot_rows[:, None]
    tableaus[games, rows] = pivot_rows
    return tableaus, rows, columns
