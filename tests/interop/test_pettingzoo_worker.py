"""The code that runs in a worker, tested in this process."""

import pickle
import random

import cloudpickle
import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo.utils import parallel_to_aec
from pettingzoo_games import HORIZON, DiceEnv, label_scores

from jaxltl import UsageError
from jaxltl.interop.from_pettingzoo.episode_cache import EpisodeCache
from jaxltl.interop.from_pettingzoo.instance import InstanceFactory
from jaxltl.interop.from_pettingzoo.pickling import pickle_functions
from jaxltl.interop.from_pettingzoo.probe import probe_env
from jaxltl.interop.from_pettingzoo.protocol import NO_SEED, ROW_HEADER, Operation
from jaxltl.interop.from_pettingzoo.spaces import ActionDecoder, ObservationEncoder

BOTH_ROLL, HOST_ROLLS = bytes([1, 1]), bytes([1, 0])


def run_probe(make_env=DiceEnv, label=label_scores, horizon=HORIZON, may_reuse_envs=True):
    factory = InstanceFactory(cloudpickle.dumps((make_env, label)), lambda seed, step: None)
    return factory, probe_env(factory, horizon, may_reuse_envs)


def make_row(spec, operation, seed, actions=b"", new_seed=0):
    header = ROW_HEADER.pack(operation, seed, len(actions) // spec.action_bytes, new_seed)
    return header + actions.ljust(spec.horizon * spec.action_bytes, b"\0")


class ConstructorSeededEnv(DiceEnv):
    def __init__(self):
        super().__init__()
        self.generator = np.random.default_rng(0)

    def seed_generator(self, seed):
        pass


class EntropySeededEnv(DiceEnv):
    def seed_generator(self, seed):
        self.generator = np.random.default_rng()


class GlobalGeneratorEnv(DiceEnv):
    def seed_generator(self, seed):
        self.generator = np.random


class LeakingEnv(DiceEnv):
    """`reset` does not clear the scores."""

    def reset(self, seed=None, options=None):
        previous_scores = getattr(self, "scores", None)
        super().reset(seed)
        self.scores = previous_scores or self.scores
        return self.observe(self.agents), {}


@pytest.fixture(autouse=True)
def restore_global_generators():
    python_state, numpy_state = random.getstate(), np.random.get_state()
    yield
    random.setstate(python_state)
    np.random.set_state(numpy_state)


@pytest.mark.parametrize(
    ("make_env", "label", "message"),
    [
        (ConstructorSeededEnv, label_scores, "generator that reset"),
        (EntropySeededEnv, label_scores, "equal actions differ"),
        (lambda: parallel_to_aec(DiceEnv()), label_scores, "turn_based_aec_to_parallel"),
        (lambda: None, label_scores, "expected a ParallelEnv"),
        (DiceEnv, lambda infos: [True], "expected a dict"),
        (DiceEnv, lambda infos: {"scored": infos}, "expected one boolean"),
        (DiceEnv, lambda infos: dict.fromkeys(infos, True), "return every atom on every step"),
        (DiceEnv, lambda infos, state: {}, "cannot be called"),
        (DiceEnv, "missing", "has no method missing"),
    ],
)
def test_probe_rejects_invalid_input(make_env, label, message):
    with pytest.raises(UsageError, match=message):
        run_probe(make_env, label)


@pytest.mark.parametrize("make_env", [DiceEnv, GlobalGeneratorEnv, LeakingEnv])
def test_episode_depends_only_on_seed_and_actions(make_env):
    factory, spec = run_probe(make_env)
    assert (spec.uses_global_rng, spec.reuses_envs) == (make_env is GlobalGeneratorEnv, make_env is not LeakingEnv)
    cache, seeds = EpisodeCache(factory, spec, batch_count=2), range(200)
    cache.process_batch(b"".join(make_row(spec, Operation.RESET, NO_SEED, new_seed=seed) for seed in seeds))
    for step_count in (1, 2):
        rows = [make_row(spec, Operation.STEP, seed, HOST_ROLLS * step_count) for seed in seeds]
        records = np.frombuffer(cache.process_batch(b"".join(rows)), spec.record_dtype)
    replayed = np.frombuffer(cache.process_batch(b"".join(rows[::-1])), spec.record_dtype)
    assert replayed[::-1].tobytes() == records.tobytes()
    assert records["flags"][:, 0].mean() == pytest.approx(0.5, abs=0.15)


def test_audit_detects_unseeded_randomness_that_the_probe_misses():
    def label(env, infos):
        return {"lucky": env.scores["host"] >= 12 and bool(np.random.default_rng().integers(2))}

    class CertainEnv(DiceEnv):
        def step(self, actions):
            self.scores["host"] = (self.scores["host"] + 1) * (actions["host"] == 1)
            return super().step({**actions, "host": 0})

    factory, spec = run_probe(CertainEnv, label, horizon=40)
    rows = b"".join(make_row(spec, Operation.STEP, seed, HOST_ROLLS * 40) for seed in range(50))
    with pytest.raises(UsageError, match="equal actions differ"):
        EpisodeCache(factory, spec, batch_count=2).process_batch(rows)


@pytest.mark.parametrize(("is_released", "max_instance_count"), [(True, 3), (False, 4)])
def test_abandoned_episodes_do_not_accumulate(is_released, max_instance_count):
    factory, spec = run_probe()
    cache = EpisodeCache(factory, spec, batch_count=2)
    for seed in range(100):
        cache.process_batch(make_row(spec, Operation.RESET, seed if is_released else NO_SEED, new_seed=seed + 1))
        cache.process_batch(make_row(spec, Operation.STEP, seed + 1, BOTH_ROLL))
    assert len(factory.instances) <= max_instance_count + 1  # One replays the audited episodes.


def test_worker_with_another_environment_is_rejected():
    spec = run_probe()[1]
    other_factory = run_probe(label=lambda infos: {name: not value for name, value in label_scores(infos).items()})[0]
    with pytest.raises(UsageError, match="differs from that of the first worker"):
        EpisodeCache(other_factory, spec, batch_count=2)


def test_label_receives_the_keywords_of_the_reference_form():
    def label(infos, **keywords):
        return dict.fromkeys(keywords, True)

    assert run_probe(label=label)[1].atoms == ("rewards", "observations", "terms", "truncs")


def test_time_limit_below_the_horizon_is_detected():
    spec = run_probe(lambda: DiceEnv(max_steps=2), "label")[1]
    assert (spec.max_episode_steps, spec.atoms) == (2, ("host_scored", "guest_scored"))


def test_label_that_captures_another_env_is_rejected():
    env = DiceEnv()
    with pytest.raises(UsageError, match="never steps"):
        pickle_functions(DiceEnv, lambda infos: {"scored": env.scores["host"] > 0})
    make_env, label = pickle.loads(pickle_functions(lambda: env, lambda infos: env))
    assert make_env() is label({})


PIXELS = spaces.Box(0, 255, (2, 3, 3), np.uint8)


@pytest.mark.parametrize(
    ("observation_spaces", "observation", "expected"),
    [
        ([PIXELS, PIXELS], np.full((2, 3, 3), 51, np.uint8), np.full((2, 3, 3), 51, np.uint8)),
        ([spaces.Box(0, 255, (2, 3), np.uint8)], np.ones((2, 3), np.uint8), np.ones((2, 3, 1), np.uint8)),
        ([spaces.Box(0, 1, (1, 2, 2), np.int8)], np.ones((1, 2, 2), np.int8), np.ones((1, 2, 2), np.float32)),
        ([spaces.Box(0, 1, (1, 2, 2, 1))], np.ones((1, 2, 2, 1)), np.ones(4, np.float32)),
        ([spaces.Discrete(3, start=1), spaces.Box(0, 1, (2, 2))], 2, np.float32([0, 1, 0, 0])),
        ([spaces.MultiDiscrete([2, 3])], [1, 2], np.float32([0, 1, 0, 0, 1])),
        (
            [spaces.Tuple([PIXELS, spaces.MultiBinary(1)])],
            (np.full((2, 3, 3), 51, np.uint8), [1]),
            np.float32([0.2] * 18 + [1]),
        ),
    ],
)
def test_observation_encoding(observation_spaces, observation, expected):
    encoder = ObservationEncoder(observation_spaces)
    assert (encoder.shape, encoder.dtype) == (expected.shape, expected.dtype)
    assert encoder.encode(0, observation) == expected.tobytes()


def test_observation_outside_its_space_is_rejected():
    with pytest.raises(UsageError, match=r"shape \(3,\), but its declared space has \(2,\)"):
        ObservationEncoder([spaces.Box(0, 1, (2,))]).encode(0, np.zeros(3))
    with pytest.raises(UsageError, match="outside its declared space"):
        ObservationEncoder([spaces.Discrete(2)]).encode(0, -1)


def test_discrete_action_decoding():
    decoder = ActionDecoder([spaces.Discrete(300, start=-1), spaces.MultiDiscrete([2, 3])])
    first, second = decoder.decode(np.array([299, 5], decoder.dtype).tobytes())
    assert (decoder.counts, first, second.tolist()) == ((300, 6), 298, [1, 2])
    mask = decoder.encode_mask(1, True, None, {"action_mask": ([0, 1], [1, 0, 1])})
    assert np.flatnonzero(np.frombuffer(mask, bool)).tolist() == [3, 5]
    assert decoder.encode_mask(1, True, {"action_mask": np.zeros(6)}, {}) == bytes([1] + [0] * 299)


def test_continuous_action_decoding():
    decoder = ActionDecoder([spaces.Box(-1, 1, (1,)), spaces.Box(0, 2, (2, 1))])
    first, second = decoder.decode(np.float32([[0.5, 0], [1, 2]]).tobytes())
    assert (first.tolist(), second.tolist()) == ([0.5], [[1], [2]])
    assert decoder.bounds.tolist() == [[[-1, 0], [0, 0]], [[1, 0], [2, 2]]]
    with pytest.raises(UsageError, match="for every agent"):
        ActionDecoder([spaces.Box(0, 1, (1,)), spaces.Discrete(2)])
