"""What an operator should know about a host before dra manages it. Nothing here writes."""
