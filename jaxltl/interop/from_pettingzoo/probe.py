"""Random play that finds an environment's atoms, and tests that its seed and actions determine an episode."""

import gc
import pickle
import random
import types
from typing import Any, NamedTuple

import numpy as np

from jaxltl.errors import UsageError
from jaxltl.interop.from_pettingzoo.instance import Instance, InstanceFactory
from jaxltl.interop.from_pettingzoo.protocol import EnvSpec

_MIN_EPISODES, _MAX_EPISODES, _TARGET_STEPS, _MAX_EPISODE_STEPS = 2, 32, 128, 256


class _Episode(NamedTuple):
    """The joint actions of an episode, and the record after the reset and after each step."""

    seed: int
    actions: list[bytes]
    records: list[bytes]


def make_irreproducible_error(seed: int) -> UsageError:
    """Return the error for an episode whose replay differs."""
    return UsageError(
        f"two episodes with reset(seed={seed}) and equal actions differ, so episodes may not be independent and no "
        "verdict would be valid; make reset seed every random generator and share no state between environments, "
        "and if reset does not clear all state, give PettingZooEnv reuse_envs=False"
    )


def probe_env(factory: InstanceFactory, horizon: int, may_reuse_envs: bool) -> EnvSpec:
    """Describe the environment of `factory`, or raise `UsageError` if its episodes are not reproducible."""
    instance = factory.create_instance()
    # This step gives the atoms, which set the size of a record.
    instance.step(_sample_action(factory, instance.reset(0), np.random.default_rng(0)))
    factory.reuses_envs = may_reuse_envs
    while True:
        rng_states = _get_global_rng_states()
        episodes, max_episode_steps = _play_episodes(factory, instance, horizon)
        if not factory.seeds_global_rng and rng_states != _get_global_rng_states():
            factory.seeds_global_rng = True
        elif (seed := _find_irreproducible_seed(episodes[::-1], factory.create_instance(), instance)) is None:
            break
        elif factory.reuses_envs:
            factory.reuses_envs = False
        else:
            raise make_irreproducible_error(seed)
    if not factory.reuses_envs:
        _check_generators_are_seeded(instance)
    render_mode = getattr(instance.env, "render_mode", None)
    return EnvSpec(
        agents=tuple(agent if isinstance(agent, str) else f"agent_{agent}" for agent in factory.agent_ids),
        atoms=factory.atoms or (),
        num_actions=factory.decoder.counts,
        horizon=horizon,
        max_episode_steps=max_episode_steps,
        action_bounds=factory.decoder.bounds,
        action_dtype=factory.decoder.dtype,
        action_shape=factory.decoder.shape,
        observation_dtype=factory.encoder.dtype,
        observation_shape=factory.encoder.shape,
        uses_global_rng=factory.seeds_global_rng,
        reuses_envs=factory.reuses_envs,
        can_render=render_mode == "rgb_array",
        sample=instance.replay(episodes[0].seed, b"".join(episodes[0].actions), len(episodes[0].actions[0])),
    )


def _get_global_rng_states() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


def _sample_action(factory: InstanceFactory, record: bytes, generator: np.random.Generator) -> bytes:
    """Sample the bytes of a joint action that is legal after `record`."""
    decoder, encoder = factory.decoder, factory.encoder
    if decoder.bounds is not None:
        return np.clip(generator.normal(size=decoder.shape), *decoder.bounds).astype(decoder.dtype).tobytes()
    shape = (len(decoder.counts), max(decoder.counts))
    offset = shape[0] * int(np.prod(encoder.shape)) * encoder.dtype.itemsize
    masks = np.ndarray(shape, bool, record, offset)
    return (masks * (1 + generator.random(shape))).argmax(axis=1).astype(decoder.dtype).tobytes()


def _play_episodes(factory: InstanceFactory, instance: Instance, horizon: int) -> tuple[list[_Episode], int]:
    """Play at random. Return the episodes, and the first step that reached a time limit, or else `horizon`."""
    generator, time_limit = np.random.default_rng(0), horizon
    episodes: list[_Episode] = []
    while len(episodes) < _MIN_EPISODES or (
        len(episodes) < _MAX_EPISODES and sum(len(episode.actions) for episode in episodes) < _TARGET_STEPS
    ):
        seed = len(episodes) + 1
        episodes.append(episode := _Episode(seed, [], [instance.reset(seed)]))
        while not instance.is_done and instance.step_count < min(horizon, _MAX_EPISODE_STEPS):
            episode.actions.append(_sample_action(factory, episode.records[-1], generator))
            episode.records.append(instance.step(episode.actions[-1]))
            time_limit = min(time_limit, instance.step_count) if instance.is_truncated else time_limit
    max_cycles = getattr(getattr(instance.env, "unwrapped", instance.env), "max_cycles", None)
    return episodes, min(time_limit, max_cycles) if isinstance(max_cycles, int) else time_limit


def _find_irreproducible_seed(episodes: list[_Episode], *instances: Instance) -> int | None:
    """Replay `episodes` on `instances` in lockstep, which also exposes state that the instances share."""
    for start in range(0, len(episodes), len(instances)):
        pairs = list(zip(instances, episodes[start:], strict=False))
        for step in range(max(len(episode.records) for _, episode in pairs)):
            for instance, (seed, actions, records) in pairs:
                if step < len(records):
                    record = instance.step(actions[step - 1]) if step else instance.reset(seed)
                    if record != records[step]:
                        return seed
    return None


def _check_generators_are_seeded(instance: Instance) -> None:
    """In a new environment for each episode, a generator that `reset` does not seed would repeat its numbers."""
    generator_states = []
    for seed in (1, 2):
        instance.reset(seed)
        generator_states.append(_collect_generator_states(instance.env))
    if generator_states[0] & generator_states[1]:
        raise UsageError(
            "the environment has a random generator that reset(seed=...) does not seed, so episodes would not be "
            "independent and no verdict would be valid; seed it in reset"
        )


def _collect_generator_states(env: Any) -> set[bytes]:
    """Return the state of every generator of `random` or NumPy that the attributes of `env` reach."""
    states, pending, visited_ids = set(), [env], set()
    while pending:
        value = pending.pop()
        if id(value) in visited_ids or issubclass(type(value), type | types.ModuleType | types.FunctionType):
            continue
        visited_ids.add(id(value))
        if type(value) is np.random.Generator:
            states.add(repr(value.bit_generator.state).encode())
        elif type(value) in (np.random.RandomState, random.Random):
            states.add(pickle.dumps(value))
        else:
            pending += gc.get_referents(value)
    return states
