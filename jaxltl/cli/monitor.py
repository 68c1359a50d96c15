"""`jaxltl monitor`: show a formula's automaton, draw it, and step through a trace."""

import argparse
import itertools
from pathlib import Path
from typing import TYPE_CHECKING

from jaxltl.utils.files import require_new_path

if TYPE_CHECKING:
    from jaxltl.ltlf.monitor import Monitor

HELP = "show a formula's automaton, draw it, or check a trace against it"

_MAX_LISTED_EDGES = 200


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "formula",
        help="a goal in single quotes, such as 'F (key & F door) & G !lava', or a .ltlf, .props, .decl or .hoa file",
    )
    parser.add_argument("--trace", type=Path, metavar="FILE", help="CSV with a column for each atom, or JSON")
    parser.add_argument("--out", type=Path, metavar="IMAGE", help="draw to a new .png, .svg, .pdf or .dot file")
    parser.add_argument("--all", action="store_true", help=f"list every edge, not only the first {_MAX_LISTED_EDGES}")


def main(args: argparse.Namespace) -> int:
    from jaxltl.ltlf.monitor import Monitor
    from jaxltl.ltlf.traces import read_trace

    if args.out:
        require_new_path(args.out.expanduser())
    monitor = Monitor.from_formula(args.formula)
    trace = read_trace(args.trace, monitor.atoms) if args.trace else None
    if args.out:
        from jaxltl.reporting.monitor_drawing import draw_monitor

        draw_monitor(monitor, args.out)
    _print_automaton(monitor, None if args.all else _MAX_LISTED_EDGES)
    if trace is not None:
        _print_trace(monitor, trace)
    if args.out:
        print(f"\nwrote {args.out}")
    return 0


def _describe_state(monitor: Monitor, state: int) -> str:
    acceptance = "accepting" if monitor.accepting[state] else "rejecting"
    return acceptance + (", decided" if monitor.decided[state] else "")


def _print_automaton(monitor: Monitor, max_edges: int | None) -> None:
    from jaxltl.ltlf.guards import iter_edges

    print(f"formula  {monitor.formula}")
    print(f"atoms    {', '.join(monitor.atoms) or 'none'}")
    print(f"states   {monitor.num_states} ({monitor.state_numbering} numbering)")
    edges = iter_edges(monitor.transitions)
    for state, outgoing_edges in itertools.groupby(itertools.islice(edges, max_edges), lambda edge: edge.source):
        print(f"\nstate {state}: {'initial, ' if state == 0 else ''}{_describe_state(monitor, state)}")
        for edge in outgoing_edges:
            print(f"  -> {edge.target:<{len(str(monitor.num_states - 1))}}  {edge.format_guard(monitor.atoms)}")
    if next(edges, None):
        print(f"  ... stopped after {max_edges} edges; add --all for the rest")


def _print_trace(monitor: Monitor, trace: list[frozenset[str]]) -> None:
    states = list(itertools.accumulate(trace, monitor.successor_state_id, initial=0))
    print(f"\n{'step':>6}  {'state':>5}  {'status':<18}  true atoms")
    for step, (true_atoms, state) in enumerate(zip(trace, states[1:], strict=True), start=1):
        print(f"{step:>6}  {state:>5}  {_describe_state(monitor, state):<18}  {', '.join(sorted(true_atoms)) or '-'}")
    # In JSON a misspelt name is indistinguishable from an atom that is false throughout.
    if never_true := sorted(set(monitor.atoms).difference(*trace)):
        print(f"\nnever true: {', '.join(never_true)}")
    decision_step = next((step for step in range(1, len(states)) if monitor.decided[states[step]]), None)
    detail = f"decided at step {decision_step}" if decision_step else "a longer trace could change that"
    print(f"\nverdict: {'satisfied' if monitor.accepting[states[-1]] else 'violated'} ({detail})")
