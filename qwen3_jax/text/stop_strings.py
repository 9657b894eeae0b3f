"""Ending a text at a stop string, which may span any number of tokens."""

from collections.abc import Sequence

from qwen3_jax.errors import Qwen3Error


def checked_stop_strings(stop: str | Sequence[str] | None) -> tuple[str, ...]:
    strings = () if stop is None else tuple(stop) if isinstance(stop, list | tuple | set) else (stop,)
    for string in strings:
        if not isinstance(string, str) or not string:
            raise Qwen3Error(f"stop must be a non-empty string or a list of them, got {string!r}.")
    return tuple(map(str, strings))


class StopScanner:
    """Passes text on, but for an end that could still become a stop string."""

    def __init__(self, stops: Sequence[str]):
        self._stops = stops
        self._first_characters = {stop[0] for stop in stops}
        self._held = ""
        self.found: str | None = None
        self.rest = ""
        """What came after the stop string that was found."""

    def push(self, piece: str) -> str:
        text = self._held + piece
        if self._first_characters.isdisjoint(text):
            return text
        if matches := [(start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]:
            start, self.found = min(matches)
            self._held, self.rest = "", text[start + len(self.found) :]
            return text[:start]
        starts = (index for index, character in enumerate(text) if character in self._first_characters)
        safe = next(
            (start for start in starts if any(stop.startswith(text[start:]) for stop in self._stops)), len(text)
        )
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
