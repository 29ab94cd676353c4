"""What a Keras 3 file's layout has no place for."""

from dataclasses import replace

import numpy as np
import pytest

import ckptfmt
from ckptfmt import RefusedError
from tests.converters.helpers import (
    convert,
    save,
    training_checkpoint,
)
from tests.frameworks.keras.models import (
    MARKS,
    SUFFIXES,
    X,
    datasets,
)

pytestmark = MARKS


def test_what_has_no_keras_3_layout_is_refused_with_the_way_out(files, tmp_path, run):
    bare, whole = ckptfmt.load(files[".weights.h5"]), ckptfmt.load(files[".keras"])
    fewer = replace(whole, weights=dict(list(whole.weights.items())[1:]))
    for checkpoint in (training_checkpoint(), ckptfmt.load(files[".h5"]), bare, fewer):
        with pytest.raises(RefusedError, match=r'ckptfmt\.reset\("fresh\.keras"'):
            save(checkpoint, tmp_path / "out.keras")
    refused = run("convert", files[".h5"], tmp_path / "out.keras", status=1)
    assert "ckptfmt reset fresh.keras" in refused.output
    assert not list(tmp_path.iterdir())


def test_what_keras_drops_is_not_counted_as_written(files, tmp_path):
    whole = ckptfmt.load(files[".keras"])
    optimizers = {**whole.optimizers, "other": whole.optimizers["main"]}
    more = replace(whole, weights={**whole.weights, "w": X}, optimizers=optimizers, step=1000)
    plain = ckptfmt.convert(files[".keras"], tmp_path / "plain.keras")
    report = ckptfmt.convert(save(more, tmp_path / "more"), tmp_path / "a.keras", allow_loss=True)
    assert (report.weights, report.slots, report.step) == (plain.weights, plain.slots, None)


def test_what_keras_cannot_hold_is_listed(files, tmp_path):
    whole = ckptfmt.load(files[".keras"])
    more = replace(whole, weights={**whole.weights, "w": X}, epoch=3, state={"seed": 1})
    with pytest.raises(RefusedError, match=r"(?s)weight w.*state 'seed'.*epoch 3"):
        save(more, tmp_path / "out.keras")
    with pytest.raises(RefusedError, match="the config"):
        save(whole, tmp_path / "out.weights.h5")
    out = convert(files[".keras"], tmp_path / "out.weights.h5", allow_loss=True)
    assert datasets(out) == datasets(files[".weights.h5"])


@pytest.mark.parametrize("change", [{"amsgrad": True}, {"learning_rate": 0.5}, {"lr": 0.5}])
def test_settings_that_keras_would_not_honour_are_refused(files, tmp_path, change):
    whole = ckptfmt.load(files[".keras"])
    [group] = whole.optimizers["main"].groups
    group = replace(group, hyperparameters={**group.hyperparameters, **change})
    changed = replace(whole.optimizers["main"], groups=[group])
    with pytest.raises(RefusedError, match=r"amsgrad|learning rate|'lr'"):
        save(replace(whole, optimizers={"main": changed}), tmp_path / "out.keras")


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    ("state", "lost"),
    [
        ({"variables": [1, 2]}, "state 'variables'"),
        ({"assets": "on the shelf"}, "state 'assets'"),
        ({"assets": {"table": ckptfmt.Tensor(X)}}, "asset 'table'"),
    ],
)
def test_other_state_under_one_of_the_reader_s_keys_is_listed(files, tmp_path, suffix, state, lost):
    with pytest.raises(RefusedError, match=lost):
        save(replace(ckptfmt.load(files[suffix]), state=state), tmp_path / f"out{suffix}")


def test_a_file_of_weights_has_no_place_for_an_asset(files, tmp_path):
    state = {"assets": {"vocabulary.txt": ckptfmt.Tensor(np.frombuffer(b"a\nb", np.uint8))}}
    with pytest.raises(RefusedError, match=r"asset 'vocabulary\.txt'"):
        save(replace(ckptfmt.load(files[".weights.h5"]), state=state), tmp_path / "a.weights.h5")
