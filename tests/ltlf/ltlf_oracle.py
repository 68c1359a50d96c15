"""Random formulas and a reference evaluator of LTLf semantics. Shares no code with the compiler or the parser."""

import itertools
import random
import re

UNARY = ("!", "X", "WX", "F", "G")
BINARY = ("&", "|", "->", "<->", "^", "U", "R", "W", "M")
PAST_UNARY, PAST_BINARY = ("Y", "WY", "O", "H"), ("S", "T")


def sample_formula_tree(rng: random.Random, size: int, atoms="abc", binary=BINARY, unary=UNARY):
    """Sample a formula of `size` operators, as an atom name or a tuple of an operator and its operands."""
    if size == 0:
        return rng.choice(["true", "false", "last"]) if rng.random() < 0.08 else rng.choice(atoms)
    if rng.random() < 0.45:
        return rng.choice(unary), sample_formula_tree(rng, size - 1, atoms, binary, unary)
    left_size = rng.randrange(size)
    return (
        rng.choice(binary),
        sample_formula_tree(rng, left_size, atoms, binary, unary),
        sample_formula_tree(rng, size - 1 - left_size, atoms, binary, unary),
    )


def format_formula_tree(tree) -> str:
    """Format `tree` as a fully parenthesized formula."""
    if isinstance(tree, str):
        return tree
    if len(tree) == 2:
        return f"{tree[0]}({format_formula_tree(tree[1])})"
    return f"({format_formula_tree(tree[1])}) {tree[0]} ({format_formula_tree(tree[2])})"


def evaluate_formula_tree(tree, trace) -> list[bool]:
    """Return whether the formula `tree` holds at each position of `trace`."""
    length = len(trace)
    if isinstance(tree, str):
        return [
            {"true": True, "false": False, "last": i == length - 1}.get(tree, tree in trace[i]) for i in range(length)
        ]
    p, q = evaluate_formula_tree(tree[1], trace), evaluate_formula_tree(tree[2], trace) if len(tree) == 3 else []
    operator, *bounds = re.findall(r"^[^[]+|\d+", tree[0])
    low, high = (int(bounds[0]), int(bounds[-1])) if bounds else (0, length)
    delay = low if bounds else 1

    def get_future(i):
        return range(i + low, min(i + high + 1, length))

    def get_past(i):
        return range(max(i - high, 0), i - low + 1)

    holds_at = {
        "!": lambda i: not p[i],
        "&": lambda i: p[i] and q[i],
        "|": lambda i: p[i] or q[i],
        "->": lambda i: not p[i] or q[i],
        "<->": lambda i: p[i] == q[i],
        "^": lambda i: p[i] != q[i],
        "X": lambda i: i + delay < length and p[i + delay],
        "WX": lambda i: i + delay >= length or p[i + delay],
        "F": lambda i: any(p[j] for j in get_future(i)),
        "G": lambda i: all(p[j] for j in get_future(i)),
        "U": lambda i: any(q[j] and all(p[i:j]) for j in get_future(i)),
        "W": lambda i: all(p[j] or any(q[i : j + 1]) for j in get_future(i)),
        "R": lambda i: all(q[j] or any(p[i:j]) for j in get_future(i)),
        "Y": lambda i: i >= delay and p[i - delay],
        "WY": lambda i: i < delay or p[i - delay],
        "O": lambda i: any(p[j] for j in get_past(i)),
        "H": lambda i: all(p[j] for j in get_past(i)),
        "S": lambda i: any(q[j] and all(p[j + 1 : i + 1]) for j in get_past(i)),
        "T": lambda i: all(q[j] or any(p[j + 1 : i + 1]) for j in get_past(i)),
        "M": lambda i: any(p[j] and all(q[i : j + 1]) for j in range(i, length)),
    }[operator]
    return [holds_at(i) for i in range(length)]


def enumerate_letters(atoms) -> list[set[str]]:
    """Return every subset of `atoms`, in the order of their integer encodings."""
    return [{name for bit, name in enumerate(atoms) if letter >> bit & 1} for letter in range(2 ** len(atoms))]


def sample_traces(rng: random.Random, atoms="abc", count=40) -> list[list[set[str]]]:
    """Return all traces of length 1 and 2, and `count` random traces of length 3 to 9."""
    alphabet = enumerate_letters(atoms)
    short_traces = [list(trace) for length in (1, 2) for trace in itertools.product(alphabet, repeat=length)]
    return short_traces + [rng.choices(alphabet, k=rng.randint(3, 9)) for _ in range(count)]
