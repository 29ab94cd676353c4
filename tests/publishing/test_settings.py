"""The settings that weights need travel with them, less what is private."""

import json

import numpy as np
import onnx
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import ckptfmt
from ckptfmt import Checkpoint
from ckptfmt.rules import Cast, Move, Pad, Slice

LICENCE = {"modelspec.license": "cc-by-nc"}
WEIGHTS = {"wte.weight": np.ones((10, 4), "f4"), "h.0.weight": np.ones((4, 4), "f4")}


def header(path):
    with safe_open(path, "np") as file:
        metadata = file.metadata()
    return {
        key: text for key, text in metadata.items() if key not in ("format", "ckptfmt.manifest")
    }


def make_folder(path, config=(), files=(), name="model.safetensors", metadata=None):
    path.mkdir()
    save_file(WEIGHTS, path / name, metadata)
    (path / "config.json").write_text(json.dumps({"model_type": "tiny", **dict(config)}))
    for file_name, text in dict(files).items():
        (path / file_name).write_text(text)
    return path


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("weights_only", [False, True])
@pytest.mark.parametrize("format", ["ckptfmt", "torch", "npz", "hdf5", "onnx", "huggingface"])
def test_metadata_comes_back_from_a_format_with_room(format, weights_only, tmp_path):
    save_file(WEIGHTS, tmp_path / "a.safetensors", LICENCE)
    options = {"weights_only": weights_only}
    report = ckptfmt.convert(tmp_path / "a.safetensors", tmp_path / "b", format=format, **options)
    assert report.dropped == []
    ckptfmt.convert(tmp_path / "b", tmp_path / "c.safetensors", **options)
    assert header(tmp_path / "c.safetensors") == LICENCE


def test_metadata_is_otherwise_listed_or_refused(tmp_path):
    save_file(WEIGHTS, tmp_path / "a.safetensors", LICENCE)
    report = ckptfmt.convert(tmp_path / "a.safetensors", tmp_path / "a.msgpack")
    assert report.dropped == ["the metadata 'modelspec.license'"]
    save_file(WEIGHTS, tmp_path / "lora.safetensors", {"lora_adapter_metadata": "{}"})
    with pytest.raises(ckptfmt.RefusedError, match="lora_adapter_metadata"):
        ckptfmt.convert(tmp_path / "lora.safetensors", tmp_path / "b.msgpack")


@pytest.mark.parametrize("origin", [None, ckptfmt.Origin("snnlab"), ckptfmt.Origin("npz", {})])
def test_metadata_that_a_tool_added_beside_the_manifest(origin, tmp_path):
    path = tmp_path / "a.safetensors"
    ckptfmt.save(Checkpoint(weights=WEIGHTS, step=3, origin=origin), path)
    with safe_open(path, "np") as file:
        metadata = file.metadata()
    save_file(load_file(path), tmp_path / "b.safetensors", metadata | LICENCE)
    for weights_only in (False, True):
        ckptfmt.convert(tmp_path / "b.safetensors", path, weights_only=weights_only)
        assert header(path) == LICENCE


def test_private_metadata_is_not_published(tmp_path):
    datasets = [{"image_dir": "/home/ann/cats", "repeats": 2}]
    private = {"ss_datasets": json.dumps(datasets), "base": r"C:\Users\ann\a.ckpt"}
    source = make_folder(tmp_path / "source", metadata=LICENCE | private)
    for output, file in (("out", "out/model.safetensors"), ("w.safetensors", "w.safetensors")):
        report = ckptfmt.convert(source, tmp_path / output, weights_only=True)
        assert header(tmp_path / file) == LICENCE | {"ss_datasets": '[{"repeats": 2}]'}
        assert b"ann" not in (tmp_path / file).read_bytes()
        assert "what is private in the metadata 'base'" in report.dropped


