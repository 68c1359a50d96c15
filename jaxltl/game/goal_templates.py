"""Templates over agents: a name such as `user_{i}` stands for every agent that matches it."""

import dataclasses
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from jaxltl.errors import UsageError
from jaxltl.game.goals import Goal

_PLACEHOLDER = re.compile(r"\{i(?:\s*(?P<sign>[+-])\s*(?P<offset>\d{1,9}))?\}")


def is_template(name: Any) -> bool:
    """Return whether `name` is a template over agent names."""
    return isinstance(name, str) and "{i}" in name


def match_agents(template: str, agents: Sequence[str]) -> dict[str, str]:
    """Return the text that `{i}` stands for, by the name of each agent that matches `template`."""
    prefix, _, suffix = template.partition("{i}")
    pattern = re.compile(f"{re.escape(prefix)}(.+){re.escape(suffix)}")
    if indices := {agent: match[1] for agent in agents if (match := pattern.fullmatch(agent))}:
        return indices
    raise UsageError(f"the template {template!r} matches no agent; the agents are {', '.join(agents)}")


def fill_template(formula: str, indices: Sequence[str], position: int) -> str:
    """Replace `{i}` with `indices[position]`, and `{i+k}` and `{i-k}` with its neighbours, cyclically."""

    def get_index(placeholder: re.Match[str]) -> str:
        offset = int(placeholder["sign"] + placeholder["offset"]) if placeholder["sign"] else 0
        return indices[(position + offset) % len(indices)]

    return _PLACEHOLDER.sub(get_index, formula)


def expand_agent_names(names: Iterable[str], agents: Sequence[str]) -> list[str]:
    """Replace each template in `names` with the agents that match it."""
    return [agent for name in names for agent in (match_agents(name, agents) if is_template(name) else [name])]


def expand_goal_templates(
    goals: Mapping[str, Any], agents: Sequence[str], excluded_agents: Collection[str] = ()
) -> dict[str, Any]:
    """Replace each entry whose key is a template with one entry for each matching agent.

    Args:
        goals: Goals by agent name, team name or template. An agent's own entry overrides a template.
        agents: The agent names.
        excluded_agents: Agents to which no template applies, because their team has a goal.
    """
    expanded = {name: goal for name, goal in goals.items() if not is_template(name)}
    for name, goal in expanded.items():
        formula = goal.formula if isinstance(goal, Goal) else goal
        if isinstance(formula, str) and re.search(r"_\{i\}", formula):
            raise UsageError(
                f"goal of {name} is the template {formula!r}, but its key has no {{i}}; "
                'write a key that matches the agents, such as "user_{i}"'
            )
    template_by_agent: dict[str, str] = {}
    for template in filter(is_template, goals):
        indices, goal = match_agents(template, agents), goals[template]
        for position, agent in enumerate(indices):
            if agent in goals or agent in excluded_agents:
                continue
            if template_by_agent.setdefault(agent, template) != template:
                raise UsageError(
                    f"{agent} matches both {template_by_agent[agent]!r} and {template!r}; give it a goal of its own, "
                    "or change one template"
                )
            expanded[agent] = _fill_goal(goal, list(indices.values()), position)
    return expanded


def _fill_goal(goal: Any, indices: Sequence[str], position: int) -> Any:
    if isinstance(goal, Goal):
        formula, unnegated = (_fill_goal(part, indices, position) for part in (goal.formula, goal.unnegated))
        return dataclasses.replace(goal, formula=formula, unnegated=unnegated)
    return fill_template(goal, indices, position) if isinstance(goal, str) else goal
