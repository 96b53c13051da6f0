# yaml-language-server: $schema=/usr/share/dra/dra.schema.json
#
# A sample policy for dra. It is in force until /etc/dra/dra.yaml exists: `dra init` writes
# that file for this host, or copy this one there. Every key is in dra.yaml(5).
# After an edit:  dra check && dra reload

# Watch, learn and log the moves, but change nothing. Set to false to go live.
dry_run: true

# Pools share the CPUs, and a fence keeps lighter pools off those that heavier ones need.
# What no pool lists is left as it is.
pools:
  users:
    unit: user.slice            # a slice, service or scope
    weight: 3
    optional: true              # it may be missing from this host

  # web:
  #   unit: web.slice
  #   weight: 10                # one task waiting here costs as much as ten at weight 1
  #   cpus: {min: 2}            # always kept clear of lighter pools; a number, or a percentage

  # db:
  #   unit: system-postgresql.slice   # on Debian and Ubuntu; elsewhere postgresql.service
  #   weight: 10
  #   memory: {min: 1GiB}       # memory is managed only where this key is present

  # batch:
  #   unit: batch.slice
  #   schedule:                 # batch matters at night
  #     - {days: mon-fri, from: "22:00", to: "06:00", weight: 8}

# The defaults:
# exclusive: false              # true, here or on a pool, gives CPUs that nobody else runs on
# policy: dra                   # or frl, reactive, static
# interval: 1s                  # the longest time between two looks
# transfer_cost: {cpu: 0.1, memory: 0.1}   # raise these for fewer moves
# on_exit: restore              # or hold, to keep CPU lists and weights after a stop
