"""A threshold of exactly 1, which no interval around a rounded value can certify."""

import dataclasses
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxltl
from jaxltl.verify.exact import induction
from jaxltl.verify.exact.model import get_exact_model
from jaxltl.verify.exact.solve import make_table_profile

KEY = jax.random.key(0)
RARE = 1e-20


@dataclasses.dataclass(frozen=True)
class Ledge(jaxltl.ExplicitEnv):
    """A walk forward in which action 0 is safe, action 1 rarely slips, and action 2 slips. Draw 1 never occurs."""

    agents = ("walker", "bystander")
    num_actions, horizon = 3, 3
    atoms = ("slip",)

    def starts(self):
        return jnp.zeros(1, jnp.int32), jnp.ones(1)

    def outcome_probabilities(self, state):
        return jnp.tile(jnp.array([[1, 0], [1, RARE], [0, 1]]), (2, 1, 1))

    def nature_probabilities(self, state):
        return jnp.array([1.0, 0.0])

    def apply(self, state, outcomes):
        return jnp.minimum(state + 1, 2), jaxltl.Events({"slip": (outcomes[0] == 1) | (outcomes[2] == 1)})

    def observe(self, state):
        return jnp.full((2, 1), state, jnp.float32)


GAME = jaxltl.BoolRewardWrapper(
    Ledge(), {"walker": "P[G !slip] >= 1", "bystander": "P[slip | !slip] >= 1"}, full_information=True
)


@pytest.mark.slow
@pytest.mark.parametrize("max_elements", [2**19, 50], ids=["whole model", "slices"])
def test_threshold_of_one_requires_that_no_episode_can_fail(max_elements):
    model = get_exact_model(GAME)

    def get_verdicts(clock, probabilities):
        tables = np.tile(np.float32([1, 0, 0]), (2, GAME.horizon, model.num_states, 1))
        tables[0, clock] = probabilities
        with mock.patch.object(induction, "_MAX_ELEMENTS_PER_SLICE", max_elements):
            result = jaxltl.satisfaction(GAME, make_table_profile(GAME, model, tables), KEY, episodes=128)
        assert result.estimate.tolist() == [1, 1]
        return result.verdicts

    for clock in range(GAME.horizon):
        assert get_verdicts(clock, [1, 0, 0]) == ("certified", "certified")
        assert get_verdicts(clock, [0, 1, 0]) == ("undecided", "certified")
        assert get_verdicts(clock, [1, 0, RARE]) == ("undecided", "certified")


@pytest.mark.slow
def test_synthesis_meets_a_threshold_of_one():
    result = jaxltl.synthesize_profile(GAME, KEY, method="exact", episodes=128)
    assert (result.verdict, result.satisfaction.low.tolist()) == ("found", [1, 1])
