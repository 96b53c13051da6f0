"""The workload and the queueing formulas of the DRA-FRL paper."""
