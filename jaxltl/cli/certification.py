"""The table of Hoeffding certificates."""

from collections.abc import Sequence

from rich import box
from rich.table import Table

from jaxltl.cli.display import make_console
from jaxltl.reporting.certification import TaskClaims, format_certification


def print_certification(tasks: Sequence[TaskClaims]) -> None:
    """Print the certificates of `tasks`, if there are any."""
    if not tasks:
        return
    caption, (header, *rows) = format_certification(tasks)
    table = Table(*header, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for row in rows:
        table.add_row(*row)
    make_console().print("", caption, table, sep="\n")
