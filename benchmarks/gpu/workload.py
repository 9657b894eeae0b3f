"""The mixed workload of nano-vllm's benchmark: 142,827 tokens in, and 133,966 out."""

import random

REQUESTS, SHORTEST, LONGEST = 256, 100, 1024
TEMPERATURE = 0.6


def mixed() -> tuple[list[list[int]], list[int]]:
    """The prompts, and each one's count of new tokens."""
    draw = random.Random(0)
    prompts = [[draw.randint(0, 10000) for _ in range(draw.randint(SHORTEST, LONGEST))] for _ in range(REQUESTS)]
    return prompts, [draw.randint(SHORTEST, LONGEST) for _ in range(REQUESTS)]
