"""Values for the settings that were added after a run was stored."""

from collections.abc import Container, Mapping
from typing import Any, Literal

type Owner = Literal["learner", "game", "checks"]

ADDED_SETTINGS: dict[Owner, dict[str, Any]] = {
    "learner": {
        "late_restarts": 0.0,
        "averaging": 0.0,
        "reward_shaping": 0.0,
        "recurrent": False,
        "share_parameters": False,
        "optimizer": None,
        "centralized_critic": False,
        "reward_mode": "objective",
        "mixed_reward_replay": False,
        "replay_sampling": "steps",
        "advantage_variance_epsilon": 0.0,
        "unsolved_strategy": "uniform",
    },
    "game": {"full_information": False, "negate_upper_bounds": True},
    "checks": {"hindsight_steps": 0, "hindsight_frontier": 128, "satisfaction_interval": "clopper_pearson"},
}
"""For each setting that a stored run may lack, the value that preserves its behavior. It need not be the default."""


def add_missing_settings(
    owner: Owner, recorded: Mapping[str, Any], names: Container[str] | None = None
) -> dict[str, Any]:
    """Complete recorded settings from `ADDED_SETTINGS`.

    Args:
        owner: The section of the manifest that `recorded` comes from.
        recorded: The values in the manifest, which take precedence.
        names: If given, add only these settings. Learner families have different ones.

    Returns:
        The recorded values and the added ones.
    """
    added = {name: value for name, value in ADDED_SETTINGS[owner].items() if names is None or name in names}
    return {**recorded, **{name: value for name, value in added.items() if name not in recorded}}
