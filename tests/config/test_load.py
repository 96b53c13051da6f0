import os
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dra_daemon.config import document
from dra_daemon.config.directories import find_runtime_dir, find_state_dir
from dra_daemon.config.encode import to_plain, to_yaml
from dra_daemon.config.load import load, locating
from dra_daemon.config.schema import CpuLimits, MemoryLimits
from dra_daemon.config.values import CpuAmount, MemoryAmount, parse_duration, parse_size
from dra_daemon.errors import InputError, PolicyKeyError
from dra_daemon.units import GIB, MIB

WEB = "pools:\n  web:\n    unit: web.slice\n"
SAMPLE = Path(__file__).parents[2] / "etc/dra.yaml"


@pytest.mark.parametrize("text", ["2G", "2 GiB", "2gb", "2Gi", "2048m", "2147483648B", "2.0G"])
def test_sizes_are_powers_of_1024(text):
    assert parse_size(text) == 2 * GIB


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("500ms", 0.5), ("1h 30m", 5400), ("1h30min", 5400), ("2 Days", 172800), ("15", 15)],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(
    ("line", "field", "expected"),
    [
        ("weight: 010", "weight", 10),
        ("weight: 1e3", "weight", 1000),
        ("weight: '2.5'", "weight", 2.5),
        ("optional: yes", "optional", True),
        ("dry_run: No", "dry_run", False),
        ("cpus: {min: 2, max: 50 %}", "cpus", CpuLimits(CpuAmount(2), CpuAmount(50, True))),
        ("cpus: {max: infinity}", "cpus", CpuLimits(max=CpuAmount(100, True))),
        ("cpus: off\n    memory: on", "cpus", None),
        ("memory: {}", "memory", MemoryLimits()),
        ("memory: off", "memory", None),
        ("memory: {min: 0, max: 1.5G}", "memory", MemoryLimits(max=MemoryAmount(1536 * MIB))),
        ("numa_nodes: 1", "numa_nodes", (1,)),
    ],
)
def test_values_mean_what_operators_mean(read, line, field, expected):
    assert getattr(read(f"{WEB}    {line}\n").pools["web"], field) == expected


def test_names_stay_text(read):
    names = ["010", "no", "1e3", "08:30", "<b>é</b>"]
    text = "".join(f"  {name}: {{unit: p{i}.slice}}\n" for i, name in enumerate(names))
    assert list(read(f"pools:\n{text}").pools) == names


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_saved_on_windows(read, encoding):
    assert read(f"# café\n{WEB}".replace("\n", "\r\n").encode(encoding)) == read(WEB)


def test_anchors_and_merges(read):
    pools = read(
        "x-tier: &tier {weight: 4, cpus: {min: 2}}\n"
        "pools:\n  a: {<<: *tier, unit: a.slice}\n  b: {weight: 7, <<: [*tier], unit: b.slice}\n"
    ).pools
    assert [(pool.weight, pool.cpus.min.value) for pool in pools.values()] == [(4, 2), (7, 2)]


def test_scenario_pools_need_no_target(read, tmp_path):
    config = read("simulation: {cpus: 8, trace: a.csv}\npools:\n  web:\n  other: {weight: 2}\n")
    assert list(config.pools) == ["web", "other"]
    assert config.simulation.trace == tmp_path / "a.csv"


def test_cgroup_paths_are_normalised(read):
    assert read("pools: {a: {cgroup: web//api/}}").pools["a"].cgroup == "/web/api"


