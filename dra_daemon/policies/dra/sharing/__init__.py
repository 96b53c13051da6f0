"""The learner for pools that share CPUs. docs/sharing.md explains it."""
