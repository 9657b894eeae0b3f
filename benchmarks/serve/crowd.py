"""64 clients and 2,000 requests, of which some are bad, read slowly or hung up on. Linux only.

python -m benchmarks.serve.crowd [MODEL]
"""

import collections
import contextlib
import http.client
import json
import random
import socket
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.serve.process import SMOLLM2, Started, serving

CLIENTS, REQUESTS, ROUNDS, NEW_TOKENS = 64, 2000, 10, 6
KINDS = {
    "whole": 30,
    "streamed": 20,
    "slow": 10,
    "hangs up": 10,
    "hangs up in a stream": 10,
    "half a body": 5,
    "bad": 15,
}
_THINGS = ["fruit", "river", "metal", "bird", "planet", "tree", "dance", "city", "colour", "fish", "tool", "sport"]
CASES = [
    {"messages": [{"role": "user", "content": f"Name a {thing}."}], **options}
    for thing in _THINGS
    for options in ({"temperature": 0}, {"temperature": 0.8, "seed": 7}, {"temperature": 0, "regex": "[A-Z][a-z]+"})
]
_BAD = [
    (b'{"messages": [', 400),
    (b'{"messages": [], "n": 1000}', 400),
    (json.dumps(CASES[0] | {"model": "another"}).encode(), 404),
    (json.dumps(CASES[0] | {"max_tokens": 10**6}).encode(), 400),
    (json.dumps(CASES[0] | {"regex": "(", "stream": True}).encode(), 400),
]
_PATH = "/v1/chat/completions"


def expected_texts(model: str) -> list[str]:
    import qwen3_jax as qj

    llm = qj.load(model, progress=False)
    options = [{key: value for key, value in case.items() if key != "messages"} for case in CASES]
    pairs = zip(CASES, options, strict=True)
    return [llm.reply(case["messages"], max_new_tokens=NEW_TOKENS, **own).text for case, own in pairs]


def visit(server: Started, expected: list[str], seed: int) -> tuple[str, bool]:
    """One request: its kind, and whether it was answered rightly."""
    draw = random.Random(seed)
    (kind,), case = draw.choices(list(KINDS), list(KINDS.values())), draw.randrange(len(CASES))
    fields = CASES[case] | {"max_tokens": NEW_TOKENS, "stream": kind in ("streamed", "slow", "hangs up in a stream")}
    if kind.startswith("hangs up"):  # Unless it is ended, this one keeps its row for thousands of steps.
        fields |= {"max_tokens": 4000, "ignore_eos": True, "regex": None}
    body, status = draw.choice(_BAD) if kind == "bad" else (json.dumps(fields).encode(), 200)
    headers: Any = {"Content-Type": "application/json", "Content-Length": len(body)}

    with contextlib.closing(http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=600)) as connection:
        connection.connect()
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 if kind == "slow" else 2**16)
        connection.request("POST", _PATH, body[:20] if kind == "half a body" else body, headers)
        if kind in ("hangs up", "half a body"):
            time.sleep(draw.uniform(0, 4))
            return kind, True
        response = connection.getresponse()
        if response.status != status or kind == "bad":
            return kind, response.status == status and "message" in json.load(response)["error"]
        if kind == "hangs up in a stream":
            return kind, response.readline().startswith(b"data: ")
        if kind == "whole":
            return kind, json.load(response)["choices"][0]["message"]["content"] == expected[case]
        received = b""
        while part := response.read(100):
            received += part
            time.sleep(0.2 if kind == "slow" else 0)
    *events, last = (event.removeprefix(b"data: ") for event in received.strip().split(b"\n\n"))
    text = "".join(json.loads(event)["choices"][0]["delta"].get("content", "") for event in events)
    return kind, (text, last) == (expected[case], b"[DONE]")


def resident_mebibytes(server: Started) -> int:
    status = Path(f"/proc/{server.pid}/status").read_text()
    return int(status.partition("VmRSS:")[2].split()[0]) // 1024


def main(model: str = SMOLLM2) -> None:
    with ProcessPoolExecutor(1) as elsewhere:  # Which gives its memory back.
        expected = elsewhere.submit(expected_texts, model).result()
    outcomes: collections.Counter[tuple[str, bool]] = collections.Counter()
    with serving(model) as server, ThreadPoolExecutor(CLIENTS) as clients:
        start = time.perf_counter()
        for done, outcome in enumerate(clients.map(lambda seed: visit(server, expected, seed), range(REQUESTS)), 1):
            outcomes[outcome] += 1
            if done % (REQUESTS // ROUNDS) == 0:
                memory = f"{resident_mebibytes(server):,} MiB, {server.metrics()['pages']:g} pages"
                print(f"{done:5} requests, {time.perf_counter() - start:4.0f} s: {memory}", flush=True)
        time.sleep(5)
        metrics = server.metrics()
    left = {name: metrics[name] for name in ("texts_queued", "rows_in_use", "pages_in_use")}
    print(*(f"{kind}: {outcomes[kind, True]} right, {outcomes[kind, False]} wrong" for kind in KINDS), sep="\n")
    print(left, {name: count for name, count in metrics.items() if name.startswith("responses")})
    if any(left.values()) or any(outcomes[kind, False] for kind in KINDS):
        raise SystemExit("Some answers were wrong, or something was left taken.")


if __name__ == "__main__":
    main(*sys.argv[1:])
