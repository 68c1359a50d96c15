"""A numeric summary of an environment's behavior, which can be compared across machines and jax versions.

The summary is a set of random projections of fixed rollouts. Each projection has a tolerance, measured by repeating
the rollouts with the floating-point state perturbed by far more than a rounding error. A projection that rounding can
change, through chaotic dynamics or a threshold on a float, therefore has a tolerance that covers the change.

Stored runs depend on every constant and draw in this module. Increment `VERSION` with any change to them.
"""

import dataclasses
import functools
import hashlib
import math
import numbers
import zlib
from collections.abc import Iterator, Mapping, Set
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
from jax import Array, lax

from jaxltl.backend.platform import describe_platform
from jaxltl.game.env import (
    Env,
    EnvState,
    Events,
    get_action_bounds,
    get_action_masks,
    get_sampling_bounds,
    has_matching_features,
    is_explicit,
)
from jaxltl.game.game import CLOCK_ATOMS, BoolRewardWrapper
from jaxltl.utils.host_errors import unwrap_host_errors
from jaxltl.utils.sampling import sample_categorical
from jaxltl.utils.settings import get_field_names, get_public_fields, get_serializable_fields
from jaxltl.utils.tree import is_key_array, tree_index, tree_where

VERSION = 1

_GROUP_COUNT, _GROUP_SIZE = 8, 32
_HOST_GROUP_SIZE = 4
"""The group size for an environment on the host, whose steps are costly."""
_MIN_STEPS, _MAX_STEPS = 32, 128
_SEGMENT_STARTS = (0, 1, 4, 16)
"""Early steps are summed separately, so that they keep a small tolerance under chaotic dynamics."""
_REPEAT_PROBABILITIES = (0.0, 0.5, 0.75, 0.9)
"""The probability of repeating an action, cycled over rollouts. Repeats reach states that random walks rarely do."""
_PERTURBATION = 1e-5
_RELATIVE_TOLERANCE = 2e-5
_SAFETY_FACTOR = 2.0
_OPTIMIZATION_LEVEL = "xla_backend_optimization_level"


class _StepInputs(NamedTuple):
    """The fixed randomness of one step: `key_data` is used only if the environment does not take `uniforms`."""

    action_priorities: Array | np.ndarray
    uniforms: Array | np.ndarray
    key_data: Array | np.ndarray


class _RolloutInputs(NamedTuple):
    """The fixed randomness of one rollout. `steps` has the leading axis [steps]."""

    reset_key_data: Array | np.ndarray
    steps: _StepInputs


class Projections(msgspec.Struct, frozen=True):
    """Weighted sums, and for each the largest change that rounding could cause."""

    values: list[float]
    tolerances: list[float]

    def __post_init__(self) -> None:
        if len(self.values) != len(self.tolerances):
            raise ValueError(f"values has {len(self.values)} entries and tolerances has {len(self.tolerances)}")

    def find_mismatches(self, other: Projections) -> np.ndarray:
        """Return the indices at which the values differ by more than the sum of the tolerances."""
        if len(self.values) != len(other.values):
            return np.arange(max(len(self.values), len(other.values)))
        return np.flatnonzero(abs(np.subtract(self.values, other.values)) > np.add(self.tolerances, other.tolerances))


class Behavior(msgspec.Struct, frozen=True):
    """The result of `measure_behavior`.

    Attributes:
        version: The `VERSION` that measured it. Summaries of different versions are not compared.
        platform: The jax version, back end and processor architecture.
        generator: Samples of `jax.random`. Empty if the rollouts do not depend on `jax.random`.
        fields: A projection of each environment field that holds a collection or an array, by field name.
        rollouts: Flattened projections of shape [segments, groups], by component name, such as "dynamics".
    """

    version: int
    platform: str
    generator: list[int]
    fields: dict[str, Projections]
    rollouts: dict[str, Projections]

    def find_changed_component(self, other: Behavior) -> str | None:
        """Return the name of a component that both summaries have and that differs, or None."""
        if self.version != other.version:
            return None
        for name, projections in self.fields.items():
            if name in other.fields and projections.find_mismatches(other.fields[name]).size:
                return f"field {name}"
        if self.generator and other.generator and self.generator != other.generator:
            return None
        # The perturbation does not reach rounding inside one step, such as a near tie in a categorical draw.
        tolerated_group_count = int(self.platform != other.platform)
        changed_names = [
            name
            for name, projections in self.rollouts.items()
            if name in other.rollouts
            and len(set(projections.find_mismatches(other.rollouts[name]) % _GROUP_COUNT)) > tolerated_group_count
        ]
        # A change to either of these alters the visited states, and so every other component.
        causes = [name for name in ("dynamics", "action masks") if name in changed_names]
        return " or ".join(causes) or next(iter(changed_names), None)


