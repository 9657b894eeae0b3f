"""Sampled answers to 20 schemas, through the `openai` client, checked by the `jsonschema` package.

python -m benchmarks.serve.schemas [MODEL]
"""

import collections
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jsonschema
import openai

from benchmarks.serve.process import SMOLLM2, serving

SAMPLES, LIMIT = 10, 96
TEXT, WHOLE, FLAG = {"type": "string"}, {"type": "integer"}, {"type": "boolean"}


def record(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def several(items: Any, least: int, most: int) -> dict[str, Any]:
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


_TREE = record(value=WHOLE, children=several({"$ref": "#/$defs/tree"}, 0, 2))
_PETS = [record(kind={"const": "cat"}, lives=WHOLE), record(kind={"const": "dog"}, barks=FLAG)]
SCHEMAS = {
    "a person": record(name=TEXT, age=WHOLE | {"minimum": 0, "maximum": 120}),
    "an order": record(buyer=record(name=TEXT, address=record(city=TEXT)), items=several(record(count=WHOLE), 1, 2)),
    "a tree of numbers": {"$ref": "#/$defs/tree", "$defs": {"tree": _TREE}},
    "a colour": {"enum": ["red", "green", "light blue"]},
    "any setting": record(value={"enum": [1, -2.5, True, None, "off", [1, 2], {"a": "b"}]}),
    "a temperature below zero": record(
        degrees={"type": "number", "exclusiveMinimum": -40.5, "exclusiveMaximum": -0.25}
    ),
    "a multiple of seven": WHOLE | {"multipleOf": 7, "minimum": 100, "maximum": 999},
    "three to five short tags": several(TEXT | {"minLength": 2, "maxLength": 6}, 3, 5),
    "a point with a label": {"type": "array", "prefixItems": [WHOLE, WHOLE, TEXT], "items": False, "minItems": 3},
    "a product code": record(code=TEXT | {"pattern": "^[A-Z]{3}-[0-9]{4}$"}),
    "a meeting": record(day=TEXT | {"format": "date"}, id=TEXT | {"format": "uuid"}),
    "a pet": {"oneOf": _PETS},
    "a middle name, if any": record(middle={"anyOf": [TEXT, {"type": "null"}]}, known={"type": ["boolean", "null"]}),
    "a book": {"type": "object", "properties": {"title": TEXT, "pages": WHOLE, "read": FLAG}, "required": ["pages"]},
    "scores by name": {"type": "object", "additionalProperties": WHOLE | {"minimum": 1, "maximum": 5}},
    "a small even number": {"allOf": [WHOLE | {"minimum": 2}, {"maximum": 40}, {"multipleOf": 2}]},
    "a Chinese city": record(城市={"enum": ["北京", "上海", "广州"]}, 简称=TEXT | {"pattern": "^[一-龥]{1,3}$"}),
    "a Russian word": record(слово=TEXT | {"pattern": "^[а-я]{3,8}$"}, язык={"const": "русский"}),  # noqa: RUF001
    "a greeting": record(text={"enum": ["مرحبا", "नमस्ते", "こんにちは"]}, mood={"enum": ["😀", "👩‍🚀", "e\u0301"]}),
    "a path and a quotation": record(**{'say "hi"': TEXT | {"maxLength": 20}, "C:\\dir": {"const": "a\tb\n/"}}),
}


def main(model: str = SMOLLM2) -> None:
    with serving(model, "--no-warm-up") as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0, timeout=3600)

        def sample(name: str) -> list[Any]:
            messages = [{"role": "user", "content": f"Describe {name} in JSON."}]
            wanted = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMAS[name]}}
            options = {"n": SAMPLES, "temperature": 1, "seed": 0, "max_tokens": LIMIT, "response_format": wanted}
            return client.chat.completions.create(model=model, messages=messages, **options).choices

        with ThreadPoolExecutor(len(SCHEMAS)) as pool:
            answers = dict(zip(SCHEMAS, pool.map(sample, SCHEMAS), strict=True))

    total: collections.Counter[str] = collections.Counter()
    for name, choices in answers.items():
        validator = jsonschema.Draft202012Validator(SCHEMAS[name], format_checker=jsonschema.FormatChecker())
        outcomes = [_outcome(validator, choice) for choice in choices]
        total.update(outcomes)
        print(f"{name}: {dict(collections.Counter(outcomes))} {choices[0].message.content!r:.100}")
    print(dict(total))
    if total.keys() - {"valid", "cut"}:
        raise SystemExit("Some answers do not follow their schemas.")


def _outcome(validator: Any, choice: Any) -> str:
    if choice.finish_reason == "length":
        return "cut"
    return "valid" if validator.is_valid(json.loads(choice.message.content)) else f"invalid: {choice.message.content}"


if __name__ == "__main__":
    main(*sys.argv[1:])
