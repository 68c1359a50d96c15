"""The trained states that the published search starts from. Each file is named by the digest of its profile."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from jaxltl.experiments.plan import Plan
from jaxltl.game.profile import Profile
from jaxltl.learners.base import Learner
from jaxltl.storage.run_directory import RunDirectory, compute_checksum, skip_if_damaged
from jaxltl.verify.published_search import TrainedState, select_trained_state
from jaxltl.verify.responder import ResponderOptions


def write_trained_state(run_directory: RunDirectory, learner: Learner[Any, Any], profile: Profile, model: Any) -> None:
    """Store what the published search inherits from `model`, whose policies are `profile`."""
    if (state := select_trained_state(learner, model)) is not None:
        run_directory.write_arrays(_get_filename(profile), state)


def get_stored_responder_options(run_directory: RunDirectory, plan: Plan, label: str) -> ResponderOptions:
    """Return the plan's options for `label`, with the trained states in `run_directory`."""
    options = plan.get_responder_options(label)

    @functools.cache
    def get_template() -> TrainedState:
        learner = plan.configs[label].learner
        return select_trained_state(learner, jax.eval_shape(learner.init_model, jax.random.key(0)))

    def load_trained_state(profile: Profile) -> TrainedState | None:
        if run_directory.has_file(filename := _get_filename(profile)):
            with skip_if_damaged():
                return run_directory.read_arrays(filename, get_template())
        return None

    return dataclasses.replace(options, load_trained_state=load_trained_state)


def _get_filename(profile: Profile) -> str:
    arrays = {str(index): np.asarray(leaf) for index, leaf in enumerate(jax.tree.leaves(profile))}
    return f"trained-states/{compute_checksum(arrays)[:32]}.safetensors"
