"""Policies turn measurements into counts of units. They read no clock and do no I/O."""
