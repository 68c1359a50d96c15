"""PRISM path formulas: translation to this library's syntax, and detection of text that the two parse differently."""

import re
from collections.abc import Mapping
from typing import ClassVar

from jaxltl.errors import UsageError
from jaxltl.ltlf.comments import mask_quoted_names
from jaxltl.ltlf.compiler import compile_formula
from jaxltl.ltlf.dfa import agree_on_non_empty_traces
from jaxltl.ltlf.formula import BOOLEAN_OPERATORS, Formula, apply_operator, format_formula
from jaxltl.ltlf.intervals import delay_operator
from jaxltl.ltlf.limits import MAX_SYMBOLS, LimitError
from jaxltl.ltlf.parser import Parser, parse
from jaxltl.ltlf.tokens import FormulaSyntaxError, Token, format_atom, make_syntax_error, tokenize

_UNSUPPORTED_PATTERNS = {
    r"\b(?:(?:[PRST]|[PRT]m(?:in|ax))\s*(?:[<>]=?|=)[^\[\]()&|]{0,80}+|[AE]\s*)\[|\bR\s*\{": (
        "nested P, R, S, A and E operators are not supported, nor are Boolean combinations of them"
    ),
    r"\b[FGX]*[FGUWR]\s*(?:(?:[<>]=?+|=(?!>))(?!\s*\d{1,9}(?![\w.]|\s*[-+*/]))|[\[{^](?!\s*\d+\s*,\s*\d+\s*\]))": (
        "a step bound must use integer literals, as in <=5 or [2,5]; constants and reward bounds are not supported"
    ),
    r"\b(?![FGX]*[FGUWR]\b)\w+\s*(?:!=|<(?!=?>|-)|>|=(?!>)|[+*/]|-(?!-?>))": (
        "expressions over model variables are not supported; define an atom and use it as a label"
    ),
    r"\bWX\b|\bM\b|\bX\s*\[|\^": "this operator is not PRISM syntax; write the goal as P[formula] >= q to use it",
}
"""Error messages by regular expression. Quoted labels are masked before matching."""

_LOWEST_BOOLEAN_PRECEDENCE = 2


class _PrismParser(Parser):
    """A parser with PRISM's precedence: Boolean operators, then X, F and G, then U, W and R."""

    precedence: ClassVar[Mapping[str, int]] = {
        **dict.fromkeys("URWM", 1),
        **{"->": _LOWEST_BOOLEAN_PRECEDENCE, "<->": 3, "^": 4, "|": 5, "&": 6},
    }
    allows_past_and_templates = False

    def _parse_unary_operand(self, operator: Token, depth: int) -> Formula:
        return (
            self._parse_operand(depth)
            if operator.kind == "!"
            else self._parse_binary(_LOWEST_BOOLEAN_PRECEDENCE, depth)
        )

    def _parse_right_formula(self, operator: Token, depth: int) -> Formula:
        right = self._parse_binary(self.precedence[operator.kind] + 1, depth)
        if self.precedence.get(self._lookahead.kind) == self.precedence[operator.kind]:
            raise self._make_error(
                self._lookahead, f"{self._lookahead.text!r} after {operator.text!r} needs parentheses"
            )
        return right

    def _parse_bounds(self, operator: Token) -> tuple[int, int | None]:
        comparison = re.fullmatch(r"([<>=]+)\s*(\d+)", self._lookahead.text)
        if comparison is None:
            return super()._parse_bounds(operator)
        token, steps = self._consume_token(), int(comparison[2])
        intervals = {"<=": (0, steps), "<": (0, steps - 1), "=": (steps, steps), ">=": (steps, None)}
        lower_bound, upper_bound = intervals.get(comparison[1], (steps + 1, None))
        if operator.kind not in ("F", "G", "U", "W", "R") or upper_bound == -1:
            raise self._make_error(token, f"{operator.text}{token.text} is not a valid step bound")
        return lower_bound, upper_bound


