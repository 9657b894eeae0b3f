"""Strings in, strings out: the floor that does I/O and checks input."""
