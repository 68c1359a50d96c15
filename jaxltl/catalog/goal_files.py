"""Goals of a task file that are in files of their own."""

from pathlib import Path
from typing import Any

from jaxltl.errors import UsageError
from jaxltl.ltlf.specification import is_goal_file, read_goal_file


def inline_goal_file(entry: Any, directory: str) -> Any:
    """Replace a file name in an entry of `[goals]` with the file's goal, so that a run stores the goal itself.

    Args:
        entry: Text, or a table with the key `formula` or `file`. `file` takes a name with any suffix.
        directory: The base of relative paths.

    Returns:
        The entry with the goal's text, under `formula` in a table. Any other entry is returned unchanged.
    """
    if not isinstance(entry, dict):
        return read_goal_file(Path(directory, Path(entry).expanduser())) if is_goal_file(entry) else entry
    keys = {key.lower(): key for key in entry}
    if "file" not in keys:
        return {
            key: inline_goal_file(value, directory) if key.lower() == "formula" else value
            for key, value in entry.items()
        }
    name = entry[keys["file"]]
    if "formula" in keys or not isinstance(name, str):
        raise UsageError(f'a goal is {entry!r}; expected either formula = "F goal" or file = "goal.ltlf"')
    options = {key: value for key, value in entry.items() if key != keys["file"]}
    return {"formula": inline_goal_file(Path(name), directory), **options}
