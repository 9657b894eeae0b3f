"""Decoding with grammars, whose masks the host makes."""
