import pytest
from msgspec.structs import replace

from dra_daemon.backends.interface import SetMemoryLimit, ShrinkMemory
from dra_daemon.control.overrides import Overrides, Pin
from dra_daemon.units import GIB, MIB
from support.machine import Machine

POOLS = """
policy: static
pools:
  db: {unit: db.slice, memory: {min: 4GiB}}
  batch: {unit: batch.slice, memory: {}}
"""
SHAREABLE = 16 * GIB - 512 * MIB


@pytest.fixture
def machine():
    return Machine.unsplit(["db", "batch", "other"])


def hold(group, anonymous=0, cache=0):
    group.anonymous = group.wanted_anonymous = anonymous
    group.cache = group.wanted_cache = cache


def promised(machine):
    return sum(group.limit or 0 for group in machine.groups.values())


def amend_samples(daemon, amend):
    plain = daemon.backend.sample

    def sample():
        taken = plain()
        return replace(taken, memory=amend(taken.memory))

    daemon.backend.sample = sample


def test_spare_memory_is_handed_out_and_no_limit_starts_below_use(start, machine):
    hold(machine.groups["batch"], GIB, cache=9 * GIB)
    start(machine, POOLS).run(3)
    assert machine.groups["batch"].cache == 9 * GIB
    assert promised(machine) == SHAREABLE
    assert machine.groups["other"].limit is None


def test_a_growing_pool_is_never_stopped_by_its_limit(start, machine):
    daemon = start(machine, POOLS)
    daemon.run(3)
    machine.groups["db"].wanted_anonymous = 14 * GIB
    daemon.run(14 * GIB / machine.bytes_per_step / 10 + 0.2)
    assert machine.groups["db"].anonymous == 14 * GIB
    assert promised(machine) <= SHAREABLE


def test_cache_is_freed_in_steps_before_it_is_granted(start, machine):
    hold(machine.groups["batch"], cache=11 * GIB)
    daemon = start(machine, POOLS)
    daemon.run(3)
    daemon.loop.override(Overrides(pins={"db": Pin(memory_bytes=12 * GIB)}))
    for _ in range(200):
        daemon.run(0.1)
        assert promised(machine) <= SHAREABLE
    assert machine.groups["db"].limit == 12 * GIB
    assert sum(isinstance(write, ShrinkMemory) for write in machine.writes) > 5


def test_a_leak_stops_at_the_others_minimums_and_raises_an_error(start, machine):
    daemon = start(machine, POOLS)
    machine.groups["batch"].wanted_anonymous = 100 * GIB
    daemon.run(90)
    assert machine.groups["db"].limit == 4 * GIB
    assert machine.groups["batch"].limit == SHAREABLE - 4 * GIB
    [stall] = daemon.named("memory_stalled")
    assert (stall.level, stall.fields["pool"]) == ("error", "batch")
    assert daemon.loop.status().pools[1].stalled


@pytest.mark.parametrize(("on_exhaustion", "frozen"), [("raise", False), ("hold", True)])
def test_when_no_pool_can_give(start, machine, on_exhaustion, frozen):
    hold(machine.groups["db"], 10 * GIB)
    daemon = start(machine, f"on_exhaustion: {on_exhaustion}" + POOLS)
    daemon.run(3)
    machine.groups["batch"].wanted_anonymous = 5.5 * GIB
    daemon.run(60)
    assert machine.groups["batch"].frozen == frozen
    assert bool(daemon.named("memory_stalled")) == frozen
    assert machine.groups["db"].limit > 10 * GIB


def test_a_limit_stays_above_what_cannot_be_reclaimed_even_past_max(start, machine):
    hold(machine.groups["batch"], 3 * GIB)
    start(machine, POOLS.replace("memory: {}", "memory: {max: 1GiB}")).run(20)
    assert machine.groups["batch"].limit > 3 * GIB


def test_a_paused_pool_still_gets_emergency_memory(start, machine):
    daemon = start(machine, POOLS)
    daemon.run(3)
    daemon.loop.override(Overrides(all_paused=True))
    machine.groups["batch"].wanted_anonymous = 10 * GIB
    daemon.run(60)
    assert machine.groups["batch"].anonymous == 10 * GIB


def test_unmanaged_use_leaves_the_budget_without_a_write_for_each_waver(start, machine):
    daemon = start(machine, POOLS)
    for second in range(60):
        machine.unmanaged_bytes = 4 * GIB + (-1) ** second * 20 * MIB
        daemon.run(1)
    assert 11.5 * GIB <= promised(machine) <= 12 * GIB
    assert len(daemon.named("move")) <= 1


def test_a_shrink_that_frees_nothing_is_retried_slowly_and_grants_nothing(start, machine):
    hold(machine.groups["batch"], cache=11 * GIB)
    daemon = start(machine, POOLS)
    daemon.run(3)
    limit, write, shrinks = machine.groups["db"].limit, machine.write, []
    machine.write = lambda w: shrinks.append(w) if isinstance(w, ShrinkMemory) else write(w)
    daemon.loop.override(Overrides(pins={"db": Pin(memory_bytes=12 * GIB)}))
    daemon.run(20)
    assert 5 <= len(shrinks) <= 11
    assert machine.groups["db"].limit == limit


