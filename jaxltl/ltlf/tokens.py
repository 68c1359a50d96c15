"""The LTLf lexer. It accepts the ASCII, Unicode and LaTeX notations of other tools and of papers."""

import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

from jaxltl.errors import UsageError
from jaxltl.ltlf.comments import blank_comments
from jaxltl.ltlf.declare_templates import find_template

STRONG_NEXT = ("X[!]", "\N{CIRCLED LATIN CAPITAL LETTER X}", r"\StrongX", r"\mathsf{X^{[!]}}")
"""Spot's and Lydia's spellings of the strong next. For them a bare X is weak."""

_SPELLINGS = {
    "true": r"true True TRUE tt 1 ⊤ \top \ttrue",  # noqa: RUF001
    "false": r"false False FALSE ff 0 ⊥ \bot \ffalse",
    "last": "last Last LAST",
    "!": r"! ~ ¬ not NOT \neg \lnot",
    "&": r"& && ∧ /\ and AND \land \wedge",
    "|": r"| || ∨ \/ or OR \lor \vee",  # noqa: RUF001
    "^": r"^ ⊕ xor XOR \oplus \lxor",
    "->": r"-> --> => ==> → ⇒ ⟶ ⟹ \to \rightarrow \Rightarrow \implies \limplies",
    "<->": r"<-> <--> <=> ↔ ⇔ ⟷ ⟺ \leftrightarrow \Leftrightarrow \iff \liff",
    "X": rf"X ○ ◯ \bigcirc \X {' '.join(STRONG_NEXT)}",
    "WX": r"WX ● \bullet",
    "F": r"F <> ◇ ◊ ♢ ⋄ \Diamond \diamond \lozenge \F",
    "G": r"G [] □ ◻ ☐ \Box \square \G",
    "U": r"U \U",
    "R": r"R V \R",
    "W": r"W \W",
    "M": r"M \M",
    "(": r"( \left(",
    ")": r") \right)",
    "[": "[",
    "]": "]",
    ",": ",",
}
_KIND_BY_SPELLING = {spelling: kind for kind, spellings in _SPELLINGS.items() for spelling in spellings.split()}
_SYMBOLS = sorted(
    (spelling for spelling in _KIND_BY_SPELLING if not re.fullmatch(r"\\?\w+", spelling)), key=len, reverse=True
)
_TOKEN = re.compile(
    rf"""(?P<space>\s+|\$|\\[ ,;]|[\ufeff\u200b\ufe0f])
      | "(?P<quoted>[^"\n]+)"
      | (?P<bounds>\[\s*\d{{1,9}}\s*(?:(?::|,|\.\.)\s*\d{{1,9}}\s*)?!?\])
      | (?P<symbol>{"|".join(map(re.escape, _SYMBOLS))})
      | (?P<bin>\\mathbin\{{)?\\(?:math[a-z]+|text[a-z]*|operatorname)\{{(?P<styled>\w+)\}}(?(bin)\}})
      | (?P<command>\\[A-Za-z]+)
      | (?P<overlined>\w)[\u0304\u0305]
      | (?P<word>[FGX]*X\[!\]|\w+)""",
    re.VERBOSE,
)
_COMPARISON_BOUND = re.compile(r"(?P<bounds>(?:[<>]=?|=)\s*\d{1,9})")
_TEMPLATE_CALL = re.compile(r"[A-Za-z]++(?:[ _-][A-Za-z]++){0,2}[ _]?\d*+(?=[ \t]*+[(\[])")
_OPERATOR_SEQUENCE = re.compile(r"(?:WX|X\[!\]|[FGX])+")
_QUOTING_HINT = "if it is part of an atom's name, put the whole name in double quotes"
_REGULAR_EXPRESSION_HINT = "regular expressions (LDLf, PSL) are not LTLf: write the sequence a;b as 'a & X b'"
_HINTS_BY_CHARACTER = {
    '"': "a quoted atom needs a name and a closing quote",
    "*": "write 'and' as '&'",
    "+": "write 'or' as '|'",
    "/": f"a comment is '// ...', '# ...' or '/* ... */'; {_QUOTING_HINT}",
    ";": _REGULAR_EXPRESSION_HINT,
    **dict.fromkeys("{}", f"group with parentheses; {_REGULAR_EXPRESSION_HINT}"),
    **dict.fromkeys("<>=≤≥", 'an atom is a plain name: quote a comparison ("x > 3"), or bound a time as F[0:5]'),
    **dict.fromkeys("'“”", 'quote an atom with plain double quotes, as in "Goal"'),
}


