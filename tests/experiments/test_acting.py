"""`select_action` against the same policies evaluated on the game's state, as rollouts evaluate them."""

import dataclasses
import functools

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toy_games import HiddenCoin, Lottery, make_corridor_game

import jaxltl
from jaxltl.game.policy import make_deterministic_distribution

KEY = jax.random.key(0)
CORRIDOR = make_corridor_game()


def make_random_profile(algorithm, game, **settings):
    rng, shapes = np.random.default_rng(0), jaxltl.learner(algorithm, game, **settings).profile_shapes()
    return jax.tree.map(lambda leaf: (0.5 * rng.normal(size=leaf.shape) if leaf.ndim else 0.0) * np.float32(1), shapes)


@pytest.mark.parametrize(("algorithm", "settings"), [("ippo", {"recurrent": True}), ("pr2_iql", {})])
def test_actions_and_memory_match_profile(algorithm, settings):
    profile, keys = make_random_profile(algorithm, CORRIDOR, hidden=(4, 4), **settings), jax.random.split(KEY, 4000)

    @jax.jit
    def compare_step(state, memory, expected_memory):
        log_probs, expected_memory = profile.act(expected_memory, jaxltl.View(CORRIDOR, state, state.clock == 0))
        observation, mask = CORRIDOR.observe(state)[1], CORRIDOR.action_masks(state)[1]
        select = functools.partial(jaxltl.select_action, game=CORRIDOR, agent="right", action_mask=mask)
        actions, memory = jax.vmap(select, (None, None, None, 0), (0, None))(profile[1], observation, memory, keys)
        return actions, memory, log_probs[1], expected_memory

    memory, expected_memory = profile[1].initial_memory(), profile.initial_memory(CORRIDOR)
    for clock, (cell, monitor) in enumerate([(0, 0), (3, 1), (2, 2)]):
        state = jaxltl.GameState(np.int32([1, cell]), np.int32([0, monitor]), np.int32(clock))
        actions, memory, log_probs, expected_memory = compare_step(state, memory, expected_memory)
        np.testing.assert_allclose(np.bincount(actions, minlength=3) / len(keys), np.exp(log_probs), atol=0.03)
        np.testing.assert_allclose(jax.tree.leaves(memory), jax.tree.leaves(expected_memory[1]), atol=1e-5)
        assert cell > 0 or 0 not in np.asarray(actions)


@dataclasses.dataclass(frozen=True)
class ContinuousLottery(Lottery):
    action_bounds = (-0.5, 0.5)


def test_continuous_action_is_sampled_and_clipped():
    game = jaxltl.BoolRewardWrapper(ContinuousLottery(), {"solo": "F win"})
    policy, state = make_random_profile("ippo", game, hidden=(4,))["solo"], game.reset(KEY)

    @jax.jit
    def sample_both(key):
        distribution, _ = policy((), jaxltl.View(game, state, jnp.array(True)), 0)
        action, _ = jaxltl.select_action(policy, game.observe(state)[0], None, key, game=game, agent="solo")
        return action, distribution.sample(seed=key)

    actions, unclipped = jax.vmap(sample_both)(jax.random.split(KEY, 64))
    assert 0 < (np.abs(unclipped) > 0.5).mean() < 1
    np.testing.assert_allclose(actions, np.clip(unclipped, -0.5, 0.5), atol=1e-5)


class CoinReader(jaxltl.Policy):
    """Takes action 0 before step 1, and then the action that equals the coin."""

    def __call__(self, memory, view, agent):
        return make_deterministic_distribution(view.env_state["coin"] * (view.clock > 0), 2), memory


def play_guesser(policy, env, coin):
    game = jaxltl.BoolRewardWrapper(env, dict.fromkeys(env.agents, "F right"))
    memory, actions = None, []
    for clock in range(env.horizon):
        state = jaxltl.GameState({"coin": np.int32(coin), "step": np.int32(clock)}, np.zeros(2, np.int32), clock)
        action, memory = jaxltl.select_action(policy, game.observe(state)[1], memory, KEY, game=game, agent="guesser")
        actions.append(int(action))
    return actions


@pytest.mark.slow
def test_state_is_inferred_from_history_or_refused():
    # The coin is visible on step 1 only, so the action of step 2 requires the history.
    revealed = HiddenCoin(horizon=3, reveal_at=1)
    assert [play_guesser(CoinReader(), revealed, coin) for coin in (0, 1)] == [[0, 0, 0], [0, 1, 1]]
    with pytest.raises(jaxltl.UsageError, match="at step 1, the observations of guesser leave 2 possible states"):
        play_guesser(CoinReader(), HiddenCoin(horizon=3, reveal_at=2), 1)
    game = jaxltl.BoolRewardWrapper(revealed, dict.fromkeys(revealed.agents, "F right"))
    table = jaxltl.tabulate(game, "guesser", lambda observations: np.eye(2)[observations[:, 0].astype(int)])
    assert play_guesser(table, revealed, 1) == [0, 1, 0]


class ClockParity(jaxltl.Policy):
    def __call__(self, memory, view, agent):
        return make_deterministic_distribution(1 + (view.clock + view.monitors[agent]) % 2, 3), memory


def test_user_policy_reads_clock_and_own_monitor():
    select = functools.partial(jaxltl.select_action, game=CORRIDOR, agent=1, action_mask=[True] * 3)
    for clock, monitor in [(0, 0), (3, 0), (3, 1), (4, 1)]:
        observation = CORRIDOR.observe(jaxltl.GameState(np.int32([1, 1]), np.int32([0, monitor]), clock))[1]
        assert select(ClockParity(), observation, None, KEY)[0] == 1 + (clock + monitor) % 2


class NaNPolicy(jaxltl.Policy):
    def __call__(self, memory, view, agent):
        return distrax.Categorical(jnp.full(3, jnp.nan)), memory


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"observation": np.zeros(2)}, r"shape \(2,\); expected \(8,\)"),
        ({"observation": np.full(8, 0.5)}, "expected the monitor state id of right"),
        ({"action_mask": None}, "action_mask is required"),
        ({"action_mask": [False] * 3}, "allows none"),
        ({"memory": np.zeros(4)}, "memory has the shapes"),
        ({"policy": NaNPolicy()}, "gives NaN"),
        ({"policy": jaxltl.Profile.from_policies({})}, r"profile\[agent\]"),
        ({"policy": jaxltl.Profile.from_logits(lambda x: x[::-1, :3])[1]}, "reads another agent's observation"),
        ({"policy": jaxltl.Profile.from_logits(lambda x: jnp.tanh(x)[:, :3])[1]}, "reads the inputs of all agents"),
    ],
)
def test_invalid_input_is_refused(changes, message):
    arguments = {"policy": ClockParity(), "observation": np.zeros(8), "memory": None, "action_mask": [True] * 3}
    # The environment is not an `ExplicitEnv`, and this copy does not declare that it is deterministic.
    game = CORRIDOR.replace(env=type("Opaque", (type(CORRIDOR.env),), {"deterministic": False})())
    with pytest.raises(jaxltl.UsageError, match=message):
        jaxltl.select_action(**arguments | changes, key=KEY, game=game, agent="right")
