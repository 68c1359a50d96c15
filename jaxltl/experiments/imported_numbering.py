"""Restoring or recovering the monitor state ids that an imported checkpoint was trained with."""

import dataclasses
import itertools
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from scipy.stats import fisher_exact

from jaxltl.errors import UsageError
from jaxltl.game.game import BoolRewardWrapper
from jaxltl.game.profile import Profile
from jaxltl.interop.reference_checkpoints import SATISFACTION_REPORT, Checkpoint, ReportedSatisfaction
from jaxltl.ltlf.fingerprint import to_fingerprint
from jaxltl.ltlf.flloat_numbering import flloat_numbering_permutations
from jaxltl.ltlf.numbering import apply_permutation
from jaxltl.ltlf.parser import parse
from jaxltl.ltlf.reference_numbering import build_reference_automaton, to_reference_permutation
from jaxltl.verify.episodes import evaluate_profiles

MAX_CANDIDATES = 120

_ERROR_RATE = 1e-3
_RECOVERY_EPISODES = 4000
_REMEDY = "give the training process's PYTHONHASHSEED as --hash-seed, or its fingerprints as --numbering"


def restore_numbering(
    game: BoolRewardWrapper,
    checkpoints: Sequence[Checkpoint],
    profiles: Sequence[Profile],
    numbering: Mapping[str, Any] | None,
    hash_seed: int | None,
) -> BoolRewardWrapper:
    """Return `game` with the ids of `checkpoints`. The other arguments are those of `import_checkpoints`."""
    path, recorded = checkpoints[0].path, checkpoints[0].numbering
    if numbering is not None and hash_seed is not None:
        raise UsageError("both numbering and hash_seed are set; give one of them")
    if recorded != "flloat":
        if numbering is not None or hash_seed is not None:
            raise UsageError(f"{path} records its numbering, {recorded}; remove --numbering and --hash-seed")
        if isinstance(recorded, Mapping):
            return _apply_permutations(game, recorded)
        if recorded != "canonical":
            raise UsageError(f"{path} has monitor_state_numbering={recorded!r}; expected 'canonical' or 'flloat'")
        fingerprints = [to_fingerprint(build_reference_automaton(goal.text)) for goal in game.requirements]
        return _apply_fingerprints(game, fingerprints, "reference")
    if hash_seed is not None:
        permutations = flloat_numbering_permutations(_get_formulas(game), hash_seed)
        return _apply_permutations(
            game, {text: to_reference_permutation(text, ids) for text, ids in permutations.items()}
        )
    if numbering is None:
        return _recover_numbering(game, checkpoints, profiles)
    if not any(isinstance(entry, Mapping) for entry in numbering.values()):
        return _apply_permutations(game, numbering)
    if set(numbering) != set(game.agents):
        raise UsageError(f"numbering has the keys {list(numbering)}; expected a fingerprint for each of {game.agents}")
    return _apply_fingerprints(game, [numbering[agent] for agent in game.agents], "permutation")


def contradicts_report(
    reported: ReportedSatisfaction, successes: Mapping[str, int], episodes: int, seed_count: int
) -> bool:
    """Compare sampled `successes` by agent with `reported`, by Fisher's exact test.

    If both sample the same profile, this is true for any of `seed_count` seeds with probability at most 0.001.
    """
    tables = [
        [[count, episodes - count], [reported.successes[agent], reported.episodes - reported.successes[agent]]]
        for agent, count in successes.items()
    ]
    return any(fisher_exact(table).pvalue < _ERROR_RATE / (seed_count * len(tables)) for table in tables)


def _recover_numbering(
    game: BoolRewardWrapper, checkpoints: Sequence[Checkpoint], profiles: Sequence[Profile]
) -> BoolRewardWrapper:
    """Try every numbering that starts in state 0, and return the one that reproduces the reported satisfaction."""
    state_counts = {text: build_reference_automaton(text).num_states for text in _get_formulas(game)}
    subject = f"{checkpoints[0].path} does not record its numbering"
    candidate_count = math.prod(math.factorial(count - 1) for count in state_counts.values())
    if candidate_count > MAX_CANDIDATES:
        raise UsageError(f"{subject}, and recovery tries at most {MAX_CANDIDATES} of {candidate_count:,}; {_REMEDY}")
    orders = [[[0, *ids] for ids in itertools.permutations(range(1, count))] for count in state_counts.values()]
    candidates = [dict(zip(state_counts, choice, strict=True)) for choice in itertools.product(*orders)]
    if candidate_count == 1:
        return _apply_permutations(game, candidates[0])
    reports = [checkpoint.read_reported_satisfaction() for checkpoint in checkpoints]
    if not any(reports):
        raise UsageError(f"{subject}, and has no entry in a {SATISFACTION_REPORT} to recover it from; {_REMEDY}")

    def reproduces_reports(candidate: Mapping[str, Sequence[int]]) -> bool:
        candidate_game = _apply_permutations(game, candidate)
        keys = [jax.random.key(checkpoint.seed) for checkpoint in checkpoints]
        bound_profiles = [profile.bind(candidate_game) for profile in profiles]
        counts = np.sum(evaluate_profiles(candidate_game, bound_profiles, keys, _RECOVERY_EPISODES), axis=1).tolist()
        return not any(
            contradicts_report(report, dict(zip(game.agents, row, strict=True)), _RECOVERY_EPISODES, len(reports))
            for report, row in zip(reports, counts, strict=True)
            if report
        )

    matches = list(filter(reproduces_reports, candidates))
    if not matches:
        raise UsageError(
            f"{subject}, and none of {candidate_count} reproduces {SATISFACTION_REPORT}; check that the task is the "
            f"one that it was trained on, or {_REMEDY}"
        )
    if len(matches) > 1:
        raise UsageError(
            f"{subject}, and {len(matches)} of {candidate_count} reproduce {SATISFACTION_REPORT}; {_REMEDY}. "
            "--numbering also takes a file with one of these:\n" + "\n".join(map(json.dumps, matches))
        )
    return _apply_permutations(game, matches[0])


def _get_formulas(game: BoolRewardWrapper) -> list[str]:
    return list(dict.fromkeys(goal.text for goal in game.requirements))


def _apply_permutations(game: BoolRewardWrapper, permutations: Mapping[str, Sequence[int]]) -> BoolRewardWrapper:
    """Apply permutations of the reference implementation's canonical states, which are not those of this library."""
    permutation_by_tree, fingerprints = {parse(text): ids for text, ids in permutations.items()}, []
    for goal in game.requirements:
        if (ids := permutation_by_tree.get(parse(goal.text))) is None:
            raise UsageError(f"the numbering has no permutation for {goal.text!r}, only for {list(permutations)}")
        fingerprints.append(to_fingerprint(apply_permutation(build_reference_automaton(goal.text), ids, goal.text)))
    return _apply_fingerprints(game, fingerprints, "permutation")


def _apply_fingerprints(
    game: BoolRewardWrapper, fingerprints: Sequence[Mapping[str, Any]], mode: str
) -> BoolRewardWrapper:
    goals = [
        dataclasses.replace(goal, formula=monitor.renumbered_as(fingerprint, mode))
        for goal, monitor, fingerprint in zip(game.requirements, game.monitors, fingerprints, strict=True)
    ]
    return game.replace(goals=dict(zip(game.agents, goals, strict=True)))
