"""The bias of PPO's policy gradient, with and without counterfactual replay, on a game with enumerable episodes.

Two agents each press one of three buttons, four times. A button that both press does nothing. One agent must press
a, b and c alone in that order, and the other c, b and a. All 6,561 episodes go through the learner's
relabelling, advantages and loss, each weighted by its probability, so the expected gradient has no sampling error.
The true gradient comes from differentiating the probability of success. Policies are tables of random logits over the
time and the agent's monitor state, and the critic is exact.

    python benchmarks/gradient_bias.py
"""

import functools
import itertools
import json
from pathlib import Path
from typing import Any, NamedTuple

import distrax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxltl
from jaxltl.game.policy import make_deterministic_distribution
from jaxltl.game.relabelling import relabel_window
from jaxltl.learners.ppo.learner import SharedSteps
from jaxltl.utils.tree import tree_index

RESULTS_PATH = Path(__file__).parent / "results" / "gradient_bias.json"
ALGORITHMS = ("ippo", "ippo_cer", "ippo_cer_is")
LOGIT_SCALES = (0.0, 0.5, 1.0, 2.0)
"""Standard deviations of the logits. At 0 the policy does not depend on the monitor state, so there is no bias."""
NUM_POLICY_SAMPLES = 40


class Buttons:
    agents = ("first", "second")
    num_actions = 3
    atoms = ("first_a", "first_b", "first_c", "second_a", "second_b", "second_c")
    horizon = 4

    def reset(self, key: Array) -> Array:
        return jnp.zeros(())

    def step(self, key: Array, state: Array, actions: Array) -> tuple[Array, jaxltl.Events]:
        pressed = (actions[:, None] == jnp.arange(3)) & (actions[0] != actions[1])
        return state, jaxltl.Events(dict(zip(self.atoms, pressed.ravel(), strict=True)))

    def observe(self, state: Array) -> Array:
        return jnp.zeros((2, 0))


GAME = jaxltl.BoolRewardWrapper(
    Buttons(), {"first": "F (first_a & F (first_b & F first_c))", "second": "F (second_c & F (second_b & F second_a))"}
)
HORIZON, NUM_MONITOR_STATES = GAME.horizon, GAME.monitors[0].num_states
TIME_INDICES = np.arange(HORIZON)[:, None]


class OneHotTorso(nn.Module):
    """One-hot in the time and the monitor state, so that the head's kernel is a table, [time * states, outputs]."""

    def __call__(self, memory: Any, observation: Array) -> tuple[Any, Array]:
        time = jnp.round(HORIZON * (1 - observation[0]))
        return memory, jax.nn.one_hot(
            (time * NUM_MONITOR_STATES + observation[-1]).astype(int), HORIZON * NUM_MONITOR_STATES
        )


class ScriptedPolicy(jaxltl.Policy):
    """Plays the action sequence, shape [time], that is stored in its carry (`memory`)."""

    def initial_memory(self) -> Array:
        return jnp.zeros(HORIZON, jnp.int32)

    def __call__(self, memory: Array, view: jaxltl.View, agent: int) -> tuple[distrax.Categorical, Array]:
        return make_deterministic_distribution(memory[view.clock], GAME.num_actions), memory


@jax.jit
def enumerate_episodes() -> jaxltl.Window:
    """Return a trajectory (`Window`) with one environment for each sequence of joint actions."""
    action_sequences = np.indices((GAME.num_actions,) * (2 * HORIZON), np.int32).reshape(2, HORIZON, -1).swapaxes(1, 2)
    profile, key = jaxltl.Profile.from_policies(dict.fromkeys(GAME.agents, ScriptedPolicy())), jax.random.key(0)
    runner = jaxltl.Runner.start(GAME, profile, key, action_sequences.shape[1]).replace(memory=tuple(action_sequences))
    return jaxltl.rollout(profile, runner, key, HORIZON)[1]


def get_log_probs(logits: Array, monitors: Array, actions: Array) -> Array:
    """Look up log-probabilities. `logits` is [time, states, actions], and the others are [..., time, episodes]."""
    return jax.nn.log_softmax(logits)[TIME_INDICES, monitors, actions]


class Gradients(NamedTuple):
    """Gradients with respect to the first agent's logits, each of shape [time, states, actions].

    Attributes:
        learner: The expectation of the learner's gradient.
        averaged: The true gradient of satisfaction, averaged over the monitor states that the learner starts from.
        initial_state: The true gradient of satisfaction from the initial monitor state.
    """

    learner: Array
    averaged: Array
    initial_state: Array


