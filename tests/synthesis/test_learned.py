"""Steered rewards, starting from a profile, and the rounds of learned candidates."""

import dataclasses
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxltl
from jaxltl.errors import TableOverflowError
from jaxltl.learners.shaping import Steering
from jaxltl.synthesis import learned
from jaxltl.synthesis.specification import Specification
from jaxltl.synthesis.steering import group_by_monitor, make_steerings, raise_weights

KEY = jax.random.key(0)
SMALL = {"num_envs": 32, "num_steps": 4, "hidden": (8,), "minibatches": 1, "restart_probability": 0.0}


@dataclasses.dataclass(frozen=True)
class Favor:
    """Each agent's action 1 helps the next agent, and its action 2 harms it. No action affects the agent itself."""

    agents = ("a", "b", "c")
    atoms = tuple(f"{event}_{agent}" for event in ("helped", "harmed") for agent in "abc")
    num_actions, horizon, deterministic = 3, 2, True

    def reset(self, key):
        return jnp.zeros(())

    def step(self, key, state, actions):
        received = jnp.roll(actions, 1)
        values = jnp.unstack(jnp.concatenate([received == 1, received == 2]))
        return state, jaxltl.Events(dict(zip(self.atoms, values, strict=True)))

    def observe(self, state):
        return jnp.ones((3, 1))


GAME = jaxltl.BoolRewardWrapper(
    Favor(),
    {
        "a": "P[F helped_a & G !harmed_a] >= 0.9",
        "b": "P[F helped_b & G !harmed_b] >= 0.9",
        "c": "P[F helped_c] >= 0.9",
    },
)


def test_steering_adds_weighted_outcomes_of_others_only():
    profile = jaxltl.Profile.from_logits(lambda _: jnp.zeros((3, 3)))
    _, window = jaxltl.rollout(profile, jaxltl.Runner.start(GAME, profile, KEY, 64), KEY, 2)
    weights, penalties = np.array([1.0, 2.0, 4.0]), np.array([8.0, 16.0, 32.0])
    learner = jaxltl.learner("ippo", GAME).replace(steering=Steering(weights, penalties))

    received = np.roll(window.actions, 1, axis=-1)
    is_rejected = (received == 2).any(axis=0) & [True, True, False]
    is_satisfied = (received == 1).any(axis=0) & ~is_rejected
    # The goal of c cannot be rejected for good, and the episode's end is no rejection.
    outcomes = weights * is_satisfied - penalties * is_rejected
    for agent in range(3):
        expected = is_satisfied[:, agent] + np.delete(outcomes, agent, axis=1).sum(axis=1)
        np.testing.assert_allclose(learner.variants(window, agent, KEY).rewards[0].sum(axis=0), expected)


def test_steerings_follow_specification_and_monitors():
    specification = Specification.for_game(GAME, require=["a"], maximize="b")
    penalty, reward, own = make_steerings(GAME, specification).values()
    assert (penalty.rejection_penalties.tolist(), reward.acceptance_weights.tolist()) == ([1, 1, 0], [1, 1, 0])
    assert not np.any(jax.tree.leaves(own))
    raised = raise_weights(reward, specification, np.array([0.4, 0.0, 0.0]))
    np.testing.assert_allclose(raised.acceptance_weights, [2.5, 1, 0])
    assert list(make_steerings(GAME, Specification.for_game(GAME, ["c"], "c"))) == [
        "reward for the others' goals",
        "own goals",
    ]
    assert group_by_monitor(GAME) == (("a", "b"),)


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "settings"), [("ippo", {"share_parameters": [["a", "b"]]}), ("iql", {})])
def test_learner_starts_with_the_policies_of_a_profile(algorithm, settings):
    learner = jaxltl.learner(algorithm, GAME, hidden=(8,), num_envs=4, **settings)
    # Every parameter is 1 for a and b, which may share them, and 2 for c.
    shapes = learner.profile_shapes()
    profile = shapes.replace("c", jax.tree.map(lambda leaf: np.full(leaf.shape, 2, leaf.dtype), shapes["c"]))
    for agent in "ab":
        profile = profile.replace(agent, jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype), shapes[agent]))
    started = learner.start_from(profile)
    actual = jax.jit(lambda key: started.profile(started.init(key)))(KEY)
    for agent in "abc":
        jax.tree.map(np.testing.assert_array_equal, actual[agent].params, profile[agent].params)


def test_start_from_rejects_another_network():
    learner = jaxltl.learner("ippo", GAME, hidden=(8,))
    shapes = jaxltl.learner("ippo", GAME, hidden=(4,)).profile_shapes()
    with pytest.raises(jaxltl.UsageError, match=r"cannot start from the policy of a.*hidden"):
        learner.start_from(jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes))


@pytest.mark.slow
def test_steered_candidates_meet_goals_that_no_agent_controls():
    learner = jaxltl.learner("ippo", GAME, jaxltl.PPOSettings.for_pure_strategies(), steps=60_000, **SMALL)
    with mock.patch.object(learned, "find_tabular_learner", return_value=None):
        result = jaxltl.synthesize_profile(GAME, KEY, method="learn", learner=learner, episodes=256)
    assert result.verdict == "found"
    assert result.candidates[0].name == "reward for the others' goals"
    assert result.satisfaction.estimate.min() > 0.9


def test_later_rounds_continue_the_best_candidate_with_raised_weights():
    satisfactions = iter([[0.9, 0.2, 0.2], [0.9, 0.9, 0.5]])
    trained_learners = []

    def train_round(learners, seed, progress):
        trained_learners.append(learners)
        return [
            learned._Trained(
                name,
                learner,
                jax.tree.map(
                    lambda leaf, index=index: np.full(leaf.shape, index, leaf.dtype), learner.profile_shapes()
                ),
                np.array(next(satisfactions, [0, 0, 0])),
            )
            for index, (name, learner) in enumerate(learners.items())
        ]

    learner = jaxltl.learner("ippo", GAME, steps=1024, **SMALL)
    with mock.patch.multiple(learned, _train_round=train_round, find_tabular_learner=lambda game: None):
        rounds = list(learned.iter_learned_candidates(GAME, Specification.for_game(GAME), KEY, learner, None))
    assert len(rounds) == 3
    continued = trained_learners[1]["reward for the others' goals, then raised weights"]
    np.testing.assert_allclose(continued.steering.acceptance_weights, [1, 1, 2.2])
    assert all(np.all(leaf == 1) for leaf in jax.tree.leaves(continued.initial_profile))
    assert [next(iter(learners.values())).settings.steps for learners in trained_learners] == [512, 512, 1024]


def test_only_an_overflow_of_the_table_continues_with_ppo():
    def get_first_round(tabular_error):
        train_round = mock.Mock(side_effect=[tabular_error, [learned._Trained("neural", None, None, None)]])
        with mock.patch.multiple(learned, _train_round=train_round, find_tabular_learner=lambda game: "table"):
            return next(learned.iter_learned_candidates(GAME, Specification.for_game(GAME), KEY, None, None))

    assert [proposal.name for proposal in get_first_round(TableOverflowError())] == ["neural"]
    with pytest.raises(jaxltl.UsageError, match="exceeds memory"):
        get_first_round(jaxltl.UsageError("exceeds memory"))


def test_learner_other_than_ppo_is_rejected_before_the_exact_search():
    with pytest.raises(jaxltl.UsageError, match="synthesis steers PPO"):
        jaxltl.synthesize_profile(GAME, KEY, method="exact", learner=jaxltl.learner("iql", GAME))
