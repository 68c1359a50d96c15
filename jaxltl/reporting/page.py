"""The self-contained HTML report, and the CSV, LaTeX and PDF files that accompany it."""

import base64
import dataclasses
import functools
import io
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import jinja2
from matplotlib.figure import Figure

from jaxltl.errors import UsageError, match_name
from jaxltl.ltlf.monitor import Monitor
from jaxltl.reporting import tables
from jaxltl.reporting.bootstrap import Estimate
from jaxltl.reporting.certification import TaskClaims, format_certification, summarize_certification
from jaxltl.reporting.comparison_groups import (
    ComparisonGroup,
    ConfigResults,
    Paths,
    read_comparison_groups,
    read_suite_entries,
)
from jaxltl.reporting.figure_style import parse_figure_width, use_figure_style
from jaxltl.reporting.figures import draw_curves, draw_verdicts
from jaxltl.reporting.latex import format_latex_table
from jaxltl.reporting.monitor_drawing import make_monitor_figure
from jaxltl.reporting.notes import describe_teams
from jaxltl.reporting.result_tables import ResultRow, build_goals_table, build_results_table
from jaxltl.reporting.stored_counterexamples import StoredCounterexamples, read_counterexamples
from jaxltl.reporting.subgame_gains import SubgameSummary, summarize_subgame_gains
from jaxltl.reporting.sweep_figure import draw_sweep
from jaxltl.reporting.synthesis_summary import SynthesisSummary, summarize_synthesis
from jaxltl.reporting.training_figures import draw_training_overview
from jaxltl.storage.locking import slugify
from jaxltl.storage.records import FailedRecord, GoalRecord
from jaxltl.storage.run_directory import RunDirectory
from jaxltl.storage.sweep_index import SWEEP, SweepIndex
from jaxltl.utils.files import require_new_path, write_atomically
from jaxltl.utils.text_table import TextTable, format_html_table

# These identify the page and the directory of a previous report, which may be overwritten.
_GENERATOR_TAG = b'<meta name="generator" content="jaxltl report">'
_MARKER_NAME = ".report"


@dataclasses.dataclass(frozen=True)
class _ConfigSummary:
    """One configuration's table row. `outcomes` is from `count_outcomes`, and the estimates are by metric name."""

    name: str
    outcomes: tables.Row
    means: dict[str, Estimate]
    differences: dict[str, Estimate]
    failed_records: list[FailedRecord]
    subgame: SubgameSummary
    counterexamples: StoredCounterexamples
    synthesis: SynthesisSummary | None


@dataclasses.dataclass(frozen=True)
class _Section:
    """The template variables of one comparison group. Each image is a data URI, or None if it is not drawn."""

    group: ComparisonGroup
    rows: list[_ConfigSummary]
    metric_names: list[str]
    baseline: ConfigResults | None
    presets: list[str]
    team_notes: list[str]
    verdicts_image: str | None
    curves_image: str | None
    training_images: dict[str, str]
    monitor_images: dict[str, str | None]


@dataclasses.dataclass(frozen=True)
class _SweepSection:
    """The template variables of one sweep. `table` is escaped HTML, and `images` has a data URI for each setting."""

    task: str
    table: str
    images: Mapping[str, str]