def compute_gradients(algorithm: str, window: jaxltl.Window, logits: Array) -> Gradients:
    """Return the learner's gradient and the true ones at `logits`, shape [agents, time, states, actions]."""
    learner = jaxltl.learner(algorithm, GAME, network=OneHotTorso(), entropy_weight=0.0)
    behavior_log_probs = jax.vmap(get_log_probs, (0, -1, -1), -1)(logits, window.views.monitors, window.actions)
    window = window.replace(log_probs=behavior_log_probs)
    variants = relabel_window(window, 0, jax.random.key(0), learner.settings.variant_budget)
    satisfied = variants.rewards[:, -1]

    def compute_episode_probabilities(agent_logits: Array) -> Array:
        """Return each episode's probability from each variant's start state, shape [variants, episodes]."""
        step_log_probs = (
            get_log_probs(agent_logits, variants.states, window.actions[..., 0]) + behavior_log_probs[..., 1]
        )
        return variants.mask * jnp.exp(step_log_probs.sum(axis=1))

    def sum_by_state(episode_values: Array) -> Array:
        return jnp.zeros((HORIZON, NUM_MONITOR_STATES)).at[TIME_INDICES, variants.states].add(episode_values[:, None])

    probabilities = compute_episode_probabilities(logits[0])
    values = sum_by_state(probabilities * satisfied) / jnp.maximum(sum_by_state(probabilities), 1e-30)

    def set_head_kernel(params: Any, table: Array) -> Any:
        return jax.tree.map(lambda leaf: table.reshape(leaf.shape) if leaf.ndim == 2 else 0 * leaf, params)

    model = learner.init_model(jax.random.key(0))
    params_template, memory = tree_index((model.params, model.memory), 0)

    def make_params(agent_logits: Array) -> Any:
        return params_template.replace(
            actor=set_head_kernel(params_template.actor, agent_logits),
            critic=set_head_kernel(params_template.critic, values),
        )

    views = window.views_and_last
    observe = jax.vmap(jax.vmap(lambda view: tree_index((learner.input_spec.observe(view), view.action_masks), 0)))
    shared_steps = SharedSteps(views.episode_start, global_features=None)
    batch, _ = learner.prepare_batch(
        window, shared_steps, jax.random.key(0), make_params(logits[0]), 0, *observe(views), memory
    )
    steps, shared_steps = jax.tree.map(
        lambda leaf: jnp.concatenate([leaf[:HORIZON]] * len(probabilities)), (batch.steps, shared_steps)
    )
    # The loss is a mean over steps and equally likely episodes; this makes it an expected sum over an episode.
    samples = batch.samples.replace(weights=batch.samples.weights * probabilities[0] * HORIZON * probabilities.shape[1])
    monitors, samples = jax.tree.map(jnp.concatenate, (batch.monitors, samples))
    batch = batch._replace(steps=steps, monitors=monitors, samples=samples)

    def compute_learner_objective(agent_logits: Array) -> Array:
        return -learner.compute_loss(shared_steps, 0.0, make_params(agent_logits), batch).total

    def compute_averaged_satisfaction(agent_logits: Array) -> Array:
        return (compute_episode_probabilities(agent_logits) * satisfied).sum() / variants.mask[:, 0].sum()

    def compute_initial_satisfaction(agent_logits: Array) -> Array:
        return (compute_episode_probabilities(agent_logits) * satisfied)[0].sum()

    objectives = (compute_learner_objective, compute_averaged_satisfaction, compute_initial_satisfaction)
    return Gradients(*(jax.grad(objective)(logits[0]) for objective in objectives))


def compute_angle(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the angle in degrees between vectors along the last axis."""
    norm_product = np.linalg.norm(first, axis=-1) * np.linalg.norm(second, axis=-1)
    return np.degrees(np.arccos(np.clip((first * second).sum(axis=-1) / np.maximum(norm_product, 1e-300), -1, 1)))


def compare_gradients(
    learner_gradient: np.ndarray, true_gradient: np.ndarray, initial_state_gradient: np.ndarray
) -> dict[str, float]:
    """Return the bias metrics. `angle_within_states` ignores the state weights, so it isolates the action bias."""
    return {
        "relative_bias": np.linalg.norm(learner_gradient - true_gradient) / np.linalg.norm(true_gradient),
        "angle": compute_angle(learner_gradient.ravel(), true_gradient.ravel()),
        "angle_within_states": np.average(
            compute_angle(learner_gradient, true_gradient), weights=np.linalg.norm(true_gradient, axis=-1)
        ),
        "angle_to_true_start": compute_angle(learner_gradient.ravel(), initial_state_gradient.ravel()),
    }


def main() -> None:
    window = enumerate_episodes()
    unit_logits = np.random.default_rng(0).normal(
        size=(NUM_POLICY_SAMPLES, 2, HORIZON, NUM_MONITOR_STATES, GAME.num_actions)
    )
    programs = {algorithm: jax.jit(functools.partial(compute_gradients, algorithm)) for algorithm in ALGORITHMS}
    rows = []
    print("| Spread | Algorithm | Relative bias | Angle | Within states | To the true start's |\n" + "|---" * 6 + "|")
    for logit_scale, algorithm in itertools.product(LOGIT_SCALES, ALGORITHMS):
        comparisons = [
            compare_gradients(*np.array(programs[algorithm](window, logit_scale * logits), float))
            for logits in unit_logits
        ]
        medians = {
            name: round(float(np.median([comparison[name] for comparison in comparisons])), 4)
            for name in comparisons[0]
        }
        rows.append({"spread": logit_scale, "algorithm": algorithm, **medians})
        print("| {:g} | `{}` | {:.2f} | {:.1f}° | {:.1f}° | {:.1f}° |".format(*rows[-1].values()))
    RESULTS_PATH.write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")


if __name__ == "__main__":
    main()
