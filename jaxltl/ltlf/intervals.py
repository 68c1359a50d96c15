"""Reduction of the bounded future operators to delays (`X[n]`, `WX[n]`) and counters (`F[0:n]`, `G[0:n]`)."""

from jaxltl.ltlf.formula import Formula, apply_bounded_operator, apply_operator
from jaxltl.ltlf.limits import MAX_SYMBOLS, LimitError


def expand_intervals(formula: Formula) -> Formula:
    """Rewrite a formula with closed intervals and no past operators, so that only delays and counters are bounded."""
    formula = formula.replace_operands(list(map(expand_intervals, formula.operands)))
    if not formula.is_bounded or formula.operator in ("X[]", "WX[]"):
        return formula
    operator, (lower_bound, upper_bound) = formula.operator.removesuffix("[]"), formula.bounds
    assert upper_bound is not None
    window = (0, upper_bound - lower_bound)
    if operator in ("F", "G"):
        return delay_operator(formula._replace(bounds=window), lower_bound)
    left, right = formula.operands
    if operator == "U":
        connective, counter = "&", apply_bounded_operator("F", window, right)
    else:
        connective, counter = "|", apply_bounded_operator("G", window, left if operator == "W" else right)
    expanded = apply_operator(connective, apply_operator(operator, left, right), counter)
    expanded = _delay_formula(expanded, operator, left, lower_bound)
    # Operands are duplicated, so nesting grows the tree exponentially.
    if expanded.size > MAX_SYMBOLS:
        raise LimitError(f"its expanded step bounds exceed the limit of {MAX_SYMBOLS:,} symbols")
    return expanded


def delay_operator(formula: Formula, steps: int) -> Formula:
    """Shift the interval of an outermost F, G, U or R, which starts at 0, by `steps`."""
    return _delay_formula(formula, formula.operator.removesuffix("[]"), formula.operands[0], steps)


def _delay_formula(formula: Formula, operator: str, left: Formula, steps: int) -> Formula:
    """Delay `formula`, which is equivalent to an application of `operator` whose first operand is `left`."""
    if steps == 0:
        return formula
    delayed = apply_bounded_operator("X" if operator in ("F", "U") else "WX", (steps, steps), formula)
    if operator in ("F", "G"):
        return delayed
    connective, counter = ("&", "G") if operator == "U" else ("|", "F")
    return apply_operator(connective, apply_bounded_operator(counter, (0, steps - 1), left), delayed)
