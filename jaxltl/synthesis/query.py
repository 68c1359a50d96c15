"""The parts of a coalition query, from separate arguments or from a PRISM-games property."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from jaxltl.errors import UsageError, match_name
from jaxltl.ltlf.specification import Specification

_OBJECTIVE_BY_OPERATOR = {"Pmax": "max", "Pmin": "min", "P>=": "max", "P>": "max", "P<=": "min", "P<": "min"}


class Query(NamedTuple):
    """Who optimizes the probability, and in which direction."""

    coalition: Iterable[str | int]
    objective: Literal["max", "min"]


def resolve_query(specification: Specification, coalition: Iterable[str | int] | None, objective: str | None) -> Query:
    """Take an omitted `coalition` or `objective` from the property, and refuse one that contradicts it.

    As in PRISM-games, a lower bound asks for the maximum probability, and an upper bound for the minimum.
    """
    stated_objective = _OBJECTIVE_BY_OPERATOR.get(specification.operator + specification.comparison.removesuffix("=?"))
    if objective is not None:
        objective = match_name("objective", str(objective), ("max", "min"))
        if stated_objective not in (None, objective):
            raise UsageError(f"objective is {objective!r}, but the property asks for P{stated_objective}; omit it")
    if coalition is None:
        coalition = specification.coalition
    elif specification.coalition is not None and (
        not isinstance(coalition, Iterable) or set(coalition := list(coalition)) != set(specification.coalition)
    ):
        raise UsageError(
            f"coalition is {coalition!r}, but the property has <<{', '.join(specification.coalition)}>>; "
            "give the coalition once"
        )
    if coalition is None:
        raise UsageError("coalition is None; give the agents, or a property such as <<robot>>Pmax=? [ F goal ]")
    return Query(coalition, "min" if (objective or stated_objective) == "min" else "max")
