"""What `tokenizer_config.json` says."""

from pathlib import Path

import pydantic

from qwen3_jax.text.files import read_json


class AddedToken(pydantic.BaseModel):
    content: str
    special: bool = False
    normalized: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False


class NamedTemplate(pydantic.BaseModel):
    name: str
    template: str


_Token = str | AddedToken

# The tokens that a tokenizer's class takes to be <|endoftext|>, where the files do not name them.
_ASSUMED_END_OF_TEXT = {
    "Qwen2Tokenizer": ("eos_token", "pad_token", "unk_token"),
    "GPT2Tokenizer": ("bos_token", "eos_token", "unk_token"),
}


class TokenizerConfig(pydantic.BaseModel, extra="allow"):
    tokenizer_class: str | None = None
    add_prefix_space: bool | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool | None = None
    split_special_tokens: bool | None = None
    added_tokens_decoder: dict[int, AddedToken] = {}
    additional_special_tokens: list[_Token] | None = None
    extra_special_tokens: list[_Token] | dict[str, _Token] | None = None
    bos_token: _Token | None = None
    eos_token: _Token | None = None
    pad_token: _Token | None = None
    unk_token: _Token | None = None
    sep_token: _Token | None = None
    cls_token: _Token | None = None
    mask_token: _Token | None = None
    chat_template: str | list[NamedTemplate] | dict[str, str] | None = None

    @classmethod
    def read(cls, folder: Path) -> "TokenizerConfig":
        """As in transformers, `special_tokens_map.json` wins over a config without `added_tokens_decoder`."""
        path, legacy = folder / "tokenizer_config.json", folder / "special_tokens_map.json"
        keys = read_json(path, cls).model_dump(exclude_unset=True) if path.exists() else {}
        if "added_tokens_decoder" not in keys and legacy.exists():
            keys |= read_json(legacy, cls).model_dump(exclude_unset=True)
        assumed = _ASSUMED_END_OF_TEXT.get(cls.model_validate(keys).kind, ())
        return cls.model_validate(dict.fromkeys(assumed, "<|endoftext|>") | keys)

    @property
    def kind(self) -> str:
        return (self.tokenizer_class or "").removesuffix("Fast")

    @property
    def templates(self) -> dict[str, str]:
        if isinstance(self.chat_template, list):
            return {named.name: named.template for named in self.chat_template}
        return {"default": self.chat_template} if isinstance(self.chat_template, str) else self.chat_template or {}

    @property
    def named_tokens(self) -> dict[str, str]:
        """`bos_token` and the like, as templates know them. A model may have names of its own."""
        tokens = {name: token for name, token in self if name.endswith("_token") and isinstance(token, _Token)}
        if isinstance(self.extra_special_tokens, dict):
            tokens |= self.extra_special_tokens
        return {name: _spelling(token) for name, token in tokens.items() if token}

    @property
    def special_tokens(self) -> list[str]:
        lists = (self.additional_special_tokens, self.extra_special_tokens)
        unnamed = [token for tokens in lists if isinstance(tokens, list) for token in tokens]
        return [*self.named_tokens.values(), *map(_spelling, unnamed)]


def _spelling(token: _Token) -> str:
    return token if isinstance(token, str) else token.content
