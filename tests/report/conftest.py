import warnings

import pytest
import torch

import ckptfmt
import ckptfmt.torch


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(32, 16)
        self.blocks = torch.nn.ModuleList(
            torch.nn.TransformerEncoderLayer(16, 2, 64, 0.0, batch_first=True, norm_first=True)
            for _ in range(4)
        )
        self.norm = torch.nn.LayerNorm(16)
        self.head = torch.nn.Linear(16, 32)

    def forward(self, tokens):
        hidden = self.embed(tokens)
        for block in self.blocks:
            hidden = block(hidden)
        return self.head(self.norm(hidden))


@pytest.fixture(scope="session")
def diverging_run(tmp_path_factory):
    """From step 30 the rate of blocks.2.linear1 runs away, until the whole model is NaN."""
    folder = tmp_path_factory.mktemp("diverging") / "run"
    torch.manual_seed(0)
    model = Network()
    wild = list(model.blocks[2].linear1.parameters())
    calm = [p for p in model.parameters() if not any(p is other for other in wild)]
    optimizer = torch.optim.AdamW([{"params": calm}, {"params": wild}], lr=2e-3)
    manager = ckptfmt.Manager(folder, metric="loss")
    for step in range(1, 56):
        if step > 30:
            optimizer.param_groups[1]["lr"] *= 3
        tokens = torch.randint(32, (4, 8))
        loss = torch.nn.functional.cross_entropy(model(tokens).transpose(1, 2), (tokens + 1) % 32)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 5 == 0:
            with warnings.catch_warnings(action="ignore", category=ckptfmt.CheckpointWarning):
                ckptfmt.torch.save(manager, model, optimizer, step=step, loss=loss.item())
    return manager
