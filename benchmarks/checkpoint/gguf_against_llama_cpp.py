"""A GGUF file's token ids and perplexity beside llama.cpp's. Needs llama.cpp's programs on the path."""

import argparse
import json
import re
import subprocess
from pathlib import Path

import numpy as np

import qwen3_jax as qj

SCRIPTS = [
    "The quick brown fox's 1234567 jumps, isn't it?\n\n\tdef f(x):  return x**2  \n",
    "Il était une fois, à Zürich, naïve façade. ¿Qué tal? Größe",
    "北京是中国的首都。東京は日本の首都です。서울은 한국의 수도입니다.",
    "Съешь ещё этих мягких булок. Καλημέρα κόσμε. שלום עולם. مرحبا بالعالم ١٢٣",
    "नमस्ते दुनिया। สวัสดีชาวโลก 🙂👨‍👩‍👧 <|im_start|>user\nHi<|im_end|>",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--context", type=int, default=256)
    parser.add_argument("--chunks", type=int, default=4)
    arguments = parser.parse_args()
    llm, text = qj.load(arguments.model, dtype="float32"), arguments.text.read_text(encoding="utf-8")
    texts = [*SCRIPTS, text]
    same = sum(llm.tokenizer.encode(each) == their_ids(arguments.model, each) for each in texts)
    print(f"the same ids for {same} of {len(texts)} texts")

    # llama.cpp scores the second half of each chunk, and starts each with the BOS if the model has one.
    size, start = arguments.context, llm.tokenizer.encode("")
    chunks = np.reshape(llm.tokenizer.encode(text)[: size * arguments.chunks], (-1, 1, size))
    chunks[..., : len(start)] = start
    ours = np.exp(-np.mean([llm.model.logprobs(chunk)[0, size // 2 :] for chunk in chunks]))
    options = ["-f", arguments.text, "-c", str(size), "-b", str(size), "--chunks", str(arguments.chunks), "-t", "1"]
    log = subprocess.run(["llama-perplexity", "-m", arguments.model, *options], capture_output=True, text=True).stderr
    theirs = float(re.findall(r"Final estimate: PPL = ([\d.]+)", log)[0])
    print(f"perplexity {ours:.4f}, and in llama.cpp {theirs:.4f}: {ours / theirs - 1:+.2%}")


def their_ids(model: str, text: str) -> list[int]:
    command = ["llama-tokenize", "-m", model, "--stdin", "--ids", "--no-escape", "--log-disable"]
    return json.loads(subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout)


if __name__ == "__main__":
    main()
