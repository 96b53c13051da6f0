"""Public request traces as CPU demand. They are read from a folder, and never shipped."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dra_daemon.arrays import Floats
from dra_daemon.config.simulation import STEP_S
from dra_daemon.errors import InputError
from dra_sim.suite.shapes import Shapes


class MissingTracesError(InputError):
    """The scenario cannot run here, and is to be reported as skipped."""


class PublicTraces:
    """Each method scales to a mean of `cpus`, from a random start, wrapping round at the end."""

    def __init__(self, folder: Path | None, shapes: Shapes) -> None:
        self._folder, self._shapes = folder, shapes
        self.used = False

    def azure(self, service: str, cpus: float) -> Floats:
        """Arrivals: every request at its own time, all of one size."""
        name = f"azure_llm_2023_{service}.csv"
        times = self._column(name, 0, "datetime64[ms]", header_lines=1)
        steps = (times - times.min()).astype(np.int64) // round(STEP_S * 1000)
        return self._scaled(np.bincount(steps).astype(float), cpus)

    def autothrottle(self, pattern: str, cpus: float) -> Floats:
        """An envelope, one rate a second."""
        rates = self._column(f"autothrottle_{pattern}.txt", 0, "float", header_lines=0)
        return self._scaled(rates.repeat(round(1 / STEP_S)), cpus)

    def load_balancer(self, cpus: float, sample_s: float) -> Floats:
        """An envelope, with each five-minute count played in `sample_s`."""
        counts = self._column("nab_elb_requests_8c0756.csv", 1, "float", header_lines=1)
        return self._scaled(counts.repeat(round(sample_s / STEP_S)), cpus)

    def _column(self, name: str, column: int, dtype: str, header_lines: int) -> NDArray[Any]:
        if self._folder is None or not (self._folder / name).is_file():
            raise MissingTracesError(f"this scenario needs {name}; give its folder with --traces")
        self.used = True
        path = self._folder / name
        try:
            return np.loadtxt(path, dtype, delimiter=",", skiprows=header_lines, usecols=column)
        except ValueError as error:
            raise InputError(f"{path}: {error}; use the file as it was published") from error

    def _scaled(self, values: Floats, cpus: float) -> Floats:
        start = int(self._shapes.rng.integers(len(values)))
        part = values.take(start + np.arange(len(self._shapes.times_s)), mode="wrap")
        return part * (cpus / float(part.mean()))
