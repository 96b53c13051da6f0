"""Which CPUs move, once a policy has said how many.

CPUs are grouped into units: whole cores where possible. Units that share a last-level cache and
a NUMA node are interchangeable, so a move chooses among those few groups rather than among CPUs.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import compress
from typing import NamedTuple

from dra_daemon.backends.interface import Cpu, Host, PoolFacts
from dra_daemon.config.schema import OTHER, Config
from dra_daemon.errors import PolicyKeyError
from dra_daemon.units import format_cpu_list


class _Group(NamedTuple):
    """Interchangeable units, beside all those of their cache and of their node."""

    units: frozenset[int]
    cache: frozenset[int]
    node: frozenset[int]
    short: bool
    """They have fewer CPUs than other units, so they cannot count towards a minimum."""


class Placer:
    """Pools are in the order of `Host.pools`, and hold indices into `units`."""

    def __init__(self, host: Host, config: Config, strict: bool = True) -> None:
        """Without `strict`, ids and nodes that cannot work are ignored, as after a hotplug."""
        self._host, self._config = host, config
        self._shares = [config.shares(pool.name) for pool in host.pools]
        self._splits = any(
            pool.cpus and config.is_exclusive(name) for name, pool in config.pools.items()
        )
        self._lay_out(whole_cores=config.cpu_unit == "core")
        if self.cpus_per_unit > 1 and not self._cores_fit():
            self._lay_out(whole_cores=False)
        if strict:
            self._check()

    def units_in(self, cpus: frozenset[int]) -> frozenset[int]:
        return frozenset(self._unit_of[cpu] for cpu in cpus if cpu in self._unit_of)

    def cpus_in(self, pool: int, units: Iterable[int]) -> frozenset[int]:
        reserved = self.reserved if self._host.pools[pool].name == OTHER else frozenset[int]()
        return reserved.union(*map(self.units.__getitem__, units))

    def spread(self, units: frozenset[int]) -> list[int]:
        """In an order that takes turns among the caches: a waking task searches only its own."""
        caches = dict.fromkeys(group.cache for group in self._groups)
        places = {
            unit: place / len(own)
            for own in (sorted(cache & units) for cache in caches)
            for place, unit in enumerate(own)
        }
        return sorted(places, key=places.__getitem__)

    def place(
        self, owned: Sequence[frozenset[int]], counts: Sequence[int], may_swap: Sequence[int] = ()
    ) -> list[frozenset[int]]:
        """Bring each pool to its count. A pool only loses or only gains.

        Where `numa_nodes` rules a move out, a pool in `may_swap` takes the donor's unit and hands
        over one of its own. Failing that, the unit stays with its donor.
        """
        placed = list(owned)
        donors = [pool for pool, units in enumerate(owned) if len(units) > counts[pool]]
        receivers = [pool for pool, units in enumerate(owned) if len(units) < counts[pool]]
        # Free units act as one more donor, which wants none.
        free = len(placed)
        wanted = [*counts, 0]
        if sum(map(len, owned)) < len(self.units):
            placed.append(self.everything.difference(*owned))
            for pool in receivers:
                placed[pool] |= self._pinned[pool] & placed[free]
                placed[free] -= placed[pool]
            donors.append(free)

        # Those with the least choice go first.
        receivers.sort(key=lambda p: (self.unit_caps[p], counts[p] > self._least[p], -counts[p]))
        unmet = 0
        for pool in receivers:
            while len(placed[pool]) < wanted[pool] and (
                self._receive(placed, wanted, donors, pool)
                or any(self._swap(placed, wanted, donors, pool, via) for via in may_swap)
            ):
                pass
            unmet += max(0, wanted[pool] - len(placed[pool]))

        for donor in donors:
            if donor != free and len(placed[donor]) > wanted[donor]:
                kept = min(unmet, len(placed[donor]) - wanted[donor])
                unmet -= kept
                placed[donor] = self._shed(donor, placed[donor], wanted[donor] + kept)
        return placed[:free]

    def _receive(
        self, placed: list[frozenset[int]], wanted: list[int], donors: list[int], pool: int
    ) -> bool:
        """Move one batch to `pool`: of what each donor would miss least, the nearest."""
        held = placed[pool]
        need = wanted[pool] - len(held)
        at_minimum = wanted[pool] <= self._least[pool]
        free = len(self._least)
        best = None
        for donor in donors:
            theirs = placed[donor]
            if len(theirs) <= wanted[donor]:
                continue
            movable = (theirs - self._all_pinned) & self._allowed[pool]
            offers = [group for group in self._groups if not movable.isdisjoint(group.units)]
            if len(offers) > 1 and donor != free:
                ties = [self._attachment(donor, theirs, wanted[donor], group) for group in offers]
                least = min(ties)
                offers = [group for group, tie in zip(offers, ties, strict=True) if tie == least]
            for group in offers:
                distance = (
                    (at_minimum and group.short, *_distance(held, need, movable, group))
                    if len(self._groups) > 1
                    else ()
                )
                if best is None or distance < best[0]:
                    best = distance, donor, movable & group.units
        if best is None:
            return False
        _, donor, offered = best
        count = min(need, len(placed[donor]) - wanted[donor])
        batch = self._pick(offered, count, from_top=donor != free)
        placed[donor] = placed[donor].difference(batch)
        placed[pool] = held.union(batch)
        return True

    def _swap(
        self,
        placed: list[frozenset[int]],
        wanted: list[int],
        donors: list[int],
        pool: int,
        via: int,
    ) -> bool:
        trial, keeps = placed.copy(), wanted.copy()
        keeps[via] = len(placed[via]) - 1
        if via == pool or not self._receive(trial, keeps, [via], pool):
            return False
        keeps[via] += 1
        if not self._receive(trial, keeps, donors, via):
            return False
        placed[:] = trial
        return True

    def _shed(self, pool: int, held: frozenset[int], count: int) -> frozenset[int]:
        while len(held) > count and (movable := held - self._all_pinned):
            _, group = min(
                (self._attachment(pool, held, count, group), index)
                for index, group in enumerate(self._groups)
                if not movable.isdisjoint(group.units)
            )
            offered = movable & self._groups[group].units
            held = held.difference(self._pick(offered, len(held) - count, from_top=True))
        return held

    def _attachment(
        self, pool: int, held: frozenset[int], count: int, group: _Group
    ) -> tuple[int, ...]:
        """Lowest for the pool's most outlying units."""
        return (
            group.units <= self._allowed[pool],
            not (group.short and count <= self._least[pool]),
            len(held & group.node),
            len(held & group.cache),
        )

    def _pick(self, offered: frozenset[int], count: int, from_top: bool) -> list[int]:
        picked = sorted(offered, reverse=from_top)
        if self._siblings:
            # Threads of a core that is split already go first, then core by core.
            picked.sort(key=lambda unit: min(self._siblings[unit]), reverse=from_top)
            picked.sort(key=lambda unit: self._siblings[unit] <= offered)
        return picked[:count]

    def _lay_out(self, whole_cores: bool) -> None:
        host, config = self._host, self._config
        by_core: dict[int, list[Cpu]] = defaultdict(list)
        for cpu in sorted(host.cpus, key=lambda cpu: cpu.id):
            by_core[cpu.core if whole_cores else cpu.id].append(cpu)
        cores = list(by_core.values())

        reserved = _ids(
            cpu for core in cores if _ids(core) & config.reserve.cpu_ids for cpu in core
        )
        if self._splits and all(pool.name != OTHER for pool in host.pools):
            for core in cores:
                if len(reserved) < config.reserve.cpus.of(len(host.cpus)):
                    reserved |= _ids(core)
        self.reserved = reserved
        """CPUs in no unit: those that `reserve` keeps, and the rest of their cores."""

        cores = [core for core in cores if core[0].id not in reserved]
        self.cpus_per_unit = max(map(len, cores), default=1)
        units = sorted(_bundle(cores, self.cpus_per_unit), key=lambda unit: min(_ids(unit)))
        self.units = tuple(map(_ids, units))
        self.everything = frozenset(range(len(units)))
        self._unit_of = {cpu: unit for unit, cpus in enumerate(self.units) for cpu in cpus}

        firsts = [unit[0] for unit in units]
        nodes = _alike([cpu.node for cpu in firsts])
        caches = _alike([(cpu.node, cpu.cache) for cpu in firsts])
        kinds = _alike([(unit[0].node, unit[0].cache, len(unit)) for unit in units])
        self._groups = [
            _Group(kind, caches[index], nodes[index], len(units[index]) < self.cpus_per_unit)
            for index, kind in enumerate(kinds)
            if index == min(kind)
        ]
        siblings = _alike([cpu.core for cpu in firsts])
        self._siblings = siblings if any(len(core) > 1 for core in siblings) else []

        self._least = [math.ceil(self._min_cpus(pool) / self.cpus_per_unit) for pool in host.pools]
        pinned = [self.units_in(pool.pinned_cpus) for pool in host.pools]
        common = frozenset[int]().union(*compress(pinned, self._shares))
        self._pinned = [
            common if shares else own for shares, own in zip(self._shares, pinned, strict=True)
        ]
        self._pinned_apart = (
            len(common) + sum(map(len, pinned)) - sum(map(len, compress(pinned, self._shares)))
        )
        self._all_pinned = frozenset[int]().union(*self._pinned)
        self._on_nodes = [
            frozenset(index for index, cpu in enumerate(firsts) if cpu.node in wanted)
            if (wanted := config.pool(pool.name).numa_nodes)
            else self.everything
            for pool in host.pools
        ]
        self.homes = [self.everything if self._crowded(own) else own for own in self._on_nodes]
        """The units that each pool may be given."""
        self._allowed = [
            self.everything if shares else home
            for shares, home in zip(self._shares, self.homes, strict=True)
        ]
        self.unit_caps = tuple(map(len, self.homes))

    def _min_cpus(self, pool: PoolFacts) -> int:
        """Of its own, so none for a pool that shares and keeps nothing clear."""
        limits = self._config.pool(pool.name).cpus
        if limits is None or (pool.name == OTHER and not self._splits):
            return 0
        least = int(limits.min.of(len(self._host.cpus)))
        return least if self._config.shares(pool.name) else max(least, pool.min_cpus)

    def _max_cpus(self, pool: PoolFacts) -> float:
        limits = self._config.pool(pool.name).cpus
        most = max(int(limits.max.of(len(self._host.cpus))), 1) if limits and limits.max else None
        return min(most or math.inf, pool.max_cpus or math.inf)

    def _crowded(self, units: frozenset[int]) -> bool:
        """The minimums of the pools confined to these nodes do not fit on them."""
        if units is self.everything:
            return False
        confined = zip(self._least, self._on_nodes, strict=True)
        needed = sum(least for least, nodes in confined if nodes and nodes <= units)
        return len(units) < max(needed, 1)

    def _cores_fit(self) -> bool:
        return (
            sum(self._least) + (self._splits and any(self._shares)) <= len(self.units)
            and not any(units and self._crowded(units) for units in self._on_nodes)
            and self._pinned_apart == len(self._all_pinned)
            and all(
                max(least, 1) * self.cpus_per_unit <= self._max_cpus(pool)
                for pool, least in zip(self._host.pools, self._least, strict=True)
            )
        )

    def _check(self) -> None:
        host, config = self._host, self._config
        if absent := config.reserve.cpu_ids - _ids(host.cpus):
            raise PolicyKeyError(
                ("reserve", "cpu_ids"),
                f"CPU {format_cpu_list(absent)} is absent, offline or isolated; "
                f"choose among {format_cpu_list(_ids(host.cpus))}",
            )
        if config.reserve.cpu_ids and not self.units:
            raise PolicyKeyError(
                ("reserve", "cpu_ids"), "this leaves no CPU for the pools; reserve fewer"
            )
        nodes = {cpu.node for cpu in host.cpus}
        for pool, units in zip(host.pools, self._on_nodes, strict=True):
            key = ("pools", pool.name, "numa_nodes")
            if unknown := set(config.pool(pool.name).numa_nodes) - nodes:
                raise PolicyKeyError(
                    key,
                    f"node {format_cpu_list(unknown)} has no CPUs on this host; "
                    f"choose among {format_cpu_list(nodes)}",
                )
            if self._crowded(units):
                raise PolicyKeyError(
                    key,
                    f"these nodes have {len(units)} CPUs to share out, too few for the minimums "
                    "of the pools on them; add a node or lower cpus.min",
                )


