"""`qwen3-jax batch --ray`, which needs the `ray` extra. benchmarks/batch/jobs.py also kills a worker."""

import json
import os
import subprocess
import sys

import pytest

from tests.batch.local_cluster import local_cluster
from tests.batch.test_job import FLAGS, PROMPTS, Job
from tests.docs.pages import ROOT, blocks

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def ray():
    return pytest.importorskip("ray")


@pytest.fixture(scope="module")
def cluster():
    with local_cluster() as cluster:
        yield cluster


def test_a_cluster_completes_an_output_with_the_answers_of_one_process(cluster, run, folder, tmp_path):
    job = Job(run, tmp_path).write([*PROMPTS, b"caf\xe9"])
    job.run(*FLAGS)
    want = job.texts()
    job.output.write_bytes(job.output.read_bytes()[:1500])

    def on_the_cluster(*flags):
        command = [sys.executable, "-m", "qwen3_jax", "batch", "in.jsonl", "out.jsonl", "--ray", cluster.address]
        command += ["--model", os.path.relpath(folder, tmp_path), *map(str, flags)]
        return subprocess.run(command, cwd=tmp_path, env=cluster.environment, capture_output=True, text=True)

    ended = on_the_cluster(*FLAGS)
    assert (ended.returncode, ended.stdout) == (0, ""), ended.stderr
    assert job.texts() == want and "not UTF-8" in job.results()[10]["error"]["message"]
    refused = on_the_cluster("--top-p", 2)
    assert refused.returncode == 1 and refused.stderr.startswith("error: On a node of the cluster: top_p must be")


def test_usage_reports_are_off_before_ray_connects(ray, monkeypatch):
    from ray._common.usage.usage_lib import usage_stats_enabled

    from qwen3_jax.batch.cluster import _connect

    enabled = []
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    monkeypatch.setattr(ray, "init", lambda *_, **__: enabled.append(usage_stats_enabled()))
    _connect("127.0.0.1:1")
    assert enabled == [False]


def test_the_pages_python_runs(cluster, llm, folder, tmp_path):
    (tmp_path / "in.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in PROMPTS))
    (block,) = blocks(ROOT / "docs/batch.md", "python")
    # This cluster has no GPU, and needs its two cores for reading and writing.
    script = block.code.replace("Qwen/Qwen3-0.6B", str(folder)).replace("num_gpus=1", "num_cpus=0")
    script = script.replace('"auto"', repr(cluster.address)).replace("/shared/", f"{tmp_path}/")
    subprocess.run([sys.executable, "-c", script], env=cluster.environment, check=True, timeout=600)
    rows = [json.loads(line) for path in (tmp_path / "answers").iterdir() for line in path.read_text().splitlines()]
    assert sorted(row["custom_id"] for row in rows) == [line["custom_id"] for line in PROMPTS]
    assert rows[0]["answer"] == llm.generate(rows[0]["prompt"], max_new_tokens=64).text


@pytest.mark.parametrize(
    ("nodes", "gpus_per_model", "places"),
    [
        ([{"CPU": 4}, {"CPU": 64, "GPU": 8}, {"CPU": 8, "GPU": 3}], 2, (5, {"num_gpus": 2})),
        ([{}, {"CPU": 16}, {"CPU": 16}], 1, (2, {"num_cpus": 16})),
    ],
)
def test_a_model_for_each_gpu_or_else_for_each_node(nodes, gpus_per_model, places):
    from qwen3_jax.batch.cluster import _places

    assert _places(nodes, gpus_per_model) == places
