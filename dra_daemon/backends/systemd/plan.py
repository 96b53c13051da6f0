"""Which properties of which units a policy lets dra hold."""

from collections.abc import Collection, Mapping
from pathlib import Path

from msgspec import Struct

from dra_daemon.backends.systemd.tree import unit_of
from dra_daemon.backends.systemd.units import Place
from dra_daemon.backends.undo import Claim
from dra_daemon.backends.writable import Writable, writable_controls
from dra_daemon.config.schema import OTHER, Config


class Plan(Struct, frozen=True):
    places: Mapping[str, Place] = {}
    pools: Mapping[str, str] = {}
    """By unit."""
    around_units: frozenset[str] = frozenset()
    """The slices that hold pools."""
    writable: Writable = Writable()
    confines_other: bool = False
    weighs_other: bool = False

    @classmethod
    def of(cls, config: Config, places: Mapping[str, Place], barred: Collection[str]) -> "Plan":
        """`barred` pools are measured and never written to."""
        return cls(
            places,
            {place.unit: name for name, place in places.items()},
            frozenset(outer for place in places.values() for outer in place.slices),
            Writable.of(config, {n: at.unit for n, at in places.items() if n not in barred}),
            config.writes_to(OTHER),
            OTHER in config.pools and "weight" in writable_controls(config, OTHER),
        )

    def is_surplus(self, claim: Claim, rivalled: bool) -> bool:
        original, split = claim.original, self.writable.split
        if original.target in self.pools or original.resource == "memory":
            return self.writable.is_surplus(claim, rivalled)
        parent = unit_of(Path(original.values["cgroup"]).parent)
        if parent and parent not in self.around_units:
            return True
        is_ancestor = original.target in self.around_units
        if original.resource == "weight":
            return is_ancestor or rivalled or not self.weighs_other
        if split:
            return not self.confines_other
        return is_ancestor or rivalled or not (self.confines_other and claim.fence)
