"""Stand-ins for the Solaris commands that dra runs, chosen by the name this file is run under.

They share one state file, and follow the grammar, limits, errors and output of the illumos
commands. Anything else is a usage error. `support.solaris_host` installs them.
Tests start them thousands of times, so they avoid slow imports such as json and re.
"""

import fcntl
import marshal
import os
import sys
import time

KEYWORDS = {"cpu", "pool", "pset", "system", "to", "from", "transfer", "modify", "info", "create"}
NAME = r"([A-Za-z][A-Za-z0-9,._-]*)"
POOLD, RCAP = "svc:/system/pools/dynamic:default", "svc:/system/rcap:default"


class Exit(Exception):
    """Takes the exit code and the text for stderr."""


def require(condition, code=2, message="usage error"):
    if not condition:
        raise Exit(code, message)


def members(state, pset):
    return [cpu for cpu in state["cpus"] if cpu["pset"] == pset]


def advance(state):
    """Run each set's threads since the last call. Queues are counted once a second."""
    now = time.monotonic()
    elapsed, seconds = now - state["clock"], int(now) - int(state["clock"])
    state["clock"] = now
    for name, pset in state["psets"].items():
        online = [cpu for cpu in members(state, name) if cpu["status"] != "off-line"]
        for cpu in online:
            share = min(1, pset["threads"] / len(online))
            cpu["user"] += 100 * elapsed * share
            cpu["idle"] += 100 * elapsed * (1 - share)
        pset["updates"] += seconds
        pset["runnable"] += seconds * max(0, pset["threads"] - len(online))


def fullmatch(pattern, text):
    import re

    return re.fullmatch(pattern, text)


def require_pools(state):
    require(state["enabled"], 1, "couldn't open pools state file: Facility is not active")


def pooladm(state, args):
    require(not args)
    require_pools(state)
    yield "\nsystem default\n\tstring\tsystem.comment \n\tint\tsystem.version 1"
    for name, pset in state["psets"].items():
        yield f"\n\tpool pool_{name}\n\t\tint\tpool.sys_id {pset['id'] + 1}\n\t\tpset\t{name}"
    for name, pset in state["psets"].items():
        yield f"\n\tpset {name}\n\t\tint\tpset.sys_id {pset['id']}"
        yield f"\t\tuint\tpset.min {pset['min']}\n\t\tuint\tpset.max {pset['max']}"
        yield f"\t\tuint\tpset.load {pset['threads'] * 1000}"
        yield f"\t\tuint\tpset.size {len(members(state, name))}"
        yield "\t\tstring\tpset.comment pset for cpu work"
        for cpu in members(state, name):
            yield f"\n\t\tcpu\n\t\t\tint\tcpu.sys_id {cpu['id']}\n\t\t\tstring\tcpu.comment "
            yield f"\t\t\tstring\tcpu.status {cpu['status']}"
            if cpu["pinned"]:
                yield "\t\t\tboolean\tcpu.pinned true"


def poolcfg(state, args):
    require(len(args) == 3 and args[:2] == ["-d", "-c"])
    cannot_load = "cannot load configuration from /dev/poolctl: "
    require(state["privileged"], 1, cannot_load + "Permission denied")
    require(state["enabled"], 1, cannot_load + "Facility is not active")
    number = r"cpu\s+(?:0|[1-9]\d*)"
    by_id = rf"transfer\s+to\s+pset\s+{NAME}\s*\(\s*({number}(?:\s*;\s*{number})*)\s*\)"
    parsed = fullmatch(by_id, args[2].strip())
    require(parsed and parsed[1] not in KEYWORDS, 1, "command parsing failed, terminating...")
    name, psets = parsed[1], state["psets"]
    require(name in psets, 1, f"cannot locate the resource, {name}: Invalid search parameters")
    cpus = {cpu["id"]: cpu for cpu in state["cpus"]}
    for cpu_id in (int(item.split()[1]) for item in parsed[2].split(";")):
        require(cpu_id in cpus, 1, f"cannot locate the cpu, {cpu_id}: Invalid search parameters")
        donor = cpus[cpu_id]["pset"]
        if donor == name:
            continue
        require(
            len(members(state, donor)) > psets[donor]["min"]
            and (name == "pset_default" or len(members(state, name)) < psets[name]["max"]),
            1,
            f"cannot transfer component {cpu_id} to {name}: Invalid configuration",
        )
        emptied = len(members(state, donor)) == 1 and psets[donor]["threads"]
        refused = emptied or {donor, name} & set(state["busy"])
        require(not refused, 1, "cannot save the configuration: Device busy")
        cpus[cpu_id]["pset"] = name
    return []