MISTAKES = [
    (WEB + "    wieght: 2", 4, "pools.web.wieght", "Did you mean 'weight'?"),
    (WEB + "weight: 2", 4, "weight", "check the indentation"),
    (WEB + "policy: reactiv", 4, "policy", "Did you mean 'reactive'?"),
    (WEB + "backend: sytemd", 4, "backend", "Did you mean 'systemd'?"),
    (WEB + "timezone: Europe/Berlim", 4, "timezone", "Did you mean 'Europe/Berlin'?"),
    (WEB + "timezone: ../../etc/passwd", 4, "timezone", "unknown time zone"),
    (WEB + "    unit: b.slice", 4, "pools.web.unit", "first on line 3"),
    (WEB + "    memory:\n      min: 512", 5, "pools.web.memory.min", "Write 512MiB"),
    (WEB + "    memory: {max: 2 gigs}", 4, "pools.web.memory.max", "not a size"),
    (WEB + "    memory: {max: 0}", 4, "pools.web.memory.max", "more than 0"),
    (WEB + "    memory: {min: -1G}", 4, "pools.web.memory.min", "negative"),
    (WEB + "    memory: {min: 2G, max: 1G}", 4, "pools.web.memory.min", "2GiB is above max 1GiB"),
    (WEB + "    memory:", 4, "pools.web.memory", "`memory: {}`"),
    (WEB + "    weight:", 4, "pools.web.weight", "has no value"),
    (WEB + "    weight: .nan", 4, "pools.web.weight", "not a number"),
    (WEB + "    weight: inf", 4, "pools.web.weight", "not a number"),
    (WEB + "    weight: 1e999", 4, "pools.web.weight", "too large"),
    (WEB + "    weight: 0", 4, "pools.web.weight", "more than 0"),
    (WEB + "    weight: yes", 4, "pools.web.weight", "not a number"),
    (WEB + "    weight: 08:30", 4, "pools.web.weight", "not a number"),
    (WEB + "    weight: [1]", 4, "pools.web.weight", "found a list"),
    (WEB + "    cpus: 4", 4, "pools.web.cpus", "`cpus: {min: 4}`"),
    (WEB + "    cpus: {min: 1.5}", 4, "pools.web.cpus.min", "whole number"),
    (WEB + "    cpus: {max: 0}", 4, "pools.web.cpus.max", "more than 0"),
    (WEB + "    cpus: {max: 200%}", 4, "pools.web.cpus.max", "100% or less"),
    (WEB + "    cpus: {min:2}", 4, "pools.web.cpus.min:2", "space after the colon"),
    (WEB + "    cpus: null\n    memory: {}", 4, "pools.web.cpus", "`cpus: off`"),
    (WEB + "    cpus: off", 4, "pools.web.cpus", "nothing is managed"),
    (WEB + "    cpus: {min: 60%}\nreserve: {cpus: 50%}", 4, "pools.web.cpus.min", "110%"),
    (WEB + "    backlog: {url: 'file:///x', metric: m}", 4, "pools.web.backlog.url", "http://"),
    (WEB + "    backlog: {url: 'http://localhost:80a/'}", 4, "pools.web.backlog.url", ":PORT/"),
    (WEB + "    backlog: {url: 'http://me:pw@localhost/'}", 4, "pools.web.backlog.url", "no user"),
    (WEB + "    backlog: {url: 'http://localhost/a b'}", 4, "pools.web.backlog.url", "or space"),
    (WEB + "    backlog: {url: 'http://[::1/'}", 4, "pools.web.backlog.url", ":PORT/"),
    (WEB + "interval: 0s", 4, "interval", "at least 10ms"),
    (WEB + f"frl: {{rules: {{wbe: {[0] * 9}}}}}", 4, "frl.rules.wbe", "Did you mean 'web'?"),
    (WEB + "interval: 1 lightyear", 4, "interval", "not a duration"),
    (WEB + "dry_run: ture", 4, "dry_run", "true nor false"),
    (WEB + "reserve: {cpu_ids: 0-3,8}", 4, "reserve.8", "needs quotes"),
    (WEB + "reserve: {cpu_ids: 0-99999999}", 4, "reserve.cpu_ids", "up to 8191"),
    (WEB + "\tweight: 2", 4, "not valid YAML", "spaces, not tabs"),
    (WEB + "    weight:2\n    optional: true", 4, "not valid YAML", "space after the colon"),
    (WEB + "    cpus: {min: 2\n\n", 4, "not valid YAML", "brackets"),
    (WEB + "    weight: !!python/name:os.system x", 4, "pools.web.weight", "tag"),
    (WEB + "    weight: *w", 4, "pools.web.weight", "Define &w"),
    (WEB + "---\ndry_run: true", 5, "a second YAML document", "Remove"),
    (WEB + "  api: {unit: web-api.slice}", 4, "pools.api.unit", "inside pool 'web'"),
    (WEB + "  api: {unit: web.slice}", 4, "pools.api.unit", "same unit"),
    (WEB + "  api: {cgroup: /api}", 4, "pools.api.cgroup", "one kind of target"),
    (WEB + "backend: cgroup2", 3, "pools.web.unit", "Use `cgroup`"),
    (WEB + "    cgroup: /web", 4, "pools.web.cgroup", "Keep only one"),
    (WEB + "    zone: web", 4, "pools.web.zone", "Solaris"),
    (WEB + "  api: {weight: 2}", 4, "pools.api", "`unit: api.slice`"),
    (WEB + "  other: {unit: o.slice}", 4, "pools.other", "reserved"),
    (WEB + '  "a\\e[2J": {unit: a.slice}', 4, "pools.a\\x1b[2J", "control"),
    (WEB + "  ../a: {unit: a.slice}", 4, "pools.../a", "cannot be a path"),
    ("pools: {a: {unit: web.slcie}}", 1, "pools.a.unit", "Did you mean 'web.slice'?"),
    ("pools: {a: {unit: web}}", 1, "pools.a.unit", "'web.slice' or 'web.service'"),
    ("pools: {a: {unit: ../a.slice}}", 1, "pools.a.unit", "not a unit name"),
    ("pools: {a: {unit: '-.slice'}}", 1, "pools.a.unit", "systemd or dra itself"),
    ("pools: {a: {cgroup: /a/../../etc}}", 1, "pools.a.cgroup", "plain path"),
    ("pools: {a: {cgroup: /}}", 1, "pools.a.cgroup", "root cgroup"),
    ("pools: {a: {cgroup: /sys/fs/cgroup/a}}", 1, "pools.a.cgroup", "Write '/a'"),
    ("pools:\n  b: {cgroup: a/b}\n  a: {cgroup: /a/}", 2, "pools.b.cgroup", "inside pool 'a'"),
    ("pools: {a: {pset: 'a;reboot'}}", 1, "pools.a.pset", "not a pset name"),
    ("pools:\n  - web", 1, "pools", "no dash"),
    ("pools:", 1, "pools", "at least 1"),
    ("", 1, "`pools` is missing", "Add it"),
    (WEB.encode() + b"# caf\xe9\n", 4, "not plain text", "UTF-8"),
]


