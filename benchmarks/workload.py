"""GPT-2 small with AdamW, as live torch objects that hold random values."""

from collections.abc import Iterable, Mapping

import torch
import xxhash
from torch import nn

Tensors = Mapping[str, torch.Tensor]


class Workload:
    """At a scale of 1, it has 148 weights and their two moments: 1.49 GB of float32."""

    def __init__(self, scale: float) -> None:
        torch.manual_seed(0)
        self.model = gpt2(scale)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        for parameter in self.model.parameters():
            parameter.grad = torch.randn_like(parameter)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self._digests = digests(self.tensors().values())

    def tensors(self) -> Tensors:
        """The live weights, moments and step counters, by name."""
        tensors = {}
        for name, parameter in self.model.named_parameters():
            tensors[name] = parameter.detach()
            tensors |= {f"{name}.{k}": v for k, v in self.optimizer.state[parameter].items()}
        return tensors

    def fill(self, values: Mapping[str, object]) -> None:
        """Copy into the live tensors, which is quicker than `load_state_dict`."""
        for name, tensor in self.tensors().items():
            tensor.copy_(torch.as_tensor(values[name]).view(tensor.shape))

    def wipe(self) -> None:
        for tensor in self.tensors().values():
            tensor.zero_()

    def check(self, contestant: str) -> None:
        assert digests(self.tensors().values()) == self._digests, f"{contestant} lost values"


def digests(arrays: Iterable[torch.Tensor]) -> list[int]:
    return [xxhash.xxh3_64_intdigest(array.numpy()) for array in arrays]


def gpt2(scale: float) -> nn.ModuleDict:
    width, vocabulary, context = (max(2, round(size * scale**0.5)) for size in (768, 50257, 1024))

    def block() -> nn.Module:
        attention = {"c_attn": nn.Linear(width, 3 * width), "c_proj": nn.Linear(width, width)}
        mlp = {"c_fc": nn.Linear(width, 4 * width), "c_proj": nn.Linear(4 * width, width)}
        return nn.ModuleDict(
            {
                "ln_1": nn.LayerNorm(width),
                "attn": nn.ModuleDict(attention),
                "ln_2": nn.LayerNorm(width),
                "mlp": nn.ModuleDict(mlp),
            }
        )

    return nn.ModuleDict(
        {
            "wte": nn.Embedding(vocabulary, width),
            "wpe": nn.Embedding(context, width),
            "h": nn.ModuleList(block() for _ in range(12)),
            "ln_f": nn.LayerNorm(width),
        }
    )
