"""`qwen3-jax batch` on the tests' toy model: killed at random, ten times as long, and on Ray with a worker killed.

python -m benchmarks.batch.jobs {kills,scale,ray}... [--lines N]

Each part's answers must be those of one unbroken run. It needs Linux, and for `ray` the extra of that name.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

from tests.batch.local_cluster import local_cluster
from tests.text import toy

_KILLS = 5


class Job:
    """One process of the command."""

    def __init__(self, requests: Path, answers: Path, *flags: str, environment: Mapping[str, str] = os.environ):
        command = [sys.executable, "-m", "qwen3_jax", "batch", requests, answers, "--model", requests.parent, *flags]
        command += ["--max-new-tokens", "4", "--temperature", "1", "--seed", "0"]
        self.answers, self.started = answers, time.perf_counter()
        self.process = subprocess.Popen(command, env=environment)

    def wait_for(self, size: float) -> None:
        """Until the output has that many bytes."""
        while not (self.answers.exists() and self.answers.stat().st_size >= size):
            assert self.process.poll() is None, "it ended too soon"
            time.sleep(0.01)

    def spent(self) -> tuple[float, float]:
        """Seconds by the clock, and of the CPU."""
        user, system = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
        return time.perf_counter() - self.started, (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")

    def finish(self) -> tuple[float, float, float]:
        """As `spent`, and the peak memory in MiB."""
        _, status, usage = os.wait4(self.process.pid, 0)
        self.process.returncode = os.waitstatus_to_exitcode(status)
        assert self.process.returncode == 0
        return time.perf_counter() - self.started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def write_requests(path: Path, count: int, *, light: bool) -> Path:
    """Texts and chats by turns, or if `light`, only texts that get one token."""
    with path.open("w") as file:
        for index in range(count):
            line: dict = {"prompt": str(index), "max_tokens": 1} if light else {"prompt": str(index)}
            if index % 2 and not light:
                body = {"messages": [{"role": "user", "content": str(index)}]}
                line = {"method": "POST", "url": "/v1/chat/completions", "body": body}
            print(json.dumps({"custom_id": f"request-{index}"} | line), file=file)
    return path


def choices(path: Path, count: int) -> dict[str, object]:
    with path.open() as file:
        pairs = [(line["custom_id"], line["response"]["body"]["choices"]) for line in map(json.loads, file)]
    assert sorted(id for id, _ in pairs) == sorted(f"request-{index}" for index in range(count)), "each id once"
    return dict(pairs)


def unbroken(folder: Path, count: int, *, light: bool = False) -> tuple[Path, Path]:
    name = f"{'light' if light else 'mixed'}-{count}"
    requests, answers = write_requests(folder / f"{name}.jsonl", count, light=light), folder / f"{name}.out.jsonl"
    job = Job(requests, answers)
    job.wait_for(1)
    (clock_before, cpu_before), (clock, cpu, memory) = job.spent(), job.finish()
    print(
        f"{count:,} lines: {clock:.0f} s, {cpu:.0f} s of the CPU, at most {memory:,.0f} MiB; "
        f"from the first answer on, {clock - clock_before:.1f} s and {cpu - cpu_before:.1f} s of the CPU"
    )
    return requests, answers


def with_kills(requests: Path, size: int) -> Path:
    answers = requests.with_name("killed.jsonl")
    for share in sorted(random.uniform(0, 0.95) for _ in range(_KILLS)):
        before = answers.stat().st_size if answers.exists() else 0
        job = Job(requests, answers)
        job.wait_for(max(share * size, before + 1))
        job.process.kill()
        job.process.wait()
        print(f"killed at {len(answers.read_bytes().splitlines()):,} lines")
    Job(requests, answers).finish()
    return answers


def on_ray(requests: Path, size: int) -> Path:
    answers = requests.with_name("ray.jsonl")
    with local_cluster() as cluster:
        job = Job(requests, answers, "--ray", cluster.address, environment=cluster.environment)
        try:
            job.wait_for(size / 3)
            first, _ = cluster.workers()
            os.kill(first, signal.SIGKILL)
            print(f"killed one of two workers at {len(answers.read_bytes().splitlines()):,} lines")
            print(f"on Ray: {job.finish()[0]:.0f} s")
        finally:
            job.process.kill()
    return answers


def compare(part: str, got: dict[str, object], want: dict[str, object]) -> None:
    different = [id for id in want if got[id] != want[id]]
    assert not different, f"{part}: other answers for {different}"
    print(f"{part}: each id once, with the answers of the unbroken run")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=["kills", "scale", "ray"])
    parser.add_argument("--lines", type=int, default=10_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = toy.write_checkpoint(Path(name))
        os.environ["XDG_CACHE_HOME"] = name
        if "scale" in options.parts:
            unbroken(folder, 1000, light=True)  # It compiles what the later runs then find.
            few, many = (choices(unbroken(folder, n, light=True)[1], n) for n in (options.lines, 10 * options.lines))
            compare("scale", many, few)
        if broken := [part for part in options.parts if part != "scale"]:
            requests, answers = unbroken(folder, options.lines)
            for part in broken:
                again = (with_kills if part == "kills" else on_ray)(requests, answers.stat().st_size)
                compare(part, choices(again, options.lines), choices(answers, options.lines))


if __name__ == "__main__":
    main()
