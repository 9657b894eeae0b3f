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


class TokenizerConfig(pydantic.BaseModel):
    tokenizer_class: str | None = None
    add_prefix_space: bool | None = None
    added_tokens_decoder: dict[int, AddedToken] = {}
    additional_special_tokens: list[str | AddedToken] | None = None
    bos_token: str | AddedToken | None = None
    eos_token: str | AddedToken | None = None
    pad_token: str | AddedToken | None = None
    unk_token: str | AddedToken | None = None
    chat_template: str | list[NamedTemplate] | None = None

    @classmethod
    def read(cls, folder: Path) -> "TokenizerConfig":
        """Older checkpoints keep some of the keys in `special_tokens_map.json`."""
        keys: dict[str, object] = {}
        for path in (folder / "special_tokens_map.json", folder / "tokenizer_config.json"):
            if path.exists():
                keys |= read_json(path, cls).model_dump(exclude_unset=True)
        return cls.model_validate(keys)

    @property
    def named_tokens(self) -> dict[str, str]:
        """`bos_token` and the like, as templates know them."""
        names = ("bos_token", "eos_token", "pad_token", "unk_token")
        return {name: _spelling(token) for name in names if (token := getattr(self, name))}

    @property
    def special_tokens(self) -> list[str]:
        return [*self.named_tokens.values(), *map(_spelling, self.additional_special_tokens or ())]


def _spelling(token: str | AddedToken) -> str:
    return token if isinstance(token, str) else token.content
