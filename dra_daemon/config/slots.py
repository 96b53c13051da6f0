"""The paper's workload in a scenario: jobs that each hold one CPU or one memory block."""

from typing import Annotated, Literal

from msgspec import Meta

from dra_daemon.config.section import Section
from dra_daemon.config.values import Seconds


class SlotJobs(Section, frozen=True):
    cpu_rate: Annotated[
        float, Meta(ge=0, le=1000, description="Jobs arriving a second that each hold one CPU.")
    ] = 0.0
    memory_rate: Annotated[
        float,
        Meta(ge=0, le=1000, description="Jobs arriving a second that each hold one memory block."),
    ] = 0.0
    length: Annotated[Seconds, Meta(description="How long a job runs, on average.")] = Seconds(24)
    distribution: Annotated[
        Literal["fixed", "uniform", "exponential", "lognormal"],
        Meta(description="How job lengths vary."),
    ] = "fixed"
    downtime: Annotated[
        Seconds, Meta(description="How long a unit moved into this pool serves nobody.")
    ] = Seconds(0)

    def __post_init__(self) -> None:
        if self.length <= 0:
            raise ValueError("length must be above 0s")
