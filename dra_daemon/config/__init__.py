"""The policy file: its typed values, and how it is read."""
