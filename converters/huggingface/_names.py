"""What each file of a folder is. The libraries go by its name, and so must we."""

import re

from ckptfmt._model.errors import CheckpointError
from ckptfmt._storage.files import is_url
from ckptfmt._storage.source import Source

FORMAT_NAME = "huggingface"
INDEX = ".index.json"
CONFIG = "config.json"
TRAINER_STATE = "trainer_state.json"
TRAINING_ARGS = "training_args.bin"

_STEM = r"(pytorch_)?model(_\d+)?|adapter_model|diffusion_pytorch_model"
_MODEL = re.compile(rf"(?P<stem>{_STEM})\.(?P<kind>safetensors|bin)(?P<index>\.index\.json)?")
_SHARD = re.compile(rf"({_STEM})-\d+-of-\d+\.(safetensors|bin)")
_OPTIMIZER = re.compile(r"optimizer(_\d+)?\.(pt|bin)")
_PICKLE = re.compile(
    r"(optimizer|scheduler|scaler|sampler|dl_state_dict|rng_state|random_states|custom_checkpoint"
    r"|training_args)(_\d+)*\.(pt|pth|bin|pkl)"
)
# Copied unread, so none may be a kind of file that holds weights or that gets unpickled.
_DOCUMENT = re.compile(
    r"[^/]+\.(json|txt|md|jinja|ya?ml|py|model(\.v\d+)?|spm|tiktoken|bpe|codes|vocab|tokenizer)"
    r"|LICEN[CS]E|NOTICE"
)


def _base(name: str) -> str:
    return name.rpartition("/")[2]


def is_optimizer(name: str) -> bool:
    return _OPTIMIZER.fullmatch(name) is not None


def is_pickle(name: str) -> bool:
    return _PICKLE.fullmatch(name) is not None


def is_document(name: str) -> bool:
    base = _base(name)
    return _DOCUMENT.fullmatch(base) is not None and not base.endswith(INDEX) and base[0] != "."


def is_adapter(name: str) -> bool:
    return _base(name).startswith("adapter_model")


def is_companion(name: str) -> bool:
    """Whether a file makes its folder more than a place where one model file happens to lie."""
    return name in (CONFIG, TRAINER_STATE) or is_pickle(name)


def is_replaceable(name: str) -> bool:
    """Whether an old file would be stale beside new weights. A config or a README would not."""
    is_weights = _MODEL.fullmatch(_base(name)) or _SHARD.fullmatch(_base(name))
    return bool(is_weights) or is_pickle(name) or name == TRAINER_STATE


def files_in(source: Source) -> list[str]:
    """The folder's entries, with those of a model's sub-folders in their place."""
    files = []
    for name in source.listing():
        inner: list[str] = []
        if not name.startswith(".") and (facts := source.facts(name)) and facts.is_folder:
            try:
                inner = source.member(name).listing()
            except CheckpointError:  # It stays a name that nothing reads, and is reported.
                if is_url(source.name):  # A dropped connection must not pass for that.
                    raise
        is_part = name == "additional_chat_templates" or any(n.endswith(CONFIG) for n in inner)
        # A Trainer's output folder has its earlier checkpoints inside.
        is_own_checkpoint = any(n == TRAINER_STATE or is_pickle(n) for n in inner)
        is_entered = inner and is_part and not is_own_checkpoint
        files += [f"{name}/{own}" for own in inner] if is_entered else [name]
    return files


def models_among(files: list[str]) -> dict[str, str]:
    """Each model's safetensors stem, such as "model_1" → the file that from_pretrained takes."""
    found = [(name, match) for name in files if (match := _MODEL.fullmatch(_base(name)))]
    found.sort(key=lambda item: (item[1]["kind"] == "bin", bool(item[1]["index"])))
    models: dict[str, str] = {}
    for name, match in found:
        folder = name.removesuffix(match[0])
        models.setdefault(folder + match["stem"].removeprefix("pytorch_"), name)
    order = sorted(models, key=lambda stem: ("/" in stem, is_adapter(stem), len(stem), stem))
    return {stem: models[stem] for stem in order}
