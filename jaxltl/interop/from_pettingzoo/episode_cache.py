"""A worker's running episodes. They are a cache: any state can be rebuilt from its seed and its actions."""

import functools

import numpy as np

from jaxltl.errors import UsageError
from jaxltl.interop.from_pettingzoo.instance import Instance, InstanceFactory
from jaxltl.interop.from_pettingzoo.probe import make_irreproducible_error
from jaxltl.interop.from_pettingzoo.protocol import ROW_HEADER, EnvSpec, Operation

_AUDIT_INTERVAL = 50
"""One in this many episodes is replayed when it ends, since trained policies reach states that the probe does not."""


class EpisodeCache:
    """Serves batches of rows with a bounded number of instances.

    Args:
        factory: Creates the instances.
        spec: The result of the probe.
        batch_count: The number of batches whose episodes may be running at once. Beyond that, the oldest are evicted.
    """

    def __init__(self, factory: InstanceFactory, spec: EnvSpec, batch_count: int) -> None:
        factory.atoms, factory.seeds_global_rng = spec.atoms, spec.uses_global_rng
        factory.reuses_envs = spec.reuses_envs
        self._factory, self._spec, self._batch_count = factory, spec, batch_count
        self._idle = list(factory.instances)
        self._running: dict[int, list[Instance]] = {}  # By seed, from the least to the most recently used.
        self._auditor = factory.create_instance()
        self._capacity = self._released_count = 0
        self._row_bytes = ROW_HEADER.size + spec.horizon * spec.action_bytes
        self._zero_record = bytes(spec.record_dtype.itemsize)
        if self._auditor.replay(spec.sample.seed, spec.sample.actions, spec.action_bytes) != spec.sample:
            raise UsageError(
                "the environment differs from that of the first worker; do not edit its code during a run, and seed "
                "any randomness that its module draws on import"
            )

    def process_batch(self, rows: bytes) -> bytes:
        """Return the records for `rows`, both concatenated."""
        spec, records = self._spec, []
        self._capacity = max(self._capacity, self._batch_count * (len(rows) // self._row_bytes))
        for offset in range(0, len(rows), self._row_bytes):
            operation, seed, step_count, new_seed = ROW_HEADER.unpack_from(rows, offset)
            start = offset + ROW_HEADER.size
            actions = rows[start : start + min(step_count, spec.horizon) * spec.action_bytes]
            if operation in (Operation.STEP, Operation.STEP_WITHOUT_TRUNCATION):
                records.append(self._step_episode(seed, actions, allow_truncation=operation == Operation.STEP))
            elif operation == Operation.RESET:
                records.append(self._replace_episode(seed, actions, new_seed))
            else:
                records.append(self._zero_record)
        data = b"".join(records)
        fields = np.frombuffer(data, spec.record_dtype)
        for name in ("observations", "rewards"):
            if not np.isfinite(fields[name]).all():
                self._factory.report_progress(None, 0)
                raise UsageError(f"the environment returned {name} that are not finite as float32")
        return data

    def _step_episode(self, seed: int, actions: bytes, allow_truncation: bool) -> bytes:
        action_bytes = self._spec.action_bytes
        previous_actions = actions[:-action_bytes]
        if (instance := self._pop_running(seed, previous_actions)) is None:
            instance = self._acquire_instance()
            instance.replay(seed, previous_actions, action_bytes)
        record = instance.step(actions[-action_bytes:])
        if instance.is_truncated and not allow_truncation and instance.step_count < self._spec.horizon:
            raise UsageError(
                f"a goal uses timeout, which holds only at horizon={self._spec.horizon}, but the environment reached "
                f"its own time limit after {instance.step_count} steps; set horizon to at most {instance.step_count}"
            )
        if instance.is_done or instance.step_count == self._spec.horizon:
            self._release_instance(instance)
        else:
            self._running.setdefault(seed, []).append(instance)
        return record

    def _replace_episode(self, seed: int, actions: bytes, new_seed: int) -> bytes:
        # An evaluation keeps the state before an episode's last step, so the instance may be one step ahead.
        if (abandoned := self._pop_running(seed, actions, self._spec.action_bytes)) is not None:
            self._release_instance(abandoned)
        instance = self._acquire_instance()
        record = instance.reset(new_seed)
        self._running.setdefault(new_seed, []).append(instance)
        return record

    def _pop_running(self, seed: int, actions: bytes, max_extra_bytes: int = 0) -> Instance | None:
        """Remove and return an instance that has played `actions`, followed by at most `max_extra_bytes`."""
        instances, found = self._running.pop(seed, []), None
        for instance in instances:
            if len(instance.actions) <= len(actions) + max_extra_bytes and instance.actions.startswith(actions):
                instances.remove(found := instance)
                break
        if instances:
            self._running[seed] = instances
        return found

    def _acquire_instance(self) -> Instance:
        if not self._idle and len(self._running) > self._capacity:
            self._idle += self._running.pop(next(iter(self._running)))
        return self._idle.pop() if self._idle else self._factory.create_instance()

    def _release_instance(self, instance: Instance) -> None:
        self._released_count += 1
        if self._released_count % _AUDIT_INTERVAL == 0:
            self._auditor.replay(instance.seed, instance.actions, self._spec.action_bytes)
            if self._auditor.trace != instance.trace:
                raise make_irreproducible_error(instance.seed)
        self._idle.append(instance)

    @functools.cached_property
    def _renderer(self) -> Instance:
        instance = self._factory.create_instance()
        instance.reset(0)
        return instance

    def render_state(self, seed: int, actions: bytes) -> np.ndarray:
        """Return the image of the state after `actions`. Consecutive states of an episode cost one step each."""
        instance, action_bytes = self._renderer, self._spec.action_bytes
        if actions and (instance.seed, instance.actions) == (seed, actions[:-action_bytes]):
            instance.step(actions[-action_bytes:])
        else:
            instance.replay(seed, actions, action_bytes)
        return np.asarray(instance.env.render())
