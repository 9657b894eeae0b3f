"""From a GGUF file's keys to the files of its tokenizer, its chat templates and its defaults for generating."""

import functools
import json
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import pydantic
import tokenizers
from gguf import TokenType
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from qwen3_jax.checkpoint import layout
from qwen3_jax.config.validation import validate
from qwen3_jax.errors import Qwen3Error

_PREFIX, _TEMPLATE = "tokenizer.ggml.", "tokenizer.chat_template"
_SPACE = "▁"
_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


class _Splitting(NamedTuple):
    """How text is cut into words. A file only names the rule."""

    patterns: tuple[str, ...]
    nfc: bool = False
    whole_words_first: bool = False


def _words(letters: str, digits: str) -> str:
    return rf"{_ENDINGS}|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_BLANKS}"


_LLAMA3 = (_words(r"\p{L}", r"\p{N}{1,3}"),)
_SPLITTINGS = {
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _Splitting((_words(r"\p{L}", r"\p{N}"),), nfc=True)),
    "qwen35": _Splitting((_words(r"\p{L}\p{M}", r"\p{N}"),), nfc=True),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), _Splitting(_LLAMA3, whole_words_first=True)),
    **dict.fromkeys(("dbrx", "smaug-bpe"), _Splitting(_LLAMA3)),
    **dict.fromkeys(("smollm", "starcoder", "refact"), _Splitting((r"\p{N}", _GPT2))),
    "gpt-2": _Splitting((_GPT2,)),
}
# A file has room for few end tokens, so llama.cpp also knows them by their spelling.
_END_TOKENS = ("<|im_end|>", "<|endoftext|>", "<|end|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>")
# A file does not say which tokens take the blanks that follow them. All of Phi-3's added ones do, but for these.
_LEAVE_BLANKS = ("<unk>", "<s>", "<|endoftext|>")
_SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty"} | {
    n: n for n in ("top_k", "top_p", "min_p")
}


class _VocabularyKeys(pydantic.BaseModel):
    model: Literal["gpt2", "llama"]
    pre: str = "default"
    tokens: list[str]
    token_type: list[int]
    merges: list[str] = []
    scores: list[float] = []
    add_space_prefix: bool = True
    nfc: bool = pydantic.Field(False, alias="normalizer.nfc")
    lowercase: Literal[False] = pydantic.Field(False, alias="normalizer.lowercase")
    strip_accents: Literal[False] = pydantic.Field(False, alias="normalizer.strip_accents")
    add_bos_token: bool | None = None
    add_eos_token: bool = False
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    eot_token_id: int | None = None
    eom_token_id: int | None = None
    padding_token_id: int | None = None
    unknown_token_id: int | None = None

    def spelling(self, name: str) -> str | None:
        token = getattr(self, f"{name}_token_id")
        return self.tokens[token] if token is not None and 0 <= token < len(self.tokens) else None

    def of_type(self, *types: TokenType) -> list[str]:
        return [token for token, kind in zip(self.tokens, self.token_type, strict=True) if kind in types]


def text_files(keys: Mapping[str, Any]) -> dict[str, str]:
    """Their contents, by name. There are none for a model that has no vocabulary."""
    own = {key.removeprefix(_PREFIX): value for key, value in keys.items() if key.startswith(_PREFIX)}
    if own.get("model") in (None, "none", "no_vocab"):
        return {}
    vocabulary = validate(_VocabularyKeys, own, _PREFIX.rstrip("."))
    if vocabulary.model == "gpt2" and vocabulary.pre not in _SPLITTINGS:
        raise Qwen3Error(
            f"{_PREFIX}pre is {vocabulary.pre!r:.40}, a rule for splitting text that is not implemented. "
            f"Those that are: {', '.join(_SPLITTINGS)}"
        )
    try:
        tokenizer = _tokenizer(vocabulary, keys["general.architecture"] == "phi3" and vocabulary.model == "llama")
    except Exception as error:  # tokenizers raises nothing narrower.
        raise Qwen3Error(f"its vocabulary is damaged ({error}). Download or copy it again") from None
    names = {"bos_token": "bos", "eos_token": "eos", "pad_token": "padding", "unk_token": "unknown"}
    # Naming an ordinary token here would make it a special one, which text is cut at.
    added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    config: dict[str, Any] = {
        key: token for key, name in names.items() if (token := vocabulary.spelling(name)) in added
    }
    templates = {
        key[len(_TEMPLATE) + 1 :] or "default": keys[key] for key in keys if f"{key}.".startswith(f"{_TEMPLATE}.")
    }
    if templates:
        named = [{"name": name, "template": template} for name, template in templates.items()]
        config["chat_template"] = templates["default"] if templates.keys() == {"default"} else named
    return {
        "tokenizer.json": tokenizer.to_str(),
        layout.TOKENIZER_CONFIG: json.dumps(config | {"tokenizer_class": "PreTrainedTokenizerFast"}, indent=2),
        layout.GENERATION_CONFIG: json.dumps(_generation_fields(keys, vocabulary), indent=2),
    }


