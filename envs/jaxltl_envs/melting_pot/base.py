"""The base class of Coins, Harvest and Territory: options, observation modes and rendering."""

import abc
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

import jaxltl
from jaxltl_envs.melting_pot.tiles import AGENT_COLOURS, Colour, Tileset


@dataclasses.dataclass(frozen=True, kw_only=True)
class TiledEnv(abc.ABC):
    """A grid environment that is drawn with a `Tileset`.

    Attributes:
        horizon: Episode length in steps.
        observation: `"structured"` for layers of integer codes scaled to [0, 1], `"rgb"` for the pooled image, or
            `"near"` for binary features of the cells around the agent, rotated to its heading.
    """

    horizon: int = 256
    observation: Literal["structured", "rgb", "near"] = "structured"

    agents: ClassVar[tuple[str, ...]]
    tileset: ClassVar[Tileset]

    def __post_init__(self) -> None:
        if self.observation not in ("structured", "rgb", "near"):
            raise jaxltl.UsageError(f"unknown observation {self.observation!r}; choose from structured, rgb, near")

    @abc.abstractmethod
    def encode_layers(self, state: Any) -> list[tuple[ArrayLike, int]]:
        """Return the structured observation as (codes, divisor) pairs. Codes are [agents, n], or [n] if shared."""

    @abc.abstractmethod
    def encode_local_view(self, state: Any) -> list[Array]:
        """Return the parts of the `near` observation, as boolean arrays of shape [agents, n]."""

    @abc.abstractmethod
    def get_sprite_grids(self, state: Any) -> Sequence[Array]:
        """Return the sprite indices of the whole board, one [height, width] grid per layer of `tileset`."""

    def get_visible_sprite_grids(self, state: Any) -> Sequence[Array]:
        """Return the sprite grids that agents observe: [height, width] if shared, else [agents, height, width]."""
        return self.get_sprite_grids(state)

    def encode_sparse_layers(self, state: Any) -> jaxltl.Features:
        """Return the sparse layers that precede `encode_layers` in the structured observation. Empty by default."""
        return jaxltl.Features.from_array(jnp.zeros((len(self.agents), 0)))

    def observe(self, state: Any) -> Array:
        """Return observations: [agents, height, width, 3] for `"rgb"`, otherwise [agents, features]."""
        return self._observe_rgb(state) if self.observation == "rgb" else self.features(state).array()

    def _observe_rgb(self, state: Any) -> Array:
        images = self.tileset.render_pooled(self.get_visible_sprite_grids(state))
        return jnp.broadcast_to(images, (len(self.agents), *images.shape[-3:]))

    def features(self, state: Any) -> jaxltl.Features:
        """Return the flattened observations as sparse and dense features."""
        num_agents = len(self.agents)
        if self.observation == "rgb":
            return jaxltl.Features.from_array(self._observe_rgb(state).reshape(num_agents, -1))
        if self.observation == "near":
            # Without the barriers, XLA fuses the flags or a policy's inputs with the concatenation, as a scalar loop.
            flags = lax.optimization_barrier([flag.astype(jnp.float32) for flag in self.encode_local_view(state)])
            return jaxltl.Features.from_array(lax.optimization_barrier(jnp.concatenate(flags, axis=1)))
        layers = [(jnp.asarray(codes, jnp.uint8), divisor) for codes, divisor in self.encode_layers(state)]
        all_codes = jnp.concatenate(
            [jnp.broadcast_to(codes, (num_agents, codes.shape[-1])) for codes, _ in layers], axis=1
        )
        divisors = np.concatenate([np.full(codes.shape[-1], divisor, np.float32) for codes, divisor in layers])
        return self.encode_sparse_layers(state).append(lax.optimization_barrier(all_codes / divisors))

    def render(self, state: Any) -> np.ndarray:
        """Draw the whole board as a `uint8` image, shape [height, width, 3]."""
        return self.tileset.render_image(jax.device_get(_get_sprite_grids_jit(self, state)))

    def agent_colours(self, state: Any) -> Sequence[Colour]:
        """Return the RGB colour that `render` uses for each agent."""
        return AGENT_COLOURS[: len(self.agents)]


@functools.partial(jax.jit, static_argnums=0)
def _get_sprite_grids_jit(env: TiledEnv, state: Any) -> Sequence[Array]:
    return env.get_sprite_grids(state)
