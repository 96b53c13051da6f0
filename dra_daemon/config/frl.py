"""Settings of the paper's policy."""

import math
from typing import Annotated, Literal

from msgspec import Meta

from dra_daemon.config.section import Section
from dra_daemon.config.values import Seconds


class Membership(Section, frozen=True):
    categories: Annotated[int, Meta(ge=2, le=7, description="Fuzzy categories per input.")] = 3
    a: Annotated[float, Meta(ge=1, le=1000, description="How late the sigmoid rises.")] = 39.0
    b: Annotated[float, Meta(ge=1, le=100, description="How steeply it rises.")] = 8.14
    mid: Annotated[
        float, Meta(gt=0, lt=1, description="The utilisation that is wholly medium.")
    ] = 0.5
    max: Annotated[
        float, Meta(ge=1, le=10, description="The utilisation that is all but wholly large.")
    ] = 1.4
    tuning_rate: Annotated[
        float, Meta(ge=0, le=1, description="Step size for tuning a and b; 0 keeps them fixed.")
    ] = 0.0


class FrlSettings(Section, frozen=True):
    observe: Annotated[
        Literal["reactive", "static", "dra", "host", "none"],
        Meta(description="The policy to learn under; host follows an outside manager."),
    ] = "reactive"
    then: Annotated[
        Literal["take-over", "override", "add", "observe"],
        Meta(description="What frl does once its rules have converged."),
    ] = "take-over"
    rounds: Annotated[int, Meta(ge=1, description="Rounds of policy iteration.")] = 1
    min_round: Annotated[Seconds, Meta(description="The least time a round takes.")] = Seconds(3600)
    max_round: Annotated[
        Seconds, Meta(description="When a round ends even though the rules still change.")
    ] = Seconds(86400)
    tolerance: Annotated[
        float, Meta(ge=0, le=1, description="The relative change in the rules that counts as none.")
    ] = 0.02
    always_greedy: Annotated[
        bool, Meta(description="Keep learning after the first round, and act on every update.")
    ] = False
    solver: Annotated[
        Literal["least-squares", "td"], Meta(description="Least-squares TD, or the paper's TD(0).")
    ] = "least-squares"
    gamma: Annotated[float, Meta(ge=0, lt=1, description="The discount per second.")] = 0.95
    alpha: Annotated[float, Meta(gt=0, le=1, description="The first step size of td.")] = 0.1
    sharing: Annotated[
        float,
        Meta(
            ge=0, le=100, description="How much least-squares counts the other pools' experience."
        ),
    ] = 0.5
    monotone: Annotated[
        bool, Meta(description="Never let higher utilisation promise less waiting.")
    ] = True
    others_input: Annotated[
        bool, Meta(description="Add the other pools' mean value as a third input.")
    ] = False
    membership: Annotated[Membership, Meta(description="The fuzzy categories.")] = Membership()
    rules: Annotated[
        dict[str, tuple[float, ...]],
        Meta(description="By pool, each rule's first output, in task-seconds of waiting."),
    ] = {}  # noqa: RUF012 (msgspec copies it)

    @property
    def inputs(self) -> tuple[str, ...]:
        return ("cpu", "memory", "others") if self.others_input else ("cpu", "memory")

    def __post_init__(self) -> None:
        if self.min_round > self.max_round:
            raise ValueError("min_round is longer than max_round; shorten it, or raise max_round")
        if self.observe in ("host", "none") and self.then in ("override", "add"):
            raise ValueError(
                f"`then: {self.then}` amends the moves of one of dra's policies, which "
                f"`observe: {self.observe}` is not; use `then: take-over`"
            )
        if self.observe == "none" and self.then == "observe":
            raise ValueError("`observe: none` leaves nothing to observe; use `then: take-over`")
        count = self.membership.categories ** len(self.inputs)
        for pool, outputs in self.rules.items():
            if len(outputs) != count or not all(map(math.isfinite, outputs)):
                raise ValueError(
                    f"the rules of {pool!r} must be {count} finite numbers, one for each "
                    f"combination of the categories of {' and '.join(self.inputs)}"
                )
