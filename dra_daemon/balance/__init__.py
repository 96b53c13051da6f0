"""Selfish load balancing: finish one iterative job soonest on unevenly loaded CPUs.

`run` and `Balancer` execute real jobs. The modules `model`, `mdp`, `q_learning` and
`policy_search` study the same problem in simulation, after Majercik and Littman (1997).
"""

from dra_daemon.balance.balancer import Balancer, run
from dra_daemon.balance.worker import WorkerError

__all__ = ["Balancer", "WorkerError", "run"]
