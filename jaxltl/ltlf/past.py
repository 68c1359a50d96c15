"""Past operators: the step on which a formula is evaluated, and its separation into subformulas of one tense."""

from typing import NamedTuple

from jaxltl.ltlf.formula import Formula, apply_operator, make_atom
from jaxltl.ltlf.limits import MAX_ATOMS, MAX_SUBSTITUTIONS, LimitError

_FUTURE_BY_PAST_OPERATOR = {"Y": "X", "WY": "WX", "O": "F", "H": "G", "S": "U", "T": "R"}


def has_past_operator(formula: Formula) -> bool:
    """Return whether `formula` contains a past operator."""
    return formula.is_past or any(map(has_past_operator, formula.operands))


def anchor_past_formula(formula: Formula, has_template: bool) -> Formula | None:
    """Return the formula to evaluate on the first step, for a `formula` that has past operators.

    By the convention of pure-past LTL, a formula without future operators or Declare templates describes the last step.

    Returns:
        None if the step is ambiguous: the formula is not pure-past, and a past operator is outside every future one.
    """
    if not has_template and not _scan_tenses(formula, False).has_future:
        last = apply_operator("WX", apply_operator("false"))
        return apply_operator("F", apply_operator("&", last, formula))
    return None if _has_outermost_past_operator(formula) else formula


def _has_outermost_past_operator(formula: Formula) -> bool:
    return formula.is_past or (not formula.is_future and any(map(_has_outermost_past_operator, formula.operands)))


def mirror_past_operators(formula: Formula) -> Formula:
    """Replace each past operator with the future operator that has its meaning on the reversed trace."""
    stem = formula.operator.removesuffix("[]")
    return formula._replace(
        operator=formula.operator.replace(stem, _FUTURE_BY_PAST_OPERATOR.get(stem, stem)),
        operands=tuple(map(mirror_past_operators, formula.operands)),
    )


def separate_tenses(formula: Formula) -> tuple[Formula, dict[str, Formula]]:
    """Replace subformulas of one tense with auxiliary atoms, until no past operator is left.

    Returns:
        The remaining formula, and the definition of each auxiliary atom. A definition may use the atoms before it.
    """
    definitions: dict[str, Formula] = {}
    while (subformula := _scan_tenses(formula, False).replaceable) is not None:
        name = f"auxiliary_{len(definitions):02}"
        formula, definitions[name] = _replace_subformula(formula, subformula, make_atom(name)), subformula
        if len(definitions) > MAX_SUBSTITUTIONS:
            raise LimitError(f"its past operators exceed the limit of {MAX_SUBSTITUTIONS} subformulas of one tense")
        if len(formula.atoms()) > MAX_ATOMS:
            raise LimitError(f"its atoms and past subformulas together exceed the limit of {MAX_ATOMS} atoms")
    return formula, definitions


class _Tenses(NamedTuple):
    """The tenses in a formula. `replaceable` is a maximal subformula that is pure-past, or pure-future under a past."""

    has_past: bool
    has_future: bool
    replaceable: Formula | None


def _scan_tenses(formula: Formula, is_under_past: bool) -> _Tenses:
    operands = [_scan_tenses(operand, is_under_past or formula.is_past) for operand in formula.operands]
    has_past = formula.is_past or any(operand.has_past for operand in operands)
    has_future = formula.is_future or any(operand.has_future for operand in operands)
    if has_past != has_future and (has_past or is_under_past):
        return _Tenses(has_past, has_future, formula)
    return _Tenses(has_past, has_future, next(filter(None, (operand.replaceable for operand in operands)), None))


def _replace_subformula(formula: Formula, old: Formula, new: Formula) -> Formula:
    if formula.size <= old.size:
        return new if formula == old else formula
    return formula.replace_operands([_replace_subformula(operand, old, new) for operand in formula.operands])
