# yaml-language-server: $schema=/usr/share/dra/dra.schema.json
#
# A sample policy for dra. It is in force until /etc/dra/dra.yaml exists: `dra init` writes
# that file for this host, or copy this one there. Every key is in dra.yaml(5).
# After an edit:  dra check && systemctl reload dra

# Watch, learn and log the moves, but change nothing. Set to false to go live.
dry_run: true

# Everything that no pool lists is one more pool, `other`, which keeps at least this much.
reserve: {cpus: 1, memory: 512MiB}

pools:
  users:
    unit: user.slice            # a slice, service or scope
    optional: true              # it may be missing from this host

  # web:
  #   unit: web.slice
  #   weight: 10                # one task waiting here costs as much as ten elsewhere
  #   cpus: {min: 2, max: 50%}  # logical CPUs, or a share of the host

  # db:
  #   unit: postgresql.service
  #   weight: 5
  #   memory: {min: 1GiB}       # memory is managed only where this key is present

  # batch:
  #   unit: batch.slice
  #   schedule:                 # batch matters at night
  #     - {days: mon-fri, from: "22:00", to: "06:00", weight: 8}

# The defaults:
# policy: dra                   # or frl, reactive, static
# interval: 1s                  # the longest time between two looks
# transfer_cost: {cpu: 0.1, memory: 0.1}   # raise these for fewer moves
# on_exit: restore              # or hold, to keep the CPU split after a stop