@functools.lru_cache(maxsize=32)
@unwrap_host_errors()
def measure_behavior(game: BoolRewardWrapper) -> Behavior:
    """Summarize the dynamics, observations, action masks and atoms of `game` over 256 fixed rollouts (32 on the host).

    Args:
        game: Its goals and `extra_atoms` select the atoms that are summarized.

    Returns:
        A summary that is independent of the game's options, rewards and monitor numbering.
    """
    step_count = min(max(game.horizon, _MIN_STEPS), _MAX_STEPS)
    shape = (_GROUP_COUNT * (_HOST_GROUP_SIZE if game.is_on_host else _GROUP_SIZE), step_count)
    uses_generator = not (is_explicit(game.env) or getattr(game.env, "deterministic", False))
    # The grid keeps each uniform at a distance from cumulative probabilities such as 0.1 or 1/3.
    uniforms = ((_draw_integers("uniforms", (*shape, len(game.agents) + 2)) % 4096 + 0.5) / 4096).astype(np.float32)
    step_inputs = _StepInputs(_draw_action_priorities(game, shape), uniforms, _draw_integers("step keys", (*shape, 2)))
    inputs = _RolloutInputs(_draw_integers("reset keys", (shape[0], 2)), step_inputs)

    def run_rollouts(inputs: _RolloutInputs) -> dict[str, Array]:
        state = jax.eval_shape(game.env.reset, jax.random.key(0))
        has_floats = any(jnp.issubdtype(leaf.dtype, jnp.floating) for leaf in jax.tree.leaves(state))
        perturbations = jnp.arange(5 if has_floats and not game.is_on_host else 1)
        return jax.vmap(jax.vmap(functools.partial(_run_rollout, game), (None, 0)), (0, None))(perturbations, inputs)

    with (
        jax.default_prng_impl("threefry2x32"),
        jax.threefry_partitionable(True),
        jax.default_matmul_precision("highest"),
    ):
        # Compilation takes longer than execution, so optimization is reduced.
        rollouts = jax.device_get(jax.jit(run_rollouts, compiler_options={_OPTIMIZATION_LEVEL: 1})(inputs))
        sample_generator = jax.jit(lambda: _sample_generator(), compiler_options={_OPTIMIZATION_LEVEL: 0})
        generator = sample_generator().tolist() if uses_generator else []
    return Behavior(
        version=VERSION,
        platform=describe_platform(),
        generator=generator,
        fields=_summarize_fields(game.env),
        rollouts={name: _summarize_rollouts(outputs) for name, outputs in rollouts.items()},
    )


def _draw_integers(stream: str, shape: tuple[int, ...]) -> np.ndarray:
    """Draw uint32 values from SHAKE-128, since neither NumPy nor jax guarantees a stable stream."""
    return np.frombuffer(hashlib.shake_128(stream.encode()).digest(4 * math.prod(shape)), "<u4").reshape(shape)


def _draw_weights(stream: str, shape: tuple[int, ...]) -> np.ndarray:
    """Draw weights with a random sign and a magnitude in [0.5, 1.5)."""
    integers = _draw_integers(stream, shape)
    return (np.where(integers % 2, 1, -1) * (0.5 + integers / 2**32)).astype(np.float32)


def _draw_action_priorities(game: BoolRewardWrapper, shape: tuple[int, int]) -> np.ndarray:
    """Draw positive integers [rollouts, steps, agents, actions].

    Each agent takes its top legal action. For continuous actions, each integer is scaled to its dimension's bounds.
    """
    agent_shape = (*shape, len(game.agents))
    priorities = _draw_integers("actions", (*agent_shape, game.num_actions)) | 1
    is_resampled = _draw_integers("repeats", agent_shape) / 2**32 >= np.resize(_REPEAT_PROBABILITIES, (shape[0], 1, 1))
    last_resample_step = np.maximum.accumulate(is_resampled * np.arange(shape[1])[:, None], axis=1)
    return np.take_along_axis(priorities, last_resample_step[..., None], axis=1)


