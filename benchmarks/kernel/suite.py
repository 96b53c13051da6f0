"""Which runs a comparison needs."""

import contenders
from guests import Run
from scenarios import ALL

SCORED_S = (48, 60)
"""dra starts a while before, knowing nothing. The others only need queues to form."""
LEAD_IN_S = {"dra": 36, "dra-prior": 12}
SEEDS = {"6.12": (1, 2, 3), "6.1": (1,)}
EVERYONE = (*contenders.CONTROLS, *contenders.FENCES, *contenders.DRA)


def boots(names, wanted=EVERYONE):
    """Each scenario's runs on one kernel share a boot, in which the emulator soon speeds up."""
    for kernel, seeds in SEEDS.items():
        for name in names:
            chosen = contenders.applicable(ALL[name], wanted)
            yield [run_of(name, contender, seed, kernel) for seed in seeds for contender in chosen]


def run_of(name, contender, seed, kernel):
    first_s, last_s = SCORED_S
    return Run(
        name, ALL[name], contender, seed, kernel, first_s - LEAD_IN_S.get(contender, 2), last_s
    )


def overloads(names):
    return [Run(name, ALL[name], "dra", 1, kernel, 0, 30) for name in names for kernel in SEEDS]
