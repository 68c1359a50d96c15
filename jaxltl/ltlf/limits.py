"""Size limits of formulas and DFAs. Exceeding one raises a `LimitError` that names it."""

from jaxltl.errors import UsageError

MAX_ATOMS = 20
MAX_BOUND = 10_000
MAX_NESTING = 200
MAX_SUBSTITUTIONS = 50
MAX_TEMPLATE_COUNT = 40
MAX_TEXT_LENGTH = 2**20
MAX_SYMBOLS = 10_000
MAX_STATES = 20_000
MAX_TABLE_ENTRIES = 50_000_000
MAX_TOTAL_TABLE_ENTRIES = 400_000_000

# The fixed overhead of one round of NumPy calls, in table entries.
_CALL_COST = 5_000


class LimitError(UsageError):
    """A formula is too large to compile."""


class WorkBudget:
    """The work limit of one compilation. It counts table entries, not seconds, so it is machine-independent."""

    def __init__(self) -> None:
        self._work = 0

    def add_cost(self, entry_count: int) -> None:
        """Count `entry_count` table entries, and raise `LimitError` above `MAX_TOTAL_TABLE_ENTRIES`."""
        self._work += entry_count + _CALL_COST
        if self._work > MAX_TOTAL_TABLE_ENTRIES:
            raise LimitError(f"compiling it exceeds the limit of {MAX_TOTAL_TABLE_ENTRIES:,} table entries in total")


def check_text_length(length: int) -> None:
    """Raise `LimitError` if the text of a goal has more than `MAX_TEXT_LENGTH` characters."""
    if length > MAX_TEXT_LENGTH:
        raise LimitError(f"the text of the goal exceeds the limit of {MAX_TEXT_LENGTH:,} characters")


def check_atom_count(atom_count: int) -> None:
    """Raise `LimitError` if `atom_count` exceeds `MAX_ATOMS`."""
    if atom_count > MAX_ATOMS:
        raise LimitError(f"its {atom_count} atoms exceed the limit of {MAX_ATOMS} atoms")


def check_table_size(entry_count: int) -> None:
    """Raise `LimitError` if `entry_count` exceeds `MAX_TABLE_ENTRIES`."""
    if entry_count > MAX_TABLE_ENTRIES:
        raise LimitError(
            f"it needs a table that exceeds the limit of {MAX_TABLE_ENTRIES:,} entries (states x 2**atoms)"
        )


def check_automaton_size(num_states: int, num_letters: int, max_states: int = MAX_STATES) -> None:
    """Raise `LimitError` if a DFA has more than `max_states` states or too large a transition table."""
    if num_states > max_states:
        raise LimitError(f"it needs an automaton that exceeds the limit of {max_states:,} states")
    check_table_size(num_states * num_letters)
