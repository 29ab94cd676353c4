"""Small models of the kinds that exporters rewrite, and their export."""

import warnings

import onnxruntime
import torch
import transformers
from torch import nn


class Logits(nn.Module):
    """Gives a language model a plain signature. Its weights' names gain the prefix "lm."."""

    def __init__(self, lm):
        super().__init__()
        self.lm = lm

    def forward(self, ids, mask):
        return self.lm(input_ids=ids, attention_mask=mask).logits


class Recurrent(nn.Module):
    def __init__(self, cell, hidden=8):
        super().__init__()
        self.rnn = cell(6, hidden, 2, bidirectional=True, batch_first=True)
        self.head = nn.Linear(2 * hidden, 3)

    def forward(self, x):
        return self.head(self.rnn(x)[0])


class Computed(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.token = nn.Parameter(torch.randn(1, 1, 8))
        self.log_scale = nn.Parameter(torch.randn(8))
        self.offset = nn.Parameter(torch.randn(8))

    def forward(self, x):
        attended = self.attention(self.token.expand(2, 1, 8), x, x)[0]
        return attended * self.log_scale.exp() * (1 + self.offset)


class Gated(nn.Module):
    """As it is built, its gain and its shift change nothing, and an exporter may delete them."""

    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 8)
        self.gain, self.shift = nn.Parameter(torch.tensor(1.0)), nn.Parameter(torch.tensor(0.0))

    def forward(self, x):
        return self.fc(x) * self.gain + self.shift


def tokens():
    return torch.arange(12).view(2, 6) * 3, torch.ones(2, 6, dtype=torch.long)


def bert():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "max_position_embeddings": 10}
    config = transformers.BertConfig(
        vocab_size=40, num_hidden_layers=2, num_attention_heads=2, **sizes
    )
    return Logits(transformers.BertForMaskedLM(config)), tokens()


def gpt2():
    config = transformers.GPT2Config(
        vocab_size=40,
        n_positions=10,
        n_embd=16,
        n_layer=2,
        n_head=2,
        use_cache=False,
        bos_token_id=0,
        eos_token_id=0,
    )
    return Logits(transformers.GPT2LMHeadModel(config)), tokens()


def conv():
    layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU()]
    layers += [nn.Conv2d(4, 4, 3, bias=False), nn.BatchNorm2d(4, eps=1e-3), nn.ReLU()]
    layers += [nn.BatchNorm2d(4), nn.Conv2d(4, 4, 1), nn.Flatten(), nn.Linear(16, 3)]
    return nn.Sequential(*layers), (torch.randn(2, 3, 6, 6),)


MODELS = {
    "bert": bert,
    "gpt2": gpt2,
    "conv": conv,
    "lstm": lambda: (Recurrent(nn.LSTM), (torch.randn(2, 3, 6),)),
    "gru": lambda: (Recurrent(nn.GRU), (torch.randn(2, 3, 6),)),
    "wide lstm": lambda: (Recurrent(nn.LSTM, 64), (torch.randn(2, 3, 6),)),
    "mlp": lambda: (
        nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 3)),
        (torch.randn(2, 8),),
    ),
    "mlp on sequences": lambda: (MODELS["mlp"]()[0], (torch.randn(2, 5, 8),)),
    "computed": lambda: (Computed(), (torch.randn(2, 5, 8),)),
    "gated": lambda: (Gated(), (torch.randn(2, 8),)),
    "weight norm": lambda: (
        nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)), nn.Linear(8, 3)),
        (torch.randn(2, 8),),
    ),
}
EXPORTERS = {
    "legacy": {"dynamo": False},
    "dynamo": {},
    "legacy unfolded": {
        "dynamo": False,
        "do_constant_folding": False,
        "keep_initializers_as_inputs": True,
    },
    "dynamo unfolded": {"optimize": False},
}


def build(name, trained=True):
    torch.manual_seed(0)
    model, inputs = MODELS[name]()
    return (perturb(model) if trained else model).eval(), inputs


@torch.no_grad()
def perturb(model):
    buffers = [b for name, b in model.named_buffers() if "running" in name]
    for tensor in (*model.parameters(), *buffers):
        tensor += 0.05 * torch.randn_like(tensor)
    return model


def export(model, inputs, path, exporter):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, inputs, path, verbose=False, **EXPORTERS[exporter])


def error(path, model, inputs):
    """How far a graph's output is from a model's."""
    session = onnxruntime.InferenceSession(path)
    feed = {given.name: x.numpy() for given, x in zip(session.get_inputs(), inputs, strict=False)}
    return abs(session.run(None, feed)[0] - model(*inputs).detach().numpy()).max()