@pytest.mark.parametrize("fault", ["frees nothing", "is refused"])
@pytest.mark.parametrize("need", ["pin", "heap"])
def test_another_donor_gives_when_the_first_one_cannot(start, fault, need):
    machine = Machine.unsplit(["db", "batch", "web", "other"])
    db, batch, web, _ = machine.groups.values()
    hold(batch, cache=7 * GIB)
    hold(web, cache=4 * GIB)
    daemon = start(machine, POOLS + "  web: {unit: web.slice, memory: {}}")
    daemon.run(3)
    limit, write = batch.limit, machine.write

    def write_but_for_batch(change):
        if change.pool != "batch":
            write(change)
        elif fault == "is refused":
            raise OSError("refused")

    machine.write = write_but_for_batch
    if need == "pin":
        daemon.loop.override(Overrides(pins={"db": Pin(memory_bytes=7 * GIB)}))
    else:
        db.wanted_anonymous = 6.5 * GIB
    daemon.run(40)
    for _ in range(100):
        assert (db.limit >= 6.75 * GIB, batch.limit) == (True, limit)
        assert promised(machine) <= SHAREABLE
        daemon.run(1)

    machine.write = write
    daemon.loop.override(Overrides(pins={"db": Pin(memory_bytes=12 * GIB)}))
    daemon.run(40)
    assert db.limit == 12 * GIB


def test_a_rescue_waits_neither_for_queued_writes_nor_for_the_rest_after_a_failure(start, machine):
    """As with a stalled bus: only rescues reach the kernel, and every write is reported failed."""
    daemon = start(machine, POOLS)
    daemon.run(3)
    db = machine.groups["db"]

    def take_rescues(change):
        if change.rescue:
            db.limit = change.writes[0].limit_bytes

    def time_out(write):
        raise OSError("timed out")

    machine.submitted, machine.write = take_rescues, time_out
    machine.may_work = lambda: machine.steps % 20 == 0
    db.wanted_anonymous, machine.bytes_per_step = 14 * GIB, GIB / 10
    daemon.run(7)
    daemon.reload(POOLS)
    daemon.run(7.6)
    assert db.anonymous == 14 * GIB
    assert daemon.named("write_failed")


def test_a_rescue_that_the_kernel_refuses_is_not_repeated_at_every_look(start, machine):
    daemon = start(machine, POOLS)
    daemon.run(3)
    raises = []

    def refuse(write):
        raises.append(isinstance(write, SetMemoryLimit) and write.pool == "db")
        raise OSError("refused")

    machine.write = refuse
    machine.groups["db"].wanted_anonymous, machine.bytes_per_step = 14 * GIB, GIB
    daemon.run(40)
    assert machine.groups["db"].frozen
    assert 5 <= sum(raises) <= 25


def test_a_fast_allocator_is_followed_in_few_writes(start, machine):
    daemon = start(machine, POOLS)
    daemon.run(3)
    machine.writes.clear()
    machine.groups["db"].wanted_anonymous = 14 * GIB
    machine.bytes_per_step = GIB / 5
    daemon.run(7.2)
    assert machine.groups["db"].anonymous == 14 * GIB
    assert sum(write.pool == "db" for write in machine.writes) <= 10


def test_an_earlier_cap_is_not_taken_for_a_share(start, machine):
    machine.groups["batch"].limit = 11 * GIB
    start(machine, POOLS.replace("memory: {}", "memory: {max: 11GiB}")).run(3)
    assert machine.groups["batch"].limit == pytest.approx(SHAREABLE / 2, abs=GIB)


@pytest.mark.parametrize(
    ("on_exhaustion", "swappable", "limit"),
    [("raise", 8 * GIB, SHAREABLE - 4 * GIB), ("raise", GIB, 5 * GIB), ("hold", 8 * GIB, 4 * GIB)],
)
def test_a_heap_may_grow_into_what_unlisted_jobs_can_swap_out(
    start, machine, on_exhaustion, swappable, limit
):
    machine.unmanaged_bytes = 8 * GIB
    daemon = start(machine, f"on_exhaustion: {on_exhaustion}" + POOLS)
    amend_samples(daemon, lambda memory: replace(memory, unmanaged_swappable_bytes=swappable))
    daemon.run(3)
    assert promised(machine) == 8 * GIB
    machine.groups["batch"].wanted_anonymous = 100 * GIB
    daemon.run(90)
    assert (machine.groups["batch"].limit, machine.groups["db"].limit) == (limit, 4 * GIB)


@pytest.mark.parametrize(
    ("on_exhaustion", "cache", "overlap"),
    [("raise", 0, True), ("raise", GIB, False), ("hold", 0, False)],
)
def test_only_empty_headroom_overlaps(start, on_exhaustion, cache, overlap):
    names = [f"p{number}" for number in range(30)]
    machine = Machine.unsplit([*names, "other"], memory_bytes=4 * GIB)
    pools = "".join(
        f"\n  {name}: {{unit: {name}.slice, cpus: off, memory: {{}}}}" for name in names
    )
    daemon = start(machine, f"policy: static\non_exhaustion: {on_exhaustion}\npools:{pools}")
    daemon.run(3)
    for name in names:
        machine.groups[name].wanted_cache = cache
    daemon.run(60)
    budget = 4 * GIB - 512 * MIB
    expected = budget + overlap * (30 * 64 * MIB - budget / 16)
    assert promised(machine) == pytest.approx(expected, abs=16 * MIB)


@pytest.mark.parametrize("in_use", [False, True])
def test_the_log_names_the_remedy_when_a_heap_takes_cache_in_use(start, machine, in_use):
    hold(machine.groups["db"], cache=12 * GIB)
    daemon = start(machine, POOLS)
    amend_samples(daemon, lambda m: replace(m, working_set_bytes=m.used_bytes) if in_use else m)
    daemon.run(3)
    machine.groups["batch"].wanted_anonymous = 6 * GIB
    daemon.run(40)
    last = daemon.named("move")[-1]
    assert (last.fields["from"], last.fields["to"]) == ("db", "batch")
    assert ("give db a memory.min" in last.message) == in_use
