"""Nash value iteration, against closed forms, NumPy counts and the exact model."""

import collections
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toy_games import HiddenCoin, make_corridor_game, make_uniform_profile

import jaxltl
from jaxltl.learners.nash_vi.allocation import compute_entry_weights, sample_entries
from jaxltl.learners.nash_vi.counts import Capacities, OutcomeCounts
from jaxltl.learners.nash_vi.outcomes import Outcome
from jaxltl.learners.nash_vi.policy import get_table_shape, make_observation_policies
from jaxltl.learners.tabular import find_tabular_learner
from jaxltl.normal_form.stage_games import select_pure_profiles
from jaxltl.verify.exact.values import compute_exact_values

KEY = jax.random.key(0)
SMALL_SETTINGS = {"steps": 400_000, "num_envs": 16, "num_steps": 4, "restart_entries": 64}


@dataclasses.dataclass(frozen=True)
class GatedPennies:
    """A gate opens with probability 0.6 if all agents play 1. One round of three-agent matching pennies follows.

    A match of `a` and `b` on 0 counts with probability 1/2. The transition probabilities are not declared.
    """

    horizon: int = 3

    agents = ("a", "b", "c")
    num_actions = 2
    atoms = ("a_wins", "b_wins", "c_wins")

    def reset(self, key):
        return jnp.zeros((), bool)

    def step(self, key, is_open, actions):
        sample, (a, b, c) = jax.random.uniform(key), actions
        wins = [(a == b) & ((a == 1) | (sample < 0.5)), b == c, c != a]
        atoms = {name: is_open & has_won for name, has_won in zip(self.atoms, wins, strict=True)}
        return actions.all() & (sample < 0.6), jaxltl.Events(atoms, terminated=is_open)

    def observe(self, is_open):
        return jnp.full((3, 1), is_open, jnp.float32)


@pytest.fixture(scope="module")
def pennies_game():
    return jaxltl.BoolRewardWrapper(GatedPennies(), {agent: f"F {agent}_wins" for agent in GatedPennies.agents})


@pytest.mark.slow
def test_three_agents_reach_analytic_mixed_equilibrium(pennies_game):
    default_learner = find_tabular_learner(pennies_game)
    assert isinstance(default_learner.settings, jaxltl.NashVISettings)
    learner = default_learner.replace(settings=default_learner.settings.replace(**SMALL_SETTINGS))
    state, curves = learner.train(KEY)
    open_state = pennies_game.init_from_env_state(np.True_).replace(clock=1)
    log_probs, _ = jax.jit(learner.profile(state).act)(((),) * 3, jaxltl.View(pennies_game, open_state, False))
    np.testing.assert_allclose(np.exp(log_probs)[:, 0], [1 / 2, 2 / 3, 1 / 2], atol=0.02)
    open_probability = 1 - 0.4**2
    expected_values = open_probability * np.array([1 / 3, 1 / 2, 1 / 2])
    np.testing.assert_allclose(state.model.solution.values[:, 0, 0], expected_values, atol=0.02)

    visits = np.asarray(state.model.counts.visits)
    assert curves.steps[-1] == visits.sum() + len(curves.steps) * 16 * 4
    # At the closed gate, joint action 7 is played, 3 is a unilateral deviation from it, and 1 takes two deviations.
    assert visits[7] > visits[3] > 1.2 * visits[1] > 0


@pytest.mark.slow
def test_responder_matches_exact_best_response_with_timeout_and_masks():
    game = make_corridor_game(goals={"left": "F (left_far & right_far & timeout)", "right": "F right_far"})
    profile = make_uniform_profile(game)
    capacities = {"state_capacity": 16, "outcome_capacity": 32, "successor_capacity": 1}
    learner = jaxltl.learner("nashvi", game.replace(full_information=True), **SMALL_SETTINGS, **capacities)
    learner = learner.responding(profile, "left")
    state, _ = learner.train(KEY)
    expected = compute_exact_values(game, profile).best_response[0]
    assert 0 < expected < 1
    assert state.model.solution.values[0, 0, 0] == pytest.approx(expected, abs=1e-5)
    assert compute_exact_values(game, learner.profile(state)).satisfaction[0] == pytest.approx(expected, abs=1e-5)


@pytest.fixture(scope="module")
def count_samples():
    """Return a function that counts the next states `cells`, [12, 16], of the first state's `entries`, [12]."""
    game = make_corridor_game()

    @jax.jit
    def count(entries, cells, letters):
        counts = OutcomeCounts.create_empty(game, KEY, Capacities(states=8, outcomes=10, successors=6))
        letters = jnp.stack([letters] * 2, axis=-1)
        return counts.add_samples(entries, Outcome(jnp.stack([cells] * 2, axis=-1), letters, letters, cells < 0))

    return count


def test_counts_match_counter_when_entries_repeat(count_samples):
    generator = np.random.default_rng(0)
    entries, cells = generator.integers(4, size=12), generator.integers(-2, 5, size=(12, 16))
    counts = jax.device_get(count_samples(entries, cells, np.zeros_like(cells)))
    # Negative cells terminate the episode, so they are one outcome.
    expected = collections.Counter(zip(np.repeat(entries, 16), np.maximum(cells, -1).ravel(), strict=True))
    next_cells = np.array([*counts.states[:, 0], -1])[counts.next_rows]
    actual = {
        (entry, next_cells[counts.successors[entry, slot]]): counts.counts[entry, slot]
        for entry, slot in np.argwhere(counts.counts)
    }
    assert actual == expected
    assert not counts.slots_overflowed


