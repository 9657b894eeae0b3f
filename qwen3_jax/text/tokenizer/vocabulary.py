"""From a checkpoint's vocabulary files to a `tokenizers.Tokenizer`."""

from pathlib import Path

import pydantic
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from qwen3_jax.errors import Qwen3Error
from qwen3_jax.files import refuse_lfs_pointer
from qwen3_jax.text.files import read_json, read_text
from qwen3_jax.text.tokenizer.config import AddedToken, TokenizerConfig

# `vocab.json` and `merges.txt` do not say how text is cut into words: that goes with the tokenizer's class.
_QWEN_WORDS = "|".join(
    [
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)",
        r"[^\r\n\p{L}\p{N}]?\p{L}+",
        r"\p{N}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)

_TokenIds = pydantic.RootModel[dict[str, int]]


def read_vocabulary(folder: Path, config: TokenizerConfig) -> tokenizers.Tokenizer:
    if (folder / "tokenizer.json").exists():
        tokenizer = _from_tokenizer_json(folder / "tokenizer.json")
        _add_tokens(tokenizer, folder, config)
    elif (folder / "vocab.json").exists() and (folder / "merges.txt").exists():
        tokenizer = _from_merges(folder, config)
    else:
        raise Qwen3Error(
            f"{folder} has no tokenizer.json, nor vocab.json with merges.txt. Copy them from the base model, "
            "or use load_model, which needs no tokenizer."
        )
    tokenizer.encode_special_tokens = bool(config.split_special_tokens)
    return tokenizer


def _from_tokenizer_json(path: Path) -> tokenizers.Tokenizer:
    text = read_text(path)
    refuse_lfs_pointer(path)
    try:
        tokenizer = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # tokenizers raises nothing narrower.
        raise Qwen3Error(f"{path} is not a tokenizer ({error}). Fetch it again.") from None
    # Training scripts leave these set, and they would cut or pad prompts in silence.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _from_merges(folder: Path, config: TokenizerConfig) -> tokenizers.Tokenizer:
    if config.kind not in ("Qwen2Tokenizer", "GPT2Tokenizer"):
        raise Qwen3Error(
            f"{folder / 'tokenizer_config.json'}: tokenizer_class is {config.tokenizer_class!r}, and only "
            "Qwen2Tokenizer and GPT2Tokenizer can be built from vocab.json and merges.txt. Add a tokenizer.json."
        )
    vocab = read_json(folder / "vocab.json", _TokenIds).root
    lines = read_text(folder / "merges.txt").split("\n")
    merges = [line.partition(" ")[::2] for line in lines if line and not line.startswith("#version")]
    try:
        tokenizer = tokenizers.Tokenizer(models.BPE(vocab, merges))
    except Exception as error:
        raise Qwen3Error(f"{folder / 'merges.txt'} does not fit vocab.json ({error}). Fetch both again.") from None

    prefix_space = bool(config.add_prefix_space)
    tokenizer.decoder = decoders.ByteLevel()
    if config.kind == "GPT2Tokenizer":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space)
    else:
        tokenizer.normalizer = normalizers.NFC()
        words = pre_tokenizers.Split(tokenizers.Regex(_QWEN_WORDS), behavior="isolated")
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
    _add_tokens(tokenizer, folder, config)
    _add_ends(tokenizer, config)
    made = {*map("".join, merges), *(token.content for token in tokenizer.get_added_tokens_decoder().values())}
    _refuse_unmade(vocab, made, folder / "merges.txt")
    return tokenizer


def _refuse_unmade(vocab: dict[str, int], made: set[str], path: Path) -> None:
    """Any start of a list of merges is a valid one, so only the vocabulary can tell that the file was cut."""
    for token, token_id in vocab.items():
        if token not in made and any(token[:cut] in vocab and token[cut:] in vocab for cut in range(1, len(token))):
            raise Qwen3Error(
                f"{path} is cut short: no merge in it makes the token {token!r}, id {token_id} of vocab.json. "
                "Fetch it again, or add the model's tokenizer.json."
            )


def _add_ends(tokenizer: tokenizers.Tokenizer, config: TokenizerConfig) -> None:
    """`add_bos_token` and `add_eos_token`, which a `tokenizer.json` has built in."""
    wanted = {"bos_token": config.add_bos_token, "eos_token": config.add_eos_token}
    ids = {name: tokenizer.token_to_id(config.named_tokens.get(name, "")) for name in wanted if wanted[name]}
    if ends := {name: token_id for name, token_id in ids.items() if token_id is not None}:
        pieces = [piece for piece in ("bos_token", "$A", "eos_token") if piece == "$A" or piece in ends]
        tokenizer.post_processor = processors.TemplateProcessing(single=pieces, special_tokens=list(ends.items()))


def _add_tokens(tokenizer: tokenizers.Tokenizer, folder: Path, config: TokenizerConfig) -> None:
    added = config.added_tokens_decoder
    if not added and (folder / "added_tokens.json").exists():
        ids = read_json(folder / "added_tokens.json", _TokenIds).root
        added = {token_id: AddedToken(content=content) for content, token_id in ids.items()}

    known = tokenizer.get_added_tokens_decoder()
    for token_id, token in sorted(added.items()):
        if token_id not in known:
            tokenizer.add_tokens([tokenizers.AddedToken(**token.model_dump())])
        if (found := tokenizer.token_to_id(token.content)) != token_id:
            raise Qwen3Error(
                f"{folder}: the added token {token.content!r} should have id {token_id}, but the vocabulary gives it "
                f"{found}. The tokenizer's files come from different models; fetch them again."
            )

    special = {token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special}
    unmarked = [token for token in config.special_tokens if token not in special]
    tokenizer.add_special_tokens([token for token in unmarked if tokenizer.token_to_id(token) is not None])
