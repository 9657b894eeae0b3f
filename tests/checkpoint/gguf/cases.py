"""What `makers.py` and the tests share."""

from pathlib import Path

STORED = Path(__file__).parent / "stored"
PROMPT = [(7 * i * i + 3 * i + 5) % 61 for i in range(16)]
TEXT = "<|im_start|>the café's 123 北京\n\n<think> the end<|im_end|>"
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
