"""Peak resident memory of whole `ckptfmt` processes, on files far larger than it.

Usage: python -m benchmarks.memory [FOLDER]. It needs 10 GB there, and 8 GB of memory to make
the inputs.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import onnx
import torch

from benchmarks import processes

SUFFIXES = ["pt", "ckptfmt", "safetensors", "onnx", "h5", "npz"]


def make_inputs(folder: Path) -> None:
    # A third of the bytes are in one weight and its moments, and one weight is a transposed view.
    weights = {
        "embedding.weight": torch.randn(85_000, 1024),
        "head.weight": torch.randn(4096, 8192).T,
    }
    weights |= {f"layers.{i}.weight": torch.randn(1024, 4096) for i in range(31)}
    parameters = [torch.nn.Parameter(weight) for weight in weights.values()]
    optimizer = torch.optim.AdamW(parameters)
    for parameter in parameters:
        parameter.grad = parameter.detach()
    optimizer.step()
    torch.save({"model": weights, "optimizer": optimizer.state_dict()}, folder / "in.pt")

    model = onnx.helper.make_model(onnx.helper.make_graph([], "graph", [], []))
    for index in range(3):
        values = torch.randn(125_000, 1000).numpy()
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, f"w{index}"))
    onnx.save(model, folder / "inline.onnx")


def measure(*arguments: object) -> float:
    """The peak, in megabytes."""
    return processes.run(*processes.CKPTFMT, *arguments, "--no-fsync").megabytes


def main(folder: Path) -> None:
    make_inputs(folder)
    print(f"Peak MB, converting {(folder / 'in.pt').stat().st_size / 1e9:.2f} GB\n")
    print("| from \\ to |", " | ".join(SUFFIXES), "|\n|" + "---|" * (len(SUFFIXES) + 1))
    for source in SUFFIXES:
        (held := folder / "held").mkdir()
        path = folder / "in.pt" if source == "pt" else held / f"in.{source}"
        if source != "pt":
            measure("convert", folder / "in.pt", path)
        peaks = []
        for target in SUFFIXES:
            (out := folder / "out").mkdir()
            peaks.append(measure("convert", path, out / f"out.{target}"))
            shutil.rmtree(out)
        shutil.rmtree(held)
        print(f"| {source} |", " | ".join(f"{peak:.0f}" for peak in peaks), "|", flush=True)
    inline = folder / "inline.onnx"
    print(f"\nAn ONNX file with {inline.stat().st_size / 1e9:.2f} GB inline")
    print(f"convert: {measure('convert', inline, folder / 'w.ckptfmt'):.0f} MB")
    print(
        f"reset: {measure('reset', inline, folder / 'w.ckptfmt', '-o', folder / 'o.onnx'):.0f} MB"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else None) as scratch:
        main(Path(scratch))