@pytest.mark.parametrize(("text", "line", "key", "fix"), MISTAKES)
def test_a_mistake_names_file_line_key_and_fix(write, text, line, key, fix):
    path = write(text)
    with pytest.raises(InputError) as caught:
        load(path)
    message = str(caught.value)
    assert message.startswith(f"{path}:{line}: {key}")
    assert fix in message
    assert message.isprintable()


def _pools(count):
    return "pools:\n" + "".join(f"  p{i}: {{unit: p{i}.slice}}\n" for i in range(count))


def _chain(template, length):
    lines = (f"x-{i + 1}: &a{i + 1} {template.replace('@', f'*a{i}')}\n" for i in range(length))
    return "x-0: &a0 {k: v}\n" + "".join(lines)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (WEB + "#" * MIB, "1 MiB"),
        (_pools(1025), "limit is 1,024"),
        (_chain("[@, @, @, @, @, @, @, @, @]", 20), "aliases are expanded"),
        (_chain("{<<: [@, @, @, @]}", 14), "aliases are expanded"),
        (f"x-a: &a {'0,' * 9999}\nreserve: {{cpu_ids: [{'*a,' * 9999}]}}", "aliases are expanded"),
        (_chain("{k: @}", 100), "nested more than"),
        ("pools: " + "[" * 500_000, "nested more than|nesting depth"),
        ("pools: &a {b: *a}", "refers to nothing"),
    ],
    ids=["size", "pools", "aliases", "merges", "long text", "deep aliases", "depth", "cycle"],
)
def test_input_past_a_limit_is_refused(read, text, reason):
    with pytest.raises(InputError, match=reason):
        read(text)


def test_the_most_pools_allowed(read):
    assert len(read(_pools(1024)).pools) == 1024


