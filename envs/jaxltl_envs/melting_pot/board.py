"""Grid geometry for agents with headings: egocentric views, simultaneous movement and beams.

Cell (x, y) has the index `y * width + x`, with x increasing eastwards and y southwards. Geometry is tabulated once in
NumPy, so an environment step only indexes tables.
"""

import dataclasses
import enum
import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

INVALID_CELL = -1
"""Sentinel cell index: off the board, absent, or padding."""

NORTH, EAST, SOUTH, WEST = range(4)
_UNIT_VECTORS = np.array([(0, -1), (1, 0), (0, 1), (-1, 0)])
NEARBY_CELL_COUNT = 25

Offset = tuple[int, int]
"""A cell's position in an agent's frame: (cells ahead, cells to the right)."""


class Action(enum.IntEnum):
    """Coins uses the first seven actions and Harvest the first eight. Any other value acts as `WAIT`."""

    WAIT = 0
    AHEAD = 1
    BACK = 2
    LEFT = 3
    RIGHT = 4
    TURN_LEFT = 5
    TURN_RIGHT = 6
    ZAP = 7
    CLAIM = 8


@dataclasses.dataclass(frozen=True)
class Board:
    """A rectangular grid and its lookup tables."""

    width: int
    height: int

    @property
    def size(self) -> int:
        return self.width * self.height

    def tabulate_offsets(self, offsets: Sequence[Offset], *, wrap: bool = True) -> np.ndarray:
        """Tabulate the cells at `offsets` from every cell and heading, shape [cells, headings, offsets].

        Offsets past an edge wrap around if `wrap` is set, and are `INVALID_CELL` otherwise.
        """
        ahead, right = np.transpose(offsets)
        shifts = ahead * _UNIT_VECTORS[..., None] + right * np.roll(_UNIT_VECTORS, -1, axis=0)[..., None]
        y, x = np.divmod(np.arange(self.size)[:, None, None], self.width)
        x, y = x + shifts[:, 0], y + shifts[:, 1]
        on_board = (x >= 0) & (x < self.width) & (y >= 0) & (y < self.height)
        return np.where(wrap | on_board, y % self.height * self.width + x % self.width, INVALID_CELL).astype(np.int16)

    @functools.cached_property
    def _nearby_table(self) -> np.ndarray:
        return self.tabulate_offsets([(3 - row, column - 2) for row, column in np.ndindex(5, 5)])

    def get_nearby_cells(self, cells: Array, headings: Array) -> Array:
        """Return each agent's 5 x 5 view, shape [agents, 25], from `cells` and `headings` of shape [agents].

        The view spans three cells ahead, one behind and two to each side, and wraps at the edges.
        """
        return index_table(self._nearby_table, cells, headings)

    def pack_nearby_terrain(self, cells: Array, headings: Array, terrain: np.ndarray) -> Array:
        """Return `terrain[get_nearby_cells(cells, headings)]` as one bitmask per agent, for constant flags."""
        bits = 1 << np.arange(NEARBY_CELL_COUNT, dtype=np.int32)
        return index_table(terrain[self._nearby_table] @ bits, cells, headings)

    def pack_nearby_objects(
        self, cells: Array, headings: Array, object_cells: Array | np.ndarray, is_present: Array
    ) -> Array:
        """Return which of `get_nearby_cells` hold an object, as one bitmask per agent.

        It computes each object's index in the view, because a CPU vectorises arithmetic but not table lookups.

        Args:
            cells, headings: Shape [agents].
            object_cells: Shape [objects]. Those of present objects must be distinct.
            is_present: Shape [objects].
        """

        def wrap_offset(offset: Array | np.ndarray, size: int) -> Array:
            return jnp.where(offset > size // 2, offset - size, jnp.where(offset < -(size // 2), offset + size, offset))

        y, x = divmod(cells.astype(jnp.int32)[:, None], self.width)
        object_y, object_x = divmod(object_cells.astype(np.int32), self.width)
        east, south = wrap_offset(object_x - x, self.width), wrap_offset(object_y - y, self.height)
        is_horizontal, sign = headings[:, None] % 2 == 1, jnp.where(headings[:, None] < SOUTH, 1, -1)
        row = 3 + sign * jnp.where(is_horizontal, -east, south)
        column = 2 + sign * jnp.where(is_horizontal, south, east)
        is_visible = is_present & (row >= 0) & (row < 5) & (column >= 0) & (column < 5)
        return jnp.where(is_visible, 1 << (5 * row + column), 0).sum(axis=1)

    @functools.cached_property
    def _move_table(self) -> np.ndarray:
        return self.tabulate_offsets([(0, 0), (1, 0), (-1, 0), (0, -1), (0, 1)])

    def get_move_targets(self, cells: Array, headings: Array, actions: Array) -> Array:
        """Return each agent's target cell, or its current cell if it does not move. All shapes are [agents]."""
        moves = jnp.where((actions >= Action.AHEAD) & (actions <= Action.RIGHT), actions, Action.WAIT)
        return index_table(self._move_table, cells, headings, moves)


def index_table(table: ArrayLike, *indices: ArrayLike) -> Array:
    """Index a NumPy `table` with traced `indices`."""
    return jnp.asarray(table)[indices]


def unpack_bitmasks(bitmasks: Sequence[Array], mask_indices: np.ndarray, bit_indices: np.ndarray) -> Array:
    """Return the flags `bitmasks[mask_indices[i]] >> bit_indices[i] & 1`, shape [..., flags], in one vectorised loop.

    Args:
        bitmasks: `int32` arrays, each of shape [...].
        mask_indices, bit_indices: Shape [flags].
    """
    # Without the barrier, XLA recomputes the bitmasks for each flag.
    terms = [
        bitmask[..., None] & np.where(mask_indices == index, 1 << bit_indices, 0).astype(np.int32)
        for index, bitmask in enumerate(lax.optimization_barrier(list(bitmasks)))
    ]
    return functools.reduce(jnp.bitwise_or, terms) != 0


def build_cell_index(cells: np.ndarray, board_size: int) -> np.ndarray:
    """Map each board cell to its index in `cells`, or to `INVALID_CELL`. The result has shape [board_size]."""
    cell_index = np.full(board_size, INVALID_CELL, np.int16)
    cell_index[cells] = np.arange(len(cells))
    return cell_index


def scatter_to_board(values: Array, cell_index: np.ndarray) -> Array:
    """Expand `values` to shape [board_size] through `cell_index` from `build_cell_index`. Other cells are 0."""
    return values[cell_index] * (cell_index != INVALID_CELL)


def rasterize_cells(query_cells: Array | np.ndarray, cells: Array, codes: ArrayLike = 1) -> Array:
    """Write `codes` at `cells` into a layer that is sampled at `query_cells`.

    Args:
        query_cells: Cell indices to evaluate, of any shape.
        cells: Cell indices to write. Among duplicates, the last one applies.
        codes: Values to write, broadcast to the shape of `cells`.

    Returns:
        `uint8` codes with the shape of `query_cells`, 0 where no entry of `cells` matches.
    """
    layer = jnp.zeros(query_cells.shape, jnp.uint8)
    codes = jnp.broadcast_to(jnp.asarray(codes, jnp.uint8), cells.shape)
    # A chain of comparisons fuses into one vectorised loop, which neither a scatter nor a reduction does on a CPU.
    for cell, code in zip(cells.ravel(), codes.ravel(), strict=True):
        layer = jnp.where(query_cells == cell, code, layer)
    return layer


def turn_agents(headings: Array, actions: Array) -> Array:
    """Return `headings` after applying the turn actions in `actions`. All shapes are [agents]."""
    quarter_turns = (actions == Action.TURN_RIGHT) + 3 * (actions == Action.TURN_LEFT)
    return ((headings + quarter_turns) & 3).astype(headings.dtype)


def move_agents(cells: Array, targets: Array, blocked: Array, present: ArrayLike = True) -> Array:
    """Move all agents simultaneously. A move fails if another present agent occupies or also targets its target.

    Args:
        cells: Current cells, shape [agents].
        targets: Target cells, shape [agents].
        blocked: Whether each target is solid, which also fails the move. Shape [agents].
        present: Whether each agent is on the board, broadcast to shape [agents].

    Returns:
        The next cells, shape [agents].
    """
    other_present = ~np.eye(len(cells), dtype=bool) & present
    contested = other_present & ((targets[:, None] == cells) | (targets[:, None] == targets))
    return jnp.where(blocked | contested.any(axis=1), cells, targets)


def update_zapper(cooldown: Array, action: Array, can_act: Array, cooldown_steps: int) -> tuple[Array, Array]:
    """Return whether one agent fires, and its next cooldown, which is paused unless `can_act`. All are scalars."""
    fires = can_act & (cooldown == 0) & (action == Action.ZAP)
    return fires, jnp.where(fires, cooldown_steps, cooldown - (can_act & (cooldown > 0)))


class Beam:
    """A set of independent rays. Each is a list of offsets, nearest first, and ends before the first wall."""

    def __init__(self, board: Board, walls: np.ndarray, rays: Sequence[Sequence[Offset]]) -> None:
        ray_indices = np.repeat(np.arange(len(rays)), [len(offsets) for offsets in rays])
        self._is_behind = np.tril(ray_indices[:, None] == ray_indices, k=-1)
        cells = board.tabulate_offsets([offset for offsets in rays for offset in offsets])
        self._cells = np.where(walls[cells] | (walls[cells] @ self._is_behind.T), INVALID_CELL, cells)
        self.size = len(ray_indices)

    def get_cells(self, cell: Array, heading: Array) -> Array:
        """Return the cells in range if only walls block the beam, shape [..., size], padded with `INVALID_CELL`."""
        return index_table(self._cells, cell, heading)

    def truncate_rays(self, cells: Array, stops: Array, fired: Array) -> Array:
        """Truncate each ray after the first cell that stops it.

        Args:
            cells: One agent's result of `get_cells`, shape [size].
            stops: Whether each cell stops its ray, shape [size].
            fired: Scalar. If false, the beam covers no cell.

        Returns:
            The covered cells, shape [size], padded with `INVALID_CELL`.
        """
        return jnp.where(fired & ~(self._is_behind & stops).any(axis=1), cells, INVALID_CELL)


def uniform_to_index(count: ArrayLike, uniform: Array) -> Array:
    """Map `uniform` samples in [0, 1) to integers in [0, count), elementwise."""
    return (uniform * count).astype(jnp.int32)


def sample_unused_index(count: int, used_indices: Array, uniform: Array) -> Array:
    """Sample an integer in [0, count) outside `used_indices`, whose entries are distinct or `INVALID_CELL`."""
    is_valid = used_indices != INVALID_CELL
    index = rank = uniform_to_index(count - is_valid.sum(), uniform)
    for _ in used_indices:
        index = rank + (is_valid & (used_indices <= index)).sum()
    return index


def sample_distinct_pair(count: int, uniforms: Array) -> Array:
    """Sample two distinct integers in [0, count) from `uniforms` in [0, 1), shape [2]."""
    first = uniform_to_index(count, uniforms[:1])
    return jnp.append(first, sample_unused_index(count, first, uniforms[1]))
