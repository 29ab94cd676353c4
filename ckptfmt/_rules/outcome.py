"""What rules did. It is apart from the engine, which a plain conversion doesn't import."""

from dataclasses import dataclass, field

from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.report import Change


@dataclass
class Outcome:
    """The checkpoint that rules made, and their account of it.

    Attributes:
        changes: what was made from what, in order.
        dropped: the flat names that a rule asked to drop.
        stranded: the flat name of each slot that could not follow its weight → why not.
        stranded_parameters: the flat name of each of those slots → the weight that it was of.
        chosen: the names that a rule spells out or gives steps, so the user vouches for them.
        spent: the identities of the tensors that others were made from.
    """

    checkpoint: Checkpoint
    changes: list[Change] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)
    stranded: dict[str, str] = field(default_factory=dict)
    stranded_parameters: dict[str, str] = field(default_factory=dict)
    chosen: set[str] = field(default_factory=set)
    spent: set[object] = field(default_factory=set)
