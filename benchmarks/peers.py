"""Runs JaxMARL's baseline scripts from a checkout, with the settings of a jaxltl learner."""

import argparse
import contextlib
import functools
import importlib.util
import io
import sys
import types
from pathlib import Path
from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct

import jaxltl
from jaxltl.backend.mapping import with_sequential_vmap_on_cpu
from jaxltl.utils.tree import tree_index

BASELINE_SCRIPTS = {
    "ippo": "baselines/IPPO/ippo_ff_mpe.py",
    "mappo": "baselines/MAPPO/mappo_rnn_mpe.py",
    "iql": "baselines/QLearning/iql_rnn.py",
}


def add_checkout_option(parser):
    def parse_checkout(text):
        for script in BASELINE_SCRIPTS.values():
            if not Path(text, script).is_file():
                raise argparse.ArgumentTypeError(f"{text} has no {script}; give a clone of FLAIROx/JaxMARL")
        return Path(text)

    parser.add_argument("--jaxmarl", type=parse_checkout, required=True, metavar="CHECKOUT", help="a clone of JaxMARL")


def make_orthogonal_initializer(scale):
    """Return an orthogonal initializer that is not batched on CPU, where batched QR can deadlock with few cores."""
    initialize = jax.nn.initializers.orthogonal(scale)
    return lambda key, *args: with_sequential_vmap_on_cpu(lambda key: initialize(key, *args))(key)


@functools.cache
def import_baseline(checkout, algorithm):
    """Import a baseline script, without the packages that only its logging and its command line need."""
    spec = importlib.util.spec_from_file_location(algorithm, checkout / BASELINE_SCRIPTS[algorithm])
    module = importlib.util.module_from_spec(spec)
    sys.modules.update({name: mock.MagicMock() for name in ("hydra", "omegaconf", "wandb")})
    with contextlib.redirect_stdout(io.StringIO()):
        spec.loader.exec_module(module)
    module.orthogonal = make_orthogonal_initializer
    gru = functools.partial(nn.GRUCell, recurrent_kernel_init=make_orthogonal_initializer(1.0))
    module.nn = types.SimpleNamespace(**vars(nn) | {"GRUCell": gru})
    return module


def append_agent_ids(observations):
    return jnp.hstack([observations, jnp.eye(len(observations))])


def make_env_with_agent_ids(game):
    """Adapt `game` with one-hot agent ids in its observations, which shared parameters need for asymmetric roles."""
    from jaxmarl.environments.spaces import Box  # Importing it starts the backend, so the devices are set first.

    env = jaxltl.JaxMARLGame(game)
    space = Box(-jnp.inf, jnp.inf, (game.observation_size + len(game.agents),))
    env.observation_spaces = dict.fromkeys(game.agents, space)
    env.get_obs = lambda state: dict(zip(game.agents, append_agent_ids(game.observe(state)), strict=True))
    return env


class SharedPolicy(jaxltl.Policy):
    network: nn.Module = struct.field(pytree_node=False)
    params: dict

    def __call__(self, memory, view, agent):
        return self.network.apply(self.params, append_agent_ids(view.observations)[agent])[0], memory


def extract_ippo_profiles(checkout, learner, train_output):
    """Return each seed's profile from the output of a trainer with `observe_agent_ids=True`."""
    network = import_baseline(checkout, "ippo").ActorCritic(learner.game.num_actions, learner.settings.activation)
    state = train_output["runner_state"][0]
    seeds = range(len(state.step))
    policies = [SharedPolicy(network, tree_index(state.params, seed)) for seed in seeds]
    return [jaxltl.Profile.from_policies(dict.fromkeys(learner.game.agents, policy)) for policy in policies]


def make_train_function(checkout, algorithm, learner, observe_agent_ids=False):
    """Return the baseline's function from a key to a trained state."""
    baseline, settings, game = import_baseline(checkout, algorithm), learner.settings, learner.game
    adapter = make_env_with_agent_ids if observe_agent_ids else jaxltl.JaxMARLGame
    env = game.env.inner if isinstance(game.env, jaxltl.JaxMARLEnv) else adapter(game)
    config = {
        "ENV_NAME": "",
        "ENV_KWARGS": {},
        "NUM_ENVS": settings.num_envs,
        "NUM_STEPS": settings.num_steps,
        "TOTAL_TIMESTEPS": settings.num_updates * settings.steps_per_update,
        "LR": settings.learning_rate,
        "GAMMA": settings.discount,
        "MAX_GRAD_NORM": settings.max_grad_norm,
    }
    if algorithm == "iql":
        return baseline.make_train(config | make_iql_config(settings), baseline.LogWrapper(env))
    with mock.patch("jaxmarl.make", return_value=env):
        return baseline.make_train(config | make_ppo_config(settings))


def make_trainer(checkout, algorithm, learner, num_seeds, observe_agent_ids=False):
    """Return a function that trains `num_seeds` seeds under `vmap`, with logging disabled."""
    train = jax.jit(jax.vmap(make_train_function(checkout, algorithm, learner, observe_agent_ids)))
    keys = jax.random.split(jax.random.PRNGKey(0), num_seeds)

    def run_training():
        with mock.patch("jax.experimental.io_callback"):
            return train(keys)

    return run_training


def make_ppo_config(settings):
    """Translate `PPOSettings` to the baseline's configuration keys."""
    return {
        "UPDATE_EPOCHS": settings.epochs,
        "NUM_MINIBATCHES": settings.minibatches,
        "ANNEAL_LR": settings.learning_rate_decay == 0,
        "GAE_LAMBDA": settings.gae_lambda,
        "CLIP_EPS": settings.clip,
        "ENT_COEF": settings.entropy_weight,
        "VF_COEF": settings.value_weight,
        "ACTIVATION": settings.activation,
        "FC_DIM_SIZE": settings.hidden[0],
        "GRU_HIDDEN_DIM": settings.hidden[-1],
        "SCALE_CLIP_EPS": False,
    }


def make_iql_config(settings):
    """Translate `QSettings`. The baseline stores whole trajectories, and learns once each environment has a batch."""
    return {
        "BUFFER_SIZE": settings.buffer_size // settings.num_steps,
        "BUFFER_BATCH_SIZE": settings.batch_size,
        "NUM_EPOCHS": settings.gradient_steps,
        "HIDDEN_SIZE": settings.hidden[-1],
        "LEARNING_STARTS": 0,
        "EPS_START": settings.epsilon_start,
        "EPS_FINISH": settings.epsilon_end,
        "EPS_DECAY": settings.epsilon_fraction,
        "TARGET_UPDATE_INTERVAL": settings.target_interval,
        "TAU": settings.target_rate,
        "TEST_DURING_TRAINING": False,
        "TEST_NUM_ENVS": 1,
        "WANDB_MODE": "disabled",
    }
