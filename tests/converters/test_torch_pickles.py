"""What else a pickle holds: plain data comes back, and other objects are never run."""

import argparse
import collections
import datetime
import decimal
import enum
import io
import pathlib
import pickle
import random
import sys
import types

import numpy as np
import pytest
import torch

import ckptfmt
from ckptfmt import Checkpoint, Global, Record, RefusedError, UnsupportedError
from tests.converters.helpers import (
    FORMATS,
    anatomy,
    assert_returns_as_saved,
    convert,
    rezip,
    save,
    there_and_back,
    torch_file,
)

SAFE_FOR_TORCH = {
    "atoms": [None, True, 1, 1.0, -0.0, float("inf"), 255, 256, -1, 2**31, -(2**63), 2**100, 1j],
    "text": ["", "é\n", b"\0\xff", bytearray(b"ab")],
    "containers": [(), [], {}, (1,), (1, 2, 3, 4), {3, 1}, {1: 2, (3, 4): 5, None: 6}],
    "ordered": collections.OrderedDict(b=1, a=2),
    "milestones": collections.Counter([30, 10, 30]),
    "torch": [torch.Size([2, 3]), torch.device("cuda", 1), torch.bfloat16, torch.get_rng_state()],
    "random": random.Random(0).getstate(),
}
CUBE = np.arange(24.0).reshape(2, 3, 4)
PLAIN = {
    "namespace": [argparse.Namespace(b=1, a=[2]), argparse.Namespace(), types.SimpleNamespace(a=1)],
    "paths": [pathlib.Path("/a/b"), pathlib.Path(), pathlib.PureWindowsPath("C:/a")],
    "defaultdict": [collections.defaultdict(f, a=[1]) for f in (list, dict, int, None)],
    "deque": [collections.deque([1, 2], 5), collections.deque([1]), collections.deque()],
    "builtins": [frozenset([1]), range(1, 9, 2), slice(1, None), b"", bytearray(), 2**3000],
    "types": [float, dict, np.float32],
    "times": [
        datetime.datetime(2020, 1, 2, 3, tzinfo=datetime.UTC),
        datetime.date(2020, 1, 2),
        datetime.timedelta(1, 2, 3),
        decimal.Decimal("1.10"),
    ],
    "scalars": [np.float64(0.1), np.int8(-3), np.True_, np.str_("é"), np.datetime64("2020-01-02")],
    "arrays": [CUBE, CUBE.T, CUBE.transpose(1, 0, 2), CUBE[:, ::2], CUBE[:0], np.array(1.5)],
    "odd arrays": [
        np.array(["a", "bc"]),
        np.array([(1, 2.0)], [("a", "i4"), ("b", "f8")]),
        np.array([{"a": 1}, None]),
        np.dtype("float32"),
    ],
    "numpy rng": np.random.RandomState(0).get_state(),
}


class Settings:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Attributes(dict):
    pass


class Layers(list):
    pass


class Wrapped(torch.Tensor):
    pass


class Mode(enum.Enum):
    FAST = 1


Point = collections.namedtuple("Point", "x y")


class Call:
    """Pickles as a call."""

    def __init__(self, function, *args):
        self.function, self.args = function, args

    def __reduce__(self):
        return self.function, self.args


def with_model(**others):
    return {"model": {"fc.weight": torch.ones(2)}, **others}


def with_pickle(data, folder):
    source = torch_file({}, folder)
    return rezip(source, lambda name, old: data if name.endswith("data.pkl") else old)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_what_weights_only_accepts_it_still_does(tmp_path, protocol):
    assert_returns_as_saved(with_model(**SAFE_FOR_TORCH), tmp_path, pickle_protocol=protocol)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("kind", PLAIN)
def test_plain_data_is_read_as_itself_and_goes_back_as_it_came(tmp_path, kind, protocol):
    saved = with_model(value=PLAIN[kind])
    options = {"weights_only": False, "pickle_protocol": protocol}
    checkpoint = assert_returns_as_saved(saved, tmp_path, **options)
    if kind != "types":
        assert anatomy(checkpoint.state["value"]) == anatomy(PLAIN[kind])


@pytest.mark.parametrize("format", FORMATS)
def test_objects_are_records_that_go_back_when_trusted(tmp_path, format):
    settings = Settings(mode=Mode.FAST, point=Point(1, 2), scale=torch.arange(3.0))
    settings.owner = settings.children = {"parent": settings}
    saved = with_model(
        settings=settings, again=settings, by_class={Settings: Attributes(a=Layers([1]))}
    )
    source = torch_file(saved, tmp_path)
    record = ckptfmt.load(source).state["settings"]
    assert (type(record), record.cls) == (Record, Global(__name__, "Settings"))
    back = torch.load(there_and_back(source, format, trust_records=True), weights_only=False)
    assert back["settings"] is back["again"] is back["settings"].owner["parent"]
    assert back["settings"].mode is Mode.FAST
    for name in ("point", "scale"):
        assert anatomy(getattr(back["settings"], name)) == anatomy(getattr(settings, name))
    assert anatomy(back["by_class"]) == anatomy(saved["by_class"])


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
def test_nothing_is_run(tmp_path, zipped):
    marker = tmp_path / "marker"
    saved = with_model(call=Call(open, str(marker), "w"))
    source = torch_file(saved, tmp_path, _use_new_zipfile_serialization=zipped)
    for format in FORMATS:
        ckptfmt.load(convert(source, tmp_path / format, format, trust_records=True)).close()
    assert not marker.exists()
    torch.load(tmp_path / "torch", weights_only=False)["call"].close()
    assert marker.exists()


