"""The loop, and everything that stands between a policy and a backend."""
