"""One PettingZoo environment with its labelling function, whose outputs are encoded as records."""

import inspect
import pickle
import random
import struct
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxltl.errors import UsageError
from jaxltl.interop.from_pettingzoo.protocol import EpisodeSummary
from jaxltl.interop.from_pettingzoo.spaces import ActionDecoder, ObservationEncoder

_CLOCK_ATOMS = ("timeout", "terminal")
_FLAG_BY_VALUE = {False: 0, True: 1}
_LABEL_KEYWORDS = ("rewards", "observations", "terms", "truncs")


class InstanceFactory:
    """Creates instances, and holds what they have in common.

    Attributes:
        atoms: The atom names. None until the labelling function has been called.
        seeds_global_rng: Whether the generators of `random` and `numpy.random` are seeded before each call. Instances
            share them, so an episode would otherwise depend on those that run beside it.
        reuses_envs: If false, each episode gets a new environment.
        report_progress: Called before each call to an environment, with a seed and a step, so that an error names them.
    """

    def __init__(self, pickled_functions: bytes, report_progress: Callable[[int | None, int], None]) -> None:
        self._pickled_functions, self.report_progress = pickled_functions, report_progress
        self.instances: list[Instance] = []
        self.atoms: tuple[str, ...] | None = None
        self.seeds_global_rng, self.reuses_envs = False, True

    def create_instance(self) -> Instance:
        """Create an instance, and add it to `instances`."""
        env, label = self.create_env()
        if not self.instances:
            self.agent_ids = tuple(env.possible_agents)
            self.encoder = ObservationEncoder([env.observation_space(agent) for agent in self.agent_ids])
            self.decoder = ActionDecoder([env.action_space(agent) for agent in self.agent_ids])
        self.instances.append(Instance(self, env, label))
        return self.instances[-1]

    def create_env(self) -> tuple[Any, Callable[..., Any]]:
        """Create an environment and its labelling function, with their own copy of what the functions captured."""
        self.report_progress(None, 0)
        make_parallel_env, label = pickle.loads(self._pickled_functions)
        env = make_parallel_env()
        _check_parallel_env(env)
        if any(_unwrap_env(env) is _unwrap_env(instance.env) for instance in self.instances[:1]):
            raise UsageError("make_parallel_env returns the same environment on every call; construct a new one")
        return env, _bind_label(label, env)


def _unwrap_env(env: Any) -> Any:
    return getattr(env, "unwrapped", env)


def _check_parallel_env(env: Any) -> None:
    if hasattr(env, "agent_iter"):
        raise UsageError(
            "make_parallel_env returned an AECEnv; use the module's parallel_env, or wrap a turn-based game in "
            "pettingzoo.utils.turn_based_aec_to_parallel"
        )
    for name in ("possible_agents", "observation_space", "action_space", "reset", "step"):
        if not hasattr(env, name):
            raise UsageError(
                f"make_parallel_env returned a {type(env).__name__} without {name}; expected a ParallelEnv"
            )


def _bind_label(label: Any, env: Any) -> Callable[..., Any]:
    """Return a function of `infos` and the values of `_LABEL_KEYWORDS`, which passes on those that `label` accepts."""
    if isinstance(label, str):
        if not callable(method := getattr(env, label, None) or getattr(_unwrap_env(env), label, None)):
            raise UsageError(
                f"the environment, a {type(env).__name__}, has no method {label}; pass a function as label"
            )
        label = method
    signature = inspect.signature(label)
    leading = (env,) if next(iter(signature.parameters), None) in ("env", "self") else ()
    accepts_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
    keywords = [(name, i) for i, name in enumerate(_LABEL_KEYWORDS) if accepts_all or name in signature.parameters]
    try:
        signature.bind(*leading, {}, **dict(keywords))
    except TypeError as error:
        raise UsageError(
            f"label has the parameters {signature}, and cannot be called ({error}); expected infos, after an optional "
            f"env, and then any of {', '.join(_LABEL_KEYWORDS)}"
        ) from None
    return lambda infos, *values: label(*leading, infos, **{name: values[index] for name, index in keywords})


