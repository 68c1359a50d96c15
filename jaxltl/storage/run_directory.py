"""Atomic writes and validated reads of the files in a run directory. Stored content is never executed."""

import contextlib
import dataclasses
import hashlib
import json
import urllib.parse
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import jax
import msgspec
import numpy as np
import safetensors
import safetensors.numpy

from jaxltl.errors import UsageError
from jaxltl.utils.files import WriteError, write_atomically

FORMAT_VERSION = 1
MANIFEST, RESULTS, SUITE = "run.json", "results.json", "suite.json"
ANY_SHAPE: Any = 0
"""A leaf of the `template` of `read_arrays` that accepts any shape."""

type Arrays = Mapping[str, np.ndarray]


def get_seed_filename(
    kind: Literal["profiles", "curves", "nash_conv", "checkpoints", "verdicts"], label: str, seed: int
) -> str:
    """Return the path of one seed's file, relative to the run directory."""
    return f"{kind}/{_format_seed_stem(label, seed)}.{'json' if kind == 'verdicts' else 'safetensors'}"


def get_deviation_filename(label: str, seed: int, agent_index: int, extension: Literal["json", "safetensors"]) -> str:
    """Return the path of the record or of the policies of one deviation, relative to the run directory."""
    return f"deviations/{_format_seed_stem(label, seed)}-agent-{agent_index}.{extension}"


def _format_seed_stem(label: str, seed: int) -> str:
    return f"{urllib.parse.quote(label, safe=',=')}-{seed}"


@dataclasses.dataclass(frozen=True)
class RunDirectory:
    """The directory of a run or a suite. Each `name` is a file path relative to `path`."""

    path: Path

    def has_file(self, name: str) -> bool:
        return (self.path / name).exists()

    def write(self, name: str, save: Callable[[Path], object]) -> None:
        """Write a file atomically. `save` is called with a temporary path, which is then renamed to `name`."""
        try:
            write_atomically(self.path / name, save)
        except WriteError as error:
            raise WriteError(f"{error}; completed files are intact, and the run can be resumed") from None

    def write_json(self, name: str, content: Mapping[str, Any] | msgspec.Struct) -> None:
        """Write `content` atomically, with the format version."""
        self.write(name, lambda path: path.write_text(encode_json(content), encoding="utf-8"))

    def read_json(self, name: str) -> dict[str, Any]:
        """Read a JSON object, and check and remove its format version."""
        path = self.path / name
        if not path.is_file():
            raise UsageError(f"{path} does not exist; expected a directory that `jaxltl run` or `jaxltl solve` wrote")
        try:
            content = json.loads(path.read_bytes())
            version = content.pop("format")
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise UsageError(f"{path} is damaged: {error}") from None
        if version != FORMAT_VERSION:
            raise UsageError(
                f"{path} has format {version!r}, and this jaxltl reads format {FORMAT_VERSION}; upgrade jaxltl"
            )
        return content

    def read_record[T](self, name: str, record_type: type[T] | Callable[[Mapping[str, Any]], type[T]]) -> T:
        """Read a JSON file as a typed record.

        Args:
            name: The path relative to the directory.
            record_type: A type that msgspec can decode, or a function that selects one from the file's content.

        Raises:
            UsageError: The file is missing or damaged. The message names the file and the field.
        """
        content = self.read_json(name)
        try:
            return msgspec.convert(content, record_type if isinstance(record_type, type) else record_type(content))
        except msgspec.ValidationError as error:
            raise UsageError(f"{self.path / name} is damaged: {error}") from None

    def try_read_record[T](self, name: str, record_type: type[T]) -> T | None:
        """Read an optional file. Return None if it is missing, or, with a warning, if it is damaged."""
        with skip_if_damaged():
            return self.read_record(name, record_type) if self.has_file(name) else None
        return None

    def list_files(self, subdirectory: str) -> set[str]:
        """Return the relative paths of the files in `subdirectory`.

        Unlike a stat call, this sees another host's latest writes: NFS revalidates a directory when it is opened.
        """
        return {f"{subdirectory}/{path.name}" for path in (self.path / subdirectory).glob("*")}

    def write_arrays(self, name: str, tree: Any) -> None:
        """Write a pytree as safetensors, with key paths as tensor names and a checksum in the metadata."""
        arrays = {_format_key_path(path): np.asarray(leaf, order="C") for path, leaf in jax.tree.leaves_with_path(tree)}
        content = safetensors.numpy.save(arrays, {"sha256": compute_checksum(arrays)})
        self.write(name, lambda path: path.write_bytes(content))

    def read_arrays[T](self, name: str, template: T, migrate: Callable[[Arrays], Arrays] = dict) -> T:
        """Read a pytree with the structure and the shapes of `template`, after `migrate` has converted the arrays."""
        path, arrays = self.path / name, migrate(self._read_verified_arrays(name)[0])

        def read_leaf(key_path: Any, expected: Any) -> np.ndarray:
            array = arrays.get(_format_key_path(key_path))
            if array is None or getattr(expected, "shape", array.shape) != array.shape:
                raise UsageError(f"{path} does not fit the run's game and settings, at {_format_key_path(key_path)}")
            return array

        return jax.tree.map_with_path(read_leaf, template)

    def read_named_arrays(self, name: str) -> Arrays:
        """Read the arrays of a file by their key paths, for a pytree whose structure is not known in advance."""
        return self._read_verified_arrays(name)[0]

    def read_digest(self, name: str) -> str:
        """Return the SHA-256 digest of the arrays in a file, or raise `UsageError` if the file is damaged."""
        return self._read_verified_arrays(name)[1]

    def _read_verified_arrays(self, name: str) -> tuple[dict[str, np.ndarray], str]:
        path = self.path / name
        try:
            with safetensors.safe_open(path, "numpy") as file:
                arrays, metadata = {key: file.get_tensor(key) for key in file.keys()}, file.metadata()  # noqa: SIM118
        except (safetensors.SafetensorError, OSError) as error:
            raise UsageError(f"{path} is missing or damaged: {error}") from None
        if (metadata or {}).get("sha256") != (digest := compute_checksum(arrays)):
            raise UsageError(f"{path} is damaged or has been edited: its checksum does not match")
        return arrays, digest


@contextlib.contextmanager
def skip_if_damaged() -> Iterator[None]:
    """Turn the `UsageError` of a damaged file into a warning, and continue after the block."""
    try:
        yield
    except UsageError as error:
        warnings.warn(f"{error}; continuing without it", stacklevel=3)


def encode_json(content: Mapping[str, Any] | msgspec.Struct) -> str:
    """Serialize `content` as the text of a stored JSON file, with the format version."""
    fields = msgspec.to_builtins(content) if isinstance(content, msgspec.Struct) else content
    return json.dumps({"format": FORMAT_VERSION, **fields}, indent=1, allow_nan=False) + "\n"


def _format_key_path(key_path: Any) -> str:
    return jax.tree_util.keystr(key_path, simple=True, separator="/")


def compute_checksum(arrays: Arrays) -> str:
    """Return the SHA-256 digest of the names, dtypes, shapes and values of `arrays`."""
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()
