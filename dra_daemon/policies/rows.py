"""One pool's row of a learner's arrays, as a stored model."""

from collections.abc import Mapping

import numpy as np

from dra_daemon.arrays import Floats
from dra_daemon.policies.interface import Model


def export_row(arrays: Mapping[str, Floats], row: int, version: int) -> Model:
    return {"version": version, **{name: array[row].tolist() for name, array in arrays.items()}}


def import_row(arrays: Mapping[str, Floats], row: int, model: Model, version: int) -> None:
    """Raises ValueError if the model is damaged or of another version."""
    if model.get("version") != version:
        raise ValueError(f"the model has version {model.get('version')!r}, not {version}")
    for name, array in arrays.items():
        stored = np.array(model.get(name), float)
        if stored.shape != array.shape[1:] or not np.isfinite(stored).all():
            raise ValueError(f"the model's {name} is damaged")
        array[row] = stored
