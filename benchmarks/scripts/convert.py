"""What people write instead of `ckptfmt convert`. Usage: convert.py WAY SOURCE DESTINATION."""

import sys


def tensors_in(source: str) -> dict:
    import torch

    saved = torch.load(source, mmap=True)
    tensors = dict(saved["model"])
    for name, slots in zip(saved["model"], saved["optimizer"]["state"].values(), strict=True):
        tensors |= {f"{name}.{slot}": tensor for slot, tensor in slots.items()}
    return tensors


def to_safetensors(source: str, destination: str) -> None:
    from safetensors.torch import save_file

    save_file(tensors_in(source), destination)


def to_onnx(source: str, destination: str) -> None:
    import onnx

    model = onnx.helper.make_model(onnx.helper.make_graph([], "checkpoint", [], []))
    for name, tensor in tensors_in(source).items():
        # In place, since `numpy_helper.from_array` and `append` would copy once more.
        model.graph.initializer.add(
            name=name,
            dims=tensor.shape,
            data_type=onnx.TensorProto.FLOAT,
            raw_data=tensor.numpy().tobytes(),
        )
    # As ckptfmt does at this size. Inline, it takes twice the memory and more time.
    onnx.save(model, destination, save_as_external_data=True, location="data")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
