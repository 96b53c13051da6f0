"""The learner for pools that own their units. docs/learning.md explains it."""