class Token(NamedTuple):
    """One lexical token.

    Attributes:
        kind: A key of `_SPELLINGS`, or "atom", "bounds", "template" or "end".
        text: The source text, without the quotes of a quoted atom.
        position: The offset of its first character.
    """

    kind: str
    text: str
    position: int


class FormulaSyntaxError(UsageError):
    """A formula cannot be parsed. `line` and `column` are 1-based."""

    line: int
    column: int


def make_syntax_error(text: str, position: int, message: str) -> FormulaSyntaxError:
    """Return an error with `message` and an excerpt of `text` that has a caret under `position`."""
    *previous_lines, line_prefix = text[:position].split("\n")
    line_suffix = text[position:].split("\n")[0]
    line, column = len(previous_lines) + 1, len(line_prefix) + 1
    location = f"line {line}, column {column}" if "\n" in text else f"column {column}"
    excerpt = re.sub(r"\s", " ", line_prefix[-60:] + line_suffix[:40])
    error = FormulaSyntaxError(f"formula, {location}: {message}\n  {excerpt}\n  {' ' * len(line_prefix[-60:])}^")
    error.line, error.column = line, column
    return error


def tokenize(text: str, comparison_bounds: bool = False) -> Iterator[Token]:
    """Yield the tokens of `text`. With `comparison_bounds`, PRISM's step bounds such as `<=5` are tokens too."""
    position, code = 0, blank_comments(text)
    while position < len(text):
        if (call := _TEMPLATE_CALL.match(code, position)) and find_template(call[0]):
            yield Token("template", call[0], position)
            position = call.end()
            continue
        match = (comparison_bounds and _COMPARISON_BOUND.match(code, position)) or _TOKEN.match(code, position)
        if match is None:
            character = text[position]
            hint = _HINTS_BY_CHARACTER.get(character, _QUOTING_HINT)
            raise make_syntax_error(text, position, f"unexpected {character!r}; {hint}")
        if match["bounds"]:
            yield Token("bounds", match["bounds"], position)
        elif match["quoted"]:
            yield Token("atom", match["quoted"], position)
        elif match["overlined"]:
            yield from [Token("!", match[0], position), *_tokenize_word(text, match["overlined"], position)]
        elif not match["space"]:
            yield from _tokenize_word(text, match["styled"] or match[0], position)
        position = match.end()
    yield Token("end", "", position)


def _tokenize_word(text: str, word: str, position: int) -> list[Token]:
    normalized_word = unicodedata.normalize("NFKC", word)  # Maps bold and calligraphic letters to ASCII.
    if normalized_word in _KIND_BY_SPELLING:
        return [Token(_KIND_BY_SPELLING[normalized_word], word, position)]
    if _OPERATOR_SEQUENCE.fullmatch(normalized_word):
        operators = re.finditer(r"WX|X\[!\]|.", normalized_word)
        return [
            Token(_KIND_BY_SPELLING[operator[0]], operator[0], position + operator.start()) for operator in operators
        ]
    if operator_prefix := _OPERATOR_SEQUENCE.match(normalized_word):
        separated = f"{operator_prefix[0]} {normalized_word[operator_prefix.end() :]}"
        message = f"{word!r} is ambiguous; write '{separated}' for the operator or '\"{word}\"' for an atom"
    elif word.lower() == "end":
        message = (
            f"{word!r} is ambiguous; write 'last' for the last step, 'false' for flloat's and Lydia's constant, "
            f"or '\"{word}\"' for an atom"
        )
    elif word.startswith("\\"):
        message = f"unknown LaTeX command {word}; write the operators as ! & | -> <-> X WX F G U R W"
    elif word[0].isdigit():
        message = f"an atom that starts with a digit needs quotes: '\"{word}\"'"
    else:
        return [Token("atom", word, position)]
    raise make_syntax_error(text, position, message)


def format_atom(name: str) -> str:
    """Return the atom `name` in formula syntax, quoted unless it tokenizes as that single atom."""
    try:
        is_valid_unquoted = next(tokenize(name)) == Token("atom", name, 0)
    except FormulaSyntaxError:
        is_valid_unquoted = False
    return name if is_valid_unquoted else f'"{name}"'
