"""Generates the command, settings and API references from the source, as pages under `docs/reference/`."""

import argparse
import ast
import dataclasses
import html
import importlib
import inspect
import math
import re
import textwrap
import typing
from pathlib import Path

import jaxltl
from jaxltl.cli.main import COMMANDS

API_PAGES = {
    "goals": ("Goals and monitors", ("game.goals", "ltlf.monitor", "ltlf")),
    "games": ("Games and policies", ("game.env", "game.game", "game")),
    "adapters": ("Adapters", ("interop",)),
    "training": ("Learners and training", ("learners.registry", "learners", "training", "utils")),
    "verification": (
        "Verification and synthesis",
        ("verify.satisfaction", "verify.nash_conv", "verify", "synthesis", "normal_form"),
    ),
    "experiments": ("Tasks, runs and reports", ("catalog", "experiments", "reporting", "storage", "errors")),
}
"""The title and the modules of each API page, in order. A public name is on the first page that has its module."""

SETTINGS_SECTIONS = {
    "Game": jaxltl.GameOptions,
    "Verification": jaxltl.Checks,
    "PPO": jaxltl.PPOSettings,
    "Q-learning": jaxltl.QSettings,
    "Nash-Q": jaxltl.NashQSettings,
    "Nash value iteration": jaxltl.NashVISettings,
}
SETTINGS_INTRODUCTION = """# Settings

Give a setting as `--set NAME=VALUE`, under `[settings]` in a [task file](../task-files.md), or as a keyword in Python.
A task's preset overrides these defaults: `jaxltl list TASK --preset NAME` prints the result.

A setting marked *traced* is a pytree leaf, so several values of it train in one compiled program. Several values of
any other setting make a [sweep](../sweeps.md).
"""
ATTRIBUTE_PATTERN = re.compile(r"^    (\w+(?:, \w+)*): (.*(?:\n        .*)*)", re.MULTILINE)


def format_reference_pages():
    """Return the Markdown of each page, by its name."""
    return {"commands": format_commands_page(), "settings": format_settings_page(), **format_api_pages()}


def format_table(header, rows):
    """Return a Markdown table. A `|` in a cell must be inside backticks."""
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def format_commands_page():
    """Return the usage and the arguments of every command, from its parser."""
    sections = ["# Commands\n\n[Runs](../runs.md) has the exit statuses. Parentheses give an option's default."]
    for name in COMMANDS:
        module = importlib.import_module(f"jaxltl.cli.{name}")
        parser = argparse.ArgumentParser(prog=f"jaxltl {name}", add_help=False, color=False)
        module.add_arguments(parser)
        formatter = parser._get_formatter()
        rows = [
            (f"`{formatter._format_action_invocation(action)}`", html.escape(formatter._expand_help(action), False))
            for action in parser._actions
        ]
        summary = module.HELP[0].upper() + module.HELP[1:]
        sections += [f"## jaxltl {name}", f"{summary}.", format_table(("Argument", "Meaning"), rows)]
    return "\n\n".join(sections)


def format_settings_page():
    """Return a table for each settings class, and for each built-in environment."""
    environment_types = dict.fromkeys(type(task.env) for task in jaxltl.tasks().values())
    sections = SETTINGS_SECTIONS | {f"{cls.__name__} environment": cls for cls in environment_types}
    tables = (f"## {title}\n\n{format_settings_table(cls)}" for title, cls in sections.items())
    return "\n\n".join([SETTINGS_INTRODUCTION, *tables])


def format_settings_table(settings_type):
    """Return each field's default, bounds and description. A field without a description fails the build."""
    descriptions = {}
    for cls in reversed(settings_type.__mro__):
        for names, description in ATTRIBUTE_PATTERN.findall(inspect.cleandoc(cls.__doc__ or "")):
            descriptions |= dict.fromkeys(names.split(", "), (names, " ".join(description.split())))
    rows = {}
    for field in dataclasses.fields(settings_type):
        if field.name not in descriptions:
            raise ValueError(f"{settings_type.__name__}.{field.name} is not described; add it to `Attributes`")
        rows.setdefault(descriptions[field.name], []).append(field)
    return format_table(
        ("Setting", "Default", "Range", "Meaning"),
        [
            (
                "<br>".join(f"`{field.name}`" for field in fields),
                "<br>".join(format_value(field.default) for field in fields),
                "<br>".join(map(format_range, fields)),
                description + (" *Traced.*" if all(field.metadata.get("rate") for field in fields) else ""),
            )
            for (_, description), fields in rows.items()
        ],
    )


def format_value(value):
    """Return a default or a bound as Markdown."""
    if type(value) is int:
        return f"{value:,}"
    if type(value) is float:
        return f"{value:g}"
    return "`" + textwrap.shorten(str(value), 24, placeholder="...") + "`"


def format_range(field):
    """Return the bounds or the choices of a field, or an empty string if it has neither."""
    annotation = getattr(field.type, "__value__", field.type)
    if typing.get_origin(annotation) is typing.Literal:
        return ", ".join(f"`{choice}`" for choice in typing.get_args(annotation))
    low, high = field.metadata.get("bounds", (-math.inf, math.inf))
    if math.isfinite(high):
        return f"{format_value(low)} to {format_value(high)}".replace(" ", "&nbsp;")
    return f"≥&nbsp;{format_value(low)}" if math.isfinite(low) else ""


def format_api_pages():
    """Return the index and the pages of `API_PAGES`, with an mkdocstrings directive for each name in `__init__.pyi`."""
    stub = ast.parse(Path(jaxltl.__file__).with_suffix(".pyi").read_text("utf-8"))
    unlisted_paths = {alias.name: f"jaxltl.{line.module}.{alias.name}" for line in stub.body for alias in line.names}
    pages, index_rows = {}, []
    for page_name, (title, modules) in API_PAGES.items():
        paths = {
            name: unlisted_paths.pop(name)
            for module in modules
            for name, path in list(unlisted_paths.items())
            if path.startswith(f"jaxltl.{module}.")
        }
        pages[page_name] = "\n\n".join([f"# {title}", *(f"::: {path}" for path in paths.values())])
        links = (f"[`{name}`]({page_name}.md#{path})" for name, path in paths.items())
        index_rows.append((f"[{title}]({page_name}.md)", ", ".join(links)))
    if unlisted_paths:
        raise ValueError(f"{list(unlisted_paths.values())} are on no API page; add their modules to API_PAGES")
    index = "# API\n\nEach name is an attribute of `jaxltl`.\n\n" + format_table(("Page", "Names"), index_rows)
    return {"api": index, **pages}
