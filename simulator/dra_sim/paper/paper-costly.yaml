# The second row of the DRA-FRL paper's Table 1: a move costs both pools 0.31.
backend: simulated
exclusive: true
reserve: {cpus: 0, memory: 0}
transfer_cost: {cpu: 0.31, memory: 0.31}
memory_block: 1GiB
simulation: {cpus: 19, memory: 22GiB, duration: 80000s, warmup: 40000s}
# As in the paper, frl observes for the whole warm-up. Left alone, it switches once it has settled.
frl: {observe: reactive, min_round: 39999s, max_round: 39999s}
pools:
  partition1:
    weight: 1.6666667  # 5 times the mean backlog of three pools
    cpus: {min: 4, max: 10}
    memory: {min: 4GiB, max: 10GiB}
    workload:
      slots: {cpu_rate: 0.22, memory_rate: 0.19, length: 24s, distribution: fixed, downtime: 0s}
  partition2:
    weight: 1.6666667
    cpus: {min: 4, max: 10}
    memory: {min: 4GiB, max: 10GiB}
    workload:
      slots: {cpu_rate: 0.18, memory_rate: 0.23, length: 24s, distribution: fixed, downtime: 0s}
  partition3:
    weight: 1.6666667
    cpus: {min: 4, max: 10}
    memory: {min: 4GiB, max: 10GiB}
    workload:
      slots: {cpu_rate: 0.20, memory_rate: 0.21, length: 24s, distribution: fixed, downtime: 0s}
