"""The stock training_args.bin, which is data, unlike a pickle that could run anything.

Loading the stock one imports transformers and accelerate, looks up members of their enums, and
fills the attributes of objects whose constructors are not called and that have no `__setstate__`.
"""

from typing import Any

from ckptfmt._frameworks.torch.harmless_records import is_harmless
from ckptfmt._model.records import Global, Record
from ckptfmt._model.tree import walk

_STOCK_CLASSES = {
    Global("transformers.training_args", "TrainingArguments"),
    Global("transformers.training_args_seq2seq", "Seq2SeqTrainingArguments"),
    Global("transformers.trainer_pt_utils", "AcceleratorConfig"),
    Global("accelerate.state", "PartialState"),
}
_STOCK_ENUMS = {
    Global("transformers.trainer_utils", "HubStrategy"),
    Global("transformers.trainer_utils", "IntervalStrategy"),
    Global("transformers.trainer_utils", "SaveStrategy"),
    Global("transformers.trainer_utils", "SchedulerType"),
    Global("transformers.trainer_utils", "FSDPOption"),
    Global("transformers.training_args", "OptimizerNames"),
    Global("accelerate.utils.dataclasses", "DistributedType"),
}


def foreign_classes(saved: Any) -> list[str]:
    """Return the names in a saved object that only trust can let through."""
    pickled = [value for _, value in walk(saved, ()) if type(value) in (Global, Record)]
    # A name that is called is judged with its call.
    called = {value.cls for value in pickled if type(value) is Record}
    names = set()
    for value in pickled:
        if is_harmless(value):
            continue
        if type(value) is Record and not _is_stock(value):
            names.add(str(value.cls))
        elif type(value) is Global and value not in called:
            names.add(str(value))
    return sorted(names)


def _is_stock(record: Record) -> bool:
    """Tell whether a record only fills a stock object's attributes, or looks up an enum."""
    if record.kwargs or record.items or record.entries:
        return False
    if record.cls in _STOCK_CLASSES:
        return record.new and not record.args and type(record.state) is dict
    is_lookup = len(record.args) == 1 and type(record.args[0]) is str and not record.new
    return record.cls in _STOCK_ENUMS and is_lookup and record.state is None
