"""Which files belong together: those whose names differ only in the rank."""

import re
from typing import NamedTuple

from ckptfmt._storage.source import Source, errors_at, parsing
from ckptfmt.converters import torch
from ckptfmt.converters.fsdp._dtensors import Piece, pieces_in
from ckptfmt.converters.torch import saved_objects

_NUMBER = re.compile(r"[0-9]{1,9}")
_NAMED_RANK = re.compile(r"(?i)rank[-_=]?([0-9]{1,9})")


class Family(NamedTuple):
    """What the names of the ranks' files have before and after the rank."""

    prefix: str
    suffix: str

    def members(self, names: list[str]) -> dict[int, str]:
        """Return its files among these, by rank and in that order."""
        pattern = re.compile(f"{re.escape(self.prefix)}({_NUMBER.pattern}){re.escape(self.suffix)}")
        matches = filter(None, map(pattern.fullmatch, names))
        return dict(sorted((int(match[1]), match[0]) for match in matches))

    @property
    def key(self) -> str:
        """What its files hold, by their name: "optim" for optim_world_size_8_rank_0.pt."""
        return re.sub(r"(?i)[\W_]*(world_size.*|rank.?)?$", "", self.prefix, count=1) or self.suffix


def has_pieces(file: Source) -> bool:
    """Tell whether a torch file has a part of some tensor."""
    return _first_piece(file) is not None


def _first_piece(file: Source) -> Piece | None:
    with errors_at(file.name), parsing("a DTensor"):
        return next(pieces_in(file.once(saved_objects.load)), None)


def family_of(file: Source, name: str) -> Family | None:
    """Return the family of a rank's file, or None if its name has no number that is its rank."""
    if named := _NAMED_RANK.search(name):
        return Family(name[: named.start(1)], name[named.end(1) :])
    piece = _first_piece(file) if torch.pickle_mentions(file, b"DTensorSpec") else None
    if piece is None or piece.coordinate is None:
        return None
    numbers = list(_NUMBER.finditer(name))
    rank = piece.rank_at(piece.coordinate)
    numbers = [number for number in numbers if int(number[0]) == rank] or numbers
    return Family(name[: numbers[-1].start()], name[numbers[-1].end() :]) if numbers else None


def families_in(folder: Source) -> list[Family]:
    """Return the families of a folder's torch files."""
    names = [name for name in folder.listing() if name.endswith(torch.FORMAT.suffixes)]
    families = []
    taken: set[str] = set()
    for name in filter(_NUMBER.search, names):
        if name in taken:
            continue
        with folder.member(name) as file:
            family = family_of(file, name)
        if family is not None:
            families.append(family)
            taken.update(family.members(names).values())
    return families
