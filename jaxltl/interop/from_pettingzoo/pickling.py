"""Pickling the user's functions so that a worker neither runs the user's script again nor imports JAX."""

import functools
import io
import os
import site
import sys
import sysconfig
import types
from collections.abc import Callable
from typing import Any

import cloudpickle

from jaxltl.errors import UsageError

_JAX_PACKAGES = frozenset(("jax", "jaxltl", "flax", "optax", "distrax", "chex"))
_CACHED_FUNCTION_TYPE = type(functools.cache(len))


def _is_env(value: Any) -> bool:
    return any(base.__name__ in ("ParallelEnv", "AECEnv") for base in type(value).__mro__)


def _rebuild_cached_function(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


class _Pickler(cloudpickle.Pickler):
    """Records the environments that it pickles. It also handles `lru_cache`, which PettingZoo's tutorials use."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.env_ids: set[int] = set()

    def reducer_override(self, value: Any) -> Any:
        if _is_env(value):
            self.env_ids.add(id(value))
        by_value_modules = ("__main__", *cloudpickle.list_registry_pickle_by_value())
        if isinstance(value, _CACHED_FUNCTION_TYPE) and (
            value.__module__ in by_value_modules or "<locals>" in value.__qualname__
        ):
            return _rebuild_cached_function, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)


def _list_user_modules() -> list[types.ModuleType]:
    """Return the loaded source modules that are neither installed nor part of the standard library."""
    installed = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
    return [
        module
        for name, module in list(sys.modules.items())
        if isinstance(module, types.ModuleType)
        and isinstance(path := vars(module).get("__file__"), str)
        and not path.startswith(installed)
        and module.__name__ == name
        and name.partition(".")[0] not in _JAX_PACKAGES
    ]


def _imports_jax(module: types.ModuleType) -> bool:
    for value in list(vars(module).values()):
        owner = value if isinstance(value, type | types.FunctionType) else type(value)
        name = value.__name__ if isinstance(value, types.ModuleType) else owner.__module__
        if str(name).partition(".")[0] in _JAX_PACKAGES:
            return True
    return False


def get_search_path() -> list[str]:
    """Return `sys.path`, followed by the directories from which the user's modules were imported."""
    directories = list(sys.path)
    for module in _list_user_modules():
        depth = module.__name__.count(".") + hasattr(module, "__path__")
        directories.append(os.path.join(os.path.dirname(str(module.__file__)), *[os.pardir] * depth))
    return list(dict.fromkeys(map(os.path.abspath, directories)))


def pickle_functions(make_parallel_env: Callable[[], Any], label: Callable[..., Any] | str) -> bytes:
    """Pickle the two functions as a pair. The code of a script, or of a user's module that imports JAX, is included."""
    registered = cloudpickle.list_registry_pickle_by_value()
    modules = [module for module in _list_user_modules() if module.__name__ not in registered and _imports_jax(module)]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        factory_env_ids, _ = _pickle_value(make_parallel_env, "make_parallel_env")
        env_ids, data = _pickle_value((make_parallel_env, label), "label")
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)
    if env_ids - factory_env_ids:
        raise UsageError(
            "label refers to an environment of the main process, which never steps; name its first parameter env to "
            "receive the one that does"
        )
    return data


def _pickle_value(value: Any, name: str) -> tuple[set[int], bytes]:
    """Return the ids of the environments in `value`, and its pickle."""
    pickler = _Pickler(file := io.BytesIO())
    try:
        pickler.dump(value)
    except Exception as error:
        raise UsageError(
            f"{name} cannot be sent to a worker process ({type(error).__name__}: {error}); create that object inside "
            "make_parallel_env, instead of referring to one outside it"
        ) from error
    return pickler.env_ids, file.getvalue()
