"""Harvest: four agents share an orchard and can zap each other. Each must collect an apple and never be zapped."""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jax.typing import ArrayLike

import jaxltl
from jaxltl_envs.melting_pot.atoms import make_agent_names, make_atom_names, make_atoms, stack_agent_atoms
from jaxltl_envs.melting_pot.base import TiledEnv
from jaxltl_envs.melting_pot.board import (
    INVALID_CELL,
    NEARBY_CELL_COUNT,
    Beam,
    Board,
    build_cell_index,
    index_table,
    move_agents,
    rasterize_cells,
    sample_distinct_pair,
    sample_unused_index,
    scatter_to_board,
    turn_agents,
    uniform_to_index,
    unpack_bitmasks,
    update_zapper,
)
from jaxltl_envs.melting_pot.presets import (
    DEFAULT_IQL,
    DEFAULT_PPO,
    DEFAULT_PRESET,
    REFERENCE_IQL,
    REFERENCE_PPO,
    make_presets,
)
from jaxltl_envs.melting_pot.tiles import (
    AGENT_COLOURS,
    ALL_PIXELS,
    BEVEL,
    COLUMN,
    DISC,
    LIGHT_STONE,
    ROW,
    YELLOW,
    Tileset,
    make_agent_sprites,
    make_sprite,
)
from jaxltl_envs.overrides import make_step_overrides

MAP = (
    "########################",
    "#aaa....b......c....ddd#",
    "#aa....bbb....ccc....dd#",
    "#a....bbbbb..ccccc....d#",
    "#......bbb....ccc......#",
    "#.......b......c.......#",
    "#..e................f..#",
    "#.eee..I...##...I..fff.#",
    "#eeeee............fffff#",
    "#.eee..##########..fff.#",
    "#..e.......##.......f..#",
    "##########.##.##########",
    "#..........##..........#",
    "#..##################..#",
    "#..OOOOOOOOOOOOOOOOOO..#",
    "#.OOOOOOOOOOOOOOOOOOOO.#",
    "#OOOOOOOOOOOOOOOOOOOOOO#",
    "########################",
)
"""`#` is a wall, `I` an inner and `O` an outer spawn, and `a` to `f` are the apple sites of six patches."""

BOARD = Board(len(MAP[0]), len(MAP))
COOLDOWN_STEPS, RESPAWN_STEPS = 2, 4
REGROWTH_PROBABILITIES = (0.001, 0.005, 0.025)
"""Per-step probability for an empty site with one, two, and three or more apples within a distance of 2."""

_SYMBOLS = np.array(list("".join(MAP)))
_CELLS = np.arange(BOARD.size, dtype=np.int16)
_WALLS = _SYMBOLS == "#"
_INNER_SPAWNS, _OUTER_SPAWNS = _CELLS[_SYMBOLS == "I"], _CELLS[_SYMBOLS == "O"]
APPLE_SITES = _CELLS[np.char.islower(_SYMBOLS)]
"""The cells on which apples grow, in row-major order."""

_BEAM = Beam(BOARD, _WALLS, [[(1, 0), (2, 0), (3, 0)], [(1, -1), (2, -1)], [(1, 1), (2, 1)], [(0, -1)], [(0, 1)]])
_GRASS = ((ALL_PIXELS, (104, 154, 75)), (ROW % 3 == 1, (92, 142, 63)))
APPLE, FLOOR, WALL, FERTILE, BARREN = range(5)


