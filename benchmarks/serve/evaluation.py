"""lm-evaluation-harness through the server, against its own `hf` model. Needs `lm_eval[api]`, torch and accelerate.

python -m benchmarks.serve.evaluation [MODEL]
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import lm_eval
import numpy as np

from benchmarks.serve.process import SMOLLM2, serving

TOLERANCE = 1e-3
CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Kenya": "Nairobi",
    "Australia": "Canberra",
    "Iceland": "Reykjavík",
    "Burkina Faso": "Ouagadougou",
    "Brazil": "Brasília",
    "Mongolia": "Ulaanbaatar",
    "Argentina": "Buenos Aires",
    "Bhutan": "Thimphu",
    "Moldova": "Chișinău",
    "Canada": "Ottawa",
    "Tuvalu": "Funafuti",
    "Suriname": "Paramaribo",
    "Eritrea": "Asmara",
    "Palau": "Ngerulmud",
}


def write_tasks(folder: Path) -> list[dict[str, Any]]:
    cities = list(CAPITALS.values())
    with (folder / "capitals.jsonl").open("w") as file:
        for index, (country, city) in enumerate(CAPITALS.items()):
            options = sorted(cities[(index + step) % len(cities)] for step in (0, 3, 6, 9))
            print(
                json.dumps({"country": country, "city": city, "options": options, "label": options.index(city)}),
                file=file,
            )
    shared = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "capitals.jsonl")}, "cache_dir": str(folder)},
        "test_split": "test",
        "doc_to_text": "Question: What is the capital of {{country}}?\nAnswer:",
    }
    choosing = {"output_type": "multiple_choice", "doc_to_choice": "options", "doc_to_target": "label"}
    choosing |= {"task": "choosing", "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}]}
    writing = {
        "task": "writing",
        "output_type": "generate_until",
        "doc_to_target": " The capital of {{country}} is {{city}}",
    }
    writing |= {"metric_list": [{"metric": "exact_match"}]}
    writing |= {"generation_kwargs": {"until": [".", "\n"], "max_gen_toks": 16, "do_sample": False}}
    return [shared | choosing, shared | writing]


def evaluate(kind: str, **arguments: Any) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        run = lm_eval.simple_evaluate(kind, arguments, write_tasks(Path(folder)), batch_size=4, device="cpu")
    answers = {task: [sample["filtered_resps"] for sample in samples] for task, samples in run["samples"].items()}
    metrics = [("choosing", "acc"), ("choosing", "acc_norm"), ("writing", "exact_match")]
    return answers | {"metrics": {name: float(run["results"][task][f"{name},none"]) for task, name in metrics}}


def main(model: str = SMOLLM2) -> None:
    with serving(model, "--dtype", "float32", "--no-warm-up") as server:
        ours = evaluate("local-completions", model=model, base_url=f"{server.url}/v1/completions", max_retries=1)
    theirs = evaluate("hf", pretrained=model, dtype="float32")

    gaps = np.abs(np.array(ours["choosing"], float) - np.array(theirs["choosing"], float))
    alike = sum(one == other for one, other in zip(ours["writing"], theirs["writing"], strict=True))
    print(f"local-completions: {ours['metrics']}\nhf: {theirs['metrics']}")
    print(f"{gaps[..., 0].size} log-likelihoods differ by {gaps[..., 0].max():.1e} at most")
    print(f"{int(gaps[..., 1].sum())} differ in whether they are greedy; {alike} of {len(CAPITALS)} texts are the same")
    if gaps.max() > TOLERANCE or alike < len(CAPITALS) or ours["metrics"] != theirs["metrics"]:
        raise SystemExit("The results differ.")


if __name__ == "__main__":
    main(*sys.argv[1:])
