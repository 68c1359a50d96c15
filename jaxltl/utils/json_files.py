"""Reading JSON files that people edit."""

import json
from pathlib import Path
from typing import Any

from jaxltl.errors import UsageError


def read_json_object(path: Path) -> dict[str, Any]:
    """Read a JSON object in UTF-8, UTF-16 or UTF-32. Raises `UsageError` for bad syntax or a duplicate key."""
    try:
        content = json.loads(path.expanduser().read_bytes(), object_pairs_hook=_reject_duplicate_keys)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except json.JSONDecodeError as error:
        excerpt = error.doc[error.pos :].partition("\n")[0][:30].rstrip()
        raise UsageError(
            f"{path} is not valid JSON at line {error.lineno}, column {error.colno} ({excerpt!r}): {error.msg}"
        ) from None
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text at byte {error.start}; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path}: {error}") from None
    if not isinstance(content, dict):
        raise UsageError(f"{path} contains a {type(content).__name__}; expected a JSON object, in braces")
    return content


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for key, value in pairs:
        if key in content:
            raise UsageError(f"key {key!r} appears twice, as {content[key]!r} and {value!r}; remove one of them")
        content[key] = value
    return content
