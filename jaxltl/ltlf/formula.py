"""The syntax tree of an LTLf formula."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from jaxltl.ltlf.tokens import format_atom

BOOLEAN_OPERATORS = frozenset({"true", "false", "!", "&", "|", "^", "->", "<->"})
PAST_OPERATOR_BY_WORD = {"Y": "Y", "WY": "WY", "Z": "WY", "O": "O", "H": "H", "S": "S", "T": "T"}
"""These words are operators only where an atom would be a syntax error."""


class Formula(NamedTuple):
    """A syntax tree node. Build one with `apply_operator`, `apply_bounded_operator` or `make_atom`.

    Attributes:
        operator: An operator, a constant or "atom". A bounded operator ends with `[]`, as in `F[]`.
        operands: Up to two subformulas.
        name: The name of an atom.
        depth: The height of the tree, 0 for a leaf.
        size: The number of nodes.
        bounds: The inclusive interval of a bounded operator, in steps. Only PRISM's syntax has open intervals.
    """

    operator: str
    operands: tuple[Formula, ...] = ()
    name: str = ""
    depth: int = 0
    size: int = 1
    bounds: tuple[int, int | None] = (0, None)

    @property
    def is_bounded(self) -> bool:
        return self.operator.endswith("[]")

    @property
    def is_past(self) -> bool:
        """Whether the outermost operator is a past operator."""
        return self.operator.removesuffix("[]") in PAST_OPERATOR_BY_WORD

    @property
    def is_future(self) -> bool:
        """Whether the outermost operator is a future operator."""
        return not (self.operator == "atom" or self.operator in BOOLEAN_OPERATORS or self.is_past)

    def replace_operands(self, operands: Iterable[Formula]) -> Formula:
        """Return this node with other operands, and with its depth and size updated."""
        return apply_operator(self.operator, *operands)._replace(name=self.name, bounds=self.bounds)

    def substitute(self, replacements: Mapping[str, Formula]) -> Formula:
        """Return a copy in which each atom `name` is replaced by `replacements[name]`."""
        if self.operator == "atom":
            return replacements[self.name]
        return self.replace_operands([operand.substitute(replacements) for operand in self.operands])

    def iterate_subformulas(self) -> Iterator[Formula]:
        """Yield this formula and every descendant."""
        yield self
        for operand in self.operands:
            yield from operand.iterate_subformulas()

    def atoms(self) -> tuple[str, ...]:
        """Return the atom names in order of first appearance."""
        if self.operator == "atom":
            return (self.name,)
        return tuple(dict.fromkeys(name for operand in self.operands for name in operand.atoms()))


def make_atom(name: str) -> Formula:
    """Return the leaf node for the atom `name`."""
    return Formula("atom", name=name)


def apply_operator(operator: str, *operands: Formula) -> Formula:
    """Return the node that applies `operator` to `operands`, with its depth and size."""
    depth = max((operand.depth + 1 for operand in operands), default=0)
    return Formula(operator, operands, depth=depth, size=1 + sum(operand.size for operand in operands))


def apply_bounded_operator(operator: str, bounds: tuple[int, int | None], *operands: Formula) -> Formula:
    """Apply the bounded form of `operator`, such as `F[2:5]` for `"F"` and `(2, 5)`."""
    return apply_operator(f"{operator}[]", *operands)._replace(bounds=bounds)


def format_formula(formula: Formula, quote_atoms: bool = False) -> str:
    """Return text that parses to `formula`, with the same meaning under this library's and PRISM's precedence.

    Args:
        formula: A formula whose intervals are closed.
        quote_atoms: Quote every atom, instead of only those that require it.
    """
    if formula.operator == "atom":
        return f'"{formula.name}"' if quote_atoms else format_atom(formula.name)
    operands = []
    for operand in formula.operands:
        text = format_formula(operand, quote_atoms)
        is_literal = operand.depth == 0 or (operand.depth == 1 and operand.operator == "!")
        # In `O S b`, the parser would take the atom O for an operator.
        is_literal &= not (formula.is_past and is_literal and set(operand.atoms()) & PAST_OPERATOR_BY_WORD.keys())
        is_prefix = len(formula.operands) == len(operand.operands) == 1 and formula.operator != "!"
        operands.append(text if is_literal or is_prefix else f"({text})")
    operator = formula.operator
    if formula.is_bounded:
        lower_bound, upper_bound = formula.bounds
        is_delay = operator in ("X[]", "WX[]", "Y[]", "WY[]")
        operator = operator.replace("[]", f"[{lower_bound}]" if is_delay else f"[{lower_bound}:{upper_bound}]")
    if len(operands) == 2:
        return f" {operator} ".join(operands)
    return ("" if operator == "!" else " ").join([operator, *operands])
