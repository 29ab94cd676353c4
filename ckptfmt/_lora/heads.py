"""The config of a base that an adapter gives a head for another task."""

import re
from collections.abc import Mapping
from typing import Any

from ckptfmt._model.tensor import Tensor

_CLASS_ENDINGS = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
_CLASS_ENDING = re.compile(r"(For[A-Z]\w*|LMHeadModel|Model)$")
# The weights that have a row for each label.
PER_LABEL = re.compile(r"(^|\.)(classifier(\.out_proj)?|score|classification_head\.out_proj)\.\w+$")
_MOST_LABELS = 2**20


def with_head(
    config: dict[str, Any], trained: Mapping[str, Tensor], task: str | None
) -> dict[str, Any]:
    """Return a config with the class and the number of labels that the trained weights are for."""
    config = dict(config)
    classes = config.get("architectures")
    if task in _CLASS_ENDINGS and type(classes) is list:
        ending = _CLASS_ENDINGS[task]
        config["architectures"] = [_CLASS_ENDING.sub(ending, str(name)) for name in classes]
    counts = {t.shape[0] for name, t in trained.items() if PER_LABEL.search(name) and t.ndim}
    labels = config.get("id2label")
    # A config that lists no labels has two.
    stated = len(labels) if type(labels) is dict else 2
    count = counts.pop() if len(counts) == 1 else stated
    if count != stated and count <= _MOST_LABELS:
        config["id2label"] = {str(number): f"LABEL_{number}" for number in range(count)}
        config["label2id"] = {f"LABEL_{number}": number for number in range(count)}
        config.pop("num_labels", None)
    return config
