"""Conversion of the reference implementation's Flax parameters to those of a `Network`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxltl.networks.network import HEAD_NAME, Params


def convert_reference_params(layers: Mapping[str, Any]) -> Params:
    """Convert the actor of its IPPO, or the Q-network of its IQL. Raises `KeyError` if a layer is missing."""
    if "ScannedRNN_0" not in layers:
        torso = {"input_layer": layers["Dense_0"], "Dense_0": layers["Dense_1"]}
        return {"params": {"torso": torso, HEAD_NAME: layers["Dense_2"]}}
    cell = layers["ScannedRNN_0"]["GRUCell_0"]
    torso = {
        "encoder": {"input_layer": layers["Dense_0"]},
        "from_input": _concatenate_gates(cell["ir"], cell["iz"], cell["in"]),
        "from_memory": _concatenate_gates(cell["hr"], cell["hz"], cell["hn"]),
    }
    return {"params": {"torso": torso, HEAD_NAME: layers["Dense_1"]}}


def _concatenate_gates(*gates: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Join dense layers along their outputs. A layer without a bias gets zeros."""
    biases = [gate.get("bias", np.zeros_like(gate["kernel"][0])) for gate in gates]
    return {"kernel": np.concatenate([gate["kernel"] for gate in gates], axis=1), "bias": np.concatenate(biases)}
