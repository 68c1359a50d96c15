"""`jaxltl report`: write the HTML report of runs or suites."""

import argparse

HELP = "write one HTML page about runs, sweeps or suites, with its tables as CSV and LaTeX and its figures as PDF"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directories", nargs="+", metavar="DIR", help="run directories, sweeps or suites")
    parser.add_argument("--baseline", metavar="NAME", help="also report each algorithm's difference from this one")
    parser.add_argument("--out", metavar="PATH", help="an .html file, or its directory (the first DIR)")
    parser.add_argument("--width", default="page", help="the width of the plots: column, page or inches (%(default)s)")


def main(args: argparse.Namespace) -> int:
    from jaxltl.reporting.page import report

    page_path = report(args.directories, out=args.out, baseline=args.baseline, width=args.width)
    print(f"Wrote {page_path}, and its CSV, LaTeX and PDF files in {page_path.with_name(page_path.stem + '-files')}")
    return 0
