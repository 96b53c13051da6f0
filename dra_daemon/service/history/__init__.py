"""A bounded record of demand, allocations, events and valuations, under `state_dir/history`."""
