"""How often a draft in fewer bits chooses its target's token, from one pass of each over some conversations.

    python benchmarks/weights/draft_acceptance.py conversations.jsonl [--tokens 2048]

Each line is a list of messages that ends with an answer, and only the answers' tokens count. Sampling has Qwen3's
defaults, and both sides share the noise. A block's tokens are drawn without top-k and top-p, which is measured too.
"""

import argparse
import dataclasses
import json
from pathlib import Path

import jax
import numpy as np

import qwen3_jax as qj
from qwen3_jax.sampling import sample
from qwen3_jax.sampling.noise import row_keys

TARGET, SMALL = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
WIDTH, DRAWS, DRAFTED = 256, 8, 7
FILTERED = qj.Sampling(temperature=0.6, top_k=20, top_p=0.95)
UNFILTERED = dataclasses.replace(FILTERED, top_k=0, top_p=1.0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("conversations", type=Path)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--draft", default=SMALL)
    options = parser.parse_args()
    llm, small = qj.load(TARGET, progress=False), qj.load_model(options.draft, progress=False)
    texts: list[tuple[np.ndarray, slice]] = []
    for messages in map(json.loads, options.conversations.read_text(encoding="utf-8").splitlines()):
        prompt = llm.tokenizer.encode(llm.tokenizer.render_chat(messages[:-1]), add_special_tokens=False)
        ids = (prompt + llm.tokenizer.encode(messages[-1]["content"], add_special_tokens=False))[:WIDTH]
        if len(prompt) < WIDTH and sum(part.stop - part.start for _, part in texts) < options.tokens:
            texts.append((np.int32([ids + [0] * (WIDTH - len(ids))]), slice(len(prompt) - 1, len(ids) - 1)))

    def choices(model: qj.Decoder) -> np.ndarray:
        """`[way of choosing, draw, token]`."""
        found = [np.asarray(_choices(model, ids, seed))[..., part] for seed, (ids, part) in enumerate(texts)]
        return np.concatenate(found, axis=-1)

    wanted = choices(llm.model)[[0, 1, 1]]
    print(f"{wanted.shape[-1]:,} tokens of {len(texts)} answers. Share kept; tokens per round, {DRAFTED} drafted\n")
    print("| draft | greedy | sampled | sampled, the draft without filters |\n|---|---|---|---|")
    for name in ("16 bits", "int8", "fp8", "int4"):
        rates = (choices(small if name == "16 bits" else qj.quantize(small, name)) == wanted).mean((1, 2))
        cells = (f"{rate:.3f}; {(rate ** np.arange(DRAFTED + 1)).sum():.2f}" for rate in rates)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


@jax.jit
def _choices(model: qj.Decoder, ids: jax.Array, seed: jax.Array) -> jax.Array:
    logits = model(ids)[0]

    def draw(key: jax.Array) -> jax.Array:
        drawn = [sample(logits, sampling, row_keys(key, WIDTH)).token for sampling in (FILTERED, UNFILTERED)]
        return jax.numpy.stack([logits.argmax(-1), *drawn])

    return jax.lax.map(draw, jax.random.split(jax.random.key(seed), DRAWS)).swapaxes(0, 1)


if __name__ == "__main__":
    main()
