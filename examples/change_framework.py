"""Stops a run in torch, continues it in Keras, and plots the loss.

python examples/change_framework.py docs/change-framework.svg
"""

import os
import sys
import tempfile
from pathlib import Path

os.environ.setdefault("KERAS_BACKEND", "jax")

import keras
import numpy as np
import torch
from keras import layers
from torch import nn

import ckptfmt

FIRST_SHOWN, STOP, END = 120, 150, 230
# Colour, width and dashes.
STYLES = {
    "uninterrupted, in torch": ("#b4bcc6", 6, "none"),
    "handed over to Keras": ("#0b5cad", 1.6, "none"),
    "restarted in Keras from the weights alone": ("#c8401a", 1.6, "5 3"),
}


def torch_model():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.Tanh(), nn.Flatten(),
        nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1),
    )  # fmt: skip


def keras_model():
    model = keras.Sequential([
        keras.Input((4, 4, 3)),
        layers.Conv2D(8, 3, use_bias=False), layers.BatchNormalization(momentum=0.9, epsilon=1e-5),
        layers.Activation("tanh"), layers.Flatten(), layers.Dense(32, "tanh"), layers.Dense(1),
    ])  # fmt: skip
    model.compile(keras.optimizers.AdamW(1e-2, weight_decay=0.01), "mse")
    model.optimizer.build(model.trainable_variables)
    return model


def losses(folder):
    """One curve for each of the styles. Every step takes all the data, so they have no noise."""
    torch.manual_seed(0)
    x = torch.randn(1024, 3, 4, 4)
    y = torch.sin(x[:, 0, 0, :1] + x[:, 1, 2, 2:3]) + x[:, 2, 1, 1:2] * x[:, 0, 3, 3:] / 2
    model = torch_model()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    run, fresh, resumed = (folder / name for name in ("run.pt", "fresh.keras", "resumed.keras"))
    curves = [[]]
    for step in range(END):
        if step == STOP:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, run)
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        curves[0].append(loss.item())
    keras_model().save(fresh)
    rules = ckptfmt.match(fresh, run).rules
    batch = x.movedim(1, -1).numpy(), y.numpy()
    for policy in ("carry", "fresh"):
        ckptfmt.reset(fresh, run, resumed, rules=rules, optimizer=policy)
        model = keras.saving.load_model(resumed)
        curves.append([])
        for _ in range(STOP, END):
            model.reset_metrics()
            curves[-1].append(float(model.train_on_batch(*batch)))
    return curves


def plot(curves):
    curves = [curve[FIRST_SHOWN - END :] for curve in curves]
    tick = 10 ** np.floor(np.log10(max(map(max, curves)) / 2.5))
    tick *= 2 if max(map(max, curves)) > 10 * tick else 1
    top = np.ceil(max(map(max, curves)) / tick) * tick

    def at(step, loss):
        return round(60 + 560 * (step - FIRST_SHOWN) / (END - FIRST_SHOWN), 1), round(
            280 - 250 * loss / top, 1
        )

    def line(points, colour, width=1, dashes="none"):
        listed = " ".join(f"{x},{y}" for x, y in points)
        style = f'stroke="{colour}" stroke-width="{width}" stroke-dasharray="{dashes}"'
        return f'<polyline points="{listed}" fill="none" {style}/>'

    def text(x, y, words, anchor="middle"):
        return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{words}</text>'

    parts = ['<rect width="640" height="325" fill="white"/>']
    for loss in np.arange(0, top + tick / 2, tick):
        parts += [line([at(FIRST_SHOWN, loss), at(END, loss)], "#e8e8e8")]
        parts += [text(52, at(END, loss)[1] + 4, f"{loss:.3g}", "end")]
    parts += [text(at(step, 0)[0], 298, step) for step in range(FIRST_SHOWN, END + 1, 10)]
    parts += [text(340, 317, "step"), text(52, 16, "loss", "end")]
    parts += [line([at(STOP, 0), at(STOP, top)], "#888"), text(at(STOP, 0)[0], 22, "checkpoint")]
    for row, (curve, (label, style)) in enumerate(zip(curves, STYLES.items(), strict=True)):
        points = [at(step, loss) for step, loss in enumerate(curve, END - len(curve))]
        y = 44 + 19 * row
        parts += [line(points, *style), line([(320, y), (348, y)], *style)]
        parts += [text(356, y + 4, label, "start")]
    opening = (
        '<svg xmlns="http://www.w3.org/2000/svg" width="640" height="325" viewBox="0 0 640 325" '
        'font-family="sans-serif" font-size="12" fill="#222">'
    )
    return "\n".join([opening, *parts, "</svg>\n"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        curves = losses(Path(folder))
    Path(sys.argv[1]).write_text(plot(curves))
    for label, curve in list(zip(STYLES, curves, strict=True))[1:]:
        ratios = np.array(curve) / curves[0][STOP:]
        print(f"{label}: the loss differs by up to {np.abs(ratios - 1).max():.2g} of itself")