class Instance:
    """An environment that plays one episode at a time.

    Attributes:
        seed: The seed of the current episode.
        actions: The bytes of its joint actions so far.
        trace: The bytes of the flags of each of its steps.
        step_count: The number of those steps.
        is_done: Whether no agent remains.
        is_truncated: Whether the last step reached a time limit of the environment or of the labelling function.
    """

    def __init__(self, factory: InstanceFactory, env: Any, label: Callable[..., Any]) -> None:
        self.env, self._factory, self._label = env, factory, label
        self._reward_format = struct.Struct(f"={len(factory.agent_ids)}f")
        self._is_used = False

    def reset(self, seed: int) -> bytes:
        """Start an episode, and return its first record, in which no atom holds."""
        if self._is_used and not self._factory.reuses_envs:
            # The old environment is not closed, since `close` often shuts down a library that the others share.
            self.env, self._label = self._factory.create_env()
        self._is_used = True
        self.seed, self.actions, self.trace, self.step_count = seed, b"", b"", 0
        self.is_done = self.is_truncated = False
        self._prepare_call()
        outputs = self.env.reset(seed=seed)
        if not (isinstance(outputs, tuple) and len(outputs) == 2):
            raise UsageError(f"reset returned a {type(outputs).__name__}; expected a tuple (observations, infos)")
        self._live_agents = set(self.env.agents)
        if not self._live_agents:
            raise UsageError("the environment has no agents after reset; expected at least one")
        return self._encode_record(*outputs, {}) + bytes(len(self._factory.atoms or ()) + 1)

    def step(self, joint_action: bytes) -> bytes:
        """Apply the bytes of a stored joint action, and return the record. After the end, nothing is observed."""
        factory, live_agents = self._factory, self._live_agents
        self.actions += joint_action
        self.step_count += 1
        if self.is_done:
            return self._encode_record({}, {}, {}) + bytes(len(factory.atoms or ())) + b"\1"
        self._prepare_call()
        actions = zip(factory.agent_ids, factory.decoder.decode(joint_action), strict=True)
        outputs = self.env.step({agent: action for agent, action in actions if agent in live_agents})
        if len(outputs) != 5:
            raise UsageError(
                f"step returned {len(outputs)} values; expected observations, rewards, terms, truncs and infos"
            )
        observations, rewards, terms, truncs, infos = outputs
        self._live_agents = {agent for agent in self.env.agents if not (terms.get(agent) or truncs.get(agent))}
        self.is_done = not self._live_agents
        atoms = self._label(infos, rewards, observations, terms, truncs)
        flags = self._encode_flags(atoms)
        self.is_truncated = bool((self.is_done and any(truncs.values())) or atoms.get("timeout"))
        self.trace += flags
        return self._encode_record(observations, infos, rewards) + flags

    def replay(self, seed: int, actions: bytes, action_bytes: int) -> EpisodeSummary:
        """Reach the state after `actions`, which are joint actions of `action_bytes` bytes each."""
        record = self.reset(seed)
        for start in range(0, len(actions), action_bytes):
            record = self.step(actions[start : start + action_bytes])
        return EpisodeSummary(seed, actions, self.trace, zlib.crc32(record))

    def _prepare_call(self) -> None:
        self._factory.report_progress(self.seed, self.step_count)
        if self._factory.seeds_global_rng:
            random.seed(f"{self.seed} {self.step_count}")
            np.random.seed([self.seed, self.step_count])

    def _encode_flags(self, atoms: Any) -> bytes:
        if not isinstance(atoms, Mapping):
            raise UsageError(f"label returned a {type(atoms).__name__}; expected a dict from atom names to booleans")
        factory = self._factory
        if factory.atoms is None:
            factory.atoms = tuple(name for name in atoms if name not in _CLOCK_ATOMS)
        names = factory.atoms
        try:
            values = [atoms[name] for name in names]
        except KeyError:
            values = None
        if values is None or len(atoms) != len(names) + ("timeout" in atoms) + ("terminal" in atoms):
            raise UsageError(
                f"label returned the atoms {list(atoms)}, but {list(names)} on another step; return every atom on "
                "every step, also after an agent has left"
            )
        try:
            # A value that is neither 0 nor 1, such as a dict for each agent, would silently count as true.
            return bytes([_FLAG_BY_VALUE[value] for value in values] + [self.is_done])
        except KeyError, TypeError:
            return bytes([*map(_parse_flag, names, values, strict=True), self.is_done])

    def _encode_record(self, observations: Mapping[Any, Any], infos: Mapping[Any, Any], rewards: Any) -> bytes:
        factory, arrays, masks = self._factory, [], []
        for index, agent in enumerate(factory.agent_ids):
            observation = observations.get(agent)
            arrays.append(factory.encoder.encode(index, observation))
            masks.append(factory.decoder.encode_mask(index, agent in self._live_agents, observation, infos.get(agent)))
        packed_rewards = self._reward_format.pack(*[rewards.get(agent, 0.0) for agent in factory.agent_ids])
        return b"".join([*arrays, *masks, packed_rewards])


def _parse_flag(name: str, value: Any) -> bool:
    array = np.asarray(value)
    if array.size != 1 or array.dtype.kind not in "biuf" or array.item() not in (0, 1):
        raise UsageError(f"label returned {value!r} for the atom {name!r}; expected one boolean")
    return bool(array.item())
