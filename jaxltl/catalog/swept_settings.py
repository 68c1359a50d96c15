"""Recognising a setting that has several values, each of which needs its own compiled program."""

import itertools
import json
import re
import typing
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxltl.catalog.setting_names import qualify_setting_name
from jaxltl.catalog.task import Preset
from jaxltl.errors import UsageError
from jaxltl.learners.registry import Algorithm
from jaxltl.utils.field_values import validate_field_value
from jaxltl.utils.settings import apply_overrides, get_field_names, get_rate_names, parse_sweep_values

_BRACKET_DEPTHS = {"[": 1, "(": 1, "]": -1, ")": -1}


def split_swept_settings(
    preset: Preset, settings: Mapping[str, Any], algorithms: Sequence[Algorithm]
) -> tuple[dict[str, Any], dict[str, list[Any]]]:
    """Separate the swept settings from the others.

    A value that is valid for its field is never a sweep, so `hidden=64,64` is one network. Nor is a learner's rate,
    whose values share one program.

    Returns:
        The other entries of `settings`, unchanged, and the distinct values of each swept setting as JSON values, by
        qualified name.
    """
    fixed, swept = {}, {}
    for name, raw_value in settings.items():
        qualified_name = qualify_setting_name(preset, name, algorithms)
        owner_name, _, field_name = qualified_name.partition(".")
        if owner_name == "learner":
            settings_types = [algorithm.family.settings_type for algorithm in algorithms]
            owners = [owner for owner in settings_types if field_name in get_field_names(owner)]
            is_rate = any(field_name in get_rate_names(owner) for owner in owners)
            values = None if is_rate else _parse_values(owners[0], field_name, raw_value)
        else:
            values = _parse_values(getattr(preset, owner_name), field_name, raw_value)
        if values is None:
            fixed[name] = raw_value
        else:
            swept[qualified_name] = list(map(json.loads, dict.fromkeys(map(json.dumps, values))))
    return fixed, swept


def _parse_values(owner: Any, name: str, raw_value: Any) -> list[Any] | None:
    """Return the validated values in `raw_value`, or None if it is one value. `owner` is a dataclass or an instance."""
    if isinstance(raw_value, np.ndarray | jax.Array):
        raw_value = raw_value.tolist()
    if not (isinstance(raw_value, list | tuple | range) or (isinstance(raw_value, str) and "," in raw_value)):
        return None
    field = owner.__dataclass_fields__[name]
    annotation = typing.get_type_hints(owner if isinstance(owner, type) else type(owner))[name]
    items: list[Any] = _split_items(raw_value) if isinstance(raw_value, str) else list(raw_value)
    try:
        value = validate_field_value(field, annotation, raw_value)
    except UsageError:
        if isinstance(raw_value, str):
            _reject_ambiguous_number(raw_value, annotation)
    else:
        is_bracketed = isinstance(value, str) and len(items) > 1 and all(item[:1] + item[-1:] == "[]" for item in items)
        if is_bracketed:
            items = [item[1:-1] for item in items]
        elif not isinstance(value, str) or _accepts_value(owner, name, value):
            return None
    if not items:
        raise UsageError(f"setting {name} is {raw_value!r}; expected at least one value")
    return [validate_field_value(field, annotation, item) for item in items]


def _accepts_value(owner: Any, name: str, value: Any) -> bool:
    """Return whether the constructor of `owner`, which may check more than the field's type, accepts `value`."""
    try:
        apply_overrides(owner() if isinstance(owner, type) else owner, {name: value})
    except ValueError, KeyError, AssertionError:
        return False
    return True


def _split_items(text: str) -> list[str]:
    """Split `text` at the commas outside brackets, after removing any pair of brackets that encloses all of it."""
    text = text.strip()
    depths = itertools.accumulate(_BRACKET_DEPTHS.get(character, 0) for character in text)
    commas = [index for index, depth in enumerate(depths) if text[index] == "," and depth == 0]
    if not commas and text[:1] + text[-1:] in ("[]", "()"):
        return _split_items(text[1:-1])
    return [text[start + 1 : end].strip() for start, end in itertools.pairwise([-1, *commas, len(text)])]


def _reject_ambiguous_number(text: str, annotation: Any) -> None:
    """Refuse commas that may be thousands separators or a decimal comma."""
    if re.fullmatch(r"\s*\d{1,3}(,\d{3})+\s*", text) and ",0" in text and not text.strip().startswith("0"):
        raise UsageError(f"{text!r} may be one number or a sweep; write one number as {text.replace(',', '')}")
    if float in (annotation, *typing.get_args(annotation)):
        parse_sweep_values(text)
