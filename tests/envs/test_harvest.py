import itertools

import grid_harness as harness
import jax
import numpy as np
import pytest
from reference_grid import EAST, NORTH, WEST
from reference_harvest import OUTER_SPAWNS, SITES, WALLS, ReferenceHarvest, get_regrowth_probability
from scipy import stats

from jaxltl_envs import harvest

ENV = harvest.Harvest()
DEFAULT_POSES = [(1, 16, NORTH), (8, 16, NORTH), (15, 16, NORTH), (22, 16, NORTH)]


def make_state(*poses, apples=SITES):
    state = harness.get_initial_state(ENV).replace(apples=np.array([site in apples for site in SITES]))
    return harness.set_agent_poses(state, 24, *poses, *DEFAULT_POSES[len(poses) :])


def test_map_has_published_cell_counts():
    assert (len(WALLS), len(SITES), len(OUTER_SPAWNS)) == (134, 64, 60)
    assert [(cell % 24, cell // 24) for cell in harvest.APPLE_SITES] == SITES


@pytest.mark.slow
def test_random_rollouts_match_reference():
    """Agents start close together with few apples, so that every rule is exercised."""
    rng, initial_states = np.random.default_rng(0), harness.sample_initial_states(ENV, 24)
    corner = [24 * y + x for x in range(5, 9) for y in range(1, 6)]
    initial_states.cells[2:] = [rng.choice(corner, 4, replace=False) for _ in range(22)]
    initial_states = initial_states.replace(apples=rng.random((24, 64)) < np.linspace(1, 0.1, 24)[:, None])
    event_counts = harness.compare_with_reference(
        ENV, ReferenceHarvest, initial_states, rng.integers(-1, 10, (24, 80, 4)), image_interval=25
    )
    event_counts.assert_frequency("regrowth", 0.025)
    for rule in ("double hit", "contest", "respawn", "player_3_apple_collected", "player_0_zapped"):
        assert event_counts.rule_counts[rule], rule


def test_reset_distribution_is_uniform():
    state = harness.sample_initial_states(ENV, 60_000)
    inner = [(7 * 24 + 7, 7 * 24 + 16), (7 * 24 + 16, 7 * 24 + 7)]
    outcomes = [(*pair, *headings) for pair in inner for headings in np.ndindex(4, 4, 4, 4)]
    harness.assert_uniform(np.column_stack([state.cells[:, :2], state.headings]), outcomes)
    harness.assert_uniform(state.cells[:, 2:], itertools.permutations([24 * y + x for x, y in OUTER_SPAWNS], 2))
    assert state.apples.all()


def test_simultaneous_respawns_are_uniform_over_distinct_free_spawns():
    state = make_state((3, 14, NORTH), (5, 5, NORTH), (4, 14, NORTH), (5, 14, NORTH))
    state = harness.sample_next_states(
        ENV, state.replace(absences=np.uint8([0, 1, 1, 0])), [0] * 4, 60_000, lambda state: state
    )
    free_spawns = [24 * y + x for x, y in OUTER_SPAWNS if (x, y) not in [(3, 14), (5, 14)]]
    harness.assert_uniform(state.cells[:, 1:3], itertools.permutations(free_spawns, 2))
    harness.assert_uniform(state.headings[:, 1:3], np.ndindex(4, 4))


@pytest.mark.parametrize(
    ("uniforms", "expected"),
    [
        ((0.0009, 0.0049), [True, True]),
        ((0.0009, 0.0051), [True, False]),
        ((0.0011, 0.0011), [False, False]),
        ((0.0011, 0.0009), [False, True]),
    ],
)
def test_regrown_apple_counts_as_neighbour_in_same_step(uniforms, expected):
    apples = jax.jit(harvest.regrow_apples)(make_state(apples=[(1, 1)]).apples, np.array([1, *uniforms] + [1] * 61))
    assert apples[1:3].tolist() == expected


def test_regrowth_matches_sequential_reference():
    rng = np.random.default_rng(2)
    initial_apples, uniforms = rng.random((300, 64)) < 0.15, np.float32(0.04 * rng.random((300, 64)) ** 2)
    for apples, site_uniforms, actual in zip(
        initial_apples, uniforms, jax.jit(jax.vmap(harvest.regrow_apples))(initial_apples, uniforms), strict=True
    ):
        expected = set(itertools.compress(SITES, apples))
        for site, uniform in zip(SITES, site_uniforms, strict=True):
            if uniform < get_regrowth_probability(site, expected):
                expected.add(site)
        assert set(itertools.compress(SITES, actual.tolist())) == expected


def test_regrowth_frequency_depends_on_neighbour_count():
    """The top sites of three patches, each updated first in its patch, have 1, 2 and 3 neighbouring apples."""
    state = make_state(apples=[(8, 2), (15, 2), (15, 3), (2, 7), (3, 7), (4, 7)])
    apples = harness.sample_next_states(ENV, state, [0] * 4, 200_000, lambda state: state.apples).sum(axis=0)
    for site, probability in [((8, 1), 0.001), ((15, 1), 0.005), ((3, 6), 0.025)]:
        assert stats.binomtest(apples[SITES.index(site)], 200_000, probability).pvalue > harness.SIGNIFICANCE


def test_pooled_apple_matches_published_values():
    image = 255 * jax.jit(harvest.Harvest(observation="rgb").observe)(make_state())
    assert image.shape == (4, 36, 48, 3)
    expected = [[(157.5, 119.5, 80), (157.5, 119.5, 80)], [(155.25, 117.25, 77.75), (148.125, 105.625, 71.0625)]]
    np.testing.assert_allclose(image[0, 2:4, 2:4], expected, rtol=1e-6)


@pytest.mark.slow
def test_agents_never_overlap_and_empty_patch_never_regrows():
    rng, initial_states = np.random.default_rng(1), harness.sample_initial_states(ENV, 64)
    initial_states = initial_states.replace(apples=rng.random((64, 64)) < 0.2)
    state = harness.run_episodes(ENV, initial_states, rng.integers(0, 8, (64, 1000, 4))).state
    assert not np.isin(state.cells, [24 * y + x for x, y in WALLS]).any()
    for i, j in itertools.combinations(range(4), 2):
        assert not (state.present[..., i] & state.present[..., j] & (state.cells[..., i] == state.cells[..., j])).any()
    assert (state.absences.max(), state.cooldowns.max()) == (4, 2)
    assert not state.cooldowns[~state.present].any()
    patch_has_apples = state.apples[..., [x <= 3 and y <= 3 for x, y in SITES]].any(axis=-1)
    assert not patch_has_apples.all()
    assert (patch_has_apples[:, 1:] <= patch_has_apples[:, :-1]).all()


def get_beam_cells(step):
    """Return the cells in the beam layer of agent 0's observation. Agent 0 must be present."""
    return {(x, y) for y, x in np.argwhere(step.observations[0, 1296:1728].reshape(18, 24))}


@pytest.mark.slow
def test_nearest_apple_is_three_moves_from_inner_spawn():
    episode = harness.ScriptedEpisode("harvest", make_state((7, 7, NORTH)), [[1, 0, 0, 0]] * 3)
    assert episode.initial_observations.shape == (4, 2594)
    assert episode.initial_observations[0, [607, 1039, 1728, 1904]].tolist() == [0.25, 0.25, 1, 1]
    step = episode[3]
    assert (episode[2].atoms, harness.get_positions(step.state, 24)[0]) == (set(), (7, 4))
    assert step.native == step.handcrafted == step.monitors == episode[1000].objective == [1, 0, 0, 0]
    assert step.objective == episode[999].objective == [0, 0, 0, 0]


def test_collected_apple_can_regrow_in_same_step():
    site = SITES.index((7, 4))
    grown = harness.sample_next_states(
        ENV, make_state((7, 5, NORTH)), [1, 0, 0, 0], 20_000, lambda state: state.apples[site]
    )
    assert stats.binomtest(grown.sum(), 20_000, 0.025).pvalue > harness.SIGNIFICANCE


def test_lower_index_fires_first_and_victim_respawns_after_four_steps():
    episode = harness.ScriptedEpisode("harvest", make_state((10, 5, EAST), (13, 5, WEST)), [[7, 7, 0, 0]] * 4)
    step = episode[1]
    assert get_beam_cells(step) == {(11, 5), (12, 5), (13, 5), *itertools.product((10, 11, 12), (4, 6))}
    assert step.atoms == {"player_1_zapped", "player_1_zapped_ever", "zapped", "zapped_ever"}
    assert episode[2].atoms == {"player_1_zapped_ever", "zapped_ever"}
    assert (step.handcrafted, step.native, step.monitors) == ([0, -1, 0, 0], [0] * 4, [0, 2, 0, 0])
    observations = episode.steps.observations[:5]
    assert observations[:, 1, :-1].any(axis=1).tolist() == [False] * 4 + [True]
    assert observations[:, 1, -1].tolist() == [2] * 5
    assert harness.get_positions(episode[5].state, 24)[1] in OUTER_SPAWNS
    assert observations[:4, 0, 1728].tolist() == [0, 0.5, 1, 0]


def test_wall_blocks_rays_independently():
    step = harness.ScriptedEpisode(
        "harvest", make_state((10, 7, EAST), (12, 8, NORTH), (13, 7, NORTH)), [[7, 0, 0, 0]]
    )[1]
    assert get_beam_cells(step) == set(itertools.product((10, 11, 12), (6, 8)))
    assert step.monitors == [0, 2, 0, 0]


def test_occupied_and_contested_targets_block_moves():
    step = harness.ScriptedEpisode("harvest", make_state((4, 12, EAST), (5, 12, EAST), (7, 12, WEST)), [[1, 1, 1, 0]])[
        1
    ]
    assert harness.get_positions(step.state, 24)[:3] == [(4, 12), (5, 12), (7, 12)]


def test_handcrafted_reward_matches_monitor_transitions():
    rng, transitions = np.random.default_rng(3), set()
    initial_state = make_state((7, 5, NORTH), (9, 5, WEST), (6, 4, EAST), (10, 4, WEST))
    for _ in range(12):
        steps = harness.ScriptedEpisode("harvest", initial_state, rng.integers(0, 8, (1000, 4))).steps
        monitors, next_monitors = np.vstack([[0] * 4, steps.monitors[:-1]]), steps.monitors
        np.testing.assert_array_equal(
            steps.handcrafted, (monitors != next_monitors) * np.array([0, 1, -1])[next_monitors]
        )
        transitions |= set(zip(monitors.flat, next_monitors.flat, steps.native.flat, strict=True))
    assert {(0, 1, 1), (0, 2, 0), (1, 2, 0), (1, 1, 1), (2, 2, 1)} <= transitions


def test_near_observation_matches_reference_at_every_pose():
    rng = np.random.default_rng(0)
    poses = [(x, y, heading) for x, y, heading in np.ndindex(24, 18, 4) if (x, y) not in WALLS]
    cells = np.array([24 * y + x for x, y, _ in poses])[:, None] + [0, 1, -24, 50]
    states = jax.tree.map(lambda leaf: np.broadcast_to(leaf, (len(poses), *leaf.shape)), make_state()).replace(
        cells=(cells % 432).astype(np.int16),
        headings=np.uint8([[heading, *rng.integers(4, size=3)] for *_, heading in poses]),
        absences=np.uint8(rng.random(cells.shape) < 0.1),
        apples=rng.random((len(poses), 64)) < 0.7,
    )
    observations = np.asarray(jax.jit(jax.vmap(harvest.Harvest(observation="near").observe))(states))
    for index, (x, y, heading) in enumerate(poses):
        east, south = [(0, -1), (1, 0), (0, 1), (-1, 0)][heading]
        view = [
            ((x + ahead * east - right * south) % 24, (y + ahead * south + right * east) % 18)
            for ahead in range(3, -2, -1)
            for right in range(-2, 3)
        ]
        is_present = states.absences[index] == 0
        apples = set(itertools.compress(SITES, states.apples[index]))
        agents = {(cell % 24, cell // 24) for cell in states.cells[index, is_present]}
        flags = [cell in layer for layer in (apples, WALLS, agents) for cell in view]
        expected = np.concatenate([flags, np.eye(24)[x], np.eye(18)[y], np.eye(4)[heading]]) * is_present[0]
        np.testing.assert_array_equal(observations[index, 0], expected)
