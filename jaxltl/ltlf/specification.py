"""A goal in any supported notation, as text or in a file, reduced to a formula or an automaton and its bound."""

import os
import re
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from jaxltl.errors import UsageError
from jaxltl.ltlf.comments import blank_comments, collapse_whitespace
from jaxltl.ltlf.declare import is_declare_model, translate_declare_model
from jaxltl.ltlf.hoa import compile_hoa
from jaxltl.ltlf.hoa_syntax import HoaTokens, is_hoa
from jaxltl.ltlf.limits import MAX_TEXT_LENGTH, check_text_length
from jaxltl.ltlf.parser import parse
from jaxltl.ltlf.prism import translate_prism_formula
from jaxltl.ltlf.prism_file import extract_property

GoalSource = str | os.PathLike[str]
"""The text of a goal, or the path of a file that holds it."""

# Neither alternative is a valid formula. The suffixes of unsupported formats let the error name the format.
_FILE_NAME = re.compile(
    r"""[^"\n]+\.(?:p{0,2}ltlf?|txt|hoa|decl|props?|pctl|csl
                  |ldlf?|ctl|stl|tlsf|mona|dfa|pml|never|smv|psl|rm|dot|xml|json|pddl|prism|part)
      | [\w.~-]*+/[\w./~-]++""",
    re.VERBOSE | re.IGNORECASE,
)
_PROBABILITY = re.compile(r"\s*+P\s*+\[(?P<formula>.*)\](?P<bound>[^\]]*+)", re.DOTALL)
_PRISM_PROPERTY = re.compile(
    r"""\s*+(?:<<(?P<coalition>[^>]*+)>>\s*+)?(?P<operator>[PRS](?:\{[^}]*+\})?(?:min|max)*+)\s*+
    (?P<bound>(?:<(?!=?>|-)|[>≤≥]|=(?!=?>))[^\[]*+)\[(?P<formula>.*)\]\s*+;?\s*+""",
    re.DOTALL | re.VERBOSE,
)
_BOUND = re.compile(r"(?P<comparison>[<>]=?|[≤≥])\s*+(?P<threshold>(?:\d++\.?\d*+|\.\d++)(?:[eE][-+]?\d{1,3})?)")


class Specification(NamedTuple):
    """The parts of a goal or a query.

    Attributes:
        formula: A formula in this library's syntax, or an automaton in the HOA format.
        operator: "P", "Pmax" or "Pmin", or "" for a bare formula.
        comparison: ">=", ">", "<=", "<" or "=?", or "" if there is no bound.
        threshold: The probability in the bound, if it has one.
        coalition: The names in PRISM-games' `<<...>>`, if it is given.
    """

    formula: str
    operator: str = ""
    comparison: str = ""
    threshold: Decimal | None = None
    coalition: tuple[str, ...] | None = None

    @property
    def is_upper_bound(self) -> bool:
        return self.comparison.startswith("<")

    @property
    def goal_formula(self) -> str:
        """The formula whose probability the goal bounds from below: the negation, for an upper bound."""
        return f"!({self.formula})" if self.is_upper_bound else self.formula


def is_goal_file(source: object) -> bool:
    """Return whether `source` is a path object, or a string with a known suffix or a directory."""
    if isinstance(source, str):
        return len(source) < 4096 and bool(_FILE_NAME.fullmatch(source)) and blank_comments(source) == source
    return isinstance(source, os.PathLike)


def parse_specification(source: GoalSource) -> Specification:
    """Split a goal into its parts, and translate its formula. A bare formula is not necessarily validated."""
    if is_goal_file(source):
        source = read_goal_file(source)
    if not isinstance(source, str):
        raise UsageError(f"formula is {source!r}; expected a string such as 'F goal', or the path of a file")
    check_text_length(len(source))
    return Specification(source) if is_hoa(source) else _split_goal_text(_extract_goal_text(source))


def _split_goal_text(text: str) -> Specification:
    if prism := _PRISM_PROPERTY.fullmatch(text):
        return _parse_prism_property(prism)
    if probability := _PROBABILITY.fullmatch(text):
        formula = probability["formula"].strip()
        return Specification(formula, "P", *_parse_bound(probability["bound"].strip(), text))
    return Specification(text)


