"""The published deviation search: its budgets, what it inherits from training, and its results in a run."""

import dataclasses
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxltl
from jaxltl.learners.nash_q.policy import compute_row_key
from jaxltl.networks.policy import NeuralPolicy
from jaxltl.verify import published_search
from jaxltl.verify.published_search import MISSING_STATE_NOTE, make_published_deviator, select_trained_state

KEY = jax.random.key(0)


@dataclasses.dataclass(frozen=True)
class Pennies:
    """One round, in which `even` wants equal actions and `odd` wants different ones."""

    horizon: int = 1

    agents = ("even", "odd")
    num_actions = 2
    atoms = ("equal",)

    def reset(self, key):
        return jnp.zeros(())

    def step(self, key, state, actions):
        return state, jaxltl.Events({"equal": actions[0] == actions[1]})

    def observe(self, state):
        return jnp.ones((2, 1))


GOALS = {"even": "P[equal] >= 0.1", "odd": "P[!equal] >= 0.1"}
GAME = jaxltl.BoolRewardWrapper(Pennies(), GOALS, observe_time=False)
PROFILE = jaxltl.Profile.from_logits(lambda _: jnp.log(jnp.array([[0.5, 0.5], [0.8, 0.2]])))
CHECKS = jaxltl.Checks(search_family="published", search_steps=3 * 64, search_rounds=3)


@pytest.mark.parametrize("algorithm", ["ippo", "pr2_ippo_cer", "iql", "pr2_iql_cer"])
def test_deviator_on_classic_2_takes_24_gradient_steps_with_its_training_settings(algorithm):
    preset = jaxltl.task("classic_2").preset("reference")
    learner = jaxltl.learner(algorithm, GAME, preset.settings(algorithm))
    deviator = make_published_deviator(GAME, learner, PROFILE, 1, preset.checks)
    settings = deviator.settings
    if "ippo" in algorithm:
        assert settings.num_updates * settings.epochs * settings.minibatches == 24
    else:
        assert (settings.num_updates * settings.gradient_steps, settings.batch_size) == (24, 1)
        assert (settings.learning_starts, settings.sequence_length) == (0, 64)
    assert (settings.num_envs, settings.num_steps, settings.discount) == (1, 1024, 0.99)
    assert settings.counterfactual_replay == algorithm.endswith("cer")
    assert not deviator.input_spec.with_clock


@pytest.mark.parametrize("algorithm", ["ippo", "iql"])
def test_deviator_inherits_its_own_agents_trained_state(algorithm):
    learner, rng = jaxltl.learner(algorithm, GAME, hidden=(2,)), np.random.default_rng(0)
    deviator = make_published_deviator(GAME, learner, PROFILE, 1, CHECKS)
    trained, initial = (
        jax.tree.map(lambda leaf: rng.normal(size=leaf.shape), jax.eval_shape(entry.init_model, KEY))
        for entry in (learner, deviator)
    )
    continuation = published_search._CONTINUATIONS[type(learner)]
    restored = continuation.restore_state(deviator, initial, select_trained_state(learner, trained))

    def get_inherited(model):
        if algorithm == "ippo":
            return model.params.critic, model.optimiser
        return model.agents.target, model.agents.optimiser

    for actual, expected in zip(*map(jax.tree.leaves, map(get_inherited, (restored, trained))), strict=True):
        np.testing.assert_array_equal(actual, expected[1:])


@pytest.mark.slow
def test_nash_q_deviator_starts_from_the_trained_table_and_corrects_it():
    learner = jaxltl.learner("nashq", GAME, capacity=4, restart_probability=0.0, min_alpha=0.0)
    deviator = make_published_deviator(GAME, learner, PROFILE, 0, CHECKS)

    @jax.jit
    def train_deviator(visit_count):
        model, state = learner.init_model(KEY), GAME.reset(KEY)
        batch = jax.tree.map(lambda leaf: leaf[None], (state, compute_row_key(GAME, state, None), jnp.array(True)))
        model = model.insert_states(*batch)[0]
        # Against (0.8, 0.2) these give action 0 the value 0.18 and action 1 the value 0.4. The true ones are 0.8, 0.2.
        q_values = model.estimate.q.at[:4, 0].set(jnp.array([0.0, 0.9, 0.5, 0.0]))
        model = model.replace(estimate=model.estimate.replace(q=q_values, visits=model.estimate.visits + visit_count))
        return published_search._train_deviator(deviator, model, jax.random.key_data(KEY)).strategies[0, 0]

    assert train_deviator(1e6).tolist() == [0, 1]
    assert train_deviator(1.0).tolist() == [1, 0]


@pytest.mark.expensive
@pytest.mark.slow
def test_suite_refutes_with_the_published_search_and_certifies_over_tasks(tmp_path):
    checks = dataclasses.replace(
        CHECKS, episodes=1000, satisfaction_interval="hoeffding", nash_method="search", search_episodes=4000
    )
    settings = jaxltl.PPOSettings.for_pure_strategies(
        steps=64, num_envs=8, num_steps=8, hidden=(4,), minibatches=1, learning_rate=0.1, learning_rate_decay=1.0
    )
    preset = jaxltl.Preset(seeds=2, game=jaxltl.GameOptions(observe_time=False), learners=(settings,), checks=checks)
    goals = {"even": "P[equal] >= 0.1", "odd": "P[true] >= 0.1"}
    tasks = [jaxltl.Task(name, Pennies(), GOALS | goals, presets={"default": preset}) for name in ("first", "second")]
    with pytest.warns(UserWarning, match="no learning signal"):
        suite = jaxltl.suite(tasks, "ippo", out=tmp_path / "suite", search_steps=20 * 256, search_rounds=20)
    with pytest.warns(UserWarning, match="no learning signal"):
        run = jaxltl.load(suite.path / "first", tasks[0])

    results = json.loads((run.path / "results.json").read_text())
    over_tasks = json.loads((suite.path / "certification.json").read_text())["tasks"]["first"]
    for record, *seeds in zip(results["runs"], results["certification"]["seeds"], over_tasks["seeds"], strict=True):
        half_widths = np.sqrt(np.log(2 * 2 * np.array([1, 2, 4]) / 0.05) / 2000)
        margins = [entry["margin"] for entry in (record["joint"], *seeds)]
        np.testing.assert_allclose(margins, record["satisfaction"]["even"]["sampled"] - half_widths - 0.1)
    assert "Over all tasks" in suite.report.read_text()

    result = run.nash_conv()
    assert (result.low, result.note) == (results["runs"][0]["nash_conv"]["low"], "")
    odd_probabilities = np.exp(run.profile().act(run.profile().initial_memory(run.game), get_view(run.game))[0][1])
    assert result.gain_low[0] > 0
    assert result.best_response[0] == pytest.approx(odd_probabilities.max(), abs=0.04)
    assert type(result.deviations[0]) is NeuralPolicy
    shutil.rmtree(run.path / "trained-states")
    assert run.nash_conv().note == MISSING_STATE_NOTE


def get_view(game):
    return jaxltl.View(game, game.reset(KEY), jnp.array(True))