def test_things_that_are_not_policy_files(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, reason in (("missing", "dra init"), (".", "directory"), ("pipe", "pools")):
        with pytest.raises(InputError, match=reason):
            load(tmp_path / name)


def test_drop_ins_merge_by_key_in_name_order(write, tmp_path):
    path = write(WEB + "    weight: 2\n    cpus: {min: 2, max: 4}\n    memory: {}\n")
    before = load(path).digest
    write("pools: {web: {weight: 9}}\nstate_dir: state", "conf.d/20-late.yaml")
    write("pools: {web: {weight: 5, cpus: {max: 8}, memory: off}}", "conf.d/10-early.yaml")
    write("# nothing yet\n", "conf.d/30-empty.yaml")
    for ignored in ("40.yaml.dpkg-old", ".#lock.yaml"):
        write("nonsense", f"conf.d/{ignored}")
    loaded = load(path)
    web = loaded.config.pools["web"]
    assert (web.weight, web.cpus, web.memory) == (9, CpuLimits(CpuAmount(2), CpuAmount(8)), None)
    assert loaded.config.state_dir == tmp_path / "conf.d/state" == find_state_dir(path)
    assert loaded.digest != before
    expected = r"10-early.yaml:1: pools.web.cpus.max: too many"
    with pytest.raises(InputError, match=expected), locating(loaded):
        raise PolicyKeyError(("pools", "web", "cpus", "max"), "too many")


def test_the_installed_sample_serves_only_while_there_is_no_policy(monkeypatch, write, tmp_path):
    default = tmp_path / "dra.yaml"
    monkeypatch.setattr(document, "DEFAULT_CONFIG", default)
    monkeypatch.setattr(document, "INSTALLED_SAMPLES", (SAMPLE,))
    assert load(default).files == (SAMPLE,)
    assert load(default).config.dry_run
    write("dry_run: false", "conf.d/live.yaml")
    with pytest.raises(InputError, match="dra init"):
        load(default)
    assert list(load(write(WEB)).config.pools) == ["web"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (WEB + "runtime_dir: /run/x", "/run/x"),
        ("wrong: 1\nruntime_dir: '/run/x' # here", "/run/x"),
        ("\tpools: {[\nruntime_dir: /run/x\n]]", "/run/x"),
        ("pools: {[\n# runtime_dir: /run/x", "/run/dra"),
        (b"\xff\x00", "/run/dra"),
    ],
)
def test_directories_are_found_in_a_broken_policy(write, text, expected):
    assert find_runtime_dir(write(text)) == Path(expected)


def test_directories_without_a_policy(tmp_path):
    assert find_state_dir(tmp_path / "missing.yaml") == Path("/var/lib/dra")


@pytest.mark.parametrize("defaults", [True, False])
def test_the_effective_policy_loads_back_equal(read, defaults):
    config = read(
        WEB + "    cpus: {min: 2, max: 12.5%}\n    min_hold: 1500ms\n"
        "    schedule: [{days: fri-mon, from: 22:00, to: 6:30, weight: 0.25}]\n"
        "  'null': {unit: db.service, cpus: off, memory: {max: 1.1G}, backlog: {file: q}}\n"
        "reserve: {cpu_ids: [0-3, 8]}\n"
    )
    assert read(to_yaml(to_plain(config, defaults=defaults))) == config


FRAGMENTS = st.sampled_from(
    [*":-,[]{}&*!#%'\"\n\t 019.e", "<<: ", "null", "off", "inf", "\\ud800", "\\0", "é", "http://["]
)


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.data())
def test_no_edit_gives_a_traceback(tmp_path_factory, data):
    text = (
        WEB + "    cpus: {min: 2, max: 50%}\n    memory: {min: 1G}\n    numa_nodes: [0]\n"
        '    backlog: {url: "http://localhost", max_age: 5s}\n'
        "    schedule: [{days: mon-fri, from: 22:00, weight: 2}]\n"
        'reserve: {cpu_ids: 0-1}\ntimezone: "UTC"\nstate_dir: "/x"\n'
    )
    start = data.draw(st.integers(0, len(text)))
    end = start + data.draw(st.integers(0, 8))
    path = tmp_path_factory.getbasetemp() / "edited.yaml"
    path.write_text(text[:start] + "".join(data.draw(st.lists(FRAGMENTS, max_size=3))) + text[end:])
    assert find_state_dir(path).is_absolute()
    try:
        load(path)
    except InputError as error:
        assert re.match(rf"{re.escape(str(path))}:\d+: ", str(error))
        assert str(error).isprintable()
