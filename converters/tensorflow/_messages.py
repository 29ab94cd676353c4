"""TensorFlow's protobuf messages, read by their fields' numbers."""

from collections import defaultdict
from typing import Any

from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet

from ckptfmt._frameworks.tensorflow.graph import Attribute, Node, SlotLink
from ckptfmt._model.errors import InvalidFileError
from ckptfmt._storage.source import parsing


class Message:
    """A message's fields. One that is absent is zero or empty."""

    def __init__(self, data: bytes) -> None:
        self._values: dict[int, list[Any]] = defaultdict(list)
        with parsing("the TensorFlow checkpoint"):
            for field in UnknownFieldSet(Empty.FromString(data)):
                self._values[field.field_number].append(field.data)

    def has(self, field: int, kind: type) -> bool:
        return any(type(value) is kind for value in self._values[field])

    def number(self, field: int) -> int:
        return int([0, *self._all(field, int)][-1])

    def text(self, field: int) -> str:
        return as_text([b"", *self._all(field, bytes)][-1])

    def message(self, field: int) -> "Message":
        return Message(b"".join(self._all(field, bytes)))

    def messages(self, field: int) -> list["Message"]:
        return list(map(Message, self._all(field, bytes)))

    def _all(self, field: int, kind: type) -> list[Any]:
        if not all(type(value) is kind for value in self._values[field]):
            raise InvalidFileError("the TensorFlow checkpoint has a field of the wrong type")
        return self._values[field]


def as_text(name: bytes) -> str:
    with parsing("a name in the TensorFlow checkpoint"):
        return name.decode()


def object_graph(data: bytes) -> list[Node]:
    """Return the nodes of a TrackableObjectGraph. The first is the root."""
    nodes = [
        Node(
            children={child.text(2): child.number(1) for child in node.messages(1)},
            attributes=[Attribute(*map(item.text, (1, 2, 3))) for item in node.messages(2)],
            slots=[SlotLink(s.number(1), s.text(2), s.number(3)) for s in node.messages(3)],
        )
        for node in Message(data).messages(1)
    ]
    linked = [0, *(number for node in nodes for number in node.children.values())]
    linked += [end for node in nodes for link in node.slots for end in (link.owner, link.value)]
    if max(linked) >= len(nodes):
        raise InvalidFileError("the TensorFlow checkpoint's object graph is cut short")
    return nodes
