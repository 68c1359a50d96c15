"""Reading the reference implementation's checkpoints, and the reports that it writes next to them."""

import dataclasses
import os
import pickle
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxltl.errors import UsageError
from jaxltl.utils.json_files import read_json_object

type CheckpointPaths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

SATISFACTION_REPORT = "satisfaction_report.json"

_NUMPY_GLOBALS = {
    ("numpy", "dtype"),
    ("numpy", "ndarray"),
    ("numpy._core.multiarray", "_reconstruct"),
    ("numpy._core.multiarray", "scalar"),
    ("numpy._core.numeric", "_frombuffer"),
}
_EVALUATION_SEED_STRIDE = 1_000_000


class ReportedSatisfaction(NamedTuple):
    """The number of `episodes` that the reference implementation sampled, and its `successes` by agent name."""

    successes: Mapping[str, int]
    episodes: int


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """One seed's checkpoint bundle.

    Attributes:
        path: The file, which is `TASK/ALGORITHM/checkpoints/NAME.pkl` unless it was moved.
        seed: The training seed.
        config: The hyperparameters, with the keys in lower case.
        layers: Each agent's Flax parameters by agent name, and then by layer name.
        numbering: "canonical", "flloat", or a permutation for each formula.
    """

    path: Path
    seed: int
    config: Mapping[str, Any]
    layers: Mapping[str, Mapping[str, Any]]
    numbering: str | Mapping[str, Sequence[int]]

    @property
    def algorithm_directory(self) -> Path:
        return self.path.absolute().parent.parent

    def find_invocation(self) -> Path | None:
        """Return the record of the command that trained this checkpoint, or None if it is not there."""
        paths = sorted(self.algorithm_directory.parent.glob("invocation_*.json"), key=os.path.getmtime, reverse=True)
        name = self.algorithm_directory.name
        return next((path for path in paths if name in read_json_object(path).get("algorithms", ())), None)

    def read_reported_satisfaction(self) -> ReportedSatisfaction | None:
        """Return this seed's entry of the satisfaction report, or None if there is none."""
        if not (path := self.algorithm_directory / SATISFACTION_REPORT).is_file():
            return None
        try:
            for run in read_json_object(path)["runs"]:
                if run["eval_seed0"] // _EVALUATION_SEED_STRIDE == self.seed:
                    successes = {agent: int(run["per_agent"][agent]["successes"]) for agent in self.layers}
                    return ReportedSatisfaction(successes, int(run["eval_episodes"]))
        except (LookupError, TypeError) as error:
            raise UsageError(f"{path} is damaged ({error!r}); restore it, or remove it") from None
        return None


def read_checkpoints(paths: CheckpointPaths, trust: bool) -> list[Checkpoint]:
    """Unpickle the given files, and the `.pkl` files under the given directories. The result is sorted by seed."""
    files: list[Path] = []
    for name in [paths] if isinstance(paths, str | os.PathLike) else paths:
        path = Path(name).expanduser()
        if not (found := [path] if path.is_file() else sorted(path.rglob("*.pkl"))):
            raise UsageError(f"there is no checkpoint at {path}; expected a .pkl file, or a directory that has some")
        files += found
    if not files:
        raise UsageError("paths is empty; give at least one checkpoint")
    if not trust:
        raise UsageError(
            f"importing would unpickle {files[0]}, and a pickle can contain code; if you trust the checkpoint, add "
            "--trust, or trust=True in Python"
        )
    return sorted(map(_read_checkpoint, dict.fromkeys(files)), key=lambda checkpoint: checkpoint.seed)


def _read_checkpoint(path: Path) -> Checkpoint:
    with path.open("rb") as file:
        try:
            bundle = _ArrayUnpickler(file).load()
        except Exception as error:  # Damaged data can make pickle raise any type.
            raise UsageError(f"cannot unpickle {path}: {error}; expected a complete checkpoint") from None
    try:
        config = {key.lower(): value for key, value in bundle["config"].items()}
        if "min_alpha" in config:
            raise UsageError(f"{path} is a checkpoint of Nash-Q; only those of IPPO and IQL can be imported")
        layers = {agent: dict(bundle["train_states"][agent]["params"]["params"]) for agent in bundle["agent_ids"]}
        return Checkpoint(
            path, int(bundle["run_seed"]), config, layers, bundle.get("monitor_state_numbering", "flloat")
        )
    except (LookupError, TypeError, AttributeError) as error:
        raise UsageError(f"{path} is not a checkpoint of the reference implementation: {error!r}") from None


class _ArrayUnpickler(pickle.Unpickler):
    """Loads only built-in containers and arrays. JAX arrays become NumPy arrays, whichever version stored them."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("jax._src.array", "_reconstruct_array"):
            return _reconstruct_array
        if (module, name) not in _NUMPY_GLOBALS:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, which is not an array type")
        return super().find_class(module, name)


def _reconstruct_array(construct: Callable[..., np.ndarray], args: tuple, state: Any, aval_state: Any) -> np.ndarray:
    array = construct(*args)
    array.__setstate__(state)
    return array
