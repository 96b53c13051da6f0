"""What the backends that write cgroup files themselves have in common."""
