"""A simulated host for dra: workloads, peer rules and scenarios on a virtual clock."""