def _tokenizer(keys: _VocabularyKeys, is_phi3s: bool) -> tokenizers.Tokenizer:
    # Unused tokens at the end only pad the list to the embedding's rows.
    size = 1 + max(token for token, kind in enumerate(keys.token_type) if kind != TokenType.UNUSED)
    ids = {token: number for number, token in enumerate(keys.tokens[:size])}
    tokenizer = _byte_level(keys, ids) if keys.model == "gpt2" else _sentence_piece(keys, ids)
    for special, types in ((True, (TokenType.CONTROL, TokenType.UNKNOWN)), (False, (TokenType.USER_DEFINED,))):
        added = functools.partial(tokenizers.AddedToken, special=special, normalized=False)
        tokenizer.add_tokens([added(t, rstrip=is_phi3s and t not in _LEAVE_BLANKS) for t in keys.of_type(*types)])
    usual_bos = keys.model == "llama" or _SPLITTINGS[keys.pre].whole_words_first
    wanted = {"bos": usual_bos if keys.add_bos_token is None else keys.add_bos_token, "eos": keys.add_eos_token}
    if ends := {name: ids[token] for name in wanted if wanted[name] and (token := keys.spelling(name))}:
        pieces = [piece for piece in ("bos", "$A", "eos") if piece == "$A" or piece in ends]
        tokenizer.post_processor = processors.TemplateProcessing(single=pieces, special_tokens=list(ends.items()))
    return tokenizer


def _byte_level(keys: _VocabularyKeys, ids: dict[str, int]) -> tokenizers.Tokenizer:
    rule, merges = _SPLITTINGS[keys.pre], [merge.partition(" ")[::2] for merge in keys.merges]
    tokenizer = tokenizers.Tokenizer(models.BPE(ids, merges, ignore_merges=rule.whole_words_first))
    if rule.nfc or keys.nfc:
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(tokenizers.Regex(pattern), behavior="isolated") for pattern in rule.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([*splits, to_bytes]), decoders.ByteLevel()
    return tokenizer


def _sentence_piece(keys: _VocabularyKeys, ids: dict[str, int]) -> tokenizers.Tokenizer:
    """It has no list of merges: any two pieces join if they make a token, that with the best score first."""
    best_first = sorted(keys.of_type(TokenType.NORMAL), key=lambda token: -keys.scores[ids[token]])
    pairs = ((token[:cut], token[cut:]) for token in best_first for cut in range(1, len(token)))
    merges = [(left, right) for left, right in pairs if left in ids and right in ids]
    tokenizer = tokenizers.Tokenizer(models.BPE(ids, merges, unk_token=keys.spelling("unknown"), byte_fallback=True))
    first = [normalizers.NFC()] * keys.nfc + [normalizers.Prepend(_SPACE)] * keys.add_space_prefix
    tokenizer.normalizer = normalizers.Sequence([*first, normalizers.Replace(" ", _SPACE)])
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * keys.add_space_prefix)
    return tokenizer


def _generation_fields(keys: Mapping[str, Any], vocabulary: _VocabularyKeys) -> dict[str, Any]:
    fields = {new: keys[key] for old, new in _SAMPLING.items() if (key := f"general.sampling.{old}") in keys}
    named = filter(None, map(vocabulary.spelling, ("eos", "eot", "eom")))
    ends = dict.fromkeys([*named, *(token for token in vocabulary.of_type(TokenType.CONTROL) if token in _END_TOKENS)])
    samples = bool(fields.keys() - {"repetition_penalty"}) and fields.get("temperature") != 0
    return fields | {"do_sample": samples, "eos_token_id": [vocabulary.tokens.index(token) for token in ends]}
