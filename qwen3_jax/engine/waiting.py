"""The order in which jobs get a row."""

import collections
from collections.abc import Iterator, Sequence

from qwen3_jax.engine.job import Job


class Waiting:
    """Calls take turns, so that a long list keeps no other caller out. Jobs that were pushed out come before all."""

    def __init__(self) -> None:
        self._calls: collections.deque[collections.deque[Job]] = collections.deque()

    def __bool__(self) -> bool:
        return bool(self._calls)

    def __iter__(self) -> Iterator[Job]:
        return (job for call in self._calls for job in call)

    @property
    def first(self) -> Job:
        return self._calls[0][0]

    def add(self, jobs: Sequence[Job]) -> None:
        # With the longest first, a list does not end on a few rows that have far to go.
        self._calls.append(collections.deque(sorted(jobs, key=lambda job: -job.remaining)))

    def put_first(self, job: Job) -> None:
        self._calls.appendleft(collections.deque([job]))

    def pop(self) -> Job:
        call = self._calls.popleft()
        job = call.popleft()
        if call:
            self._calls.append(call)
        return job

    def remove(self, jobs: Sequence[Job]) -> None:
        gone = set(jobs)
        calls = (collections.deque(job for job in call if job not in gone) for call in self._calls)
        self._calls = collections.deque(filter(None, calls))
