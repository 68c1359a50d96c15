"""Train IPPO on Stag Hunt with two learning rates and two seeds, in one compiled program."""

import jax
import jax.numpy as jnp

import jaxltl

game = jaxltl.task("stag_hunt").game()


def train(learning_rate, key):
    """Return each agent's satisfaction at the end of training."""
    learner = jaxltl.learner("ippo", game, steps=200_000, learning_rate=learning_rate)
    _, curves = learner.train(key)
    return curves.satisfaction[-1]


learning_rates, keys = jnp.array([1e-5, 1e-2]), jax.random.split(jax.random.key(0), 2)
train_grid = jax.vmap(jax.vmap(train, in_axes=(None, 0)), in_axes=(0, None))
satisfaction = jax.jit(train_grid)(learning_rates, keys)  # [learning rates, seeds, agents]

for learning_rate, values in zip(learning_rates, satisfaction, strict=True):
    print(f"learning_rate={learning_rate:g}: mean satisfaction {values.mean():.2f}")