@use_figure_style()
def report(
    folders: str | os.PathLike[str] | Paths,
    *,
    out: str | os.PathLike[str] | None = None,
    baseline: str | None = None,
    width: str | float = "page",
) -> Path:
    """Write an HTML report of stored runs, as `jaxltl report` does.

    Args:
        folders: One or more directories of runs, sweeps or suites.
        out: An .html file, or the directory in which to write report.html. The default is the first of `folders`.
        baseline: The label of a training configuration. Every other configuration's difference from it is reported.
        width: The width of the plots: "column", "page", or a number of inches.

    Returns:
        The path of the page. Its tables (CSV, LaTeX) and figures (PDF) are in the directory `<page stem>-files`.

    Raises:
        UsageError: There is no run, `baseline` is unknown or ambiguous, or an output exists and is not a report.
    """
    paths = [folders] if isinstance(folders, str | os.PathLike) else list(folders)
    figure_width = parse_figure_width(width)
    groups, suite_entries = read_comparison_groups(paths), read_suite_entries(paths)
    if baseline is not None:
        names = {name: None for group in groups for config in group.configs for name in (config.label, config.name)}
        baseline = match_name("baseline", baseline, names)
    baselines = [_find_baseline(group, baseline) for group in groups]

    output_path = Path(paths[0] if out is None else out).expanduser()
    is_page_path = out is not None and output_path.suffix.lower() in (".html", ".htm")
    page_path = output_path if is_page_path else output_path / "report.html"
    files_directory = page_path.with_name(f"{page_path.stem}-files")
    _prepare_outputs(page_path, files_directory)

    _write_tables(files_directory, groups, baselines)
    sections = [
        _build_section(files_directory, section_number, group, baseline_config, figure_width)
        for section_number, (group, baseline_config) in enumerate(zip(groups, baselines, strict=True), start=1)
    ]
    directories = {path.resolve(): RunDirectory(path) for path in (Path(path).expanduser() for path in paths)}
    sweep_directories = [directory for directory in directories.values() if directory.has_file(SWEEP)]
    sweeps = [
        _build_sweep_section(files_directory, sweep_number, directory, groups, figure_width)
        for sweep_number, directory in enumerate(sweep_directories, start=1)
    ]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    claims = TaskClaims.from_groups(groups)
    html = environment.get_template("page.html").render(
        sections=sections,
        sweeps=list(filter(None, sweeps)),
        certification=format_certification(claims) if claims else None,
        suite_entries=suite_entries,
        baseline=baseline,
        files_directory=files_directory.name,
    )
    write_atomically(page_path, lambda path: path.write_text(html, encoding="utf-8"))
    return page_path


def _find_baseline(group: ComparisonGroup, name: str | None) -> ConfigResults | None:
    matches = [config for config in group.configs if name in (config.name, config.label)]
    if len(matches) > 1:
        choices = ", ".join(repr(config.name) for config in matches)
        raise UsageError(f"baseline {name!r} is ambiguous; choose from {choices}")
    return matches[0] if matches else None


def _prepare_outputs(page_path: Path, files_directory: Path) -> None:
    """Require each path to be new or to belong to a previous report, then create `files_directory`."""
    if not (page_path.is_file() and _GENERATOR_TAG in page_path.read_bytes()[:500]):
        require_new_path(page_path)
    if not (files_directory / _MARKER_NAME).exists():
        require_new_path(files_directory)
    files_directory.mkdir(parents=True, exist_ok=True)
    (files_directory / _MARKER_NAME).touch()


def _write_tables(
    files_directory: Path, groups: Sequence[ComparisonGroup], baselines: Sequence[ConfigResults | None]
) -> None:
    rows_by_table = {
        "seeds": [row for group in groups for row in tables.iter_seed_rows(group)],
        "summary": [row for group in groups for row in tables.iter_summary_rows(group)],
        "differences": [
            row
            for group, baseline in zip(groups, baselines, strict=True)
            if baseline
            for row in tables.iter_summary_rows(group, baseline)
        ],
        "certification": summarize_certification(TaskClaims.from_groups(groups)),
        "curves": [row for group in groups for row in tables.iter_curve_rows(group)],
        "timings": [row for group in groups for row in tables.iter_timing_rows(group)],
    }
    for name, rows in rows_by_table.items():
        csv_path = files_directory / f"{name}.csv"
        csv_path.unlink(missing_ok=True)
        if rows:
            write_atomically(csv_path, functools.partial(tables.write_csv, rows))


def _export_figure(figure: Figure, path: Path) -> str:
    """Save `figure` to `path`, and return it as an SVG data URI, in which no script can run."""
    write_atomically(path, figure.savefig)
    image = io.BytesIO()
    figure.savefig(image, format="svg")
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()


