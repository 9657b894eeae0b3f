"""The exception for a user's mistakes."""


class Qwen3Error(Exception):
    """A mistake in a file or an argument. The message names it, says what was found and what to do."""
