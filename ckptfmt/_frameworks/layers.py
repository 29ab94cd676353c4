"""The terms in which a framework describes its layers: their names, layouts and connections.

Each framework's `layers.py` fills in one `LayerConventions`, and `layer_registry.py` lists them.
Most of these are Structs, which cost far less than dataclasses to define at start-up.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import takewhile

from msgspec import Struct

from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.tensor import Tensor

CONVOLUTIONS = ("conv", "depthwise", "conv_transpose")
# A kind of recurrent cell → its number of gates.
GATES = {"lstm": 4, "gru": 3, "rnn": 1}
RECURRENT_CELLS = tuple(GATES)


# Layouts. Each is described by the reversible rearrangements that lead to it from the reference
# layout, which is torch's. `_rules/layouts.py` turns them into steps, in either direction.


class Transposed(Struct, frozen=True):
    """The axes are reversed."""


class ChannelsLast(Struct, frozen=True):
    """This axis is a flattened feature map, whose channels vary fastest instead of slowest."""

    axis: int


class WindowFirst(Struct, frozen=True):
    """A convolution's window comes first, and then its two channel axes in this order."""

    channel_axes: tuple[int, int]


class WindowFlipped(Struct, frozen=True):
    """The window, which is all but the last two axes, runs backwards."""


class MultiplierAxis(Struct, frozen=True):
    """The last two axes of a depthwise kernel are its inputs and its depth multiplier."""


class HeadAxis(Struct, frozen=True):
    """This axis is cut in two: the attention heads, and the size of one."""

    axis: int


class GateOrder(Struct, frozen=True):
    """The gates, which are equal blocks of the first axis, come in this order."""

    order: tuple[int, ...]


class SeparateGates(Struct, frozen=True):
    """Each of `tensors` tensors is cut into one tensor for each gate."""

    gates: int
    tensors: int = 1


class Stacked(Struct, frozen=True):
    """This many vectors are the rows of one matrix."""

    rows: int


class Summed(Struct, frozen=True):
    """Each group of tensors, given by their positions, is one tensor: their sum."""

    groups: tuple[tuple[int, ...], ...]


Rearrangement = (
    Transposed
    | ChannelsLast
    | WindowFirst
    | WindowFlipped
    | MultiplierAxis
    | HeadAxis
    | GateOrder
    | SeparateGates
    | Stacked
    | Summed
)


class Form(Struct, frozen=True):
    """One framework's layout of one kind of weight.

    Attributes:
        rearrangements: what leads to it from the reference layout, in order.
        rank, count: the number of axes and of tensors in this layout, where those are fixed.
    """

    rearrangements: Sequence[Rearrangement] = ()
    rank: int | None = None
    count: int | None = None

    def having(self, kind: type) -> list[Rearrangement]:
        """Return its rearrangements of one class."""
        return [each for each in self.rearrangements if isinstance(each, kind)]


# The forms that frameworks share if they put inputs before outputs, and channels last.
CHANNELS_LAST_FORMS = {
    "dense": Form([Transposed()], rank=2),
    "dense_after_flatten": Form([ChannelsLast(1), Transposed()], rank=2),
    "dense_before_unflatten": Form([ChannelsLast(0), Transposed()], rank=2),
    "flattened": Form([ChannelsLast(0)], rank=1),
    "conv": Form([WindowFirst((1, 0))]),
    "embedding": Form(rank=2),
    "norm": Form(),
    "rnn": Form([Transposed()], rank=2),
    "rnn_bias": Form([Summed(((0, 1),))], rank=1, count=1),
    "attention_input": Form([Transposed(), HeadAxis(1)], rank=3),
    "attention_bias": Form([HeadAxis(0)], rank=2),
    "attention_output": Form([Transposed(), HeadAxis(0)], rank=3),
}


# Names.


class Template(Struct, frozen=True):
    """The names that a layer's tensors have within the layer.

    Attributes:
        kinds: all that a layer with these names can be.
        parts: a part of the layer → the names of its tensors, with spaces between them. The parts
            "kernel", "recurrent" and "output" are required where listed;
            "bias", "output_bias", "mean" and "var" may be absent. A norm's "kernel" is its gain,
            and a PReLU's its slope.
        is_half: whether it is one of two layers under one name, and so goes by its kernel's name.
        rank: the number of axes of its first tensor, where other layers can have these names.
    """

    kinds: tuple[str, ...]
    parts: Mapping[str, str]
    is_half: bool = False
    rank: int | None = None


@dataclass(frozen=True, eq=False)
class Layer:
    """A layer of a checkpoint.

    Attributes:
        kinds: all that it can be, as far as its file shows.
        parts: a part of the layer, as in a `Template` → the full names of its tensors.
    """

    name: str
    kinds: tuple[str, ...]
    parts: Mapping[str, tuple[str, ...]]

    @property
    def tensors(self) -> list[str]:
        """The names of the tensors of all its parts."""
        return [name for names in self.parts.values() for name in names]


