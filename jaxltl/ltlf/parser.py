"""The LTLf parser, from formula text to a syntax tree."""

import re
from collections.abc import Mapping
from itertools import islice, pairwise
from typing import ClassVar

from jaxltl.errors import UsageError, format_suggestion
from jaxltl.ltlf.declare_templates import TEMPLATE_NAMES, define_template, find_template, get_template_count
from jaxltl.ltlf.formula import PAST_OPERATOR_BY_WORD, Formula, apply_bounded_operator, apply_operator, make_atom
from jaxltl.ltlf.limits import MAX_BOUND, MAX_NESTING, MAX_SYMBOLS, MAX_TEMPLATE_COUNT, check_text_length
from jaxltl.ltlf.other_notations import check_notation
from jaxltl.ltlf.past import anchor_past_formula, has_past_operator
from jaxltl.ltlf.tokens import STRONG_NEXT, FormulaSyntaxError, Token, make_syntax_error, tokenize

_UNARY = ("!", "X", "WX", "F", "G", "Y", "WY", "O", "H")
_PRECEDENCE = {"<->": 1, "->": 2, "^": 3, "|": 4, "&": 5, **dict.fromkeys("URWMST", 6)}
_ASSOCIATIVE = ("<->", "^", "|", "&")
_CLOSING_BRACKETS = {"(": ")", "[": "]"}
_OPERAND_STARTS = ("atom", "true", "false", "last", "template", *_UNARY, *_CLOSING_BRACKETS)
_BOUND_COUNTS = {**dict.fromkeys(["X", "WX", "Y", "WY"], 1), **dict.fromkeys("FGURWOHST", 2)}
# Brackets and bounds are tokens but not symbols. This limit stops a huge text before all of it is tokenized.
_MAX_TOKENS = 10 * MAX_SYMBOLS
_NESTING_LIMIT_MESSAGE = f"nesting exceeds the limit of {MAX_NESTING} levels"
_SIZE_LIMIT_MESSAGE = f"the formula exceeds the limit of {MAX_SYMBOLS:,} symbols"
_HINTS_BY_WORD = {
    word: f"write {word!r} as {operator!r}"
    for operator, words in {
        "F": "f eventually finally",
        "G": "g always globally",
        "X": "x next",
        "WX": "n wx wnext",
        "U": "u until",
        "R": "r release",
        "W": "w unless",
        "Y": "y yesterday previous prev before",
        "WY": "wy",
        "O": "o once",
        "H": "h historically",
        "S": "s since",
        "->": "implies",
        "<->": "iff",
    }.items()
    for word in words.split()
}


def parse(text: str) -> Formula:
    """Parse `text` to a syntax tree, or raise a `FormulaSyntaxError` with the line and column."""
    if not isinstance(text, str):
        raise UsageError(f"formula is {text!r}; expected a string such as 'F goal'")
    check_text_length(len(text))
    try:
        return Parser(text).parse()
    except FormulaSyntaxError:
        check_notation(text)
        raise


