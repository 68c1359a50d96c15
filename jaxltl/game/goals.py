"""Goals: an LTLf formula with a lower bound on its satisfaction probability."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

from jaxltl.errors import UsageError, format_suggestion
from jaxltl.ltlf.formula import format_formula
from jaxltl.ltlf.hoa_syntax import is_hoa
from jaxltl.ltlf.monitor import Monitor
from jaxltl.ltlf.parser import parse
from jaxltl.ltlf.prism import check_unambiguous, find_prism_reading
from jaxltl.ltlf.specification import GoalSource, find_native_formula, formula_atoms, parse_specification


@dataclasses.dataclass(frozen=True)
class Goal:
    """The requirement `P[formula] >= threshold`.

    Attributes:
        formula: An LTLf formula, or a compiled `Monitor`. The constructor also takes a Declare model, an HOA automaton
            or the path of a file, and converts it to one of those.
        threshold: The lower bound on the satisfaction probability, from 0 to 1.
        strict: Require `>` instead of `>=`.
        is_upper_bound: Require `<=` or `<` instead. The agent is still rewarded, and deviates, for `formula`.
        unnegated: If `parse` negated the formula of an upper bound, the goal as it was written.
    """

    formula: str | Monitor
    threshold: float = 0.5
    strict: bool = False
    is_upper_bound: bool = False
    unnegated: Goal | None = dataclasses.field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        if not 0 <= self.threshold <= 1:
            raise UsageError(f"the threshold of a goal is {self.threshold}; expected a probability from 0 to 1")
        # `dataclasses.replace` copies `unnegated`, which must follow a new bound.
        if (original := self.unnegated) and (
            original.strict != self.strict or abs(original.threshold + self.threshold - 1) > 1e-15
        ):
            updated = dataclasses.replace(original, threshold=1 - self.threshold, strict=self.strict)
            object.__setattr__(self, "unnegated", updated)
        if not isinstance(self.formula, Monitor):
            specification = parse_specification(self.formula)
            if specification.operator:
                raise UsageError(f"formula {self.formula!r} has a probability operator; pass it to Goal.parse")
            text = specification.formula
            object.__setattr__(self, "formula", Monitor.from_formula(text) if is_hoa(text) else text)

    @classmethod
    def parse(cls, text: GoalSource) -> Self:
        """Parse a goal. An upper bound becomes a lower bound on the negation.

        Args:
            text: `P[formula] >= q`, PRISM's `P>=q [ formula ]`, or a bare formula. `>`, `<=` and `<` work too.
                It may also be a Declare model, an HOA automaton, or the path of a file with any of these.

        Returns:
            The goal, with its formula in this library's syntax.
        """
        specification = parse_specification(text)
        if specification.comparison == "=?" or specification.coalition is not None:
            coalition = "" if specification.coalition is None else f"<<{', '.join(specification.coalition)}>>"
            raise UsageError(
                f"goal {str(text)!r} uses PRISM's {coalition}{specification.operator}{specification.comparison}, which "
                "is not supported in a goal; give a threshold, as in P>=0.9 [ ... ], or use `jaxltl query`"
            )
        if not is_hoa(specification.formula):
            check_unambiguous(specification.formula)
        if specification.threshold is None:
            return cls(specification.formula)
        threshold, strict = specification.threshold, specification.comparison in ("<", ">")
        goal = cls(specification.formula, float(threshold), strict, specification.is_upper_bound)
        return (
            cls(specification.goal_formula, float(1 - threshold), strict, unnegated=goal)
            if goal.is_upper_bound
            else goal
        )

    @property
    def text(self) -> str:
        """The formula as a string, without the bound."""
        return self.formula if isinstance(self.formula, str) else self.formula.formula

    def __str__(self) -> str:
        return f"P[{self.text}] {'<' if self.is_upper_bound else '>'}{'' if self.strict else '='} {self.threshold:g}"

    def check_atoms(self, subject: str, known_atoms: Sequence[str]) -> None:
        """Raise a `UsageError` that starts with `subject` if the formula uses an atom outside `known_atoms`."""
        for atom in formula_atoms(self.formula) if isinstance(self.formula, str) else self.formula.atoms:
            if atom not in known_atoms:
                raise UsageError(f"{subject} uses atom {atom!r}; {format_suggestion(atom, known_atoms)}")

    def compile(self) -> Monitor:
        """Return the formula's monitor, compiling it if `formula` is a string."""
        return Monitor.from_formula(self.formula) if isinstance(self.formula, str) else self.formula


def parenthesize_stored_goal(goal: Any) -> Any:
    """Make the precedence of a stored goal explicit if `Goal.parse` would refuse it as ambiguous.

    A run that was stored with such a goal was trained with LTLf precedence.

    Args:
        goal: An entry of a stored task file's `[goals]`: text, or a table that contains the text.

    Returns:
        The entry with parentheses added, or unchanged if it is unambiguous.
    """
    if isinstance(goal, Mapping):
        # A template is not a formula until it is filled in.
        return {key: value if "{i}" in key else parenthesize_stored_goal(value) for key, value in goal.items()}
    if not isinstance(goal, str) or is_hoa(goal) or (span := find_native_formula(goal)) is None:
        return goal
    start, end = span
    if find_prism_reading(goal[start:end]) is None:
        return goal
    return goal[:start] + format_formula(parse(goal[start:end]), quote_atoms=True) + goal[end:]
