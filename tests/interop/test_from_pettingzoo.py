import contextlib
import json
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from gymnasium import spaces
from pettingzoo_games import HORIZON, DiceEnv, label_scores

import jaxltl
from jaxltl.backend import host_calls
from jaxltl.utils.host_errors import unwrap_host_errors

GOALS = {"host": "F (host_scored & X F host_scored)", "guest": "F guest_scored"}
BEST_VALUES = [0.5, 0.875]  # At least two, and at least one, of three fair coins.
SMALL = {"num_envs": 16, "num_steps": 8, "hidden": (16,), "steps": 4096}


class FixedPolicy(jaxltl.Policy):
    """Plays action 1 with `probability`, and otherwise action 0."""

    probability: float

    @property
    def input_scope(self):
        return "observation"

    def __call__(self, memory, view, agent):
        return distrax.Categorical(jnp.log(jnp.array([1 - self.probability, self.probability, 0]))), memory


def make_profile(probability):
    return jaxltl.Profile.from_policies(dict.fromkeys(GOALS, FixedPolicy(probability)))


def list_workers():
    children = psutil.Process().children()
    return {child for child in children if any("from_pettingzoo" in part for part in child.cmdline())}


@pytest.fixture(scope="module")
def env():
    env = jaxltl.PettingZooEnv(lambda: DiceEnv(render_mode="rgb_array"), None, HORIZON, workers=2)
    yield env
    env.close()


@pytest.fixture(scope="module")
def game(env):
    return jaxltl.BoolRewardWrapper(env, GOALS)


@pytest.mark.parametrize("is_cpu", [True, False])
def test_steps_match_the_environment(env, is_cpu, monkeypatch):
    monkeypatch.setattr(host_calls, "is_cpu_backend", lambda: is_cpu)
    keys, actions = jax.random.split(jax.random.key(0), 16), np.ones((16, 2), np.int32)
    states, step = jax.jit(jax.vmap(env.reset))(keys), jax.jit(jax.vmap(env.step))
    direct_envs = [DiceEnv() for _ in keys]
    for direct_env, seed in zip(direct_envs, states.seed.tolist(), strict=True):
        direct_env.reset(seed)
    for step_count in range(1, HORIZON + 1):
        if step_count == HORIZON and is_cpu:
            env.close()  # New workers must rebuild the episodes.
        states, events = jax.device_get(step(keys, states, actions))
        for row, direct_env in enumerate(direct_envs):
            _, rewards, _, _, infos = direct_env.step(dict.fromkeys(direct_env.agents, 1))
            is_present = "guest" in direct_env.agents
            assert {atom: values[row] for atom, values in events.atoms.items()} == label_scores(infos)
            assert events.rewards[row].tolist() == [rewards["host"], rewards.get("guest", 0)]
            assert states.observations[row].tolist() == [
                [not is_present, is_present, *direct_env.scores.values()],
                [step_count * ("guest" in infos), 0, 0, 0],
            ]
            assert states.action_masks[row].tolist() == [[True, True, False], [True, is_present, False]]
        assert not events.terminated.any()
    assert sum("guest" not in direct_env.agents for direct_env in direct_envs) > 0
    assert np.array_equal(env.render(jax.tree.map(lambda leaf: leaf[3], states)), direct_envs[3].render())


@pytest.mark.slow
def test_satisfaction_matches_closed_form(game):
    result = jaxltl.satisfaction(game, make_profile(0.5), jax.random.key(0), episodes=2000, delta=1e-4)
    expected = [3 * 0.25**2 * 0.75 + 0.25**3, 1 - 0.75**3]
    assert (result.low < expected).all()
    assert (expected < result.high).all()
    assert not any("jaxlib" in region.path for worker in list_workers() for region in worker.memory_maps())


def test_truncation_ends_the_episode_without_timeout():
    env = jaxltl.PettingZooEnv(lambda: DiceEnv(max_steps=1), label_scores, HORIZON, workers=1)
    game, key = jaxltl.BoolRewardWrapper(env, GOALS), jax.random.key(0)
    result = jax.jit(lambda: game.step(key, game.reset(key), jnp.zeros(2, int))[1])()
    atoms = result.info["ltlf_true_props"]
    assert (result.terminated, atoms["terminal"], atoms["timeout"]) == (True, True, False)
    with pytest.raises(jaxltl.UsageError, match="own time limit of 1 steps"):
        jaxltl.BoolRewardWrapper(env, {**GOALS, "guest": "F timeout"})
    env.close()


