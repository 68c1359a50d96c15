"""Declare models in the `.decl` format of RuM and Declare4Py: one constraint on each line."""

import re

from jaxltl.errors import UsageError, format_suggestion
from jaxltl.ltlf.declare_templates import TEMPLATE_NAMES, find_template
from jaxltl.ltlf.tokens import format_atom

_CONSTRAINT = re.compile(r"(?P<template>[A-Za-z][\w -]*+)\[(?P<activities>[^\[\]]*+)\]\s*+(?P<conditions>\|.*)?")
_KEYWORD_DECLARATION = re.compile(r"(?:activity|bind)\s.*", re.IGNORECASE)
_ATTRIBUTE_DECLARATION = re.compile(r"[^\[\]:]++:[^\[\]]*+")
_FORMULA_SYNTAX = re.compile(r"\w\(|->|:\s*+!|:\s*+[FGX]++\s++[\w(!]")
_CONDITION_FIELDS = re.compile(r"^(?!\|\|$)\|\s*+\|[\s|]*+$|\|[\s(]*+[ABT]\.\w|\|\s*+\d++,\d++,[smhd]")


def is_declare_model(text: str) -> bool:
    """Return whether `text`, without comments, has the lines of a model rather than one formula with templates."""
    lines = [line for line in map(str.strip, text.split("\n")) if line]
    constraints = [match for match in map(_CONSTRAINT.fullmatch, lines) if match and find_template(match["template"])]
    return bool(constraints) and (
        any(_CONDITION_FIELDS.search(match["conditions"] or "") for match in constraints)
        or lines[0].startswith("activity ")
        or sum(not match["conditions"] for match in constraints) == len(lines) > 1
    )


def translate_declare_model(text: str) -> str:
    """Return the conjunction of the constraints in `text`, a model without comments, as a formula."""
    constraints = []
    for line_number, line in enumerate(map(str.strip, text.split("\n")), start=1):
        location = f"Declare model, line {line_number}"
        if match := _CONSTRAINT.fullmatch(line):
            constraints.append(_translate_constraint(match, location))
        elif line and not _is_declaration(line):
            raise UsageError(
                f"{location}: expected 'activity NAME' or a constraint such as 'Response[a, b] | | |', "
                f"found {line[:80]!r}"
            )
    if not constraints:
        raise UsageError("the Declare model has no constraints; add a line such as 'Response[a, b] | | |'")
    return " & ".join(constraints)


def _is_declaration(line: str) -> bool:
    """An attribute's declaration is `NAME: VALUES`. A named constraint, `c1: Response(a, b)`, must not pass for one."""
    if _KEYWORD_DECLARATION.fullmatch(line):
        return True
    return bool(_ATTRIBUTE_DECLARATION.fullmatch(line)) and not _FORMULA_SYNTAX.search(line)


def _translate_constraint(match: re.Match[str], location: str) -> str:
    spelling = match["template"].strip()[:80]
    if (name := find_template(spelling)) is None:
        raise UsageError(f"{location}: unknown template {spelling!r}; {format_suggestion(spelling, TEMPLATE_NAMES)}")
    if condition := re.search(r"[^|\s][^|]*", match["conditions"] or ""):
        raise UsageError(
            f"{location}: data and time conditions are not supported, found {condition[0].strip()[:80]!r}; make a "
            "data condition an atom, and write a deadline as a formula such as 'G (a -> F[0:5] b)'"
        )
    activities = [activity.strip().strip('"') for activity in match["activities"].split(",")]
    if not all(re.fullmatch(r'[^"{}]+', activity) for activity in activities):
        raise UsageError(f"{location}: expected one activity name for each parameter, found {match[0][:80]!r}")
    return f"{name}({', '.join(map(format_atom, activities))})"
