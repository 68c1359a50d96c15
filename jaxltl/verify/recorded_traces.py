"""Estimating satisfaction from traces that were recorded outside JAX."""

import os
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from jaxltl.errors import UsageError
from jaxltl.game.goals import Goal
from jaxltl.ltlf.monitor import TrueProps
from jaxltl.ltlf.traces import read_trace
from jaxltl.utils.settings import apply_overrides
from jaxltl.verify.checks import Checks
from jaxltl.verify.satisfaction import Satisfaction, compute_satisfaction_from_outcomes

Trace = Iterable[TrueProps] | str | os.PathLike[str]


def trace_satisfaction(
    goals: Mapping[str, str | Goal], traces: Iterable[Trace], *, delta: float = Checks.delta
) -> Satisfaction:
    """Estimate satisfaction probabilities from recorded episodes.

    Args:
        goals: Maps each agent's name to a formula, with or without a threshold, or to a `Goal`.
        traces: One trace for each complete, independent episode. A trace is a path for `read_trace`, or a list of
            steps, each a set of the true atoms or a mapping from atoms to booleans.
        delta: Maximum probability that an interval excludes the true value.

    Returns:
        Estimates, intervals and verdicts. Arrays have shape [agents], in the order of `goals`.
    """
    delta = apply_overrides(Checks(), {"delta": delta}).delta
    if isinstance(traces, str | os.PathLike):
        raise UsageError(f"traces is a single path, {str(traces)!r}; expected a list with one trace for each episode")
    parsed_goals = {agent: goal if isinstance(goal, Goal) else Goal.parse(goal) for agent, goal in goals.items()}
    monitors = [goal.compile() for goal in parsed_goals.values()]
    atoms = sorted({atom for monitor in monitors for atom in monitor.atoms})
    recorded_atoms = [atom for atom in atoms if atom != "terminal"]
    satisfied = []
    for trace_number, trace in enumerate(traces, start=1):
        steps = read_trace(os.fspath(trace), recorded_atoms) if isinstance(trace, str | os.PathLike) else list(trace)
        satisfied.append([monitor.accepts(_normalize_trace(steps, atoms, trace_number)) for monitor in monitors])
    if not satisfied or not monitors:
        raise UsageError(f"got {len(satisfied)} traces and {len(monitors)} goals; expected at least one of each")
    return compute_satisfaction_from_outcomes(parsed_goals, np.array(satisfied), delta)


def _normalize_trace(steps: Sequence[TrueProps], atoms: Sequence[str], trace_number: int) -> list[set[str]]:
    """Return the set of true atoms at each step, with `terminal` added to the last. Reject misspelt `atoms`."""
    if not steps or any(isinstance(step, str) for step in steps):
        raise UsageError(
            f"trace {trace_number} has no steps, or a step that is a string; expected a set of atoms for each step"
        )
    trace = [{name for name in step if not isinstance(step, Mapping) or step[name]} for step in steps]
    atoms_by_lowercase = {atom.lower(): atom for atom in atoms}
    for name in set().union(*trace).difference(atoms):
        if atom := atoms_by_lowercase.get(name.strip().lower()):
            raise UsageError(f"trace {trace_number} has {name!r}, but the goals spell it {atom!r}; use one spelling")
    trace[-1].add("terminal")
    return trace