@pytest.mark.parametrize("max_steps", [20, 25])
def test_timeout_goal_is_refused_at_a_time_limit_that_random_play_misses(max_steps):
    class SurvivalEnv(DiceEnv):
        def step(self, actions):
            observations, rewards, terms, truncs, infos = super().step(actions)
            return observations, rewards, dict.fromkeys(terms, True) if actions["host"] == 0 else terms, truncs, infos

    env = jaxltl.PettingZooEnv(lambda: SurvivalEnv(max_steps), label_scores, horizon=25, workers=1)
    game, key = jaxltl.BoolRewardWrapper(env, {"host": "F timeout", "guest": "true"}), jax.random.key(0)
    step, state = jax.jit(lambda state: game.step(key, state, jnp.array([1, 0]))), jax.jit(game.reset)(key)
    is_refused = pytest.raises(jaxltl.WorkerError, match=r"uses timeout.*set horizon to at most 20")
    with is_refused if max_steps < 25 else contextlib.nullcontext(), unwrap_host_errors():
        for _ in range(max_steps):
            state, result = jax.block_until_ready(step(state))
        assert result.satisfied.all()
    env.close()


def test_games_on_different_envs_share_no_program(game):
    other = jaxltl.PettingZooEnv(DiceEnv, lambda infos: dict.fromkeys(label_scores(infos), True), HORIZON)
    assert jaxltl.BoolRewardWrapper(other, GOALS) != game
    assert jaxltl.BoolRewardWrapper(game.env, GOALS) == game
    other.close()


def test_methods_that_copy_states_are_refused(game, tmp_path):
    task, key, profile = jaxltl.Task("dice", game.env, GOALS), jax.random.key(0), make_profile(0.5)
    for call in (
        lambda: jaxltl.learner("nashq", game),
        lambda: jaxltl.learner("nashvi", game),
        lambda: jaxltl.learner("ippo", game, restart_probability=0.5),
        lambda: jaxltl.solve(game),
        lambda: jaxltl.satisfaction(game, profile, key, method="exact"),
        lambda: jaxltl.nash_conv(game, profile, key, method="hindsight"),
        lambda: jaxltl.run(task, "ippo", out=tmp_path / "run", restart_probability=0.5),
        lambda: jaxltl.run(task, "ippo", out=tmp_path / "run", search_family="policy_iteration"),
    ):
        with pytest.raises(jaxltl.UsageError, match=r"worker process.*copied|copied.*worker process"):
            call()
    assert not (tmp_path / "run").exists()
    assert task.learner().settings.restart_probability == 0


@pytest.mark.parametrize(
    ("fail", "message"),
    [
        (lambda: 1 / 0, r"failed on step 1 after reset\(seed=\d+\): ZeroDivisionError(?s:.*)in step"),
        (lambda: os._exit(7), "exited with status 7"),
        (lambda: time.sleep(600), "did not respond for 1 s"),
    ],
    ids=["exception", "exit", "hang"],
)
def test_worker_failure_names_the_worker(fail, message):
    class FailingEnv(DiceEnv):
        def step(self, actions):
            return fail() if actions["host"] == 2 else super().step(actions)

    workers_before, key = list_workers(), jax.random.key(0)
    env = jaxltl.PettingZooEnv(FailingEnv, label_scores, HORIZON, workers=1, timeout=1 if "respond" in message else 60)
    step = jax.jit(lambda actions: env.step(key, env.reset(key), actions)[0])
    step(np.array([0, 0])).step_count.block_until_ready()
    (worker,) = list_workers() - workers_before
    expected = rf"^PettingZoo worker 0 \(pid {worker.pid}\) {message}"
    with pytest.raises(jaxltl.WorkerError, match=expected), unwrap_host_errors():
        jax.block_until_ready(step(np.array([2, 0])))
    assert not worker.is_running()


@pytest.mark.slow
def test_unguarded_script_works_and_leaves_no_worker_when_killed(tmp_path):
    source = Path(__file__).with_name("pettingzoo_games.py").read_text()
    (tmp_path / "script.py").write_text(
        source
        + textwrap.dedent("""
            import os, time, jax, jaxltl
            def label(env, infos):
                if env.scores["host"] < 0:
                    print(os.getpid(), flush=True)
                    time.sleep(600)
                return label_scores(infos)
            class HangingEnv(DiceEnv):
                def step(self, actions):
                    self.scores["host"] -= 9 * (actions["host"] == 2)
                    return super().step({**actions, "host": 0})
            env, key = jaxltl.PettingZooEnv(lambda: HangingEnv(), label, HORIZON), jax.random.key(0)
            jax.block_until_ready(jax.jit(lambda: env.step(key, env.reset(key), np.array([2, 0])))())
        """)
    )
    with subprocess.Popen([sys.executable, tmp_path / "script.py"], stdout=subprocess.PIPE, text=True) as process:
        try:
            worker = psutil.Process(int(process.stdout.readline()))
            assert not any("jaxlib" in region.path for region in worker.memory_maps())
        finally:
            process.kill()
        assert process.stdout.read() == ""  # It returns once the worker, which shares the pipe, has exited.


