"""What drafts gain on real weights on a CPU, here or in transformers' assisted generation. Greedy, in bfloat16.

    python benchmarks/cpu/speculation.py ours
    python benchmarks/cpu/speculation.py transformers

Each side is compared with its own plain decoding in the same run. A time is that of a whole call, with its prompt.
"""

import argparse
import os
import time
from collections.abc import Callable

TARGET, SMALL = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
DRAFTS = ("none", "lookup", "135M")
TASKS = {
    "editing": (
        "Correct the spelling mistakes in this text, and change nothing else.\n\n"
        "The village libary opens at nine on weekdays and closes at six. Members may borow up to eight books for three "
        "weeks, and can renew them twice unless someone else is waiting. The reading room on the first floor has "
        "newspapers, maps and a small colection of local photographs. Children under ten must come with an adult. On "
        "Saturday mornings a volunteer helps visitors to trace their familly history, and there is no need to book."
    ),
    "code": "Write a Python function that merges two sorted lists into one sorted list, without calling sort.",
    "open question": "Why do so many people find it hard to keep a new habit, and what would you suggest?",
}

Generate = Callable[[str, list[dict[str, str]], int], tuple[list[int], int]]
"""`generate(draft, messages, limit)` gives the new tokens, and the count of the target's passes that made them."""


def ours() -> tuple[Generate, Callable]:
    """Also gives how far the worst of some tokens lies below the model's choice, when it reads them in one pass."""
    import qwen3_jax as qj

    llm = qj.load(TARGET, dtype="bfloat16", draft=SMALL, prefix_cache=False, progress=False)
    drafts = {"none": None, "lookup": "lookup", "135M": llm.draft}

    def generate(draft: str, messages: list[dict[str, str]], limit: int) -> tuple[list[int], int]:
        result = llm.with_draft(drafts[draft]).generate(messages, max_new_tokens=limit, temperature=0)
        return result.tokens, len(result.tokens) - result.accepted_tokens

    def shortfall(messages: list[dict[str, str]], tokens: list[int]) -> float:
        prompt = llm.tokenizer.encode(llm.tokenizer.render_chat(messages), add_special_tokens=False)
        scores = qj.score(llm.model, [prompt + tokens], logprobs=1)
        return float((scores.top_logprobs[0, :, 0] - scores.logprobs[0])[len(prompt) - 1 :].max())

    return generate, shortfall


def theirs() -> tuple[Generate, None]:
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(TARGET)
    target, small = (
        transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16) for name in (TARGET, SMALL)
    )
    drafts = {"none": {}, "lookup": {"prompt_lookup_num_tokens": 10}, "135M": {"assistant_model": small}}
    passes = []
    target.register_forward_hook(lambda *_: passes.append(1))

    def generate(draft: str, messages: list[dict[str, str]], limit: int) -> tuple[list[int], int]:
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
        passes.clear()
        tokens = target.generate(**prompt, max_new_tokens=limit, do_sample=False, **drafts[draft])
        return tokens[0, prompt["input_ids"].shape[1] :].tolist(), len(passes)

    return generate, None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("side", choices=["ours", "transformers"])
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    arguments = parser.parse_args()
    generate, shortfall = {"ours": ours, "transformers": theirs}[arguments.side]()
    for task in arguments.tasks:
        messages, plain = [{"role": "user", "content": TASKS[task]}], None
        for draft in DRAFTS:
            if draft == "none" or task == next(iter(arguments.tasks)):
                generate(draft, messages, 3)  # Compiles.
            start, cpu_start = time.perf_counter(), time.process_time()
            tokens, passes = generate(draft, messages, arguments.tokens)
            rate, cpu_rate = (
                len(tokens) / (time.perf_counter() - start),
                len(tokens) / (time.process_time() - cpu_start),
            )
            plain = plain or (tokens, rate, cpu_rate)
            same = next((i for i, (a, b) in enumerate(zip(tokens, plain[0], strict=False)) if a != b), len(tokens))
            print(
                f"{task}, draft {draft}: {len(tokens) / passes:.2f} tokens per pass, {rate:.2f} tokens/s, "
                f"{rate / plain[1]:.2f} times plain decoding's speed ({cpu_rate / plain[2]:.2f} by processor time, at "
                f"{1 / cpu_rate:.2f} s a token); the first {same} of {len(tokens)} tokens are its; "
                f"load {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores",
                flush=True,
            )
            if shortfall and tokens != plain[0]:
                print(f"  no token's logit lies more than {shortfall(messages, tokens):.3f} below the best", flush=True)


if __name__ == "__main__":
    main()