def find_native_formula(text: str) -> tuple[int, int] | None:
    """Return the span of the formula in `P[formula] >= q` or in a bare formula; None for a PRISM property."""
    if probability := _PROBABILITY.fullmatch(text):
        return probability.span("formula")
    return None if _PRISM_PROPERTY.fullmatch(text) else (0, len(text))


def read_goal_file(path: GoalSource) -> str:
    """Return the goal in a UTF-8 file as one line of text without comments, which `parse_specification` accepts.

    Raises:
        UsageError: The file is unreadable or too large, or its goal is malformed. The message starts with `path`.
    """
    try:
        # Invalid UTF-8 is harmless in a comment, and is refused below anywhere else.
        with Path(path).expanduser().open(encoding="utf-8-sig", errors="replace") as file:
            content = file.read(MAX_TEXT_LENGTH + 1)
    except (OSError, ValueError, RuntimeError) as error:
        raise UsageError(f"cannot read goal file {path}: {getattr(error, 'strerror', error)}") from None
    try:
        check_text_length(len(content))
        code = " ".join(HoaTokens(content).tokens).strip() if is_hoa(content) else blank_comments(content)
        if "\0" in code or "\ufffd" in code:
            raise UsageError("the file is not UTF-8 text; save it as UTF-8")
        if not code.strip():
            raise UsageError("the file has no goal; write a formula such as 'F goal' outside the comments")
        if is_hoa(content):
            compile_hoa(content)
            return code
        is_declare = Path(path).suffix.lower() == ".decl"
        if "{i" in code and not (is_declare or is_declare_model(code)):
            return collapse_whitespace(code)  # A template over agents is validated when a game fills it in.
        text = _extract_goal_text(translate_declare_model(code) if is_declare else code)
        parse(_split_goal_text(text).formula)
        return collapse_whitespace(text)
    except UsageError as error:
        error.args = (f"{path}: {error}",)
        raise


def formula_atoms(text: GoalSource) -> tuple[str, ...]:
    """List the atoms of a goal. A formula is not compiled.

    Args:
        text: A goal in any notation that `Monitor.from_formula` takes.

    Returns:
        The distinct atom names, sorted.
    """
    formula = parse_specification(text).formula
    return compile_hoa(formula).dfa.atoms if is_hoa(formula) else tuple(sorted(parse(formula).atoms()))


def _extract_goal_text(text: str) -> str:
    """Remove comments and declarations. A plain formula is returned unchanged."""
    code = blank_comments(text)
    if is_declare_model(code):
        return translate_declare_model(code)
    goal_text = re.sub(r";\s*+\Z", "", extract_property(code))
    if code == text:
        return goal_text
    if find_native_formula(goal_text) == (0, len(goal_text)):
        parse(goal_text)  # A syntax error gets the line and column of the original.
    return collapse_whitespace(goal_text)


def _parse_prism_property(match: re.Match[str]) -> Specification:
    operator, bound = match["operator"], match["bound"].strip()
    is_query = bound.replace(" ", "") == "=?"
    if operator not in (("P", "Pmax", "Pmin") if is_query else ("P",)):
        raise UsageError(
            f"goal {match.string!r} uses PRISM's {operator}{bound}, which is not supported; "
            "a goal is the operator P with a threshold, as in P>=0.9 [ ... ]"
        )
    comparison, threshold = ("=?", None) if is_query else _parse_bound(bound, match.string)
    names = match["coalition"]
    coalition = None if names is None else tuple(filter(None, map(str.strip, names.split(","))))
    return Specification(translate_prism_formula(match["formula"].strip()), operator, comparison, threshold, coalition)


def _parse_bound(bound: str, text: str) -> tuple[str, Decimal | None]:
    if not bound:
        return "", None
    match = _BOUND.fullmatch(bound)
    if match is None or Decimal(match["threshold"]) > 1:
        raise UsageError(
            f"goal {text!r} has the bound {bound!r}; expected >=, >, <= or < and a probability from 0 to 1"
        )
    return match["comparison"].replace("≤", "<=").replace("≥", ">="), Decimal(match["threshold"])
