"""What each file of a folder is. The libraries go by its name, and so must we."""

import re

from ckptfmt._model.errors import CheckpointError
from ckptfmt._storage.files import is_url
from ckptfmt._storage.source import Source
from ckptfmt.converters.safetensors.model_folder import (
    CONFIG,
    INDEX_SUFFIX,
    is_adapter,
    is_training_state,
)

FORMAT_NAME = "huggingface"
ADAPTER_CONFIG = "adapter_config.json"
PIPELINE_INDEX = "model_index.json"
SENTENCE_MODULES = "modules.json"
CHAT_TEMPLATES = "additional_chat_templates"

_OPTIMIZER = re.compile(r"optimizer(_\d+)?\.(pt|bin)")
# Copied unread, so none may be a kind of file that holds weights or that gets unpickled.
_DOCUMENT = re.compile(
    r"[^/]+\.(json|txt|md|jinja|ya?ml|py|model(\.v\d+)?|spm|tiktoken|bpe|codes|vocab|tokenizer)"
    r"|LICEN[CS]E|NOTICE"
)
_CONFIG = re.compile(
    r"((adapter|generation|tokenizer|(video_)?preprocessor|processor|quantize|quantization"
    r"|scheduler|sentence_bert)_)?config\.json|(model_index|config_sentence_transformers)\.json"
)
_PUBLIC = re.compile(
    r"(tokenizer|special_tokens_map|added_tokens|normalizer|tekken|chat_template|modules"
    r"|quanto_qmap|hf_quant_config)\.json"
    r"|(.*[-_])?vocab([-_].*)?\.(json|txt)|merges\.txt|(LICEN[CS]E|NOTICE)(\.txt|\.md)?"
    r"|.*\.(jinja|model(\.v\d+)?|spm|tiktoken|bpe|codes|vocab|tokenizer)"
)
_TOKENIZER_FILE = re.compile(
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab|chat_template)\.json"
    r"|(vocab|merges)\.txt|chat_template\.jinja|(tokenizer|spiece|sentencepiece\.bpe)\.model"
)
_MODELLING_CODE = re.compile(
    r"(modeling|configuration|tokenization|(image_|video_)?processing|feature_extraction)_.*\.py"
)


def base_name(name: str) -> str:
    return name.rpartition("/")[2]


def folder_prefix(name: str) -> str:
    """Return the sub-folder that a name lies in, with its slash; empty at the top."""
    return name.removesuffix(base_name(name))


def is_optimizer(name: str) -> bool:
    return _OPTIMIZER.fullmatch(name) is not None


def is_document(name: str) -> bool:
    """Tell whether a file is kept byte for byte, as a config or a tokenizer's files are."""
    base = base_name(name)
    if base.startswith(".") or base.endswith(INDEX_SUFFIX):
        return False
    return _DOCUMENT.fullmatch(base) is not None


def is_config(name: str) -> bool:
    """Tell whether a file is a JSON object of the settings that a model is loaded with."""
    return _CONFIG.fullmatch(base_name(name)) is not None


def is_public(name: str) -> bool:
    """Tell whether a file is a config, a tokenizer's or a licence."""
    return is_config(name) or _PUBLIC.fullmatch(base_name(name)) is not None


def is_tokenizer(name: str) -> bool:
    return _TOKENIZER_FILE.fullmatch(name) is not None


def is_modelling_code(name: str) -> bool:
    return _MODELLING_CODE.fullmatch(base_name(name)) is not None


def config_of(stem: str) -> str:
    """Return the name of the config of the model with this stem."""
    return folder_prefix(stem) + (ADAPTER_CONFIG if is_adapter(stem) else CONFIG)


def files_in(folder: Source) -> list[str]:
    """Return a folder's entries, with those of the model's sub-folders in their place."""
    files = []
    for name in folder.listing():
        contents = _subfolder_listing(folder, name)
        if contents and _is_part_of_model(name, contents):
            files += [f"{name}/{inner}" for inner in contents]
        else:
            files.append(name)
    return files


def _subfolder_listing(folder: Source, name: str) -> list[str]:
    """Return the names in an entry, if it is a folder that is neither hidden nor unreadable."""
    info = None if name.startswith(".") else folder.facts(name)
    if info is None or not info.is_folder:
        return []
    try:
        return folder.member(name).listing()
    except CheckpointError:
        if is_url(folder.name):  # A dropped connection must not pass for an unreadable folder.
            raise
        return []  # It stays a name that nothing reads, and is reported.


def _is_part_of_model(subfolder: str, contents: list[str]) -> bool:
    # A Trainer's output folder has its earlier checkpoints inside.
    if any(map(is_training_state, contents)):
        return False
    return subfolder == CHAT_TEMPLATES or any(name.endswith(CONFIG) for name in contents)
