"""Backends measure and change one kind of pool."""