def _ids(cpus: Iterable[Cpu]) -> frozenset[int]:
    return frozenset(cpu.id for cpu in cpus)


def _alike(keys: Sequence[object]) -> list[frozenset[int]]:
    """For each position, all the positions that have its key."""
    positions = defaultdict(list)
    for index, key in enumerate(keys):
        positions[key].append(index)
    frozen = {key: frozenset(indices) for key, indices in positions.items()}
    return [frozen[key] for key in keys]


def _bundle(cores: list[list[Cpu]], size: int) -> list[list[Cpu]]:
    """Join small cores, such as a hybrid chip's, into units of up to `size` CPUs on one node."""
    units = [core for core in cores if len(core) == size]
    small = (core for core in cores if len(core) < size)
    for core in sorted(small, key=lambda core: (core[0].node, core[0].cache)):
        if len(units[-1]) + len(core) <= size and units[-1][0].node == core[0].node:
            units[-1] = units[-1] + core
        else:
            units.append(core)
    return units


def _distance(
    held: frozenset[int], need: int, on_offer: frozenset[int], group: _Group
) -> tuple[int, ...]:
    """Lowest near what a pool holds; failing that, where its need fits most snugly."""

    def fit(place: frozenset[int]) -> tuple[int, int]:
        room = len(on_offer & place)
        return (0, room) if room >= need else (1, -room)

    return (
        -len(held & group.cache),
        -len(held & group.node),
        *fit(group.node),
        *fit(group.cache),
    )