# Connections.


class Effect(Enum):
    """What a node does to the arrangement of its input."""

    KEEPS = auto()  # It leaves the features, which are the last axis, in their order.
    MERGES = auto()  # It combines its inputs element by element.
    CONCATENATES = auto()
    FLATTENS = auto()
    RESHAPES = auto()
    PERMUTES = auto()
    MAKES_FEATURES = auto()  # Its result is no feature map, and never was one.
    OTHER = auto()


class Node(Struct, frozen=True):
    """A layer, with or without weights, in a file's account of its model.

    Attributes:
        inputs: the paths of the nodes whose results it takes.
        input_shape, output_shape: empty if it is unknown.
        obstacle: why no other framework's layer can take its place, if that is so.
    """

    inputs: Sequence[str]
    effect: Effect
    input_shape: Sequence[int | None] = ()
    output_shape: Sequence[int | None] = ()
    obstacle: str | None = None


class Wiring(Struct, frozen=True):
    """How a model's layers are connected. It is empty where the file doesn't say.

    Attributes:
        nodes: by their paths, in which "/" parts a nested model from its layers.
        classes: the path of a layer with weights → the name of its class.
        is_channels_last: whether every layer has its channels on the last axis.
        places: a weight's name → the steps to it in the file, whose lists number their layers.
        chains: the steps to those lists whose layers each feed the next.
    """

    nodes: Mapping[str, Node] = {}
    classes: Mapping[str, str] = {}
    is_channels_last: bool = True
    places: Mapping[str, tuple[str, ...]] = {}
    chains: Collection[tuple[str, ...]] = ()

    def is_chain(self, first: str, second: str) -> bool:
        """Tell whether two weights are in different layers of one of the chains."""
        steps = zip(self.places.get(first, ()), self.places.get(second, ()), strict=False)
        shared = tuple(step for step, _ in takewhile(lambda both: both[0] == both[1], steps))
        return shared in self.chains

    def enclosing(self, layer: str) -> str | None:
        """Return the path of the node that a layer is, or is within."""
        while layer and layer not in self.nodes:
            layer = layer.rpartition("/")[0]
        return layer or None

    def ancestors(self, *paths: str) -> set[str]:
        """Return the paths of all the nodes whose results flow into any of these."""
        ancestors: set[str] = set()
        waiting = list(paths)
        while waiting:
            if node := self.nodes.get(waiting.pop()):
                new = set(node.inputs) - ancestors
                ancestors |= new
                waiting += new
        return ancestors

    def nearest(self, path: str, among: Collection[str]) -> set[str]:
        """Return the last of some nodes on each way by which data flows into this one."""
        earlier = self.ancestors(path).intersection(among)
        return earlier - self.ancestors(*earlier)


@dataclass(frozen=True, kw_only=True, eq=False)
class LayerConventions:
    """What one framework calls its layers' weights, and how it lays them out.

    Attributes:
        name: what a `layout` step calls the framework.
        separator: what stands between the segments of a weight's name.
        telltale: a regular expression that is found in names which only this framework gives.
        templates: of these, a tensor belongs to the first that fits.
        dense_attention: the templates of attention that is built from dense layers. They count
            only if the other side's attention is one layer.
        automatic_name: a regular expression for the last segment of a name that the framework
            made up, by counting the layers of a class.
        counted_name: likewise for any segment that may have got its number in that way.
        forms: a `layout` step's kind → this framework's layout of it.
        alternative_layouts: a kind of layer → the framework whose layout it has instead under an
            option that no file records.
        class_kinds: a regular expression for the name of a layer's class → what it can be. Where
            the wiring has no class, the last segment of the layer's name stands for it.
        saves_in_order: whether it saves layers in the order in which the model made them.
        flattens_by_channel: whether it flattens a feature map channel by channel.
        has_unbiased_variance: whether its BatchNorm gathers the unbiased variance.
        respell: turns a weight's name into the form that the templates have.
        without_lookalikes: removes the layers that only seem to be what their names say.
        read_wiring: reads what a checkpoint says of how its layers are connected.
    """

    name: str
    separator: str
    telltale: str
    templates: Sequence[Template]
    dense_attention: Sequence[Template] = ()
    automatic_name: str = r"\d+"
    counted_name: str | None = None
    forms: Mapping[str, Form]
    alternative_layouts: Mapping[str, str] = field(default_factory=dict)
    class_kinds: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    saves_in_order: bool = False
    flattens_by_channel: bool = False
    has_unbiased_variance: bool = False
    respell: Callable[[str], str] = lambda name: name
    without_lookalikes: Callable[[list[Layer], Mapping[str, Tensor]], list[Layer]] = (
        lambda layers, weights: layers
    )
    read_wiring: Callable[[Checkpoint], Wiring] = lambda checkpoint: Wiring()
