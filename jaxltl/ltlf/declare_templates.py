"""The Declare templates, defined as LTLf formulas over the parameters `p` and `q`."""

import re

_RESPONSE, _PRECEDENCE = "G (p -> F q)", "(!q W p)"
_ALTERNATE_RESPONSE, _ALTERNATE_PRECEDENCE = "G (p -> X (!p U q))", "(!q W p) & G (q -> WX (!q W p))"
_CHAIN_RESPONSE, _CHAIN_PRECEDENCE = "G (p -> X q)", "!q & G (X q -> p)"

_DEFINITIONS = {
    "Init": "p",
    "End": "F (p & last)",
    "AtLeastOne": "F p",
    "AtMostOne": "!F (p & X F p)",
    "Choice": "F p | F q",
    "ExclusiveChoice": "F p ^ F q",
    "RespondedExistence": "F p -> F q",
    "CoExistence": "F p <-> F q",
    "Response": _RESPONSE,
    "Precedence": _PRECEDENCE,
    "Succession": f"{_RESPONSE} & {_PRECEDENCE}",
    "AlternateResponse": _ALTERNATE_RESPONSE,
    "AlternatePrecedence": _ALTERNATE_PRECEDENCE,
    "AlternateSuccession": f"{_ALTERNATE_RESPONSE} & {_ALTERNATE_PRECEDENCE}",
    "ChainResponse": _CHAIN_RESPONSE,
    "ChainPrecedence": _CHAIN_PRECEDENCE,
    "ChainSuccession": f"{_CHAIN_RESPONSE} & {_CHAIN_PRECEDENCE}",
    **dict.fromkeys(["NotCoExistence", "NotRespondedExistence"], "!(F p & F q)"),
    **dict.fromkeys(["NotResponse", "NotPrecedence", "NotSuccession"], "G (p -> !F q)"),
    **dict.fromkeys(["NotChainResponse", "NotChainPrecedence", "NotChainSuccession"], "G (p -> !X q)"),
}
_COUNTING_TEMPLATES = ("Existence", "Absence", "Exactly")

TEMPLATE_NAMES = (*_COUNTING_TEMPLATES, *_DEFINITIONS)
_NAME_BY_KEY = {name.lower(): name for name in TEMPLATE_NAMES}


def find_template(spelling: str) -> str | None:
    """Return the standard name of a template, such as `CoExistence` for `co-existence`, or None if it is unknown."""
    key = re.sub(r"[\s_-]", "", spelling).lower()
    stem = key.rstrip("0123456789")
    name, count = _NAME_BY_KEY.get(stem), key[len(stem) :]
    if name is None or (count and (name not in _COUNTING_TEMPLATES or len(count) > 9)):
        return None
    return name + count


def get_template_count(name: str) -> int:
    """Return the number at the end of a standard name, such as 2 for `Absence2`. The default is 1."""
    return int(re.sub(r"\D", "", name) or 1)


def define_template(name: str) -> str:
    """Return the formula of the template with the standard name `name`."""
    if name in _DEFINITIONS:
        return _DEFINITIONS[name]
    count = get_template_count(name)
    if name.startswith("Exactly"):
        return f"{_require_occurrences(count)} & !{_require_occurrences(count + 1)}"
    return "!" * name.startswith("Absence") + _require_occurrences(count)


def _require_occurrences(count: int) -> str:
    return "F (p & X " * (count - 1) + "F p" + ")" * (count - 1)
