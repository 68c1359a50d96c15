"""Conversion between Gymnasium's spaces and the padded arrays of an `Env`."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from jaxltl.errors import UsageError

MASK_KEY = "action_mask"
_MAX_ACTIONS = 2**16


def _is_pixel_space(space: Any) -> bool:
    return (
        isinstance(space, spaces.Box) and space.dtype == np.uint8 and len(space.shape) >= 2 and space.high.max() == 255
    )


def _list_leaves(space: Any, path: tuple[Any, ...] = ()) -> list[tuple[tuple[Any, ...], Any]]:
    """Return the index path and the space of each array in an observation, apart from the action mask."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        children = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        return [leaf for key, child in children if key != MASK_KEY for leaf in _list_leaves(child, (*path, key))]
    if not isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        raise UsageError(
            f"the observation space {space} has no fixed size; expected Box, Discrete, MultiDiscrete or MultiBinary, "
            "or a Dict or Tuple of those"
        )
    return [(path, space)]


class ObservationEncoder:
    """Converts each agent's observation to the bytes of one array, which has the same shape for all agents.

    Attributes:
        shape: [height, width, channels] if every agent observes one array of that shape, and otherwise [features].
        dtype: `uint8` if every agent observes only pixels, and otherwise `float32`, with pixels scaled to [0, 1].
    """

    def __init__(self, observation_spaces: Sequence[Any]) -> None:
        self._leaves = [_list_leaves(space) for space in observation_spaces]
        leaf_spaces = [space for leaves in self._leaves for _, space in leaves]
        has_only_pixels = bool(leaf_spaces) and all(map(_is_pixel_space, leaf_spaces))
        self.dtype = np.dtype(np.uint8 if has_only_pixels else np.float32)
        sizes = [sum(spaces.flatdim(space) for _, space in leaves) for leaves in self._leaves]
        self.shape: tuple[int, ...] = (max(*sizes, 1),)
        shapes = {space.shape if isinstance(space, spaces.Box) else () for space in leaf_spaces}
        if all(len(leaves) == 1 for leaves in self._leaves) and len(shapes) == 1:
            (shape,) = shapes
            shape = (*shape, 1) if has_only_pixels and len(shape) == 2 else shape
            self.shape = shape if len(shape) == 3 else self.shape
        self._paddings = [bytes((math.prod(self.shape) - size) * self.dtype.itemsize) for size in sizes]
        self._converters = [[self._make_converter(*leaf) for leaf in leaves] for leaves in self._leaves]
        self._zeros = bytes(math.prod(self.shape) * self.dtype.itemsize)

    def _make_converter(self, path: tuple[Any, ...], space: Any) -> Callable[[Any], bytes]:
        dtype, size = self.dtype, spaces.flatdim(space)
        is_one_hot = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
        is_scaled = dtype != np.uint8 and _is_pixel_space(space)

        def convert_leaf(value: Any) -> bytes:
            for key in path:
                value = value[key]
            if is_one_hot and not space.contains(value := np.asarray(value, space.dtype).reshape(space.shape)):
                raise UsageError(f"an observation is {value}, which is outside its declared space {space}")
            array = np.asarray(spaces.flatten(space, value) if is_one_hot else value, dtype)
            if array.size != size:
                raise UsageError(f"an observation has shape {array.shape}, but its declared space has {space.shape}")
            return (array / 255 if is_scaled else array).tobytes()

        return convert_leaf

    def encode(self, agent_index: int, observation: Any) -> bytes:
        """Return the bytes of `observation`, or zeros if it is None."""
        if observation is None:
            return self._zeros
        return (
            b"".join([convert(observation) for convert in self._converters[agent_index]]) + self._paddings[agent_index]
        )


class ActionDecoder:
    """Converts each agent's entry of a joint action to an element of its action space.

    Attributes:
        counts: Each agent's number of discrete actions, or of continuous dimensions.
        bounds: The zero-padded bounds of continuous actions, shape [2, agents, dimensions], or None.
        dtype, shape: Those of a stored joint action.
    """

    def __init__(self, action_spaces: Sequence[Any]) -> None:
        self._spaces = action_spaces
        self.bounds: np.ndarray | None = None
        if all(isinstance(space, spaces.Box) and space.dtype.kind == "f" for space in action_spaces):
            self.counts = tuple(math.prod(space.shape) for space in action_spaces)
            self.bounds = np.zeros((2, len(action_spaces), max(self.counts)), np.float32)
            for index, (space, count) in enumerate(zip(action_spaces, self.counts, strict=True)):
                self.bounds[:, index, :count] = space.low.ravel(), space.high.ravel()
            self.dtype, self.shape = np.dtype(np.float32), self.bounds.shape[1:]
        else:
            self._tables = [self._list_actions(space) for space in action_spaces]
            self.counts = tuple(map(len, self._tables))
            self.dtype, self.shape = np.dtype(np.min_scalar_type(max(self.counts) - 1)), (len(action_spaces),)
        self._full_masks = [bytes([1] * count).ljust(max(self.counts), b"\0") for count in self.counts]
        self._first_action_mask = b"\1".ljust(max(self.counts), b"\0")

    def _list_actions(self, space: Any) -> Sequence[Any]:
        """List the elements of a discrete space, in row-major order."""
        if isinstance(space, spaces.Discrete):
            return range(int(space.start), int(space.start + space.n))
        if not isinstance(space, spaces.MultiDiscrete | spaces.MultiBinary):
            raise UsageError(
                f"the action spaces are {list(self._spaces)}; expected a floating-point Box for every agent, or "
                "Discrete, MultiDiscrete or MultiBinary for every agent"
            )
        sizes = np.broadcast_to(getattr(space, "nvec", 2), space.shape).ravel().tolist()
        if (count := math.prod(sizes)) > _MAX_ACTIONS:
            raise UsageError(f"the action space {space} has {count:,} elements; the limit is {_MAX_ACTIONS:,}")
        elements = np.indices(sizes).reshape(len(sizes), count).T.reshape(count, *space.shape)
        return list((elements + getattr(space, "start", 0)).astype(space.dtype))

    def decode(self, data: bytes) -> list[Any]:
        """Return each agent's action, from the bytes of a stored joint action."""
        if self.bounds is not None:
            rows = zip(np.frombuffer(data, self.dtype).reshape(self.shape), self.counts, self._spaces, strict=True)
            return [row[:count].reshape(space.shape).astype(space.dtype) for row, count, space in rows]
        indices: Any = zip(self._tables, np.frombuffer(data, self.dtype).tolist(), strict=True)
        return [table[index] if type(table) is range else table[index].copy() for table, index in indices]

    def encode_mask(self, agent_index: int, is_live: bool, observation: Any, info: Any) -> bytes:
        """Return the bytes of an agent's padded action mask. One that cannot act has only its first action."""
        if not is_live:
            return self._first_action_mask
        mask = observation.get(MASK_KEY) if isinstance(observation, Mapping) else None
        if mask is None and info:
            mask = info.get(MASK_KEY)
        if mask is None or self.bounds is not None:
            return self._full_masks[agent_index]
        space = self._spaces[agent_index]
        if isinstance(space, spaces.MultiDiscrete) and isinstance(mask, tuple):  # One mask for each component.
            mask = np.all(np.meshgrid(*mask, indexing="ij"), axis=0).ravel()
        mask, count = np.asarray(mask, bool), self.counts[agent_index]
        if mask.shape != (count,):
            raise UsageError(f"an action mask has shape {mask.shape}; expected ({count},) for the space {space}")
        return mask.tobytes().ljust(len(self._first_action_mask), b"\0") if mask.any() else self._first_action_mask
