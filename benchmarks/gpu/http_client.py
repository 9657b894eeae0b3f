"""A client for each request, all at once. It runs in a process of its own, so it takes no time from the server's.

Reads `{"port": ..., "bodies": [...]}`, and prints `{"seconds": ..., "texts": [...]}`.
"""

import http.client
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor


def complete(port: int, body: dict) -> str:
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
    response = connection.getresponse()
    if response.status != 200:
        raise RuntimeError(response.read())
    parts = [line[6:] for line in response if line.startswith(b"data: {")] if body.get("stream") else [response.read()]
    return "".join(json.loads(part)["choices"][0]["text"] for part in parts)


if __name__ == "__main__":
    work = json.load(sys.stdin)
    with ThreadPoolExecutor(len(work["bodies"])) as clients:
        start = time.perf_counter()
        texts = list(clients.map(lambda body: complete(work["port"], body), work["bodies"]))
        print(json.dumps({"seconds": time.perf_counter() - start, "texts": texts}))
