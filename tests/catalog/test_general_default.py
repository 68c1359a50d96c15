"""Selection of the default algorithm when neither the preset nor the user names one."""

import dataclasses

import jax.numpy as jnp
import pytest
from toy_games import Corridor
from user_code import Latch

import jaxltl
from jaxltl.experiments.plan import make_plan
from jaxltl.verify.responder import select_warm_responder

GOALS = {"left": "F left_far", "right": "F right_far"}
TASK = jaxltl.Task("corridor", Corridor(), GOALS)


@dataclasses.dataclass(frozen=True)
class PrivateObservationCorridor(Corridor):
    """Each agent observes only its position."""

    def observe(self, state):
        return state[:, None]


@dataclasses.dataclass(frozen=True)
class PartialObservationCorridor(Corridor):
    """Both agents observe only the first agent's position."""

    def observe(self, state):
        return jnp.full((2, 1), state[0])


class ActionGuessingEnv:
    """Stateless. Ann's goal is that Bob repeats her previous action, which only her monitor state records."""

    agents, num_actions, atoms, horizon = ("ann", "bob"), 2, ("played", "called"), 3

    def reset(self, key):
        return ()

    def step(self, key, state, actions):
        return state, jaxltl.Events({"played": actions[0] == 1, "called": actions[1] == 1})

    def observe(self, state):
        return jnp.zeros((2, 1))


def test_nash_q_requires_inferable_monitor_states():
    private_goal_task = jaxltl.Task("calling", ActionGuessingEnv(), {"ann": "played <-> X called", "bob": "F called"})
    shared_goal_task = dataclasses.replace(
        private_goal_task, goals=dict.fromkeys(ActionGuessingEnv.agents, "played <-> X called")
    )
    assert [list(make_plan(task).configs) for task in (private_goal_task, shared_goal_task)] == [["ippo"], ["nashq"]]


@pytest.mark.slow
def test_note_names_the_option_that_enables_a_tabular_learner():
    task = jaxltl.Task("calling", ActionGuessingEnv(), {"ann": "played <-> X called", "bob": "F called"})
    (note,) = make_plan(task).notes
    assert "the monitor state of bob is hidden from ann; set observe_monitors=true" in note
    assert make_plan(task, "ippo").notes == []
    plan = make_plan(task, settings={"observe_monitors": True})
    assert (list(plan.configs), plan.notes) == (["nashq"], [])


def test_note_reports_steps_that_are_rounded_up():
    settings = {"num_envs": 10, "num_steps": 100}
    assert make_plan(TASK, "ippo", settings=settings | {"steps": 1900}).notes == []
    (note,) = make_plan(TASK, "ippo", settings=settings | {"steps": 1100}).notes
    assert "ippo trains for 2,000 steps, since steps=1,100" in note


def test_preset_steps_do_not_affect_responder():
    responders = [
        select_warm_responder(plan.game, jaxltl.Checks(search_family="ppo"), plan.get_responder_options("ippo"))
        for plan in (make_plan(TASK, "ippo", preset) for preset in ("default", "smoke"))
    ]
    assert [responder.settings for responder in responders] == [jaxltl.PPOSettings.for_pure_strategies()] * 2


@pytest.mark.expensive
@pytest.mark.slow
def test_small_fully_observable_game_selects_nash_q_and_is_certified(tmp_path):
    (record,) = jaxltl.run(TASK, out=tmp_path, seeds=1, steps=20_000, episodes=100).results
    assert (record["algorithm"], record["nash_conv"]["verdict"]) == ("nashq", "certified")
    assert isinstance(TASK.learner().settings, jaxltl.NashQSettings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "options"),
    [
        (dataclasses.replace(TASK, env=PrivateObservationCorridor()), {}),
        (dataclasses.replace(TASK, env=PartialObservationCorridor()), {}),
        (dataclasses.replace(TASK, presets={"default": jaxltl.Preset()}), {}),
        (TASK, {"settings": {"observe_time": False}}),
        (TASK, {"settings": {"early_reward": True}}),
        (TASK, {"settings": {"learning_rate": 0.01}}),
        (TASK, {"network": Latch()}),
    ],
)
def test_ippo_is_selected_when_no_table_applies(task, options):
    assert list(make_plan(task, **options).configs) == ["ippo"]


@pytest.mark.slow
def test_nash_vi_is_selected_when_only_nash_q_does_not_apply():
    task = dataclasses.replace(TASK, goals=GOALS | {"left": "F (left_far & !timeout)"})
    assert list(make_plan(task).configs) == ["nashvi"]


def test_family_specific_setting_selects_algorithm():
    assert list(make_plan(TASK, settings={"capacity": 512, "observe_time": False}).configs) == ["nashq"]
    assert TASK.preset().select_algorithm(TASK.game(), num_solves=2) == "nashvi"
    assert TASK.learner(hidden=(4,)).settings.hidden == (4,)
    assert isinstance(TASK.learner(early_reward=True).settings, jaxltl.PPOSettings)
    with pytest.raises(jaxltl.UsageError, match="capacity is not a setting of ippo"):
        make_plan(TASK, settings={"capacity": 512, "hidden": 4})


def test_task_file_goals_reset_algorithm_and_capacity(tmp_path):
    text = 'env = "stag_hunt"\n[goals]\nplayer_0 = "F both_stag"\nplayer_1 = "F both_hare"\n'
    (tmp_path / "plain.toml").write_text(text, encoding="utf-8")
    (tmp_path / "tuned.toml").write_text(text + "[settings]\nentropy_weight = 0.1\n", encoding="utf-8")
    assert make_plan(tmp_path / "plain.toml").configs["nashq"].learner.settings.capacity == 4096
    assert list(make_plan(tmp_path / "tuned.toml").configs) == ["ippo"]
