"""Teams: named groups of agents that have one goal and deviate together."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxltl.errors import UsageError, format_suggestion
from jaxltl.game.goal_templates import expand_agent_names

Teams = Mapping[str, Sequence[str]]
"""The names of each team's members, by team name."""


def normalize_teams(teams: Any, agents: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """Validate a declaration of teams, and sort the teams and their members in the order of `agents`."""
    if not isinstance(teams, Mapping):
        raise UsageError(f"teams is {teams!r}; expected a mapping from each team's name to the list of its members")
    teams = {
        team: expand_agent_names(members, agents) if isinstance(members, list | tuple) else members
        for team, members in teams.items()
    }
    team_by_member: dict[str, str] = {}
    for team, members in teams.items():
        if not isinstance(team, str) or not team or team in agents:
            raise UsageError(f"a team is named {team!r}; expected a non-empty string that is not the name of an agent")
        if not isinstance(members, list | tuple) or len(members) < 2:
            raise UsageError(f"team {team} is {members!r}; expected a list of at least two of {', '.join(agents)}")
        for member in members:
            if member not in agents:
                raise UsageError(f"team {team} has unknown agent {member!r}; {format_suggestion(str(member), agents)}")
            if member in team_by_member:
                raise UsageError(
                    f"{member} is listed in team {team_by_member[member]} and again in team {team}; "
                    "list each agent at most once"
                )
            team_by_member[member] = team
    return {name: members for name, members in group_agents(teams, agents).items() if name in teams}


def get_team_by_member(teams: Teams) -> dict[str, str]:
    """Map the name of each agent that is in a team to the name of that team."""
    return {member: team for team, members in teams.items() for member in members}


def group_agents(teams: Teams, agents: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """Map each player, which is a team or an agent outside every team, to its members, in the order of `agents`."""
    team_by_member = get_team_by_member(teams)
    players: dict[str, tuple[str, ...]] = {}
    for agent in agents:
        player = team_by_member.get(agent, agent)
        players[player] = (*players.get(player, ()), agent)
    return players