def _export_table(table: TextTable, path: Path) -> None:
    source = format_latex_table(table)
    write_atomically(path, lambda temporary_path: temporary_path.write_text(source, encoding="ascii"))


def _build_sweep_section(
    files_directory: Path, sweep_number: int, directory: RunDirectory, groups: Sequence[ComparisonGroup], width: float
) -> _SweepSection | None:
    """Write the table and the figures of the sweep in `directory`. Return None if `groups` has none of its runs."""
    index = directory.read_record(SWEEP, SweepIndex)
    configs_by_path: dict[Path, list[ConfigResults]] = {}
    for config in (config for group in groups for config in group.configs):
        configs_by_path.setdefault(config.run_directory.path.resolve(), []).append(config)
    rows = [
        ResultRow(config.label, config.records, len(config.manifest.seeds), point.settings)
        for point in index.points
        for config in configs_by_path.get((directory.path / point.directory).resolve(), ())
    ]
    if not rows:
        return None
    table, stem = build_results_table(rows), f"sweep-{sweep_number}"
    _export_table(table, files_directory / f"{stem}.tex")
    images = {
        setting: _export_figure(draw_sweep(rows, setting, width), files_directory / f"{stem}-{slugify(setting)}.pdf")
        for setting in rows[0].settings
    }
    return _SweepSection(index.task, format_html_table(table), images)


def _build_section(
    files_directory: Path, section_number: int, group: ComparisonGroup, baseline: ConfigResults | None, width: float
) -> _Section:
    """Summarize `group`, and write its figures and LaTeX tables to `files_directory`."""
    stem = f"{section_number}-{slugify(group.title).rstrip('-')}"
    result_rows = [ResultRow(config.name, config.records, len(config.manifest.seeds)) for config in group.configs]
    goals = {agent: goal.to_goal() for agent, goal in group.goals.items()}
    _export_table(build_results_table(result_rows), files_directory / f"{stem}-results.tex")
    _export_table(build_goals_table(goals), files_directory / f"{stem}-goals.tex")

    def export_figure(figure: Figure, name: str) -> str:
        return _export_figure(figure, files_directory / f"{stem}-{name}.pdf")

    def export_monitor(agent_index: int, goal: GoalRecord) -> str | None:
        try:
            figure = make_monitor_figure(Monitor.from_fingerprint(goal.fingerprint, goal.formula))
        except UsageError:  # Too many edges to draw.
            return None
        return export_figure(figure, f"monitor-{agent_index}")

    rows = [
        _ConfigSummary(
            name=config.name,
            outcomes=tables.count_outcomes(config),
            means=tables.summarize_metrics(config),
            differences=tables.summarize_metrics(config, baseline) if baseline and config is not baseline else {},
            failed_records=[record for record in config.records if isinstance(record, FailedRecord)],
            subgame=summarize_subgame_gains(config.verified_records),
            counterexamples=read_counterexamples(config),
            synthesis=summarize_synthesis(record) if (record := config.read_synthesis()) else None,
        )
        for config in group.configs
    ]
    directories = dict.fromkeys(config.run_directory for config in group.configs if config.manifest.configs)
    training_images = {
        str(directory.path): export_figure(figure, f"training-{number}")
        for number, directory in enumerate(directories, start=1)
        if (figure := draw_training_overview(directory, width))
    }
    has_verdicts = any(config.verified_records for config in group.configs)
    has_curves = any(config.verified_records and config.manifest.configs for config in group.configs)
    return _Section(
        group=group,
        rows=rows,
        metric_names=list(dict.fromkeys(name for row in rows for name in row.means)),
        baseline=baseline,
        presets=list(dict.fromkeys(config.manifest.preset for config in group.configs)),
        team_notes=list(describe_teams(group.configs[0].manifest.teams)),
        verdicts_image=export_figure(draw_verdicts(group, width), "verdicts") if has_verdicts else None,
        curves_image=export_figure(draw_curves(group, width), "curves") if has_curves else None,
        training_images=training_images,
        monitor_images={agent: export_monitor(index, goal) for index, (agent, goal) in enumerate(group.goals.items())},
    )
