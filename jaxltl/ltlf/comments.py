"""Comments in formulas, PRISM properties and Declare models."""

import re

# `#` needs a space before it, and `%` and `--` start a line, so that `room#2` and `x % 2` are errors, not comments.
_COMMENT = re.compile(
    r"""(?P<code>"[^"\n]*"|\\/)
      | (?<![^\s\ufeff])\#.* | //.* | ^[ \t]*+(?:%|--(?!>)).*
      | /\*(?s:.*?)\*/ | (?P<unclosed>/\*(?s:.*))""",
    re.VERBOSE | re.MULTILINE,
)


def blank_comments(text: str) -> str:
    """Replace the comments of `text` with spaces, which preserves every line number and column."""
    text = re.sub(r"\r(?!\n)", "\n", text)  # A lone carriage return also ends a line.
    return _COMMENT.sub(lambda match: match["code"] or match["unclosed"] or re.sub(r".", " ", match[0]), text)


def collapse_whitespace(text: str) -> str:
    """Return `text` on one line, with single spaces outside quoted names."""
    return re.sub(r'("[^"\n]*")|\s+', lambda match: match[1] or " ", text).strip()


def mask_quoted_names(text: str) -> str:
    """Fill each quoted name with quotes, so that a pattern for syntax cannot match inside it."""
    return re.sub(r'"[^"\n]*"', lambda name: '"' * len(name[0]), text)
