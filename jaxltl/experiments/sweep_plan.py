"""Planning a sweep: one run for each combination of the settings that change the compiled program."""

import dataclasses
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import flax.linen as nn
import msgspec

from jaxltl.catalog import registry
from jaxltl.catalog.reference_config import apply_config_defaults, restore_config_task
from jaxltl.catalog.setting_names import qualify_setting_name
from jaxltl.catalog.swept_settings import split_swept_settings
from jaxltl.errors import UnsupportedAlgorithmError, UsageError, prefix_errors
from jaxltl.experiments.plan import Algorithms, Plan, make_plan, resolve_algorithms
from jaxltl.experiments.resumed_plan import find_recorded_algorithm, find_resumed_directory, plan_resumed_run
from jaxltl.storage.locking import OutputPath
from jaxltl.storage.records import Manifest
from jaxltl.storage.run_directory import MANIFEST
from jaxltl.storage.sweep_index import SWEEP, SweepIndex, SweepPoint, format_setting_value, list_points

MAX_POINTS = 1000


@dataclasses.dataclass(frozen=True)
class SweepPlan:
    """A resolved sweep. `plans` has an entry for each point of `index`."""

    index: SweepIndex
    plans: Sequence[Plan]


def plan_sweep(
    task: registry.TaskLike,
    algorithms: Algorithms | None = None,
    preset: str | None = None,
    seeds: int | None = None,
    seed: int | None = None,
    settings: Mapping[str, Any] | None = None,
    network: nn.Module | None = None,
    out: OutputPath = None,
    resume: bool = False,
) -> SweepPlan | None:
    """Plan every point, with the arguments of `plan_run`. Return None if they neither start nor resume a sweep."""
    task = registry.task(task)
    if resume and find_resumed_directory(out, task.name, MANIFEST):
        return None
    root = find_resumed_directory(out, task.name, SWEEP) if resume else None
    recorded_points, manifests = [], {}
    if root:
        index = root.read_record(SWEEP, SweepIndex)
        if index.task != task.name:
            raise UsageError(f"cannot resume {root.path}: task was {index.task!r} and is now {task.name!r}")
        recorded_points = index.points
        manifests = {
            point.directory: root.read_record(name, Manifest)
            for point in recorded_points
            if root.has_file(name := f"{point.directory}/{MANIFEST}")
        }
    # A point without a manifest takes its omitted arguments from the point with the most training configurations.
    sibling = max(manifests.values(), key=lambda manifest: len(manifest.configs), default=None)
    if sibling:
        defaults = restore_config_task(task, sibling.task_file, registry.find_installed_task).preset(sibling.preset)
    else:
        algorithms, preset, seed = apply_config_defaults(task, algorithms, preset, seed)
        defaults = task.preset("default" if preset is None else preset)
    if sibling and algorithms is None:
        selected = [find_recorded_algorithm(record, defaults) for record in sibling.configs.values()]
    else:
        selected = resolve_algorithms(defaults.algorithm if algorithms is None else algorithms)
    fixed, swept = split_swept_settings(defaults, settings or {}, selected)
    if root:
        fixed_names = [qualify_setting_name(defaults, name, selected) for name in fixed]
        with prefix_errors(f"cannot resume {root.path}"):
            swept = _merge_recorded_values(recorded_points, swept, fixed_names)
    if not swept:
        return None
    if (point_count := math.prod(map(len, swept.values()))) > MAX_POINTS:
        raise UsageError(f"the swept settings have {point_count:,} combinations; the limit is {MAX_POINTS:,}")

    def plan_point(point: SweepPoint) -> Plan:
        reasons: dict[str, str] = {}
        arguments = (algorithms, preset, seeds, seed, fixed | point.values, network, reasons.__setitem__)
        if recorded := manifests.get(point.directory):
            plan = plan_resumed_run(recorded, task, *arguments)
        elif sibling:
            plan = plan_resumed_run(msgspec.structs.replace(sibling, goals={}), task, *arguments)
        else:
            plan = make_plan(task, *arguments)
        if reasons and not plan.configs:
            raise UnsupportedAlgorithmError("; ".join(reasons.values()))
        for algorithm, reason in reasons.items():
            warnings.warn(f"{point.label} omits {algorithm}: {reason}", stacklevel=2)
        return plan

    points, plans = list_points(swept, recorded_points), []
    for point in points:
        with prefix_errors(point.label):
            plans.append(plan_point(point))
    return SweepPlan(SweepIndex(task.name, points), plans)


def _merge_recorded_values(
    points: Sequence[SweepPoint], swept: Mapping[str, list[Any]], fixed_names: Sequence[str]
) -> dict[str, list[Any]]:
    """Return the values of each setting of the recorded `points`. Those in `swept` may only add to them."""
    recorded_names = list(points[0].values)
    for name in swept.keys() - recorded_names:
        raise UsageError(f"it sweeps {', '.join(recorded_names)}, and not {name}; use a new output directory")
    merged = {}
    for name in recorded_names:
        values = [point.values[name] for point in points]
        values = [value for index, value in enumerate(values) if value not in values[:index]]
        merged[name] = swept.get(name, values)
        if name in fixed_names or any(value not in merged[name] for value in values):
            raise UsageError(
                f"it sweeps {name} over {','.join(map(format_setting_value, values))}; omit that setting, or give "
                "all of those values and any new ones"
            )
    return merged
