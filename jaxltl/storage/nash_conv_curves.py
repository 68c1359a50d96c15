"""NashConv at several steps of one seed's training, and its file."""

from typing import NamedTuple, Self

import numpy as np

from jaxltl.storage.run_directory import ANY_SHAPE, RunDirectory, get_seed_filename, skip_if_damaged


class NashConvCurve(NamedTuple):
    """The exact check of the profiles that one seed had during training. Arrays have shape [points].

    Attributes:
        steps: Joint environment steps, in increasing order.
        low, high: The interval that contains NashConv. It is wider than the rounding allowance only if state is hidden
            from an agent. Both are NaN where the profile had diverged, or its memory could not be enumerated.
    """

    steps: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def create_empty(cls) -> Self:
        """Return a curve without points."""
        return cls(np.zeros(0, np.int64), np.zeros(0), np.zeros(0))

    def add_point(self, steps: int, low: float, high: float) -> Self:
        """Return a copy with one more point."""
        return type(self)(np.append(self.steps, steps), np.append(self.low, low), np.append(self.high, high))

    def select_points(self, indices: np.ndarray | slice) -> Self:
        """Return the points at `indices`."""
        return type(self)(*(array[indices] for array in self))


def read_nash_conv_curve(run_directory: RunDirectory, label: str, seed: int) -> NashConvCurve:
    """Read the curve of one seed. It is empty if the file is missing, or, with a warning, if it is damaged."""
    if run_directory.has_file(filename := get_seed_filename("nash_conv", label, seed)):
        with skip_if_damaged():
            return run_directory.read_arrays(filename, NashConvCurve(*[ANY_SHAPE] * 3))
    return NashConvCurve.create_empty()


def write_nash_conv_curve(run_directory: RunDirectory, label: str, seed: int, curve: NashConvCurve) -> None:
    """Write the curve of one seed, if it has a point."""
    if len(curve.steps):
        run_directory.write_arrays(get_seed_filename("nash_conv", label, seed), curve)
