"""The part of `run`, `solve` and `verify` that handles a sweep."""

from collections.abc import Sequence

from rich import box
from rich.table import Column, Table

from jaxltl.cli import display
from jaxltl.experiments.checkpoints import Resources
from jaxltl.experiments.sweep import Sweep, execute_sweep, get_figure_filename, list_sweep_rows
from jaxltl.experiments.sweep_plan import SweepPlan
from jaxltl.reporting.result_tables import build_results_table
from jaxltl.storage.locking import OutputPath
from jaxltl.training import distributed
from jaxltl.utils.text_table import Cell


def execute_and_print_sweep(plan: SweepPlan, out: OutputPath, resume: bool, resources: Resources) -> int:
    """Execute `plan` with progress bars, print its results, and return the exit status."""
    with display.show_progress(keep_finished=False) as progress:
        sweep = execute_sweep(plan, out, resume, resources, progress)
    if distributed.is_leader():
        print_sweep(sweep)
        figures = ", ".join(map(get_figure_filename, sweep.points[0]))
        print(f"\nSaved results.json, {figures} and a run directory for each point in {sweep.path}")
    return display.get_exit_status(sweep.records)


def print_sweep(sweep: Sweep) -> None:
    """Print the means and the counts of certified seeds at each point, and the notes on those verdicts."""
    summary = build_results_table(list_sweep_rows(sweep))

    def format_cells(cells: Sequence[Cell]) -> list[str]:
        return ["\n".join(filter(None, cell)) for cell in cells]

    headers, *body = map(format_cells, summary.cells)
    columns = [Column(header, overflow="fold") for header in headers]
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for cells in body:
        table.add_row(*cells)
    display.make_console().print(table, *summary.footnotes, sep="\n")
