"""Restoring from a server that goes away."""

import pytest
import torch

import ckptfmt
import ckptfmt.torch
from tests.storage.servers import answering, file_answer


def layers(value):
    model = torch.nn.Sequential(*(torch.nn.Linear(512, 512, bias=False) for _ in range(4)))
    for weight in model.parameters():
        torch.nn.init.constant_(weight, value)
    return model


@pytest.mark.parametrize("is_opened", [False, True])
def test_an_outage_at_any_request_leaves_the_model_old_or_new(tmp_path, is_opened):
    ckptfmt.torch.save(tmp_path / "a.ckptfmt", layers(1))
    data, allowance = (tmp_path / "a.ckptfmt").read_bytes(), []

    def answer(request):
        if not allowance:
            return 403, {}, b""
        allowance.pop()
        return file_answer(request, data)

    outcomes = []
    with answering(answer) as port:
        for count in range(12):
            allowance[:] = [None] * count
            model, source = layers(0), f"http://127.0.0.1:{port}/a.ckptfmt"
            try:
                ckptfmt.torch.restore(ckptfmt.load(source) if is_opened else source, model)
                outcomes.append(1)
            except ckptfmt.StorageError:
                outcomes.append(0)
            assert {weight.mean().item() for weight in model.parameters()} == {outcomes[-1]}
    assert outcomes[:3] == [0, 0, 0]
    assert outcomes[-1] == 1
