"""What is stored of a pool between runs. Nothing in it depends on the host or on other pools."""

from typing import Annotated, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct

from dra_daemon.policies.dra import cpu_curves, cpu_demand
from dra_daemon.policies.dra.cpu_curves import LEVELS, POINTS, Curves
from dra_daemon.policies.dra.cpu_demand import SIZES, Demand
from dra_daemon.policies.dra.cpu_forecast import MEANS
from dra_daemon.policies.interface import Model

_RULES = Meta(min_length=SIZES, max_length=SIZES)
_Count = Annotated[float, Meta(ge=0, le=2 * cpu_curves.MEMORY_STEPS)]
_Curve = Annotated[list[_Count], Meta(min_length=POINTS, max_length=POINTS)]
_Sum = Annotated[float, Meta(ge=-1e9, le=1e9)]
_SumRow = Annotated[list[_Sum], Meta(min_length=MEANS + 1, max_length=MEANS + 1)]
_Sums = Annotated[list[_SumRow], Meta(min_length=MEANS, max_length=MEANS)]


class _Stored(Struct, forbid_unknown_fields=True):
    version: Literal[1, 2]
    job_s: Annotated[float, Meta(ge=cpu_demand.SHORTEST_JOB_S, le=cpu_demand.LONGEST_JOB_S)]
    job_evidence: Annotated[float, Meta(ge=0, le=cpu_demand.MOST_JOB_EVIDENCE)]
    noise: Annotated[float, Meta(ge=cpu_demand.LEAST_NOISE, le=1e9)]
    evidence: Annotated[list[Annotated[float, Meta(ge=0, le=2 * cpu_demand.MOST_EVIDENCE)]], _RULES]
    lasted: Annotated[list[_Sum], _RULES]
    curves: Annotated[list[_Curve | None], Meta(min_length=len(LEVELS), max_length=len(LEVELS))]
    """None for a rule that has never fired."""
    forecast: _Sums | None = None
    """Since version 2."""


def export_model(row: int, demand: Demand, curves: Curves) -> Model:
    return msgspec.structs.asdict(
        _Stored(
            2,
            float(demand.job_s[row]),
            float(demand.job_evidence[row]),
            float(demand.noise[row]),
            demand.evidence[row].round(3).tolist(),
            demand.lasted[row].round(3).tolist(),
            [counts.round(3).tolist() if counts.any() else None for counts in curves.counts[row]],
            demand.forecast.sums[row].round(3).tolist(),
        )
    )


def import_model(row: int, model: Model, demand: Demand, curves: Curves) -> None:
    """Raises msgspec.ValidationError, and changes nothing, if the model is damaged."""
    stored = msgspec.convert(model, _Stored)
    demand.job_s[row], demand.job_evidence[row] = stored.job_s, stored.job_evidence
    demand.noise[row] = stored.noise
    demand.evidence[row], demand.lasted[row] = stored.evidence, stored.lasted
    demand.refresh()
    demand.forecast.sums[row] = stored.forecast or 0.0
    demand.forecast.refresh()
    curves.counts[row] = [counts or [0.0] * POINTS for counts in stored.curves]
    curves.refresh(np.arange(row * len(LEVELS), (row + 1) * len(LEVELS)))
