"""The verdict and curve files of each seed. A verdict file holds the digest of the profile that was verified."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from msgspec import UNSET, structs

from jaxltl.errors import UsageError
from jaxltl.learners.metrics import Metrics
from jaxltl.storage.records import Record, select_record_type
from jaxltl.storage.run_directory import Arrays, RunDirectory, get_seed_filename, skip_if_damaged
from jaxltl.utils.settings import get_field_names


def write_record(run_directory: RunDirectory, record: Record) -> None:
    """Write the verdict file of `record`, with the digest of its seed's stored profile."""
    digest = run_directory.read_digest(get_seed_filename("profiles", record.label, record.seed))
    run_directory.write_json(
        get_seed_filename("verdicts", record.label, record.seed), structs.replace(record, profile_sha256=digest)
    )


def read_records(run_directory: RunDirectory, labels: Iterable[str], seeds: Sequence[int]) -> list[Record]:
    """Read the verdict file of every verified seed, including those that `results.json` does not contain yet.

    A record is omitted, with a warning, if its file is damaged or its profile is damaged or was replaced.
    """
    stored_files, records = run_directory.list_files("verdicts") | run_directory.list_files("profiles"), []
    for label in labels:
        for seed in seeds:
            if get_seed_filename("verdicts", label, seed) in stored_files:
                with skip_if_damaged():
                    record = _read_record(run_directory, label, seed)
                    if get_seed_filename("profiles", label, seed) in stored_files:
                        check_profile(run_directory, label, seed)
                    records.append(structs.replace(record, profile_sha256=UNSET))
    return records


def check_profile(run_directory: RunDirectory, label: str, seed: int) -> None:
    """Raise `UsageError` if a stored profile is damaged, or its digest differs from that in its verdict file."""
    profile_file, expected_digest = get_seed_filename("profiles", label, seed), None
    digest = run_directory.read_digest(profile_file)
    with contextlib.suppress(UsageError):  # A missing or damaged verdict file says nothing about the profile.
        expected_digest = _read_record(run_directory, label, seed).profile_sha256
    if expected_digest and digest != expected_digest:
        raise UsageError(
            f"{run_directory.path / profile_file} is not the profile that "
            f"{get_seed_filename('verdicts', label, seed)} verified: "
            f"its digest is {digest[:12]}, expected {expected_digest[:12]}"
        )


def read_profile_digest(run_directory: RunDirectory, label: str, seed: int) -> str:
    """Return the digest of a seed's profile. If that file was removed, it is the digest in the verdict file, or ""."""
    if run_directory.has_file(profile_file := get_seed_filename("profiles", label, seed)):
        return run_directory.read_digest(profile_file)
    return _read_record(run_directory, label, seed).profile_sha256 or ""


def _read_record(run_directory: RunDirectory, label: str, seed: int) -> Record:
    name = get_seed_filename("verdicts", label, seed)
    record: Record = run_directory.read_record(name, select_record_type)
    if (record.label, record.seed) != (label, seed):
        raise UsageError(
            f"{run_directory.path / name} is damaged: it has label {record.label!r} and seed {record.seed}"
        )
    return record


def read_curves(run_directory: RunDirectory, label: str, seeds: Sequence[int]) -> Metrics:
    """Read the curves of `seeds`, with the leading axes [seeds, updates]."""
    return stack_curves([read_seed_curves(run_directory, label, seed) for seed in seeds])


def read_seed_curves(run_directory: RunDirectory, label: str, seed: int) -> Metrics:
    """Read the curves of one finished seed, with the leading axis [updates]."""
    return _read_metrics(run_directory, get_seed_filename("curves", label, seed), prefix="")


def read_latest_curves(run_directory: RunDirectory, label: str, seed: int) -> Metrics | None:
    """Read a seed's curves, up to its checkpoint if it is unfinished. Return None if it has not stored any."""
    if run_directory.has_file(get_seed_filename("profiles", label, seed)):
        return read_seed_curves(run_directory, label, seed)
    filename = get_seed_filename("checkpoints", label, seed)
    return _read_metrics(run_directory, filename, prefix="curves/") if run_directory.has_file(filename) else None


def _read_metrics(run_directory: RunDirectory, filename: str, prefix: str) -> Metrics:
    arrays: Mapping[str, Any] = run_directory.read_named_arrays(filename)
    diagnostics_prefix = f"{prefix}diagnostics/"
    try:
        arrays = add_missing_curves(arrays, prefix, diagnostic_names=())
        fields = {name: arrays[prefix + name] for name in get_field_names(Metrics) if name != "diagnostics"}
    except KeyError as error:
        raise UsageError(f"{run_directory.path / filename} is damaged: it has no array {error}") from None
    diagnostics = {
        key.removeprefix(diagnostics_prefix): arrays[key] for key in arrays if key.startswith(diagnostics_prefix)
    }
    return Metrics(**fields, diagnostics=diagnostics)  # type: ignore[arg-type]


def add_missing_curves(arrays: Arrays, prefix: str, diagnostic_names: Iterable[str]) -> Arrays:
    """Add NaN curves for the metrics that a stored run did not record. The keys of its curves start with `prefix`."""
    if (loss := arrays.get(f"{prefix}loss")) is None:
        return arrays
    missing = {f"{prefix}diagnostics/{name}": np.full_like(loss, np.nan) for name in diagnostic_names}
    return {f"{prefix}episode_length": np.full(len(loss), np.nan, np.float32), **missing, **arrays}


def stack_curves(curves: Sequence[Metrics]) -> Metrics:
    """Stack the curves of several seeds on a new leading axis. A diagnostic is NaN for the seeds that lack it."""
    names = {name for seed_curves in curves for name in seed_curves.diagnostics}
    missing = dict.fromkeys(names, np.full_like(curves[0].loss, np.nan))
    filled_curves = [seed_curves.replace(diagnostics=missing | seed_curves.diagnostics) for seed_curves in curves]
    return jax.tree.map(lambda *leaves: np.stack(leaves), *filled_curves)