def _run_rollout(game: BoolRewardWrapper, perturbation: Array, inputs: _RolloutInputs) -> dict[str, Array]:
    """Return `_project` of each component at each step, shape [steps, 2]. Perturbation 0 is the identity."""
    env: Any = game.env
    takes_uniforms, has_features = is_explicit(game.env), has_matching_features(env)
    bounds = get_sampling_bounds(env)
    initial_state = env.reset(jax.random.wrap_key_data(jnp.asarray(inputs.reset_key_data)))
    goal_atoms = {atom for monitor in game.monitors for atom in monitor.atoms}.difference(CLOCK_ATOMS)

    def run_step(carry: tuple[EnvState, Array], step_inputs: _StepInputs) -> tuple[Any, dict[str, Array]]:
        (state, clock), (priorities, uniforms, key_data) = carry, step_inputs
        if takes_uniforms:
            starts, start_probabilities = jax.tree.map(jnp.asarray, env.starts())
            start = tree_index(starts, sample_categorical(start_probabilities, uniforms[0]))
        else:
            start = initial_state
        state = _perturb_state(tree_where(clock == 0, start, state), perturbation)
        masks = get_action_masks(env, state)
        if bounds is None:
            actions = jnp.argmax(jnp.where(masks, priorities, 0), axis=-1).astype(jnp.int32)
        else:
            actions = bounds[0] + (bounds[1] - bounds[0]) * ((priorities >> 20) + 0.5) / 4096
        events: Events
        if takes_uniforms:
            next_state, events = env.step_from_uniforms(uniforms[1:], state, actions)
            probabilities = start_probabilities, env.outcome_probabilities(state), env.nature_probabilities(state)
        else:
            next_state, events = env.step(jax.random.wrap_key_data(jnp.asarray(key_data)), state, actions)
            probabilities = None
        labelled_state = _perturb_state(next_state, perturbation)
        atoms = {**events.atoms, **{name: predicate(labelled_state) for name, predicate in game.extra_atoms.items()}}
        components = {
            "dynamics": (next_state, events.terminated, probabilities),
            "observations": env.features(state).array() if has_features else env.observe(state),
            "action masks": masks,
            **{f"atom {name}": jnp.asarray(atoms[name], bool) for name in {*goal_atoms, *game.extra_atoms}},
        }
        clock = jnp.where(jnp.asarray(events.terminated, bool) | (clock + 1 >= game.horizon), 0, clock + 1)
        return (next_state, clock), {name: _project(tree) for name, tree in components.items()}

    return lax.scan(run_step, (initial_state, jnp.int32(0)), inputs.steps)[1]


def _perturb_state(state: EnvState, perturbation: Array) -> EnvState:
    """Perturb each inexact float. Perturbations 1 and 2 use opposite directions, as do 3 and 4."""

    def perturb_leaf(index: int, leaf: Array) -> Array:
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            return leaf
        first, second = _draw_weights(f"perturbation {index}", (2, *leaf.shape))
        direction = jnp.asarray(np.stack([0 * first, first, -first, second, -second]))[perturbation]
        size = max(_PERTURBATION, 2 * float(jnp.finfo(leaf.dtype).eps)) * (abs(leaf) + 0.1)
        # Multiples of 1/256, such as counters that are stored as floats, are the results of exact arithmetic.
        return jnp.where(leaf * 256 == jnp.round(leaf * 256), leaf, leaf + size * direction).astype(leaf.dtype)

    leaves, structure = jax.tree.flatten(state)
    return jax.tree.unflatten(structure, [perturb_leaf(index, leaf) for index, leaf in enumerate(leaves)])


