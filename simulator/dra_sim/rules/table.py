"""Every policy that `--policy` can name."""

from functools import cache, partial

from dra_daemon.errors import DraError
from dra_daemon.policies.interface import Policy, Setup
from dra_daemon.policies.registry import policy_named
from dra_daemon.policies.simple import Reactive, Static
from dra_sim.extensions import contributed
from dra_sim.rules import Control, Rule, Unpartitioned, controls, unpartitioned
from dra_sim.rules.curve import Curve
from dra_sim.rules.peers import Buffer, Layered, Mitosis, Poold
from dra_sim.rules.percentile import Percentile


def _own(name: str, setup: Setup) -> Policy:
    return policy_named(name)(setup)


@cache
def rules() -> dict[str, Rule | Control | Unpartitioned]:
    return {
        "dra": Rule(partial(_own, "dra"), "own", splits=False),
        "dra-unlearned": Rule(partial(_own, "dra"), "own", learning=False, splits=False),
        "frl": Rule(partial(_own, "frl"), "own", slow=True),
        "static": Rule(Static, starts_at_best_split=True, slow=True),
        "reactive": Rule(Reactive, slow=True),
        "poold-75s": Rule(partial(Poold, period_s=75.0), slow=True),
        "poold-1s": Rule(partial(Poold, period_s=1.0), slow=True),
        "layered-0.8": Rule(partial(Layered, low_ratio=0.8, high_ratio=0.9)),
        "layered-0.5": Rule(partial(Layered, low_ratio=0.5, high_ratio=0.6)),
        "mitosis": Rule(Mitosis, slow=True),
        **{f"buffer-{cpus}": Rule(partial(Buffer, spare_cpus=cpus)) for cpus in (1, 2, 4)},
        "percentile": Rule(Percentile, slow=True),
        "curve": Rule(Curve, "reference"),
        "kernel-none": Control(controls.equal),
        "kernel-weights": Control(controls.proportional),
        "kernel-idle": Control(controls.lightest_idle),
        "shared": Unpartitioned(unpartitioned.shared),
        "bound": Unpartitioned(unpartitioned.bound),
        **contributed("RULES"),
    }


def cpu_peers() -> list[str]:
    return [
        name
        for name, rule in rules().items()
        if isinstance(rule, Rule) and rule.kind == "peer" and rule.cpu
    ]


def variants(name: str) -> list[str]:
    """The rule of this name, or else all of its family: `buffer` stands for `buffer-1` and more."""
    if name in rules():
        return [name]
    if family := [known for known in rules() if known.startswith(f"{name}-")]:
        return family
    raise DraError(f"there is no policy {name!r}; use one of {', '.join(rules())}")
