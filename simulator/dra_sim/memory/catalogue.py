"""What `dra simulate` finds here."""

from functools import partial

from dra_sim.memory.development import DEVELOPMENT
from dra_sim.memory.peers import Senpai
from dra_sim.memory.reported import REPORTED
from dra_sim.rules import Rule

SCENARIOS = {name: recipe.scenario for name, recipe in (REPORTED | DEVELOPMENT).items()}
RULES = {
    "senpai-standing": Rule(partial(Senpai, claims_stand=True), cpu=False, slow=True),
    "senpai-forgetting": Rule(partial(Senpai, claims_stand=False), cpu=False, slow=True),
}
