"""Compare the "reference" numbering and decoded fingerprints with a checkout of the reference implementation.

python benchmarks/reference_numbering.py CHECKOUT --python CHECKOUT/.venv/bin/python
"""

import argparse
import json
import os
import random
import subprocess
import sys

import numpy as np

import jaxltl
from jaxltl.ltlf.reference_numbering import build_reference_automaton, to_reference_permutation

PUBLISHED_TASKS = ("classic_2", "capture_2", "stag_hunt", "coins", "harvest", "territory")
FURTHER_FORMULAS = (
    "F goal_reached & G !intruder_intruder_collision",
    "F intruder_in_gap & G !collision_ever",
    "F (both_hare & X both_stag) & G !unmirrored",
    "F both_hare & F both_stag & G !unmirrored",
    "F player_0_apple_collected",
    "(G all_zappers_ready) & (F player_0_resource_claimed)",
    "a U b",
    "F (key & F door)",
    "G a & F a",
    "X X X X X X X X X a",
)

# It steps the reference implementation's monitor on every letter, so the tables do not depend on our decoder.
REFERENCE_PROGRAM = """
import json, sys
from src.monitor.reward_monitor import BoolMonitor, use_monitor_state_numbering
results = []
for formula, atoms in json.load(sys.stdin):
    with use_monitor_state_numbering(sys.argv[1]):
        monitor = BoolMonitor(formula, 1.0)
    letters = [{atom: letter >> bit & 1 for bit, atom in enumerate(atoms)} for letter in range(2 ** len(atoms))]
    table = [[monitor.successor_state_id(state, letter) for letter in letters] for state in monitor.state_ids]
    results.append([table, monitor.numbering_fingerprint()])
print(json.dumps(results))
"""


def sample_formula(rng: random.Random, size: int) -> str:
    if not size:
        return rng.choice(["a", "b", "c", "!a", "!b"])
    if rng.random() < 0.45:
        return f"{rng.choice(['X', 'WX', 'F', 'G'])}({sample_formula(rng, size - 1)})"
    left_size = rng.randrange(size)
    return f"({sample_formula(rng, left_size)}) {rng.choice('&|UR')} ({sample_formula(rng, size - 1 - left_size)})"


def run_reference(args: argparse.Namespace, formulas: list[str], mode: str, hash_seed: int) -> list:
    """Return the reference implementation's transition table and fingerprint of each formula."""
    process = subprocess.run(
        [args.python, "-c", REFERENCE_PROGRAM, mode],
        input=json.dumps([(formula, jaxltl.formula_atoms(formula)) for formula in formulas]),
        env=os.environ | {"PYTHONPATH": args.checkout, "PYTHONHASHSEED": str(hash_seed)},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    return json.loads(process.stdout)


def count_canonical_matches(args: argparse.Namespace, formulas: list[str]) -> np.ndarray:
    """Count the formulas whose ids match in "reference" mode, from the fingerprint, and in "canonical" mode."""
    counts = np.zeros(3, int)
    for formula, (table, fingerprint) in zip(formulas, run_reference(args, formulas, "canonical", 0), strict=True):
        canonical = jaxltl.Monitor.from_formula(formula)
        with jaxltl.use_monitor_state_numbering("reference"):
            reference = jaxltl.Monitor.from_formula(formula)
        monitors = reference, canonical.renumbered_as(fingerprint, "reference"), canonical
        counts += [monitor.transitions.tolist() == table for monitor in monitors]
    return counts


def count_hash_seed_matches(args: argparse.Namespace, formulas: list[str], hash_seed: int) -> int:
    permutations, count = jaxltl.flloat_numbering_permutations(formulas, hash_seed), 0
    for formula, (table, _) in zip(formulas, run_reference(args, formulas, "flloat", hash_seed), strict=True):
        ids = np.array(to_reference_permutation(formula, permutations[formula]))
        count += build_reference_automaton(formula).permute_states(ids).transitions.tolist() == table
    return count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout")
    parser.add_argument("--python", default=sys.executable, help="an interpreter with the checkout's dependencies")
    parser.add_argument("--random", type=int, default=100, help="the number of random formulas")
    parser.add_argument("--hash-seeds", type=int, default=3)
    args = parser.parse_args()
    rng, random_formulas = random.Random(0), set()
    while len(random_formulas) < args.random:
        random_formulas.add(sample_formula(rng, rng.randint(1, 3)))
    published = sorted({goal.text for name in PUBLISHED_TASKS for goal in jaxltl.task(name).goals.values()})
    groups = {"published": published, "further": list(FURTHER_FORMULAS), "random": sorted(random_formulas)}
    print("| Formulas | Count | Reference mode | Fingerprint | Canonical mode |\n|---|---|---|---|---|")
    for name, formulas in groups.items():
        print("", name, len(formulas), *count_canonical_matches(args, formulas), "", sep=" | ", flush=True)
    for hash_seed in range(args.hash_seeds):
        formulas = [*published, *FURTHER_FORMULAS]
        match_count = count_hash_seed_matches(args, formulas, hash_seed)
        print(f"flloat's ids under hash seed {hash_seed}: {match_count} of {len(formulas)} match", flush=True)


if __name__ == "__main__":
    main()
