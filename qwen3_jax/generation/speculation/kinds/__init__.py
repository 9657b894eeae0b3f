"""The kinds of `Draft`."""