def _project(tree: Any) -> Array:
    """Return a weighted sum of the elements of `tree`, and the sum of the squares of its terms."""
    total = squares = jnp.zeros((), jnp.float32)
    for index, leaf in enumerate(map(jnp.asarray, jax.tree.leaves(tree))):
        if is_key_array(leaf):
            continue
        # Large magnitudes are reduced, so that a sentinel or a raw key does not dominate the tolerance.
        values = leaf.astype(jnp.int32) % 251 if jnp.issubdtype(leaf.dtype, jnp.integer) else leaf
        values = jnp.nan_to_num(values.astype(jnp.float32), nan=-7.0, posinf=1e6, neginf=-1e6)
        terms = values * lax.rsqrt(1 + abs(values)) * _draw_weights(f"projection {index}", leaf.shape)
        total, squares = total + terms.sum(), squares + jnp.square(terms).sum()
    return jnp.stack([total, squares])


def _sample_generator() -> Array:
    """Sample the common functions of `jax.random`, as integers that rounding does not change."""
    key_data = jnp.asarray(_draw_integers("generator", (2,)))
    key = jax.random.fold_in(jax.random.split(jax.random.wrap_key_data(key_data), 3)[2], 1)
    samples = [
        jax.random.uniform(key, (2,), jnp.float32) * 256,
        jax.random.normal(key, (2,), jnp.float32) * 16,
        jax.random.randint(key, (2,), 0, 1000, jnp.int32),
        jax.random.bernoulli(key, np.float32(0.5), (4,)),
        jax.random.categorical(key, jnp.zeros((2, 16), jnp.float32)),
        jax.random.choice(key, 16, (2,), p=jnp.full(16, 1 / 16, jnp.float32)),
        jax.random.permutation(key, 5),
    ]
    return jnp.concatenate([sample.astype(jnp.int32) for sample in samples])


def _summarize_rollouts(outputs: np.ndarray) -> Projections:
    """Reduce the outputs of `_project`, shape [perturbations, rollouts, steps, 2], to one sum per segment and group."""

    def sum_by_segment_and_group(values: np.ndarray) -> np.ndarray:
        by_group = values.reshape(_GROUP_COUNT, -1, values.shape[-1]).sum(axis=1)
        return np.add.reduceat(by_group, _SEGMENT_STARTS, axis=1).T.ravel()

    weights = _draw_weights("steps", outputs.shape[1:3]).astype(np.float64)
    terms, squares = outputs[..., 0] * weights, outputs[0, ..., 1] * weights**2
    sensitivity = sum_by_segment_and_group(abs(terms - terms[0]).max(axis=0))
    tolerances = _SAFETY_FACTOR * sensitivity + _RELATIVE_TOLERANCE * (np.sqrt(sum_by_segment_and_group(squares)) + 0.1)
    return Projections(sum_by_segment_and_group(terms[0]).round(6).tolist(), tolerances.round(6).tolist())


def _summarize_fields(env: Env) -> dict[str, Projections]:
    """Project the fields that `get_serializable_fields` omits, which covers data that no rollout reaches."""
    serializable = get_serializable_fields(env)
    fields = {name: value for name, value in sorted(get_public_fields(env).items()) if name not in serializable}
    if (bounds := get_action_bounds(env)) is not None:
        fields["action_bounds"] = np.arctan(bounds)  # An infinite bound would dominate the tolerance.
    summaries = {}
    for name, value in fields.items():
        if isinstance(value, list | tuple | Set | Mapping | np.ndarray | Array):
            values = np.arcsinh(np.nan_to_num(np.fromiter(_flatten_numbers(value), np.float64)))
            terms = values * _draw_weights("fields", values.shape)
            summaries[name] = Projections([float(terms.sum())], [1e-6 * (float(np.linalg.norm(terms)) + 0.1)])
    return summaries


def _flatten_numbers(value: Any) -> Iterator[float]:
    """Yield the lengths, numbers and string checksums in nested data. Other objects yield nothing."""
    if isinstance(value, np.ndarray | np.generic | Array):
        yield from () if isinstance(value, Array) and is_key_array(value) else _flatten_numbers(value.tolist())
    elif isinstance(value, str):
        yield from zlib.crc32(value.encode()).to_bytes(4)
    elif isinstance(value, numbers.Real):
        yield float(value)
    elif isinstance(value, list | tuple):
        yield len(value)
        for item in value:
            yield from _flatten_numbers(item)
    elif isinstance(value, Set | Mapping):
        items = value.items() if isinstance(value, Mapping) else value
        yield from _flatten_numbers(sorted(list(_flatten_numbers(item)) for item in items))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from _flatten_numbers([getattr(value, name) for name in get_field_names(value)])
