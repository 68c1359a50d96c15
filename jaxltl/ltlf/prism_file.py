"""PRISM property files: constants, labels and one property, which may have a name."""

import re

from jaxltl.errors import UsageError
from jaxltl.ltlf.comments import mask_quoted_names
from jaxltl.ltlf.limits import check_text_length

_DECLARATION = re.compile(
    r"""\s*+(?:const\s++(?:(?:int|double|bool)\s++)?(?P<constant>\w++)\s*+(?==|;)
          | label\s++(?P<label>"[^"\n]++")\s*+(?==))
        (?:=(?P<value>[^;]*+))?;""",
    re.VERBOSE,
)
_PROPERTY_NAME = re.compile(r'\s*+"[^"\n]++"\s*+:')
_PROPERTY_START = re.compile(
    r'(?:^|;)[ \t]*+(?:"++[ \t]*+:[ \t]*+)?(?:<<[^<>\n]*+>>[ \t]*+)?'
    r"(?:[PRS](?:\{[^{}\n]*+\})?(?:min|max)*+[ \t]*+(?:=[ \t]*+\?|[<>]=?+[ \t]*+[\w.])|P[ \t]*+\[)",
    re.MULTILINE,
)


def extract_property(text: str) -> str:
    """Return the property in `text`, which has no comments, with the preceding constants and labels substituted.

    Text that has no declarations and no property name is returned unchanged.
    """
    if (property_count := len(_PROPERTY_START.findall(mask_quoted_names(text)))) > 1:
        raise UsageError(f"found {property_count} PRISM properties, but a goal is one; remove or comment out the rest")
    values: dict[str, str | None] = {}
    substituted_length = 0

    def substitute_name(match: re.Match[str]) -> str:
        nonlocal substituted_length
        value = values.get(match[0], match[0])
        if value is None:
            raise UsageError(f"the PRISM constant {match[0]} has no value; define it, as in 'const {match[0]} = 10;'")
        substituted_length += len(value)
        check_text_length(substituted_length)
        return value

    def substitute_names(expression: str) -> str:
        return re.sub(r'"[^"\n]*"|\w+', substitute_name, expression) if values else expression

    position = 0
    while declaration := _DECLARATION.match(text, position):
        value = declaration["value"] and substitute_names(declaration["value"].strip())
        is_literal = value is None or re.fullmatch(r"[\w.]+|[\d.]+[eE]-\d+", value)
        values[declaration["constant"] or declaration["label"]] = value if is_literal else f"({value})"
        position = declaration.end()
    if name := _PROPERTY_NAME.match(text, position):
        position = name.end()
    return substitute_names(text[position:])