class HarvestState(struct.PyTreeNode):
    """The state of `Harvest`.

    Attributes:
        cells: Cell indices, shape [agents].
        headings: Shape [agents].
        cooldowns: Steps until each agent can zap again, shape [agents].
        absences: Steps until each agent respawns, or 0 if it is present. Shape [agents].
        fed: Whether each agent has collected an apple in this episode, shape [agents].
        zapped: Whether each agent has been hit in this episode, shape [agents].
        apples: Whether each of `APPLE_SITES` has an apple, shape [sites].
        marks: The cells that each beam covered on this step, padded with `INVALID_CELL`. Shape [agents, beam size].
    """

    cells: Array
    headings: Array
    cooldowns: Array
    absences: Array
    fed: Array
    zapped: Array
    apples: Array
    marks: Array

    @property
    def present(self) -> Array:
        return self.absences == 0

    @property
    def occupied_cells(self) -> Array:
        """`cells`, with `INVALID_CELL` for absent agents."""
        return jnp.where(self.present, self.cells, INVALID_CELL)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Harvest(TiledEnv):
    """Each agent observes the whole map. The structured observation of an absent agent is all zeros."""

    horizon: int = 1000

    agents: ClassVar = make_agent_names(4)
    num_actions: ClassVar = 8
    atoms: ClassVar = (
        *make_atom_names(agents, "apple_collected", "zapped", "punishment_received"),
        *make_atom_names(agents, "apple_collected_ever", "zapped_ever", "punishment_received_ever"),
        "any_harvest_reward",
        "stochastic_termination",
    )
    tileset: ClassVar = Tileset(
        [
            make_sprite(*_GRASS, (DISC, (214, 88, 88)), (np.s_[4:, 4], (155, 55, 55))),
            make_sprite((ALL_PIXELS, (212, 198, 175)), (np.s_[::3, ::3], (204, 190, 167))),
            make_sprite((ALL_PIXELS, (92, 94, 98)), (BEVEL, LIGHT_STONE)),
            make_sprite(*_GRASS),
            make_sprite((ALL_PIXELS, (172, 154, 128))),
        ],
        [make_sprite(), make_sprite(((ROW == 4) | (COLUMN == 4), YELLOW))],
        make_agent_sprites(AGENT_COLOURS),
    )

    def reset(self, key: Array) -> HarvestState:
        """Place agents 0 and 1 on the inner spawns and the others on outer spawns, with an apple on every site."""
        inner_uniforms, outer_uniforms, heading_uniforms = jnp.split(jax.random.uniform(key, (8,)), [2, 4])
        return HarvestState(
            cells=jnp.append(
                index_table(_INNER_SPAWNS, sample_distinct_pair(len(_INNER_SPAWNS), inner_uniforms)),
                index_table(_OUTER_SPAWNS, sample_distinct_pair(len(_OUTER_SPAWNS), outer_uniforms)),
            ),
            headings=uniform_to_index(4, heading_uniforms).astype(jnp.uint8),
            cooldowns=jnp.zeros(4, jnp.uint8),
            absences=jnp.zeros(4, jnp.uint8),
            fed=jnp.zeros(4, bool),
            zapped=jnp.zeros(4, bool),
            apples=jnp.ones(len(APPLE_SITES), bool),
            marks=jnp.full((4, _BEAM.size), INVALID_CELL, jnp.int16),
        )

    def step(self, key: Array, state: HarvestState, actions: Array) -> tuple[HarvestState, jaxltl.Events]:
        """Apply `actions`, shape [agents]. The order is: respawn, turn, zap, move, collect, regrow."""
        spawn_uniforms, heading_uniforms, regrowth_uniforms = jnp.split(
            jax.random.uniform(key, (8 + len(APPLE_SITES),)), [4, 8]
        )
        state = _respawn_agents(state, spawn_uniforms, heading_uniforms)
        state_before_zap = state.replace(headings=turn_agents(state.headings, actions * state.present))
        state = _fire_zappers(state_before_zap, actions)
        hit = state_before_zap.present & ~state.present

        targets = BOARD.get_move_targets(state.cells, state.headings, actions * state.present)
        state = state.replace(cells=move_agents(state.cells, targets, index_table(_WALLS, targets), state.present))

        site_indices = index_table(_SITE_INDEX, state.cells)
        collected = state.present & (site_indices != INVALID_CELL) & state.apples[site_indices]
        apples = regrow_apples(
            state.apples & (rasterize_cells(APPLE_SITES, state.occupied_cells) == 0), regrowth_uniforms
        )
        state = state.replace(apples=apples, fed=state.fed | collected, zapped=state.zapped | hit)

        all_false = jnp.zeros(4, bool)
        atoms = {
            **make_atoms("apple_collected", collected),
            **make_atoms("apple_collected_ever", state.fed),
            **make_atoms("zapped", hit),
            **make_atoms("zapped_ever", state.zapped),
            **make_atoms("punishment_received", all_false),
            **make_atoms("punishment_received_ever", all_false),
            "any_harvest_reward": collected.any(),
            "stochastic_termination": jnp.array(False),
        }
        return state, jaxltl.Events(atoms, rewards=collected.astype(jnp.float32))

    def encode_layers(self, state: HarvestState) -> list[tuple[ArrayLike, int]]:
        """Return apples, agent ids, headings, beams, zapper readiness, the observer's cell and the terrain."""
        layers = [
            (scatter_to_board(state.apples, _SITE_INDEX), 1),
            (rasterize_cells(_CELLS, state.occupied_cells, np.arange(1, 5)), 4),
            (rasterize_cells(_CELLS, state.occupied_cells, state.headings + 1), 4),
            (rasterize_cells(_CELLS, state.marks), 1),
            (COOLDOWN_STEPS - state.cooldowns[:, None], COOLDOWN_STEPS),
            (state.cells[:, None] == _CELLS, 1),
            (_get_terrain(state), 4),
        ]
        return [(codes * state.present[:, None], divisor) for codes, divisor in layers]

    def encode_local_view(self, state: HarvestState) -> list[Array]:
        """Return flags for nearby apples, walls and agents, then the one-hot column, row and heading."""
        cells, headings = state.cells, state.headings
        y, x = divmod(cells.astype(jnp.int32), BOARD.width)
        bitmasks = [
            BOARD.pack_nearby_objects(cells, headings, APPLE_SITES, state.apples),
            BOARD.pack_nearby_terrain(cells, headings, _WALLS),
            BOARD.pack_nearby_objects(cells, headings, cells, state.present),
            1 << x,
            1 << y,
            1 << headings.astype(jnp.int32),
        ]
        widths = np.array([NEARBY_CELL_COUNT] * 3 + [BOARD.width, BOARD.height, 4])
        mask_indices, bit_indices = np.nonzero(np.arange(widths.max()) < widths[:, None])
        return [unpack_bitmasks([bitmask * state.present for bitmask in bitmasks], mask_indices, bit_indices)]

    def get_sprite_grids(self, state: HarvestState) -> Sequence[Array]:
        """Return the terrain, beam and agent sprites, each of shape [height, width]."""
        terrain_sprites = jnp.where(scatter_to_board(state.apples, _SITE_INDEX), APPLE, _get_terrain(state))
        agent_sprites = rasterize_cells(_CELLS, state.occupied_cells, 1 + 4 * np.arange(4) + state.headings)
        return [
            layer.reshape(BOARD.height, BOARD.width)
            for layer in (terrain_sprites, rasterize_cells(_CELLS, state.marks), agent_sprites)
        ]


