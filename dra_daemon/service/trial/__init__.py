"""`dra trial`: turn dra on and off in random order, and measure the difference."""
