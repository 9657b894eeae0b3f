"""A decode step of one token as a single launch. Start at `hopper.py`."""