@pytest.mark.parametrize(
    ("cells", "letters", "message"),
    [
        (np.arange(12)[:, None] % 9, 0, "state_capacity=8"),
        (0, np.arange(12)[:, None], "outcome_capacity=10"),
        (np.arange(16) % 7, 0, "successor_capacity=6"),
    ],
)
def test_overflow_error_names_capacity(count_samples, cells, letters, message):
    game = make_corridor_game(full_information=True)
    learner = jaxltl.learner("nashvi", game, state_capacity=8, outcome_capacity=10, successor_capacity=6)
    counts = count_samples(np.arange(12), *(np.broadcast_to(array, (12, 16)) for array in (cells, letters)))
    state = jax.eval_shape(learner.init, KEY)
    with pytest.raises(jaxltl.UsageError, match=message):
        learner.check_state(state.replace(model=state.model.replace(counts=counts)))


def test_allocation_fills_deficits_of_unmasked_entries():
    @jax.jit
    def select_entries(visits, plays, entry_mask):
        return sample_entries(KEY, visits, compute_entry_weights(plays, (2, 2)), entry_mask, 1.0, (1000, 1))

    plays, entry_mask = np.array([8.0, 0, 0, 0]), np.array([True, True, False, True])
    # Entry 0 has 8 plays and 4 from each agent's deviations, and entry 1 has 4. Entry 3 takes two deviations.
    shares = np.array([16, 4, 0, 0]) ** (2 / 3)
    visits = np.array([2500, 500, 0, 0])
    expected = shares / shares.sum() * 4000 - visits
    np.testing.assert_allclose(np.bincount(select_entries(visits, plays, entry_mask), minlength=4), expected, atol=2)


@pytest.mark.parametrize(("tolerance", "expected_value"), [(0.001, 0.1), (0.01, 0.9)])
def test_tolerance_admits_pure_profile_of_higher_welfare(tolerance, expected_value):
    dilemma = np.array([[0.9, 0.0], [0.905, 0.1]], np.float32)
    select = jax.jit(select_pure_profiles, static_argnums=2)
    result = select(np.stack([dilemma, dilemma.T])[..., None], np.ones((2, 2, 1), bool), "payoff_dominant", tolerance)
    np.testing.assert_allclose(result.values, expected_value)


@pytest.mark.parametrize(
    ("make_game", "overrides", "message"),
    [
        (
            lambda: jaxltl.BoolRewardWrapper(HiddenCoin(), dict.fromkeys(HiddenCoin.agents, "F right")),
            {},
            "hidden from",
        ),
        (lambda: make_corridor_game(observe_time=False), {}, "observe_time=False"),
        (lambda: make_corridor_game(reward="native"), {}, "reward='native'"),
        (lambda: jaxltl.task("aloha/11").game(), {}, "2,048 joint actions"),
        (make_corridor_game, {"early_reward": True}, "omit early_reward"),
        (make_corridor_game, {"samples_per_entry": 512}, "samples_per_entry is 2,105,344"),
        (make_corridor_game, {"state_capacity": 5}, "a table of 5 environment states"),
        (make_corridor_game, {"state_capacity": 10**8, "outcome_capacity": 1, "successor_capacity": 1}, "GiB"),
    ],
)
def test_unsupported_configuration_is_rejected(make_game, overrides, message):
    with pytest.raises(jaxltl.UsageError, match=message):
        jaxltl.learner("nashvi", make_game(), **overrides)


def test_policy_indexed_by_observation_ignores_hidden_state():
    @dataclasses.dataclass(frozen=True)
    class HalfObserved(GatedPennies):
        def reset(self, key):
            return jnp.zeros((), jnp.int32)

        def observe(self, state):
            return jnp.full((3, 1), state // 2, jnp.float32)

    game = jaxltl.BoolRewardWrapper(HalfObserved(), dict.fromkeys("abc", "F a_wins"), observe_monitors=True)
    # Rows 0 to 2 hold the states 2, 0 and 1, and row 3 is unused. Only the row of state 0 plays action 1.
    states = np.array([2, 0, 1, 9], np.int32)
    weights = np.broadcast_to(np.eye(2, dtype=np.uint16)[[0, 1, 0, 0], None], get_table_shape(game, 4))
    (policy,) = make_observation_policies(game, {0: weights}, states, 3)

    def get_action_probability(state):
        return policy((), jaxltl.View(game, game.init_from_env_state(state), True), 0)[0].probs[1]

    assert policy.input_scope == "observation"
    np.testing.assert_allclose(jax.vmap(get_action_probability)(np.array([0, 1, 2, 3, 9], np.int32)), [1, 1, 0, 0, 0.5])
    for option in ("observe_monitors", "observe_time"):
        with pytest.raises(jaxltl.UsageError, match=f"trained with {option}=True"):
            policy.check_game(game.replace(**{option: False}), 0)
