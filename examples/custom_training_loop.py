"""Use a monitor and counterfactual replay without a game or a learner: a small PPO on gymnax's CartPole.

The cart must drive right and then left of centre without dropping the pole. Every episode is also replayed from the
other monitor states. The probability ratio is taken against the policy that acted, which corrects for that.
"""

import distrax
import flax.linen as nn
import gymnax
import jax
import jax.numpy as jnp
import optax

import jaxltl

HORIZON, EPISODE_COUNT, UPDATE_COUNT, EPOCH_COUNT = 80, 64, 100, 3

env, env_params = gymnax.make("CartPole-v1")
monitor = jaxltl.Monitor.from_formula("F (right & F left) & G !fallen")
optimizer = optax.adam(0.01)


class Actor(nn.Module):
    @nn.compact
    def __call__(self, observation, monitor_state):
        inputs = jnp.concatenate([5 * observation, jax.nn.one_hot(monitor_state, monitor.num_states)], axis=-1)
        return distrax.Categorical(nn.Dense(2, kernel_init=nn.initializers.zeros)(nn.tanh(nn.Dense(32)(inputs))))


def collect_episode(params, key):
    def step(carry, key):
        observation, state, monitor_state = carry
        action, log_prob = Actor().apply(params, observation, monitor_state).sample_and_log_prob(seed=key)
        # `env.step` would reset, and the last state would not be labelled.
        next_observation, state, *_ = env.step_env(key, state, action, env_params)
        letter = monitor.letter({"right": state.x > 0.03, "left": state.x < -0.03, "fallen": abs(state.theta) > 0.8})
        return (next_observation, state, monitor.step(monitor_state, letter)), (observation, action, log_prob, letter)

    keys = jax.random.split(key, HORIZON + 1)
    observations, actions, log_probs, letters = jax.lax.scan(step, (*env.reset(keys[0]), 0), keys[1:])[1]
    return observations, actions, log_probs, jaxltl.relabel(monitor, 0, letters, jnp.arange(HORIZON) == HORIZON - 1)


def compute_loss(params, observations, actions, log_probs, variants):
    returns = variants.rewards.sum(axis=-1)  # [episodes, variants]
    advantages = (variants.mask * (returns - returns.mean(axis=0)))[..., None]
    compute_log_probs = jax.vmap(lambda states: Actor().apply(params, observations, states).log_prob(actions), 1, 1)
    ratios = jnp.exp(compute_log_probs(variants.states) - log_probs[:, None])
    return -jnp.minimum(ratios * advantages, ratios.clip(0.8, 1.2) * advantages).mean()


def run_update(carry, key):
    batch = jax.vmap(collect_episode, (None, 0))(carry[0], jax.random.split(key, EPISODE_COUNT))

    def run_epoch(_, carry):
        params, optimizer_state = carry
        updates, optimizer_state = optimizer.update(jax.grad(compute_loss)(params, *batch), optimizer_state)
        return optax.apply_updates(params, updates), optimizer_state

    return jax.lax.fori_loop(0, EPOCH_COUNT, run_epoch, carry), batch[-1].rewards[:, 0, -1].mean()


params = Actor().init(jax.random.key(0), jnp.zeros(4), 0)
keys = jax.random.split(jax.random.key(0), UPDATE_COUNT)
_, satisfaction = jax.lax.scan(run_update, (params, optimizer.init(params)), keys)
print(f"Satisfaction rose from {satisfaction[:5].mean():.2f} to {satisfaction[-5:].mean():.2f}")