def poolstat(state, args):
    require(len(args) == 4 and args[:3] == ["-r", "pset", "-o"])
    require_pools(state)
    columns = args[3].split(",")
    require(set(columns) <= {"rset", "rid", "size", "used", "load"})
    yield " ".join(f"{column:>4}" for column in columns)
    for name, pset in state["psets"].items():
        load = pset["threads"]
        row = {
            "rset": name if len(name) <= 20 else name[:16] + "...",
            "rid": pset["id"],
            "size": len(members(state, name)),
            "used": "0.00",
            "load": f"{load:.{2 if load < 10 else 1 if load < 100 else 0}f}",
        }
        yield " ".join(f"{row[column]:>4}" for column in columns)


def kstat(state, args):
    require(args[:1] == ["-p"])
    values = {"unix:0:system_misc:boot_time": state["boot_time"]}
    for cpu in state["cpus"]:
        n = cpu["id"]
        values[f"cpu_info:{n}:cpu_info{n}:chip_id"] = cpu["chip"]
        values[f"cpu_info:{n}:cpu_info{n}:core_id"] = cpu["core"]
        values[f"cpu_info:{n}:cpu_info{n}:state"] = cpu["status"]
        if cpu["status"] != "off-line":
            for kind in ("idle", "kernel", "user", "wait"):
                values[f"cpu:{n}:sys:cpu_ticks_{kind}"] = int(cpu.get(kind, 0))
    for pset in state["psets"].values() if state["pset_kstats"] else ():
        for statistic in ("runnable", "updates"):
            values[f"unix:{max(pset['id'], 0)}:pset:{statistic}"] = pset[statistic]

    def matches(key, pattern):
        return all(
            not wanted or part == wanted or (wanted[-1] == "*" and part.startswith(wanted[:-1]))
            for part, wanted in zip(key.split(":"), pattern.split(":"), strict=False)
        )

    found = [key for key in values if any(matches(key, pattern) for pattern in args[1:])]
    require(found, 1, "")
    return [f"{key}\t{values[key]}" for key in found]


def svcs(state, args):
    require(args[:3] == ["-H", "-o", "state"] and len(args) == 4)
    require(args[3] in state["services"], 1, f"Pattern '{args[3]}' doesn't match any instances")
    return [state["services"][args[3]]]


def svcadm(state, args):
    require(args == ["refresh", RCAP])
    require(state["privileged"], 1, f"{RCAP}: Permission denied.")
    for entity in [*state["zones"].values(), *state["projects"].values()]:
        entity["enforced"] = entity["cap"]
    return []


def zonename(state, args):
    require(not args)
    return [state["zonename"]]


def rcapadm(state, args):
    require(len(args) == 4 and args[::2] == ["-z", "-m"])
    if state["zonename"] == "global":
        require(args[1] in state["zones"], 1, f"zone '{args[1]}' must be running")
        size = fullmatch(r"(\d+)([KMGT]?)", args[3])
        require(size, 1, "invalid max-rss value")
        require(state["privileged"], 1, f"could not set memory cap for zone '{args[1]}'")
        state["zones"][args[1]]["cap"] = int(size[1]) * 1024 ** " KMGT".index(size[2] or " ")
    return []


def projmod(state, args):
    require(len(args) >= 3 and args[-3] == "-K" and args[:-3] in ([], ["-s"], ["-r"]))
    require(args[-1] in state["projects"], 6, f'Project "{args[-1]}" does not exist')
    require(state["privileged"], 10, "Cannot open /etc/project: Permission denied")
    project = state["projects"][args[-1]]
    if args[0] == "-r":
        require(args[-2] == "rcap.max-rss" and project["cap"], 3, "Project does not contain it")
        project["cap"] = 0
        return []
    cap = fullmatch(r"rcap\.max-rss=(\d+)", args[-2])
    require(cap, 3, "Invalid value")
    project["cap"] = int(cap[1])
    if args[0] != "-s":
        project["attributes"] = []
    return []


