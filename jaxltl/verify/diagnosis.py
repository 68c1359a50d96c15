"""Episode statistics that show why a profile does not satisfy a goal."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxltl.game.game import BoolRewardWrapper, GameState
from jaxltl.game.profile import Profile
from jaxltl.utils.host_errors import unwrap_host_errors
from jaxltl.utils.numerics import use_default_numerics
from jaxltl.utils.settings import apply_overrides
from jaxltl.verify.checks import Checks, derive_verification_key
from jaxltl.verify.episodes import EpisodeChunk, fold_episodes
from jaxltl.verify.exact.values import NonFinitePolicyError, try_compute_exact_values


@dataclasses.dataclass(frozen=True)
class Diagnosis:
    """Statistics of a profile's complete episodes.

    Attributes:
        episodes: Number of episodes.
        mean_length: Mean number of steps in an episode.
        timeouts: Fraction of the episodes that reached the horizon.
        atoms: For each atom, the fraction of the episodes in which it was true at least once (key `"episodes"`),
            and the fraction of all steps on which it was true (key `"steps"`).
        endings: For each agent, one entry for each final monitor state: its id (`"state"`), its description
            (`"meaning"`) and the fraction of the episodes that ended in it (`"share"`).
        best_response: For each agent, the satisfaction probability of its best response, given the full state.
            `None` if exact methods do not apply.
    """

    episodes: int
    mean_length: float
    timeouts: float
    atoms: dict[str, dict[str, float]]
    endings: dict[str, list[dict[str, Any]]]
    best_response: dict[str, float] | None


@use_default_numerics()
@unwrap_host_errors()
def diagnose(
    game: BoolRewardWrapper, profile: Profile, key: Array, *, episodes: int = Checks.diagnosis_episodes
) -> Diagnosis:
    """Run complete episodes, and count their true atoms and final monitor states.

    Args:
        game: The game to play.
        profile: The frozen policies.
        key: Random key of the episodes.
        episodes: Number of episodes.

    Returns:
        The statistics, with each agent's best-response value if exact methods apply.
    """
    num_episodes = apply_overrides(Checks(), {"diagnosis_episodes": episodes}).diagnosis_episodes
    profile, key = profile.bind(game), derive_verification_key(key, "satisfaction")
    statistics = jax.device_get(_collect_statistics(game, profile, key, num_episodes))
    if not statistics.finite:
        raise NonFinitePolicyError
    endings = {}
    for agent, monitor, final_states in zip(game.agents, game.monitors, statistics.final_monitors.T, strict=True):
        states, counts = np.unique(final_states, return_counts=True)
        endings[agent] = [
            {"state": state, "meaning": monitor.describe_state(state), "share": fraction}
            for state, fraction in zip(states.tolist(), (counts / num_episodes).tolist(), strict=True)
        ]
    num_steps, atom_counts = int(statistics.lengths.sum()), statistics.atom_counts
    atoms = {
        atom: {"episodes": float(np.mean(atom_counts[atom] > 0)), "steps": int(atom_counts[atom].sum()) / num_steps}
        for atom in game.atoms
    }
    exact = try_compute_exact_values(game, profile, required=False).values
    return Diagnosis(
        episodes=num_episodes,
        mean_length=num_steps / num_episodes,
        timeouts=atoms["timeout"]["episodes"],
        atoms=atoms,
        endings=endings,
        best_response=None if exact is None else dict(zip(game.agents, exact.best_response.tolist(), strict=True)),
    )


class _EpisodeStatistics(struct.PyTreeNode):
    """Running totals of each episode.

    Attributes:
        atom_counts: For each atom, the number of steps on which it was true, shape [episodes].
        lengths: Number of steps, shape [episodes].
        final_monitors: Monitor state ids after the last step, shape [episodes, agents]. 0 until the episode ends.
        finite: Scalar flag, false if a policy returned NaN.
    """

    atom_counts: dict[str, Array]
    lengths: Array
    final_monitors: Array
    finite: Array


@functools.partial(jax.jit, static_argnames=("game", "num_episodes"))
def _collect_statistics(game: BoolRewardWrapper, profile: Profile, key: Array, num_episodes: int) -> _EpisodeStatistics:
    def init_statistics(states: GameState) -> _EpisodeStatistics:
        zeros, monitors = jnp.zeros(num_episodes, jnp.int32), jnp.zeros(states.monitors.shape, jnp.int32)
        return _EpisodeStatistics(dict.fromkeys(game.atoms, zeros), zeros, monitors, jnp.array(True))

    def update_statistics(statistics: _EpisodeStatistics, chunk: EpisodeChunk) -> _EpisodeStatistics:
        window, valuations = chunk.window, chunk.window.results.info["ltlf_true_props"]
        return _EpisodeStatistics(
            atom_counts={
                atom: count + valuations[atom].sum(axis=0, where=chunk.is_active)
                for atom, count in statistics.atom_counts.items()
            },
            lengths=statistics.lengths + chunk.is_active.sum(axis=0),
            final_monitors=statistics.final_monitors
            + window.reached.monitors.sum(axis=0, dtype=jnp.int32, where=chunk.is_final[..., None]),
            finite=statistics.finite & ~jnp.isnan(window.log_probs).any(where=chunk.is_active[..., None]),
        )

    return fold_episodes(game, profile, key, init_statistics, update_statistics, num_envs=num_episodes, chunk_length=1)