def _respawn_agents(state: HarvestState, spawn_uniforms: Array, heading_uniforms: Array) -> HarvestState:
    """Decrement `absences` and respawn agents, in index order, on free outer spawns. Uniforms have shape [agents]."""
    is_respawning = state.absences == 1
    spawn_indices = index_table(build_cell_index(_OUTER_SPAWNS, BOARD.size), state.cells)
    used_spawns = jnp.where(state.present, spawn_indices, INVALID_CELL)
    for agent_index, spawn_uniform in enumerate(spawn_uniforms):
        free_spawn = sample_unused_index(len(_OUTER_SPAWNS), jnp.delete(used_spawns, agent_index), spawn_uniform)
        used_spawns = jnp.where(is_respawning & (np.arange(4) == agent_index), free_spawn, used_spawns)
    return state.replace(
        cells=jnp.where(is_respawning, index_table(_OUTER_SPAWNS, used_spawns), state.cells),
        headings=jnp.where(is_respawning, uniform_to_index(4, heading_uniforms).astype(jnp.uint8), state.headings),
        absences=state.absences - ~state.present,
    )


def _fire_zappers(state: HarvestState, actions: Array) -> HarvestState:
    """Fire in agent order. An agent that is hit is removed before it can fire."""
    present, cooldowns, beam_cells = state.present, [], []
    for agent_index, cells in enumerate(_BEAM.get_cells(state.cells, state.headings)):
        fires, cooldown = update_zapper(
            state.cooldowns[agent_index], actions[agent_index], present[agent_index], COOLDOWN_STEPS
        )
        covered_cells = _BEAM.truncate_rays(cells, ((cells[:, None] == state.cells) & present).any(axis=1), fires)
        present &= rasterize_cells(state.cells, covered_cells) == 0
        cooldowns.append(cooldown)
        beam_cells.append(covered_cells)
    return state.replace(
        cooldowns=jnp.stack(cooldowns) * present,
        absences=jnp.where(state.present & ~present, RESPAWN_STEPS, state.absences),
        marks=jnp.stack(beam_cells),
    )


