"""sweep.json, which lists the run directory of each point of a sweep."""

import itertools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from msgspec import Meta, Struct

SWEEP = "sweep.json"


class SweepPoint(Struct):
    """One combination of the swept settings: their `values` by qualified name, and its run `directory`."""

    values: Annotated[dict[str, Any], Meta(min_length=1)]
    directory: Annotated[str, Meta(pattern=r"^\w[\w.,=+-]*$")]

    @property
    def settings(self) -> dict[str, Any]:
        """`values` by the names that are displayed, which have an owner's prefix only if it is needed."""
        field_names = [name.partition(".")[2] for name in self.values]
        return {
            field_name if field_names.count(field_name) == 1 else name: value
            for field_name, (name, value) in zip(field_names, self.values.items(), strict=True)
        }

    @property
    def label(self) -> str:
        """The settings as text, as in `slip=0.1,horizon=20`."""
        return format_settings(self.settings)


class SweepIndex(Struct):
    """sweep.json. The points are every combination of the values of the swept settings."""

    task: str
    points: Annotated[list[SweepPoint], Meta(min_length=1)]

    def __post_init__(self) -> None:
        if any(point.values.keys() != self.points[0].values.keys() for point in self.points):
            raise ValueError("the points have different settings")


def list_points(swept: Mapping[str, Sequence[Any]], recorded: Sequence[SweepPoint] = ()) -> list[SweepPoint]:
    """Return a point for each combination of the `swept` values. Those in `recorded` keep their directories."""
    points, used_names = [], {point.directory.lower() for point in recorded}
    for combination in itertools.product(*swept.values()):
        values = dict(zip(swept, combination, strict=True))
        point = next((point for point in recorded if point.values == values), None)
        if point is None:
            stem = re.sub(r"[^\w.,=+-]+", "-", re.sub(r"[][]", "", SweepPoint(values, "").label))[:100]
            names = (stem + f"-{suffix}" * (suffix > 1) for suffix in itertools.count(1))
            point = SweepPoint(values, next(name for name in names if name.lower() not in used_names))
            used_names.add(point.directory.lower())
        points.append(point)
    return points


def format_settings(settings: Mapping[str, Any]) -> str:
    """Format `settings` as `name=value` pairs, separated by commas."""
    return ",".join(f"{name}={format_setting_value(value)}" for name, value in settings.items())


def format_setting_value(value: Any) -> str:
    """Format a JSON value as `--set` takes it."""
    if isinstance(value, str):
        return value
    return "none" if value is None else json.dumps(value, separators=(",", ":")).removesuffix(".0")
