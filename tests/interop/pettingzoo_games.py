"""A small PettingZoo environment with closed-form probabilities. It imports neither JAX nor jaxltl."""

import functools

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

HORIZON = 3


class DiceEnv(ParallelEnv):
    """On each step, an agent that plays action 1 scores with probability 1/2. `guest` leaves when it scores.

    `host` has three actions, of which the last is masked, and observes a Dict. `guest` has two, and observes the step.
    """

    metadata = {"name": "dice"}  # noqa: RUF012
    possible_agents = ("host", "guest")

    def __init__(self, max_steps=100, render_mode=None):
        self.max_steps, self.render_mode = max_steps, render_mode

    @functools.cache  # noqa: B019
    def observation_space(self, agent):
        if agent == "guest":
            return spaces.Box(0, np.inf, (1,))
        parts = {"guest_is_present": spaces.Discrete(2), "scores": spaces.Box(0, np.inf, (2,))}
        return spaces.Dict({"observation": spaces.Dict(parts), "action_mask": spaces.MultiBinary(3)})

    def action_space(self, agent):
        return spaces.Discrete(3 if agent == "host" else 2)

    def reset(self, seed=None, options=None):
        self.seed_generator(seed)
        self.agents, self.step_count, self.scores = list(self.possible_agents), 0, {"host": 0, "guest": 0}
        return self.observe(self.agents), {agent: {} for agent in self.agents}

    def seed_generator(self, seed):
        self.generator = np.random.default_rng(seed)

    def step(self, actions):
        assert set(actions) == set(self.agents)
        assert actions["host"] != 2
        self.step_count += 1
        rolls = dict(zip(self.possible_agents, self.generator.random(2), strict=True))
        scored = {agent: bool(action == 1 and rolls[agent] < 0.5) for agent, action in actions.items()}
        self.scores = {agent: score + scored.get(agent, 0) for agent, score in self.scores.items()}
        terms = {agent: agent == "guest" and scored[agent] for agent in actions}
        truncs = dict.fromkeys(actions, self.step_count >= self.max_steps)
        self.agents = [agent for agent in self.agents if not (terms[agent] or truncs[agent])]
        rewards = {agent: float(value) for agent, value in scored.items()}
        return self.observe(actions), rewards, terms, truncs, {agent: {"scored": scored[agent]} for agent in actions}

    def observe(self, agents):
        parts = {"guest_is_present": int("guest" in self.agents), "scores": np.array(list(self.scores.values()))}
        observations = {
            "host": {"observation": parts, "action_mask": np.array([1, 1, 0], np.int8)},
            "guest": np.array([self.step_count], np.float32),
        }
        return {agent: observations[agent] for agent in agents}

    def render(self):
        return np.full((2, 2, 3), 10 * self.step_count + self.scores["host"], np.uint8)

    def label(self, infos, **kwargs):
        return {**label_scores(infos), "timeout": self.step_count >= self.max_steps}


def label_scores(infos):
    return {f"{agent}_scored": infos.get(agent, {}).get("scored", False) for agent in DiceEnv.possible_agents}
