"""A Griffe extension for this project's docstring conventions."""

import re

import griffe

SHARED_ENTRY_PATTERN = re.compile(r"^    (\w+(?:, \w+)+): (.*(?:\n        .*)*)", re.MULTILINE)


class SplitSharedEntries(griffe.Extension):
    """Repeats an entry such as `low, high: The bounds.` for each name, as Google style has one name in an entry."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = SHARED_ENTRY_PATTERN.sub(
                lambda entry: "\n".join(f"    {name}: (`{entry[1]}`) {entry[2]}" for name in entry[1].split(", ")),
                obj.docstring.value,
            )