class Parser:
    """A precedence-climbing parser. Its methods track the nesting `depth` to stay within Python's recursion limit."""

    precedence: ClassVar[Mapping[str, int]] = _PRECEDENCE
    allows_past_and_templates: ClassVar[bool] = True

    def __init__(self, text: str, comparison_bounds: bool = False) -> None:
        self._text = text
        self._tokens = list(islice(tokenize(text, comparison_bounds), _MAX_TOKENS))
        if self._tokens[-1].kind != "end":
            raise self._make_error(self._tokens[-1], _SIZE_LIMIT_MESSAGE)
        self._index = 0

    def parse(self) -> Formula:
        """Parse the whole text as one formula."""
        self._reject_mixed_next()
        formula = self._parse_binary(0, depth=0)
        if self._lookahead.kind != "end":
            raise self._make_unexpected_token_error("an operator")
        if not has_past_operator(formula):
            return formula
        anchored_formula = anchor_past_formula(formula, any(token.kind == "template" for token in self._tokens))
        if anchored_formula is None:
            raise self._make_error(
                next(token for token in self._tokens if token.kind in PAST_OPERATOR_BY_WORD),
                "a past operator outside every future operator would be evaluated on the first step, which has no "
                "past; write 'F (last & O a)' to evaluate 'O a' on the last step",
            )
        return anchored_formula

    @property
    def _lookahead(self) -> Token:
        return self._tokens[self._index]

    def _consume_token(self) -> Token:
        self._index += 1
        return self._tokens[self._index - 1]

    def _promote_past_operator(self, is_binary: bool) -> None:
        """Turn the lookahead into a past operator if it is an unquoted word for one that cannot be an atom there."""
        token = self._lookahead
        operator = PAST_OPERATOR_BY_WORD.get(token.text)
        if token.kind != "atom" or operator is None or self._text[token.position] == '"':
            return
        has_operand = self._tokens[self._index + 1].kind in (*_OPERAND_STARTS, "bounds")
        if has_operand and is_binary != (operator in _UNARY):
            self._require_extension(token, "past operators")
            self._tokens[self._index] = token._replace(kind=operator)

    def _require_extension(self, token: Token, description: str) -> None:
        if not self.allows_past_and_templates:
            raise self._make_error(token, f"{description} are not PRISM syntax; write the goal as P[formula] >= q")

    def _get_lookahead_precedence(self) -> int:
        self._promote_past_operator(is_binary=True)
        return self.precedence.get(self._lookahead.kind, -1)

    def _parse_binary(self, min_precedence: int, depth: int) -> Formula:
        formula = self._parse_operand(depth)
        while (precedence := self._get_lookahead_precedence()) >= min_precedence:
            token = self._lookahead
            if token.kind in _ASSOCIATIVE:
                operands = [formula]
                while self._lookahead.kind == token.kind:
                    self._consume_token()
                    operands.append(self._parse_binary(precedence + 1, depth + 1))
                formula = _build_balanced_tree(token.kind, operands)
            else:
                formula = self._parse_right_operand(self._consume_token(), formula, depth + 1)
            self._check_size(formula, token)
        return formula

    def _parse_operand(self, depth: int) -> Formula:
        self._promote_past_operator(is_binary=False)
        token = self._lookahead
        if depth > MAX_NESTING:
            raise self._make_error(token, _NESTING_LIMIT_MESSAGE)
        if token.kind not in _OPERAND_STARTS:
            raise self._make_unexpected_token_error("an atom, '(' or one of ! X WX F G")
        self._consume_token()
        if token.kind == "atom":
            return make_atom(token.text)
        if token.kind == "last":
            return apply_operator("WX", apply_operator("false"))
        if token.kind == "template":
            return self._parse_template(token, depth + 1)
        if token.kind in _CLOSING_BRACKETS:
            formula = self._parse_binary(0, depth + 1)
            self._close_bracket(token)
            return formula
        if token.kind not in _UNARY:
            return apply_operator(token.kind)
        bounds = self._parse_optional_bounds(token)
        operand = self._parse_unary_operand(token, depth + 1)
        formula = apply_bounded_operator(token.kind, bounds, operand) if bounds else apply_operator(token.kind, operand)
        self._check_size(formula, token)
        return formula

    def _close_bracket(self, opening: Token) -> None:
        if self._lookahead.kind != _CLOSING_BRACKETS[opening.kind]:
            raise self._make_unexpected_token_error(f"an operator or {_CLOSING_BRACKETS[opening.kind]!r}")
        self._consume_token()

    def _parse_template(self, token: Token, depth: int) -> Formula:
        """Parse the arguments of the Declare template `token`, and return its definition applied to them."""
        self._require_extension(token, "Declare templates")
        name = find_template(token.text) or ""
        if token.text.startswith(("not ", "NOT ")):
            raise self._make_error(
                token, f"{token.text!r} is ambiguous; write '{name}' for the template or '!{name[3:]}' for a negation"
            )
        if not 1 <= get_template_count(name) <= MAX_TEMPLATE_COUNT:
            raise self._make_error(token, f"the count of {name} is outside the limits of 1 to {MAX_TEMPLATE_COUNT}")
        if self._lookahead.kind not in _CLOSING_BRACKETS:
            raise self._make_unexpected_token_error(f"the arguments of {name}")
        opening, arguments = self._consume_token(), [self._parse_binary(0, depth + 1)]
        while self._lookahead.kind == ",":
            self._consume_token()
            arguments.append(self._parse_binary(0, depth + 1))
        self._close_bracket(opening)
        definition = Parser(define_template(name)).parse()
        parameters = sorted(definition.atoms())
        if len(arguments) != len(parameters):
            raise self._make_error(
                token, f"expected {name}({', '.join(parameters)}), but the argument count is {len(arguments)}"
            )
        formula = definition.substitute(dict(zip(parameters, arguments, strict=True)))
        self._check_size(formula, token)
        return formula

    def _parse_unary_operand(self, operator: Token, depth: int) -> Formula:
        return self._parse_operand(depth)

    def _parse_right_operand(self, operator: Token, left: Formula, depth: int) -> Formula:
        """Parse the right operand of a non-associative `operator`, and return the whole application."""
        bounds, right = self._parse_optional_bounds(operator), self._parse_right_formula(operator, depth)
        if bounds is None:
            return apply_operator(operator.kind, left, right)
        if operator.kind == "W" and (bounds[0] or bounds[1] is None):
            raise self._make_error(operator, "W takes only an upper bound, so its interval must start at 0")
        return apply_bounded_operator(operator.kind, bounds, left, right)

    def _parse_right_formula(self, operator: Token, depth: int) -> Formula:
        return self._parse_binary(self.precedence[operator.kind], depth)

    def _parse_optional_bounds(self, operator: Token) -> tuple[int, int | None] | None:
        has_bounds = self._lookahead.kind == "bounds" and operator.kind in _BOUND_COUNTS
        return self._parse_bounds(operator) if has_bounds else None

    def _parse_bounds(self, operator: Token) -> tuple[int, int | None]:
        token = self._consume_token()
        steps = [int(digits) for digits in re.findall(r"\d+", token.text)]
        if (
            len(steps) != _BOUND_COUNTS[operator.kind]
            or steps[0] > steps[-1]
            or ("!" in token.text and operator.kind not in ("X", "F"))
        ):
            example = operator.kind + ("[3]" if _BOUND_COUNTS[operator.kind] == 1 else "[2:5]")
            raise self._make_error(token, f"write bounds as {example}, the smaller number first in an interval")
        if steps[-1] > MAX_BOUND:
            raise self._make_error(token, f"the bound {steps[-1]:,} exceeds the limit of {MAX_BOUND:,} steps")
        return steps[0], steps[-1]

    def _reject_mixed_next(self) -> None:
        """Reject a bare X in a formula with X[!]. That is Spot and Lydia syntax, in which a bare X is weak."""
        next_operators = [(token, next_token) for token, next_token in pairwise(self._tokens) if token.kind == "X"]
        bare_operators = [
            token
            for token, next_token in next_operators
            if token.text not in STRONG_NEXT and not next_token.text.endswith("!]")
        ]
        if 0 < len(bare_operators) < len(next_operators):
            raise self._make_error(
                bare_operators[0], "next to 'X[!]' a bare 'X' is ambiguous; write 'WX' (weak) or 'X[!]' (strong)"
            )

    def _check_size(self, formula: Formula, token: Token) -> None:
        if formula.depth > MAX_NESTING:
            raise self._make_error(token, _NESTING_LIMIT_MESSAGE)
        if formula.size > MAX_SYMBOLS:
            raise self._make_error(token, _SIZE_LIMIT_MESSAGE)

    def _make_unexpected_token_error(self, expected: str) -> FormulaSyntaxError:
        token, previous = self._lookahead, self._tokens[self._index - 1]
        message = f"expected {expected}, found {'the end' if token.kind == 'end' else repr(token.text)}"
        if token.kind == "bounds":
            message += "; only temporal operators other than M take bounds"
        elif self._index and token.kind in _OPERAND_STARTS and "\n" in self._text[previous.position : token.position]:
            message += "; a goal is one formula, so join the lines with '&' if all of them must hold"
        elif previous.kind == "atom" and token.kind in _CLOSING_BRACKETS and self._has_argument_list():
            suggestion = format_suggestion(previous.text, TEMPLATE_NAMES)
            message += f"; {previous.text!r} is not a Declare template; {suggestion}"
        elif token.kind == ",":
            message += "; join the parts with '&'"
        elif token.kind in _PRECEDENCE and token.text.isalpha():
            message += f"; that is an operator, so an atom of this name is written '\"{token.text}\"'"
        elif previous.kind == "atom" and token.kind in ("atom", "(", *_UNARY):
            hint = _HINTS_BY_WORD.get(token.text.lower()) if token.kind == "atom" else None
            hint = hint or _HINTS_BY_WORD.get(previous.text.lower())
            message += f"; {hint or f'{previous.text!r} is an atom, and operators need a space before them'}"
        elif token.kind == "atom" and token.text.lower() in _HINTS_BY_WORD:
            message += f"; {_HINTS_BY_WORD[token.text.lower()]}"
        return self._make_error(token, message)

    def _has_argument_list(self) -> bool:
        return any(token.kind == "," for token in self._tokens[self._index : self._index + 3])

    def _make_error(self, token: Token, message: str) -> FormulaSyntaxError:
        return make_syntax_error(self._text, token.position, message)


def _build_balanced_tree(operator: str, operands: list[Formula]) -> Formula:
    """Combine `operands` as a balanced tree, which minimizes depth and keeps intermediate products small."""
    if len(operands) == 1:
        return operands[0]
    middle = len(operands) // 2
    return apply_operator(
        operator, _build_balanced_tree(operator, operands[:middle]), _build_balanced_tree(operator, operands[middle:])
    )
