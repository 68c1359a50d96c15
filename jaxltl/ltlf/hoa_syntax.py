"""The syntax of the Hanoi Omega-Automata (HOA) format, version 1: tokens and Boolean expressions."""

import re
from collections.abc import Callable

from jaxltl.errors import UsageError
from jaxltl.ltlf.limits import MAX_NESTING, check_text_length

_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*+"|/\*|--[A-Z]+--|@[\w-]+|[A-Za-z_][\w.-]*:?|\d+|[^\s\ufeff]', re.DOTALL)
_COMMENT_DELIMITER = re.compile(r"/\*|\*/")
_FORMAT_HEADER = re.compile(r"[\s\ufeff]*+(?:/\*.*?\*/\s*+)?HOA:", re.DOTALL)


def is_hoa(text: str) -> bool:
    """Return whether `text` starts as an automaton in the HOA format does."""
    return bool(_FORMAT_HEADER.match(text))


class HoaTokens:
    """A cursor over the tokens of an automaton. Comments are skipped, and the last token is the empty string."""

    def __init__(self, text: str) -> None:
        check_text_length(len(text))
        self._text, self._positions = text, list[int]()
        self.tokens: list[str] = []
        self.index = position = 0
        while match := _TOKEN.search(text, position):
            position = match.end()
            if match[0] == "/*":
                position = self._skip_comment(position)
            elif match[0] == '"':
                raise UsageError(f"HOA automaton, line {self._get_line(position)}: a string has no closing quote")
            else:
                self.tokens.append(match[0])
                self._positions.append(match.start())
        self.tokens.append("")
        self._positions.append(len(text.rstrip()))

    def _skip_comment(self, position: int) -> int:
        depth = 1
        for delimiter in _COMMENT_DELIMITER.finditer(self._text, position):
            depth += 1 if delimiter[0] == "/*" else -1
            if depth == 0:
                return delimiter.end()
        raise UsageError(f"HOA automaton, line {self._get_line(position)}: a comment has no closing '*/'")

    def _get_line(self, position: int) -> int:
        return self._text.count("\n", 0, position) + 1

    @property
    def lookahead(self) -> str:
        return self.tokens[self.index]

    def make_error(self, message: str) -> UsageError:
        """Return an error with `message` and the line of the lookahead."""
        return UsageError(f"HOA automaton, line {self._get_line(self._positions[self.index])}: {message}")

    def make_unexpected_error(self, expected: str) -> UsageError:
        """Return an error that compares the lookahead with the description `expected`."""
        found = repr(self.lookahead[:40]) if self.lookahead else "the end of the text"
        return self.make_error(f"expected {expected}, found {found}")

    def consume(self) -> str:
        """Return the lookahead and advance, except at the end."""
        token = self.lookahead
        self.index += bool(token)
        return token

    def accept(self, token: str) -> bool:
        """Advance if the lookahead is `token`, and return whether it was."""
        return self.lookahead == token and bool(self.consume())

    def expect(self, token: str) -> None:
        """Advance past `token`, or raise if it is not the lookahead."""
        if not self.accept(token):
            raise self.make_unexpected_error(repr(token))

    def read_integer(self, description: str, limit: int = 10**9) -> int:
        """Read an integer below `limit`."""
        if not self.lookahead.isdecimal():
            raise self.make_unexpected_error(description)
        if len(self.lookahead) > 9 or int(self.lookahead) >= limit:
            raise self.make_unexpected_error(f"{description} below {limit:,}")
        return int(self.consume())

    def read_string(self) -> str:
        """Read a quoted string, and return its content."""
        if not self.lookahead.startswith('"'):
            raise self.make_unexpected_error("a name in straight double quotes")
        return re.sub(r"\\(.)", r"\1", self.consume()[1:-1])

    def read_expression(self, read_leaf: Callable[[], int], universe: int, depth: int = 0) -> int:
        """Evaluate a Boolean expression whose values are subsets of the bitmask `universe`."""
        if depth > MAX_NESTING:
            raise self.make_error(f"nesting exceeds the limit of {MAX_NESTING} levels")
        disjunction, conjunction = 0, universe
        while True:
            negation = 0
            while self.accept("!"):
                negation ^= universe
            if self.accept("("):
                value = self.read_expression(read_leaf, universe, depth + 1)
                self.expect(")")
            elif self.lookahead in ("t", "f"):
                value = universe if self.consume() == "t" else 0
            else:
                value = read_leaf()
            conjunction &= value ^ negation
            if self.accept("|"):
                disjunction, conjunction = disjunction | conjunction, universe
            elif not self.accept("&"):
                return disjunction | conjunction
