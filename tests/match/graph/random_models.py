"""Seeded random models, made of the layers that exporters and optimizers like to rewrite."""

import copy
import random

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, parametrize

WIDTH, SIDE, BATCH = 4, 3, 2
TOKENS = SIDE * SIDE
# The axis of the channels in each stage of a model → the shape of one number for each channel.
PER_CHANNEL = {"image": (WIDTH, 1, 1), "tokens": (WIDTH,), "vector": (WIDTH,)}
MASKS = {
    "filled": lambda scores, hidden: scores.masked_fill(hidden, -1e9),
    "chosen": lambda scores, hidden: torch.where(hidden, torch.finfo().min, scores),
    "infinite": lambda scores, hidden: scores.masked_fill(hidden, -torch.inf),
    "added": lambda scores, hidden: scores + hidden * -100.0,
}


class Formula(nn.Module):
    """A function of its parts. Floats become parameters, but for `mask` and `fixed`."""

    def __init__(self, formula, **parts):
        super().__init__()
        self.formula = formula
        for name, part in parts.items():
            if isinstance(part, nn.Module):
                self.add_module(name, part)
            elif name in ("mask", "fixed") or not part.is_floating_point():
                self.register_buffer(name, part, persistent=name != "fixed")
            else:
                self.register_parameter(name, nn.Parameter(part))

    def forward(self, x):
        return self.formula(self, x)