def test_nothing_is_imported(tmp_path, monkeypatch):
    (tmp_path / "training_code.py").write_text("class Config: pass")
    monkeypatch.syspath_prepend(tmp_path)
    source = with_pickle(b"\x80\x02ctraining_code\nConfig\n)\x81.", tmp_path)
    record = ckptfmt.load(there_and_back(source, trust_records=True)).state["object"]
    assert record.cls == Global("training_code", "Config")
    assert "training_code" not in sys.modules


HIDING_PLACES = {
    "value": lambda call: call,
    "key": lambda call: {call: 1},
    "namespace": lambda call: argparse.Namespace(a=call),
    "object array": lambda call: np.array([call]),
    "torch value": lambda call: Call(torch.Size, [call]),
    "numpy call": lambda call: Call(np.dtype, call),
    "factory": lambda call: collections.defaultdict(print),
    "from type": lambda call: Call(torch._tensor._rebuild_from_type_v2, print, dict, (), {}),
}


@pytest.mark.parametrize("place", HIDING_PLACES)
def test_a_call_is_not_passed_along_untrusted(tmp_path, place):
    source = torch_file(with_model(value=HIDING_PLACES[place](Call(print, "ran"))), tmp_path)
    with pytest.raises(RefusedError, match="trust_records=True"):
        there_and_back(source)
    assert not (tmp_path / "back.pt").exists()
    assert b"builtins\nprint" not in there_and_back(source, allow_loss=True).read_bytes()
    assert b"builtins\nprint" in there_and_back(source, trust_records=True).read_bytes()


def test_allow_loss_writes_a_file_that_is_safe_to_open(tmp_path):
    saved = {"model": {"fc.weight": torch.ones(2).as_subclass(Wrapped)}, "settings": Settings()}
    report = ckptfmt.convert(torch_file(saved, tmp_path), tmp_path / "out.pt", allow_loss=True)
    assert len(report.dropped) == 2
    assert "Wrapped" in report.dropped[0]
    assert "Settings" in report.dropped[1]
    back = torch.load(tmp_path / "out.pt", weights_only=True)
    assert anatomy(back) == anatomy(with_model(settings=None))


def test_a_tensor_subclass_is_a_weight(tmp_path):
    saved = {"fc.weight": torch.ones(2).as_subclass(Wrapped)}
    source = torch_file(saved, tmp_path)
    assert list(ckptfmt.load(source).weights) == ["fc.weight"]
    back = torch.load(there_and_back(source, trust_records=True), weights_only=False)
    assert type(back["fc.weight"]) is Wrapped


def test_a_list_that_holds_itself_is_refused(tmp_path):
    loop = []
    loop.append(loop)
    with pytest.raises(UnsupportedError, match="contains itself"):
        ckptfmt.load(torch_file(with_model(loop=loop), tmp_path))


def test_an_object_among_its_own_arguments_is_not_written(tmp_path):
    record = Record(Global("torch", "Size"))
    record.args = ([record],)
    with pytest.raises(UnsupportedError, match="own arguments"):
        save(Checkpoint(state={"loop": record}), tmp_path / "out.pt")


def test_a_pickle_that_doubles_at_each_level_is_refused(tmp_path):
    value = [0]
    for _ in range(60):
        value = [value, value]
    with pytest.raises(UnsupportedError, match="repeats its parts"):
        ckptfmt.load(with_pickle(pickle.dumps(value), tmp_path))


def test_python_2_strings(tmp_path):
    source = with_pickle(b"\x80\x02}(U\x04nameU\x02\xc3\xa9U\x03rawU\x01\xffu.", tmp_path)
    assert ckptfmt.load(source).state == {"name": "é", "raw": b"\xff"}


def test_python_2_pickled_the_bytes_of_numpy_values_as_strings(tmp_path):
    dtype = b"cnumpy\ndtype\n(U\x02u1K\x00K\x01tR"
    dtype += b"(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
    scalar = b"cnumpy.core.multiarray\nscalar\n(" + dtype + b"U\x01atR"
    array = b"cnumpy.core.multiarray\n_reconstruct\n(cnumpy\nndarray\n(K\x00tU\x01btR"
    array += b"(K\x01(K\x02t" + dtype + b"\x89U\x02\xc3\xa9tb"
    data = b"\x80\x02}(U\x01s" + scalar + b"U\x01a" + array + b"u."
    expected = pickle.loads(data, encoding="latin1")
    state = ckptfmt.load(with_pickle(data, tmp_path)).state
    assert type(state["s"]) is np.uint8
    assert state["s"] == expected["s"]
    assert state["a"].tolist() == expected["a"].tolist() == [0xC3, 0xA9]


def test_a_garbled_pickle_gives_only_our_errors():
    model = torch.nn.Linear(2, 2)
    saved = {"model": model.state_dict(), "optimizer": torch.optim.Adam([model.bias]).state_dict()}
    stream = io.BytesIO()
    # The legacy container has no CRC to stop the damage short of the reader.
    torch.save(saved | {"more": PLAIN["scalars"]}, stream, _use_new_zipfile_serialization=False)
    generator, refused = random.Random(0), 0
    for _ in range(400):
        data = bytearray(stream.getvalue())
        data[generator.randrange(len(data))] = generator.choice(b"\0\1\2\3K()]}NRbhqtu\x85\x88\xff")
        try:
            convert(io.BytesIO(data), io.BytesIO(), "torch", trust_records=True)
        except ckptfmt.CheckpointError:
            refused += 1
    assert 0 < refused < 400
