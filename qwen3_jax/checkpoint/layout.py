"""The names of the files in a checkpoint's folder."""

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
TEMPLATES = "additional_chat_templates"
"""A folder with a `NAME.jinja` for each chat template but the default one."""

TOKENIZER_CONFIG = "tokenizer_config.json"
CHAT_TEMPLATE = "chat_template.jinja"

# Of sentence-transformers. `modules.json` names a further folder for each module.
MODULES = "modules.json"
PROMPTS = "config_sentence_transformers.json"
TRANSFORMER_MODULE = "sentence_bert_config.json"

TOKENIZER_FILES = (
    "tokenizer.json",
    TOKENIZER_CONFIG,
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
)
TEMPLATE_FILES = (CHAT_TEMPLATE, "chat_template.json", f"{TEMPLATES}/*.jinja")
EMBEDDING_FILES = (MODULES, PROMPTS, TRANSFORMER_MODULE)
COMPANIONS = (GENERATION_CONFIG, *TOKENIZER_FILES, *TEMPLATE_FILES, *EMBEDDING_FILES)
"""The files of the text side, as glob patterns. A conversion copies these as they are."""

SINGLE_FILE = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
ABOUT_WEIGHTS = (SHARD_INDEX, MODELOPT_CONFIG)

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"

MANIFEST = "qwen3_jax.json"
"""Marks an Orbax folder, and holds its format version."""
ORBAX_WEIGHTS = "weights"
"""A plain Orbax checkpoint of one pytree."""
ORBAX_MTP = "mtp"
"""Another, of the MTP head. A release that knows nothing of it opens the folder all the same."""
ORBAX_FOLDERS = (ORBAX_WEIGHTS, ORBAX_MTP)
ORBAX_TREE = "state"