@pytest.mark.slow
@pytest.mark.expensive
def test_run_resumes_exactly_after_a_worker_crash(tmp_path):
    (tmp_path / "dice_task.py").write_text(
        "import jaxltl\nfrom pettingzoo_games import DiceEnv, label_scores\n"
        "def label(infos):\n    return label_scores(infos)\n"
        f"env = jaxltl.PettingZooEnv(DiceEnv, label, {HORIZON}, workers=2)\n"
    )
    goals = "".join(f'{agent} = "{goal}"\n' for agent, goal in GOALS.items())
    (task := tmp_path / "dice.toml").write_text(f'env = "dice_task:env"\n[goals]\n{goals}')
    settings = {**SMALL, "seeds": 1, "episodes": 500, "nash_method": "none", "checkpoint_seconds": 0}
    workers_before = list_workers()

    def kill_worker(stage, completed, total):
        if stage.startswith("training") and 0 < completed < total:
            workers = list_workers() - workers_before
            assert not any("jaxlib" in region.path for worker in workers for region in worker.memory_maps())
            workers.pop().kill()

    with pytest.raises(jaxltl.WorkerError, match=r"worker [01] \(pid \d+\) was killed by signal 9"):
        jaxltl.run(task, "ippo_cer", out=tmp_path / "crashed", progress=kill_worker, **settings)
    assert (tmp_path / "crashed" / "checkpoints" / "ippo_cer-0.safetensors").exists()
    resumed = jaxltl.run(task, out=tmp_path / "crashed", resume=True)
    whole = jaxltl.run(task, "ippo_cer", out=tmp_path / "whole", **settings)
    jax.tree.map(np.testing.assert_array_equal, *(jax.tree.leaves(run.profile()) for run in (resumed, whole)))
    (record,) = json.loads((tmp_path / "crashed" / "results.json").read_text())["runs"]
    assert [entry["estimate"] for entry in record["satisfaction"].values()] == pytest.approx(BEST_VALUES, abs=0.1)

    def label_differently(infos):
        return {**label_scores(infos), "guest_scored": False}

    changed = jaxltl.Task("dice", jaxltl.PettingZooEnv(DiceEnv, label_differently, HORIZON), GOALS)
    with pytest.raises(jaxltl.UsageError, match="changed in its atom guest_scored"):
        jaxltl.load(tmp_path / "whole", task=changed)
    changed.env.close()
    whole.game.env.close()


@pytest.mark.slow
def test_q_learning_with_replay_reaches_the_optimum(game):
    learner = jaxltl.learner("iql_cer", game, **{**SMALL, "steps": 8192}, learning_starts=128)
    curves = jax.jit(learner.train)(jax.random.key(0))[1]
    assert curves.satisfaction[-1].tolist() == pytest.approx(BEST_VALUES, abs=0.12)


@pytest.mark.slow
@pytest.mark.expensive
def test_search_bounds_the_closed_form_gains(game):
    profile, learner = make_profile(0.0), jaxltl.learner("ippo", game, **SMALL)
    result = jaxltl.nash_conv(
        game, profile, jax.random.key(0), learner=learner, search_steps=8192, search_episodes=1000
    )
    assert result.verdict == "refuted"
    assert (result.gain_low < BEST_VALUES).all()
    assert result.gains == pytest.approx(BEST_VALUES, abs=0.06)
    pair = jaxltl.find_counterexample(game, profile, {"guest": result.deviations[1]}, jax.random.key(0), episodes=125)
    assert (pair.baseline.satisfied["guest"], pair.deviation.satisfied["guest"], pair.lost_count) == (False, True, 0)


class CounterEnv(DiceEnv):
    """Deterministic: each agent adds its action to its counter, and the episode ends when their sum reaches 4."""

    def observation_space(self, agent):
        return spaces.Box(0, 9, (2,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.counters = list(self.possible_agents), np.zeros(2, np.float32)
        return dict.fromkeys(self.agents, self.counters), {}

    def step(self, actions):
        self.counters = self.counters + list(actions.values())
        terms = dict.fromkeys(self.agents, self.counters.sum() >= 4)
        return dict.fromkeys(self.agents, self.counters), {}, terms, {}, {}


def label_counters(counters):
    return {"host_scored": counters[0] > counters[1], "guest_scored": counters[1] == 2}


class JaxCounterEnv:
    agents, num_actions, atoms, horizon = CounterEnv.possible_agents, 2, ("host_scored", "guest_scored"), 5

    def reset(self, key):
        return jnp.zeros(2)

    def step(self, key, state, actions):
        state += actions
        return state, jaxltl.Events(label_counters(state), terminated=state.sum() >= 4)

    def observe(self, state):
        return jnp.stack([state, state])


@pytest.mark.slow
@pytest.mark.expensive
def test_training_equals_that_on_the_same_game_in_jax():
    host_env = jaxltl.PettingZooEnv(CounterEnv, lambda infos, observations: label_counters(observations["host"]), 5)
    parameters = []
    for env in (host_env, JaxCounterEnv()):
        game = jaxltl.BoolRewardWrapper(env, GOALS)
        learner = jaxltl.learner("ippo_cer", game, **{**SMALL, "steps": 1024}, restart_probability=0)
        parameters.append(jax.tree.leaves(learner.profile(learner.train(jax.random.key(0))[0])))
    host_env.close()
    for host_leaf, jax_leaf in zip(*parameters, strict=True):
        np.testing.assert_allclose(host_leaf, jax_leaf, atol=1e-4)