def getent(state, args):
    require(args[:1] == ["project"] and len(args) > 1, 1)
    for name in args[1:]:
        require(name in state["projects"], 2, "")
        project = state["projects"][name]
        cap = [f"rcap.max-rss={project['cap']}"] if project["cap"] else []
        yield f"{name}:{project['id']}::::{';'.join(project['attributes'] + cap)}"


def rounded(size_bytes):
    size = size_bytes // 1024
    for suffix in "KM":
        if size < 10000:
            return f"{size}{suffix}"
        size = (size + 512) // 1024
    return f"{size}G"


def prstat(state, args):
    require(args[:3] == ["-c", "-J", "-n"] and args[4:] == ["1", "1"])
    yield "Please wait..."
    yield "   PID USERNAME  SIZE   RSS STATE  PRI NICE      TIME  CPU PROCESS/NLWP"
    yield "   101 root      217M   99M sleep   59    0   0:01:56 0.8% web/25"
    yield "PROJID    NPROC  SWAP   RSS MEMORY      TIME  CPU PROJECT"
    for name, project in list(state["projects"].items())[: int(args[3].split(",")[1])]:
        if rss := project["rss"] and rounded(project["rss"]):
            yield f"{project['id']:6} {4:8} {rss:>5} {rss:>5}    13%   0:03:46 1.9% {name:.28}"
    yield "Total: 124 processes, 839 lwps, load averages: 0.23, 0.22, 0.22"


def zonestat(state, args):
    require(args == ["-p", "-P", "zones", "-r", "physical-memory", "1", "1"])
    for name, zone in state["zones"].items():
        cap = f"{zone['cap'] // 1024}K:50.00%" if zone["cap"] else "-:-"
        yield f"interval:physical-memory:mem_default:{name}:{zone['rss'] // 1024}K:5.00%:{cap}"


def rcapstat(state, args):
    require(args in (["-p", "1", "1"], ["-z", "1", "1"]))
    require(state["services"][RCAP] == "online", 1, "rcapd is not active")
    kind = "project" if args[0] == "-p" else "zone"
    yield f"    id {kind:15} nproc    vm   rss   cap    at avgat    pg avgpg"
    for name, entity in state[f"{kind}s"].items():
        if entity["enforced"]:
            rss, cap, paged = (rounded(entity[key]) for key in ("rss", "enforced", "paged"))
            sizes = " ".join(f"{size:>5}" for size in (rss, rss, cap, paged, "0K", paged, "0K"))
            yield f"{entity['id']:6} {name:15}     - {sizes}"


COMMANDS = {
    command.__name__: command
    for command in (
        *(pooladm, poolcfg, poolstat, kstat, svcs, svcadm, zonename),
        *(rcapadm, projmod, getent, prstat, zonestat, rcapstat),
    )
}


def load(file):
    """Lock the open state file, and bring its counters up to now."""
    fcntl.flock(file, fcntl.LOCK_EX)
    state = marshal.loads(file.read())
    advance(state)
    return state


def save(file, state):
    file.seek(0)
    file.write(marshal.dumps(state))
    file.truncate()


def main():
    """A command that fails changes nothing."""
    folder, name = os.path.split(sys.argv[0])
    with open(f"{folder}/state", "r+b") as file:  # noqa: PTH123
        state = load(file)
        if name not in state["hanging"]:
            try:
                require(os.environ.get("LC_ALL") == "C", 1, "output would be translated")
                lines = list(COMMANDS[name](state, sys.argv[1:]))
            except Exit as failure:
                code, message = failure.args
                sys.stderr.write(message and f"{name}: {message}\n")
                return code
            if name in ("poolcfg", "rcapadm", "projmod", "svcadm"):
                state["writes"].append([name, *sys.argv[1:]])
                save(file, state)
            sys.stdout.writelines(f"{line}\n" for line in lines)
            return 0
    time.sleep(30)
    return 1
