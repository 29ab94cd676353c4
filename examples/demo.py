"""Train a model, convert its checkpoint to ONNX, and reset an inference graph from it."""

import os
import shlex
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
import torch


def new_model(seed: int) -> torch.nn.Module:
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(2, 32), torch.nn.Tanh(), torch.nn.Linear(32, 2))


def train(points: torch.Tensor, labels: torch.Tensor, steps: int = 300) -> torch.nn.Module:
    model = new_model(seed=1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(steps):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(points), labels).backward()
        optimizer.step()
    saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": steps}
    torch.save(saved, "run.pt")
    return model.eval()


def ckptfmt(arguments: str, status: int = 0) -> None:
    print(f"\n$ ckptfmt {arguments}", flush=True)
    done = subprocess.run([sys.executable, "-m", "ckptfmt", *shlex.split(arguments)], check=False)
    if done.returncode != status:
        sys.exit(f"that should have ended with status {status}, not {done.returncode}")


def predict(path: str, points: torch.Tensor) -> np.ndarray:
    return onnxruntime.InferenceSession(path).run(None, {"points": points.numpy()})[0]


def prepare() -> tuple[torch.nn.Module, torch.Tensor, torch.Tensor]:
    points = torch.randn(512, 2, generator=torch.Generator().manual_seed(0))
    labels = (points.norm(dim=1) > 1.2).long()
    print("Training a classifier with SGD momentum; torch.save writes run.pt.")
    trained = train(points, labels)
    print("Exporting an untrained one as graph.onnx.")
    with warnings.catch_warnings(action="ignore"):
        untrained = new_model(seed=2).eval()
        torch.onnx.export(untrained, (points,), "graph.onnx", input_names=["points"], dynamo=False)
    return trained, points, labels


def main() -> None:
    trained, points, labels = prepare()
    ckptfmt("convert run.pt run.onnx")
    ckptfmt("inspect run.onnx")
    ckptfmt("reset graph.onnx run.onnx -o trained.onnx", status=1)
    ckptfmt("reset graph.onnx run.onnx -o trained.onnx --optimizer ignore")

    print()
    for path in ("graph.onnx", "trained.onnx"):
        accuracy = (predict(path, points).argmax(1) == labels.numpy()).mean()
        print(f"{path} in onnxruntime: {accuracy:.0%} correct")
    error = np.abs(predict("trained.onnx", points) - trained(points).detach().numpy()).max()
    print(f"largest difference from the trained torch model: {error:.1e}")
    sys.exit(0 if error < 1e-4 else 1)


if __name__ == "__main__":
    folder = Path(__file__).parents[1] / "build" / "demo"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    os.chdir(folder)
    print(f"Working in {folder}, where the files stay for you to try the docs on.")
    main()
