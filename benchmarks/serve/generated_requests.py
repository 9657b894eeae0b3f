"""Schemathesis makes good and bad requests from the server's own description, and none may get the status 500.

python -m benchmarks.serve.generated_requests [MODEL]
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import huggingface_hub
import schemathesis

from benchmarks.serve.process import SMOLLM2, serving

_CONTEXT = 64
"""A short one keeps short the requests that ask for many tokens."""


@schemathesis.hook
def before_call(context: Any, case: Any, **kwargs: Any) -> None:
    """A made-up name of a model would end most requests at the first check."""
    if isinstance(case.body, dict) and isinstance(case.body.get("model"), str):
        del case.body["model"]


def main(model: str = SMOLLM2) -> None:
    source = Path(model) if os.path.isdir(model) else Path(huggingface_hub.hf_hub_download(model, "config.json")).parent
    with tempfile.TemporaryDirectory() as name:
        for file in set(source.iterdir()) - {source / "config.json"}:
            Path(name, file.name).symlink_to(file.resolve())
        config = json.loads((source / "config.json").read_bytes()) | {"max_position_embeddings": _CONTEXT}
        Path(name, "config.json").write_text(json.dumps(config))
        with serving(name, "--no-warm-up", "--max-queue", "4", "--max-new-tokens", "4") as server:
            command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
            command += ["--checks", "not_a_server_error", "--max-examples", "300", "--seed", "0"]
            command += ["--request-timeout", "300", "--continue-on-failure", "--suppress-health-check", "all"]
            hooks = {"SCHEMATHESIS_HOOKS": __spec__.name, "PYTHONPATH": str(Path(__file__).parents[2])}
            status = subprocess.run(command, env=os.environ | hooks, cwd=name).returncode
            statuses = {name: count for name, count in server.metrics().items() if name.startswith("responses")}
    print(statuses)
    raise SystemExit(status or any("500" in name for name in statuses))


if __name__ == "__main__":
    main(*sys.argv[1:])