def translate_prism_formula(text: str) -> str:
    """Translate a PRISM path formula to this library's syntax.

    PRISM's step 0 is the state at reset, which has no letter here. An outermost F, G or U therefore skips it and has
    its bounds reduced by one. Nested operators keep theirs.

    Args:
        text: The formula between the brackets of `P>=q [ ... ]`.

    Returns:
        A formula for `parse`, with explicit parentheses.

    Raises:
        UsageError: The formula uses an unsupported construct, or depends directly on the state at reset.
    """
    masked_text = mask_quoted_names(text)
    for pattern, message in _UNSUPPORTED_PATTERNS.items():
        if match := re.search(pattern, masked_text):
            raise make_syntax_error(text, match.start(), message)
    formula = _expand_open_intervals(_skip_reset_state(_PrismParser(text, comparison_bounds=True).parse()))
    if formula.size > MAX_SYMBOLS:
        raise LimitError(f"the translation of the PRISM formula exceeds the limit of {MAX_SYMBOLS:,} symbols")
    return format_formula(formula)


def _skip_reset_state(formula: Formula) -> Formula:
    """Rewrite a formula that is evaluated at step 0 as one that is evaluated at step 1."""
    if formula.operator in BOOLEAN_OPERATORS:
        return apply_operator(formula.operator, *map(_skip_reset_state, formula.operands))
    if formula.operator == "X":
        return formula.operands[0]
    lower_bound, upper_bound = formula.bounds
    if formula.operator in ("atom", "WX") or upper_bound == 0:
        subject = (
            "a step bound that ends at 0" if upper_bound == 0 else f"{format_formula(formula)} outside F, G, U and X"
        )
        raise UsageError(
            f"in PRISM, {subject} refers to the state at reset, which is not part of a trace; "
            "use X for the state after the first step"
        )
    skipped_operands = formula.operands[:-1] if lower_bound else formula.operands
    if not all(map(_reads_current_step, skipped_operands)):
        raise UsageError(
            f"an operand of the outermost {formula.operator[0]} is delayed by X or a lower bound, so skipping the "
            "state at reset would change its meaning; write the goal as P[formula] >= q, where time starts at step 1"
        )
    return formula._replace(bounds=(max(lower_bound - 1, 0), None if upper_bound is None else upper_bound - 1))


def _reads_current_step(formula: Formula) -> bool:
    if formula.operator == "X" or (formula.bounds[0] and len(formula.operands) == 1):
        return False
    return not formula.operands or any(map(_reads_current_step, formula.operands))


def _expand_open_intervals(formula: Formula) -> Formula:
    """Rewrite the intervals without an upper bound, which this library's syntax lacks."""
    formula = formula.replace_operands(list(map(_expand_open_intervals, formula.operands)))
    if not formula.is_bounded or formula.bounds[1] is not None:
        return formula
    return delay_operator(apply_operator(formula.operator.removesuffix("[]"), *formula.operands), formula.bounds[0])


def find_prism_reading(text: str) -> Formula | None:
    """Return the parse of `text` under PRISM's precedence, if it has PRISM-style labels and the language differs.

    Labels are PRISM-style if an atom is quoted although it need not be, or if every atom is a quoted identifier.
    """
    if '"' not in text:
        return None
    try:
        atoms = [token for token in tokenize(text) if token.kind == "atom"]
        formula, prism_formula = parse(text), _PrismParser(text).parse()
    except FormulaSyntaxError:
        return None
    labels = [token.text for token in atoms if text[token.position] == '"' and token.text.isidentifier()]
    if len(labels) < len(atoms) and not any(format_atom(label) == label for label in labels):
        return None
    if prism_formula == formula:
        return None
    try:
        return (
            None
            if agree_on_non_empty_traces(compile_formula(formula), compile_formula(prism_formula))
            else prism_formula
        )
    except LimitError:
        return prism_formula


def check_unambiguous(text: str) -> None:
    """Raise `UsageError`, showing both parses, if `find_prism_reading` finds a second one."""
    if (prism_formula := find_prism_reading(text)) is not None:
        ltlf_text, prism_text = (format_formula(formula, quote_atoms=True) for formula in (parse(text), prism_formula))
        raise UsageError(
            f"formula {text.strip()!r} is ambiguous, because it has quoted labels as in PRISM, where temporal "
            f"operators have the lowest precedence; add parentheses:\n"
            f"  {prism_text}  (PRISM, Storm)\n  {ltlf_text}  (LTLf)"
        )
