"""Verify hand-written policies for Stag Hunt, and find an episode in which deviating pays."""

import distrax
import jax
import jax.numpy as jnp

import jaxltl

HARE, STAG = range(2)


class GrimTrigger(jaxltl.Policy):
    """Hunts the stag until the other agent has taken the hare once. Its memory is a boolean, so checks are exact."""

    def initial_memory(self):
        return jnp.array(False)

    def __call__(self, is_triggered, view, agent):
        is_triggered |= view.env_state[1 - agent] == HARE
        return distrax.Categorical(probs=jax.nn.one_hot(jnp.where(is_triggered, HARE, STAG), 2)), is_triggered


class MostlyStag(jaxltl.Policy):
    """Hunts the stag with probability 0.9 on every round."""

    def __call__(self, memory, view, agent):
        return distrax.Categorical(probs=jnp.array([0.1, 0.9])), memory


game, key = jaxltl.task("stag_hunt").game(), jax.random.key(0)
profile = jaxltl.Profile.from_policies({"player_0": GrimTrigger(), "player_1": MostlyStag()})

nash = jaxltl.nash_conv(game, profile, key)
print(f"NashConv is {nash.high:.3f} ({nash.method}), so the equilibrium is {nash.verdict}")

pair = jaxltl.find_counterexample(game, profile, {"player_1": nash.deviations[1]}, key)
print(f"player_1 gains in {pair.gained_count} of {pair.pair_count} pairs of episodes")
print(f"In the shortest, it first deviates on step {pair.divergence_step}")