def test_a_token_within_json_goes_alone(tmp_path):
    settings = {"r": 2, "login_tokens": {"hub": "hf_" + "x" * 34}}
    save_file(WEIGHTS, tmp_path / "a.safetensors", {"lora_adapter_metadata": json.dumps(settings)})
    ckptfmt.convert(tmp_path / "a.safetensors", tmp_path / "b.safetensors", weights_only=True)
    [published] = header(tmp_path / "b.safetensors").values()
    assert json.loads(published) == {"r": 2, "login_tokens": {}}


def test_what_is_private_goes_from_within_text(tmp_path):
    public = {
        "arguments": "Namespace(api_key=None, eos_token='</s>', data='org/set')",
        "about": "The secret: more data. See https://example.org/a/b",
        "picture": "data:image/jpeg;base64,/9j/4AAQ",
        "names": json.dumps({"id2label": {"0": "/m/09x0r"}}),
    }
    private = {
        "a": "Namespace(out='/scratch/ann/x')",
        "b": "Run(" + "x=1, " * 1000 + "wandb_api_key='ann1')",
        "c": "{'password': 'ann1'}",
        "d": "file:///home/ann/mlruns",
        "e": "sqlite:///ann.db",
        "f": "lr: 1\napi_key: ann1\n",
        "g": "train.py --hub-token ann1",
        "h": "train.py --data /nfs/ann/x",
        "i": repr([r"C:\Users\ann"]),
    }
    nested = {"run": json.dumps({"r": 2, "inner": json.dumps(private | {"api_key": "ann1"})})}
    entries = public | private | nested
    source = make_folder(tmp_path / "source", entries, metadata=entries)
    ckptfmt.convert(source, tmp_path / "out", weights_only=True)
    expected = public | {"run": json.dumps({"r": 2, "inner": "{}"})}
    assert header(tmp_path / "out" / "model.safetensors") == expected
    assert config_in(tmp_path / "out") == {"model_type": "tiny", **expected}


def test_what_is_private_goes_at_any_depth_and_the_models_text_stays(tmp_path):
    public = {
        "id2label": {"0": "/m/09x0r"},
        "label2id": {"/m/09x0r": 0},
        "eos_token": "./",
        "separator": "/",
        "switch": "/think",
        "base": "org/model",
        "token": True,
    }
    private = {
        "hub_token": "secret",
        "cache_dir": "cache",
        "command": "train.py --data=/home/ann/cats",
        "note": "hf_" + "x" * 34,
        "mirror": "https://ann:secret@example.org/a",
        "vision_tower": "/mnt/ann/clip",
        "vocab_file": "~/vocab.txt",
    }
    source = make_folder(
        tmp_path / "source", public | private | {"parts": [[public | private, "../ann/a"]]}
    )
    ckptfmt.convert(source, tmp_path / "out", weights_only=True)
    assert config_in(tmp_path / "out") == {"model_type": "tiny", **public, "parts": [[public]]}


@pytest.mark.parametrize(
    "options", [{"dtype": "bf16"}, {"rules": [Move("*", steps=[Cast("bf16")])]}]
)
def test_a_config_follows_the_dtype_through_another_format(options, tmp_path):
    def settings(dtype):
        quantization = {"dtype": "float32"}
        return {"torch_dtype": dtype, "text": {"dtype": dtype}, "quantization_config": quantization}

    source = make_folder(tmp_path / "source", settings("float32"))
    ckptfmt.convert(source, tmp_path / "a.ckptfmt", **options)
    ckptfmt.convert(tmp_path / "a.ckptfmt", tmp_path / "out", format="huggingface")
    assert config_in(tmp_path / "out") == {"model_type": "tiny", **settings("bfloat16")}


def test_a_config_follows_the_vocabulary_while_its_tokens_have_rows(tmp_path):
    tokenizer = json.dumps(
        {"model": {"vocab": dict.fromkeys("abcdef")}, "added_tokens": [{"id": 6}]}
    )
    config = {"text_config": {"vocab_size": 10, "pad_token_id": 7}}
    source = make_folder(tmp_path / "source", config, {"tokenizer.json": tokenizer})

    def resize(step):
        ckptfmt.convert(
            source, tmp_path / "out", format="huggingface", rules=[Move("wte.weight", steps=[step])]
        )
        return config_in(tmp_path / "out")["text_config"]["vocab_size"]

    assert resize(Pad(16)) == 16
    assert resize(Slice(stop=8)) == 8
    with pytest.raises(ckptfmt.RefusedError, match="token 7 is in use"):
        resize(Slice(stop=7))


