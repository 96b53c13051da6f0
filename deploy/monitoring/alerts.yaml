# Prometheus alert rules for dra. Add this file to `rule_files`.
groups:
  - name: dra
    rules:
      - alert: DraStopped
        expr: dra_running == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: dra is stopped on {{ $labels.instance }}
          description: See `systemctl status dra`.

      - alert: DraNotLooking
        expr: time() - dra_last_look_timestamp_seconds > 180
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: dra has stopped sampling on {{ $labels.instance }}
          description: It is hung or was killed. See `journalctl -u dra`; `dra restore` undoes its settings.

      - alert: DraPoolStalled
        expr: dra_pool_stalled == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.pool }} is stalled at its memory limit on {{ $labels.instance }}"
          description: dra may not raise the limit. Look for a leak, or raise the pool's memory.max.

      - alert: DraPoolUnmanaged
        expr: dra_pool_state{state="stood-down"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: dra has stood down from {{ $labels.pool }} on {{ $labels.instance }}
          description: "`dra status` says why."

      - alert: DraPoolMissing
        expr: dra_pool_state{state="missing"} == 1 or dra_pool_measured == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pool }} is not running on {{ $labels.instance }}"
          description: dra manages nothing there. Start it, or see whether `dra check` names another unit.

      - alert: DraObjectiveMissed
        expr: >-
          increase(dra_pool_objective_met_seconds_total[15m])
          < 0.9 * increase(dra_pool_objective_judged_seconds_total[15m])
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pool }} misses its latency objective on {{ $labels.instance }}"
          description: "`dra status` says whether CPUs or memory are the cause."

      - alert: DraReloadRefused
        expr: dra_last_reload_successful == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: dra refused its edited policy on {{ $labels.instance }}
          description: The old policy is in force, and the next start may fail. Run `dra check`.

      - alert: DraPolicyFailing
        expr: dra_policy_fallback == 1 or increase(dra_events_total{event="policy_failed"}[30m]) > 2
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The reactive rule stands in for dra's policy on {{ $labels.instance }}
          description: See `journalctl DRA_EVENT=policy_failed`.

      - alert: DraWritesFailing
        expr: increase(dra_events_total{event="write_failed"}[10m]) > 3
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: dra cannot apply its moves on {{ $labels.instance }}
          description: See `journalctl DRA_EVENT=write_failed`.

      - alert: DraLeftPaused
        expr: dra_mode{mode="paused"} == 1 or dra_pool_state{state="paused"} == 1
        for: 12h
        labels: {severity: info}
        annotations:
          summary: dra has been paused for 12 hours on {{ $labels.instance }}
          description: "`journalctl DRA_EVENT=paused` says who asked, and `dra resume` ends it."

      - alert: DraPoolHeldAtMaximum
        expr: >-
          rate(dra_pool_cpu_waiting_seconds_total[10m]) > 1
          and dra_pool_cpus >= dra_pool_max_cpus
          and (dra_pool_exclusive == 1 or dra_pool_max_cpus < ignoring (pool) group_left dra_host_cpus)
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.pool }} waits at its CPU maximum on {{ $labels.instance }}"
          description: See `dra explain {{ $labels.pool }}`, and consider a higher cpus.max or lower minimums for the others.
