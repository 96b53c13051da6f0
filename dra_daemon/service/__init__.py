"""What makes the loop a service: logs, control socket, metrics and stored state."""
