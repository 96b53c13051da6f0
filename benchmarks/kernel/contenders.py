"""What an operator could do instead of dra, and dra itself, as settings for one run."""

CONTROLS = ("none", "weights", "lightest-1", "lightest-idle")
FENCES = ("fence-1/3", "fence-1/2", "fence-3/4")
"""The lightest pool is in the idle class, and confined to this share of the CPUs."""
DRA = ("dra", "dra-prior")
DAEMONS = (*DRA, "dra-exclusive")
"""The last is compared with fixed splits, named after their sizes, as in `split-6-4-1`."""


def applicable(scenario, names):
    """With equal weights there is no lightest pool to hold back."""
    return [name for name in names if scenario.lightest or name in ("none", "weights", *DRA)]


def unit_of(pool):
    return f"{pool.name}.{'service' if pool.in_system_slice else 'slice'}"


def properties(contender, scenario, pool):
    if contender in ("none", "fifo", *DAEMONS):
        return []
    if contender.startswith("split-"):
        return [f"AllowedCPUs={_own_cpus(contender, scenario.pools.index(pool))}"]
    if pool is not scenario.lightest or contender == "weights":
        return [f"CPUWeight={_kernel_weight(scenario, pool)}"]
    if contender == "lightest-1":
        return ["CPUWeight=1"]
    if contender == "lightest-idle":
        return ["CPUWeight=idle"]
    share, whole = map(int, contender.removeprefix("fence-").split("/"))
    cpus = round(scenario.cpus * share / whole)
    return ["CPUWeight=idle", f"AllowedCPUs={scenario.cpus - cpus}-{scenario.cpus - 1}"]


def policy(contender, scenario):
    """dra is told the weights, and nothing else."""
    if contender not in DAEMONS:
        return None
    pools = {pool.name: {"unit": unit_of(pool), "weight": pool.weight} for pool in scenario.pools}
    if contender == "dra-exclusive":
        return {"pools": pools, "exclusive": True, "log_moves": "all"}
    return {"pools": pools} | ({"learning": False} if contender == "dra-prior" else {})


def _own_cpus(contender, row):
    """CPU 0 is left to everything else, as dra leaves one."""
    sizes = [*map(int, contender.split("-")[1:])]
    return f"{1 + sum(sizes[:row])}-{sum(sizes[: row + 1])}"


def _kernel_weight(scenario, pool):
    """Weights compare among siblings, so system.slice's 100 must stand for the pools inside it."""
    nested = sum(other.weight for other in scenario.pools if other.in_system_slice)
    return round(100 * pool.weight / (1 if pool.in_system_slice else nested or 1))
