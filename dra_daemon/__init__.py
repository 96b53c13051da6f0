"""dra moves CPUs and memory between a host's pools, to where they are worth most."""

__version__ = "0.1.0"