class Builder:
    """Draws one model.

    Attributes:
        parts: what the model is made of.
    """

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.parts = []

    def model(self):
        stages = self.random.choices(list(PER_CHANNEL), (4, 4, 1), k=self.random.randint(1, 3))
        layers = []
        for stage, leave in (
            ("image", lambda m, x: x.flatten(2).transpose(1, 2)),
            ("tokens", lambda m, x: x.sin().mean(1)),
            ("vector", lambda m, x: x),
        ):
            layers += [self.block(stage) for _ in range(stages.count(stage))]
            layers.append(Formula(leave))
        return nn.Sequential(*layers, nn.Linear(WIDTH, 3))

    def pick(self, makers):
        name = self.random.choice(list(makers))
        self.parts.append(name)
        return makers[name]()

    def flip(self, chance=0.5):
        return self.random.random() < chance

    def block(self, stage):
        if stage == "image" and self.flip(0.08):
            return self.two_norms()
        layers = {"layer": self.layer(stage)}
        if self.flip(0.7):
            layers["norm"] = self.norm(stage)
        if self.flip(0.6):
            layers["act"] = self.activation(stage)
        if self.flip(0.15):
            layers = dict(reversed(layers.items()))
        block = nn.Sequential(*layers.values()) if self.flip() else Formula(_in_turn, **layers)
        return self.wrapped(block, stage) if self.flip() else block

    def two_norms(self):
        def by(formula):
            parts = {f"conv{n}": nn.Conv2d(WIDTH, WIDTH, 1, bias=False) for n in (1, 2)}
            parts |= {f"bn{n}": nn.BatchNorm2d(WIDTH) for n in (1, 2)}
            return lambda: Formula(formula, **parts)

        return self.pick(
            {
                "numbered norms": by(lambda m, x: m.bn2(m.conv2(m.bn1(m.conv1(x)).relu()))),
                "crossed norms": by(lambda m, x: m.bn2(m.conv1(x)) + m.bn1(m.conv2(x)).tanh()),
            }
        )

    def layer(self, stage):
        if stage == "tokens" and self.flip(0.6):
            return self.token_layer()
        bias = self.flip()
        if stage == "image":
            size, groups = self.random.choice([1, 3]), self.random.choice([1, 1, 2, WIDTH])
            options = {"padding": size // 2, "groups": groups, "bias": bias}
            layer = self.pick(
                {
                    "conv": lambda: nn.Conv2d(WIDTH, WIDTH, size, **options),
                    "transposed": lambda: nn.ConvTranspose2d(WIDTH, WIDTH, size, **options),
                }
            )
        else:
            layer = self.pick({"linear": lambda: nn.Linear(WIDTH, WIDTH, bias)})
        if bias and self.flip(0.3):
            nn.init.zeros_(layer.bias)
        return self.parametrized(layer) if self.flip(0.15) else layer

    def parametrized(self, layer):
        def by(formula, **parts):
            return parametrize.register_parametrization(layer, "weight", Formula(formula, **parts))

        return self.pick(
            {
                "weight norm": lambda: parametrizations.weight_norm(layer),
                "spectral norm": lambda: parametrizations.spectral_norm(layer),
                "pruned": lambda: by(lambda m, w: w * m.mask, mask=torch.ones_like(layer.weight)),
                "equalized": lambda: by(lambda m, w: w * 0.5),
                "delta": lambda: by(lambda m, w: w + m.d, d=torch.zeros_like(layer.weight)),
            }
        )

    def token_layer(self):
        def linear(bias=True):
            return nn.Linear(WIDTH, WIDTH, bias)

        def attend(m, x):
            q, k, v = (f(x).unflatten(2, (2, -1)).transpose(1, 2) for f in (m.q, m.k, m.v))
            result = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            return result.transpose(1, 2).flatten(2)

        def lora():
            parts = {"base": linear(), "down": linear(False), "up": linear(False)}
            nn.init.zeros_(parts["up"].weight)
            return Formula(lambda m, x: m.base(x) + m.up(m.down(x)) * 2, **parts)

        def with_token(m, x):
            return torch.cat([m.token.expand(x.shape[0], 1, -1), x[:, 1:]], 1) + m.table[:, :TOKENS]

        def relative():
            mask = self.random.choice(list(MASKS.values()))
            return Formula(attend_by_distance(mask), table=nn.Embedding(TOKENS + 2, 2))

        table = torch.randn(1, TOKENS + 2, WIDTH)
        waves = torch.arange(TOKENS)[:, None] * 0.3 ** torch.arange(WIDTH)
        cell = self.random.choice([nn.LSTM, nn.GRU])
        return self.pick(
            {
                "multi-head": lambda: Formula(
                    lambda m, x: m.heads(x, x, x, need_weights=False)[0],
                    heads=nn.MultiheadAttention(WIDTH, 2, batch_first=True),
                ),
                "attention": lambda: Formula(attend, q=linear(), k=linear(False), v=linear()),
                "lora": lora,
                "positions": lambda: Formula(
                    lambda m, x: x + m.table(torch.arange(x.shape[1])),
                    table=nn.Embedding(TOKENS + 2, WIDTH),
                ),
                "class token": lambda: Formula(
                    with_token, token=torch.randn(1, 1, WIDTH), table=table
                ),
                "equal class token": lambda: Formula(
                    with_token, token=table[:, :1].clone(), table=table
                ),
                "rotary": lambda: Formula(
                    lambda m, x: m.fc(x) * m.fixed.cos() + x * m.fixed.sin(),
                    fc=linear(),
                    fixed=waves,
                ),
                "codebook": lambda: Formula(
                    lambda m, x: (m.codes(x) - m.codes.weight.square().sum(1)).softmax(-1),
                    codes=linear(False),
                ),
                "recurrent": lambda: Formula(
                    lambda m, x: m.rnn(x)[0], rnn=cell(WIDTH, WIDTH, batch_first=True)
                ),
                "relative positions": relative,
            }
        )

    def norm(self, stage):
        eps, affine = self.random.choice([1e-5, 1e-5, 1e-3]), self.flip(0.8)
        ones, zeros = torch.ones(PER_CHANNEL[stage]), torch.zeros(PER_CHANNEL[stage])
        makers = {
            "affine": lambda: Formula(lambda m, x: x * m.weight + m.bias, weight=ones, bias=zeros)
        }
        if stage == "image":
            makers |= {
                "batch norm": lambda: nn.BatchNorm2d(WIDTH, eps, affine=affine),
                "usual batch norm": lambda: nn.BatchNorm2d(WIDTH),
                "group norm": lambda: nn.GroupNorm(2, WIDTH, affine=affine),
                "instance norm": lambda: nn.InstanceNorm2d(WIDTH, affine=affine),
            }
        else:
            makers |= {
                "layer norm": lambda: nn.LayerNorm(WIDTH, eps, affine, bias=self.flip(0.8)),
                "rms norm": lambda: Formula(lambda m, x: m.weight * _unit(x), weight=ones),
                "offset rms norm": lambda: Formula(
                    lambda m, x: _unit(x) * (1 + m.weight), weight=zeros
                ),
            }
        if stage == "vector":
            makers["batch norm"] = lambda: nn.BatchNorm1d(WIDTH, eps, affine=affine)
        return self.pick(makers)

    def activation(self, stage):
        ones = torch.ones(self.random.choice([(), PER_CHANNEL[stage]]))
        plain = [nn.ReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.Hardswish, nn.ELU, nn.Mish, nn.LeakyReLU]
        channels = 1 if stage == "tokens" else self.random.choice([1, WIDTH])
        learnt = {
            "prelu": lambda: nn.PReLU(channels),
            "swish": lambda: Formula(lambda m, x: x * (m.beta * x).sigmoid(), beta=ones),
            "snake": lambda: Formula(lambda m, x: x + (m.a * x).sin() ** 2 / m.a, a=ones),
        }
        return self.pick(learnt) if self.flip(0.35) else self.random.choice(plain)()

    def wrapped(self, block, stage):
        shape = self.random.choice([(), (1,), PER_CHANNEL[stage]])
        start = torch.full(shape, self.random.choice([0.0, 1.0]))

        def gated(formula):
            return lambda: Formula(formula, f=block, g=start)

        def reduced(formula):
            return lambda: Formula(formula, f=block, g=torch.ones(PER_CHANNEL[stage]))

        def divided(divisor):
            """Divide, in one module, by a number that comes from a weight of another.

            The number is no axis's length and can't be fused, since no file would then show it.
            """
            layer = nn.Conv2d(WIDTH, WIDTH, 1) if stage == "image" else nn.Linear(WIDTH, WIDTH)
            nn.init.zeros_(layer.bias)
            last = Formula(lambda m, x: m.f(x).sin() / divisor(layer), f=block)
            return nn.Sequential(layer, last)

        def tied():
            other = copy.deepcopy(block)
            for first, second in zip(block.modules(), other.modules(), strict=True):
                for name, parameter in first.named_parameters(recurse=False):
                    setattr(second, name, parameter)
            return Formula(lambda m, x: m.b(m.a(x).sin()), a=block, b=other)

        return self.pick(
            {
                "scale": gated(lambda m, x: x + m.g * m.f(x)),
                "shift": gated(lambda m, x: m.f(x) + m.g),
                "tanh gate": gated(lambda m, x: x + m.g.tanh() * m.f(x)),
                "exp gate": gated(lambda m, x: x + m.g.exp() * m.f(x)),
                "clamped gate": gated(lambda m, x: x + m.g.clamp(0, 1) * m.f(x)),
                "mix": gated(lambda m, x: m.g * m.f(x) + (1 - m.g) * x),
                "share of the sum": reduced(lambda m, x: m.f(x).sin() * m.g / m.g.sum()),
                "share of the maximum": reduced(lambda m, x: m.f(x).sin() * m.g / m.g.max()),
                "count": lambda: divided(lambda layer: (layer.weight > 0).sum() + 41),
                "another's mean": lambda: divided(lambda layer: layer.bias.mean() + 3),
                "residual": lambda: Formula(lambda m, x: x + m.f(x), f=block),
                "twice": lambda: Formula(lambda m, x: m.f(m.f(x).sin()), f=block),
                "tied": tied,
                "equal in a row": lambda: nn.Sequential(block, nn.Tanh(), copy.deepcopy(block)),
                "equal side by side": lambda: Formula(
                    lambda m, x: m.a(x) * m.b(x).cos(), a=block, b=copy.deepcopy(block)
                ),
            }
        )


def attend_by_distance(mask):
    """Return causal attention with two heads, and a learnt bias for each distance, as T5's."""
    distances = torch.arange(TOKENS)[:, None] - torch.arange(TOKENS)

    def attend(m, x):
        heads = x.unflatten(2, (2, -1)).transpose(1, 2)
        bias = mask(m.table(distances.abs()).permute(2, 0, 1)[None], distances < 0)
        return (
            ((heads @ heads.transpose(2, 3) + bias).softmax(-1) @ heads).transpose(1, 2).flatten(2)
        )

    return attend


def _in_turn(module, x):
    for child in module.children():
        x = child(x)
    return x


def _unit(x):
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()


@torch.no_grad()
def train(model):
    """Change every weight, as training would."""
    for parameter in model.parameters():
        parameter += 0.2 * torch.randn_like(parameter)
    for name, buffer in model.named_buffers():
        if name.endswith(("running_mean", "running_var", "._u", "._v")):
            buffer += 0.3 * torch.rand_like(buffer)
        elif name.endswith("num_batches_tracked"):
            buffer += 1
