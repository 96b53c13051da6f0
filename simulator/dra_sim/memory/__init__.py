"""Simulated memory: the model, its peer rules and its scenarios."""
