"""Tables of plain text, and their HTML for notebooks."""

import dataclasses
import html
from collections.abc import Sequence
from typing import NamedTuple

_LABEL_STYLE, _NUMBER_STYLE = "text-align: left", "text-align: right; white-space: nowrap"


class Cell(NamedTuple):
    """The `text` of a cell, and a `detail` in small print below it, such as an interval."""

    text: str
    detail: str = ""


@dataclasses.dataclass(frozen=True)
class TextTable:
    """A table whose strings are literal text in every output format.

    Attributes:
        headers: The cell at the top of each column.
        rows: The other cells.
        label_column_count: The number of leading columns that are aligned left. The others are aligned right.
        footnotes: Sentences that must accompany the table wherever it is shown.
    """

    headers: Sequence[str | Cell]
    rows: Sequence[Sequence[str | Cell]]
    label_column_count: int = 1
    footnotes: Sequence[str] = ()

    @property
    def cells(self) -> list[list[Cell]]:
        """The headers and then the rows, with every string as a `Cell`."""
        return [[Cell(cell) if isinstance(cell, str) else cell for cell in row] for row in (self.headers, *self.rows)]


def format_interval(low: float, high: float) -> str:
    """Format an interval with three decimals."""
    return f"[{low:.3f}, {high:.3f}]"


def format_html(heading: str, *parts: str | TextTable) -> str:
    """Return an HTML fragment with `heading`, and a paragraph or a table for each non-empty part. Text is escaped."""
    blocks = [
        f"<p>{html.escape(part)}</p>" if isinstance(part, str) else format_html_table(part) for part in parts if part
    ]
    # Without these classes, a notebook typesets the text between two dollar signs as mathematics.
    opening = f'<div class="tex2jax_ignore mathjax_ignore"><p><strong>{html.escape(heading)}</strong></p>'
    return "\n".join([opening, *blocks, "</div>"])


def format_html_table(table: TextTable) -> str:
    """Return `table` and its footnotes as HTML. Text is escaped."""

    def format_row(cells: Sequence[Cell], tag: str) -> str:
        elements = (
            f'<{tag} style="{_LABEL_STYLE if index < table.label_column_count else _NUMBER_STYLE}">'
            + html.escape(cell.text)
            + f"<br><small>{html.escape(cell.detail)}</small>" * bool(cell.detail)
            + f"</{tag}>"
            for index, cell in enumerate(cells)
        )
        return f"<tr>{''.join(elements)}</tr>"

    headers, *rows = table.cells
    body = "\n".join(format_row(row, "td") for row in rows)
    footnotes = "".join(f"<p><small>{html.escape(footnote)}</small></p>" for footnote in table.footnotes)
    return f"<table><thead>{format_row(headers, 'th')}</thead><tbody>\n{body}\n</tbody></table>{footnotes}"
