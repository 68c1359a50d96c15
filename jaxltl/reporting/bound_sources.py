"""Which method gave each bound on a gain, shared by the terminal table and the report."""

from collections import Counter
from collections.abc import Iterable, Sequence

from msgspec import UnsetType

from jaxltl.storage.records import AgentGain, NashConvRecord, VerifiedRecord

_ROUNDING_WIDTH = 1e-3
"""An interval of NashConv that is at least this wide is not due to rounding."""


def has_inexact_gains(records: Sequence[VerifiedRecord]) -> bool:
    """Return whether any bound in `records` names a source other than the exact check."""
    sources = [source for gain in _list_gains(records) for source in (gain.low_source, gain.high_source)]
    return any(source and source != "exact" for source in sources)


def is_nash_conv_exact(records: Sequence[VerifiedRecord]) -> bool:
    """Return whether both bounds on NashConv in all `records` are the exact value, up to rounding."""
    widths = [record.nash_conv.high - record.nash_conv.low for record in records if record.nash_conv]
    return not has_inexact_gains(records) and max(widths, default=0) < _ROUNDING_WIDTH


def format_nash_conv(claim: NashConvRecord, is_exact: bool) -> str:
    """Format NashConv as `0.0310` if `is_exact`, and otherwise as `at most 0.0310` or `0.0120 to 0.0310`."""
    if is_exact:
        return f"{claim.high:.4f}"
    return f"{claim.low:.4f} to {claim.high:.4f}" if claim.low else f"at most {claim.high:.4f}"


def format_gain_bounds(gain: AgentGain) -> str:
    """Format the interval of `gain` with the source of each end, as in `0.0120 (search) to 0.0310 (hindsight)`."""
    if gain.low_source == gain.high_source == "exact":
        return f"{gain.gain:.4f} (exact)"
    high = _format_bound(gain.high, "exact model" if gain.high_source == "exact" else gain.high_source)
    return f"at most {high}" if gain.low_source == "none" else f"{_format_bound(gain.low, gain.low_source)} to {high}"


def describe_bound_sources(records: Sequence[VerifiedRecord]) -> str:
    """Return a sentence that counts the sources over seeds and agents, or "" unless `has_inexact_gains`."""
    if not has_inexact_gains(records):
        return ""
    gains = _list_gains(records)
    upper, lower = (_count_sources(getattr(gain, name) for gain in gains) for name in ("high_source", "low_source"))
    return f"Bounds on the gains, counted over seeds and agents. Upper: {upper}. Lower: {lower}."


def _list_gains(records: Sequence[VerifiedRecord]) -> list[AgentGain]:
    return [gain for record in records if record.nash_conv for gain in record.nash_conv.agents.values()]


def _count_sources(sources: Iterable[str | UnsetType]) -> str:
    counts = Counter(source.replace("_", " ") for source in sources if source)
    return ", ".join(f"{source} {count}" for source, count in counts.most_common())


def _format_bound(value: float, source: str | UnsetType) -> str:
    return f"{value:.4f} ({source.replace('_', ' ')})" if source else f"{value:.4f}"