def test_a_vocabulary_that_the_source_contradicts(tmp_path):
    source = make_folder(tmp_path / "source", {"vocab_size": 9})
    assert "config-mismatch" in [item.id for item in ckptfmt.validate(source).findings]
    with pytest.raises(ckptfmt.RefusedError, match="vocab_size 9"):
        ckptfmt.convert(source, tmp_path / "out", weights_only=True)
    ckptfmt.convert(
        source,
        tmp_path / "out",
        weights_only=True,
        rules=[Move("wte.weight", steps=[Slice(stop=9)])],
    )
    assert ckptfmt.validate(tmp_path / "out", strict=True).ok
    derived = make_folder(tmp_path / "derived", {"vocab_size": 9, "pad_vocab_size_multiple": 2})
    assert ckptfmt.validate(derived, strict=True).ok


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "generation_config.json"])
def test_a_config_that_is_not_json(name, tmp_path):
    source = make_folder(tmp_path / "source", files={name: '{"cut', "results.json": "1\n2\n"})
    [error] = [item for item in ckptfmt.validate(source).findings if item.severity == "error"]
    assert error.id == "config-json"
    assert name in error.message
    with pytest.raises(ckptfmt.RefusedError, match=name):
        ckptfmt.convert(source, tmp_path / "out", weights_only=True)


def test_the_code_that_a_config_names_is_kept_and_no_other(tmp_path):
    files = {
        "tokenizer_config.json": json.dumps({"auto_map": {"AutoTokenizer": ["words.Words", None]}}),
        "net.py": "from . import (\n    blocks,\n)\nimport train\n",
        "blocks.py": "def f():\n    from .net import Net\n",
        "words.py": "",
        "train.py": "",
    }
    config = {"auto_map": {"AutoModel": "net.Net"}, "task": "train.Task"}
    source = make_folder(tmp_path / "source", config, files)
    ckptfmt.convert(source, tmp_path / "out", weights_only=True)
    assert {path.stem for path in (tmp_path / "out").glob("*.py")} == {"net", "blocks", "words"}


def test_a_variant_is_read_only_where_it_is_the_one_choice(tmp_path):
    source = make_folder(tmp_path / "source", name="model.fp16.safetensors")
    ckptfmt.convert(source, tmp_path / "copy", format="huggingface")
    assert (tmp_path / "copy" / "model.fp16.safetensors").exists()
    save_file({"w": np.ones(1)}, source / "model.bf16.safetensors")
    with pytest.raises(ckptfmt.UnsupportedError, match="only the variants"):
        ckptfmt.load(source)
    save_file({"plain": np.ones(1)}, source / "model.safetensors")
    with ckptfmt.load(source) as checkpoint:
        assert list(checkpoint.weights) == ["plain"]


def test_metadata_that_a_tool_added_to_an_index(tmp_path):
    index = tmp_path / "model.safetensors.index.json"
    ckptfmt.save(Checkpoint(weights=WEIGHTS), index)
    listed = json.loads(index.read_text())
    index.write_text(json.dumps(listed | {"metadata": listed["metadata"] | LICENCE}))
    ckptfmt.convert(index, tmp_path / "w.safetensors")
    assert header(tmp_path / "w.safetensors") == LICENCE


def test_metadata_that_a_tool_added_to_an_onnx_file_is_listed(tmp_path):
    ckptfmt.save(Checkpoint(weights=WEIGHTS), tmp_path / "a.onnx")
    model = onnx.load(tmp_path / "a.onnx")
    model.metadata_props.add(key="licence", value="cc-by-nc")
    onnx.save(model, tmp_path / "a.onnx")
    [note] = ckptfmt.convert(tmp_path / "a.onnx", tmp_path / "w.npz").notes
    assert "the metadata 'licence'" in note