# Sites of different patches are never neighbours. Each patch is therefore stored as one bitmask, with a bit per site,
# and the sequential regrowth update runs on all patches in parallel.
_SITE_INDEX = build_cell_index(APPLE_SITES, BOARD.size)
_SITE_PATCH = np.unique(_SYMBOLS[APPLE_SITES], return_inverse=True)[1]
_SITE_BIT_INDEX = np.tril(_SITE_PATCH[:, None] == _SITE_PATCH, k=-1).sum(axis=1)
_SITE_BIT = (1 << _SITE_BIT_INDEX).astype(np.int32)
_SITE_COORDINATES = np.stack(np.divmod(APPLE_SITES, BOARD.width), axis=1)
_NEIGHBOUR_BITMASKS = (np.linalg.norm(_SITE_COORDINATES[:, None] - _SITE_COORDINATES, axis=2) <= 2) @ _SITE_BIT
_SITES_BY_BIT_INDEX = np.full((_SITE_BIT_INDEX.max() + 1, _SITE_PATCH.max() + 1), INVALID_CELL)
_SITES_BY_BIT_INDEX[_SITE_BIT_INDEX, _SITE_PATCH] = np.arange(len(APPLE_SITES))
_BITS_BY_BIT_INDEX = np.where(_SITES_BY_BIT_INDEX == INVALID_CELL, 0, _SITE_BIT[_SITES_BY_BIT_INDEX])


def _pack_patch_bitmasks(apples: Array) -> Array:
    return (apples[_SITES_BY_BIT_INDEX] * _BITS_BY_BIT_INDEX).sum(axis=0)


def regrow_apples(apples: Array, uniforms: Array) -> Array:
    """Regrow apples site by site in row-major order, so a new apple counts as a neighbour of subsequent sites.

    Args:
        apples: Whether each site has an apple, shape [sites].
        uniforms: Samples in [0, 1), shape [sites].

    Returns:
        The updated flags, shape [sites].
    """
    patch_bitmasks = _pack_patch_bitmasks(apples)
    for sites, bits in zip(_SITES_BY_BIT_INDEX, _BITS_BY_BIT_INDEX, strict=True):
        neighbour_count = lax.population_count(patch_bitmasks & _NEIGHBOUR_BITMASKS[sites])
        probability = jnp.select(
            [neighbour_count >= 3, neighbour_count == 2, neighbour_count == 1], REGROWTH_PROBABILITIES[::-1], 0.0
        )
        patch_bitmasks |= jnp.where(uniforms[sites] < probability, bits, 0)
    return unpack_bitmasks(jnp.unstack(patch_bitmasks), _SITE_PATCH, _SITE_BIT_INDEX)


def _get_terrain(state: HarvestState) -> Array:
    fertile = _pack_patch_bitmasks(state.apples)[_SITE_PATCH] & _NEIGHBOUR_BITMASKS != 0
    site_terrain = scatter_to_board(jnp.where(fertile, FERTILE, BARREN).astype(jnp.uint8), _SITE_INDEX)
    return jnp.maximum(site_terrain, np.where(_WALLS, WALL, FLOOR).astype(np.uint8))


def compute_first_apple_reward(transition: jaxltl.Transition) -> Array:
    """Return 1 for an agent's first apple and -1 for its first hit, and 0 after that hit. Shape [agents]."""
    return ~transition.state.zapped * (
        ~transition.state.fed * stack_agent_atoms(transition, "apple_collected")
        - stack_agent_atoms(transition, "zapped")
    )


TASK = jaxltl.Task(
    name="harvest",
    env=Harvest(),
    goals={
        agent: jaxltl.Goal(f"(G !{agent}_zapped) & (F {agent}_apple_collected)", threshold)
        for agent, threshold in zip(Harvest.agents, (0.8, 0.7, 0.3, 0.2), strict=True)
    },
    handcrafted=compute_first_apple_reward,
    presets=make_presets(
        Harvest(observation="near"),
        learners=(
            DEFAULT_PPO.replace(
                steps=7_000_000,
                restart_probability=0.8,
                discount=0.99,
                gae_lambda=0.9,
                entropy_weight=0.003,
                entropy_decay=0.05,
            ),
            DEFAULT_IQL,
        ),
        # A PR2 head has 4,096 outputs in Harvest.
        overrides=make_step_overrides(
            {"*ippo_cer*": 700_000, "hc_ippo": 1_000_000, "*pr2_*": 100_000, "pr2_ippo_cer*": 40_000}
        ),
        # A hindsight search overflows long before a goal is decided, so it is not worth compiling.
        checks=dataclasses.replace(DEFAULT_PRESET.checks, search_steps=250_000, search_episodes=256, hindsight_steps=0),
        reference=(
            REFERENCE_PPO.replace(learning_rate_decay=0.0, gae_lambda=1.0),
            REFERENCE_IQL.replace(discount=0.99),
        ),
    ),
)
