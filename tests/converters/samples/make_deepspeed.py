"""Writes deepspeed.tar.xz: tiny checkpoints by DeepSpeed itself, with what its live engine held.

    python make_deepspeed.py NEW OLD

NEW and OLD are folders into which `pip install --no-deps --target` has put deepspeed 0.20.4 and
0.16.9. NEW also needs hjson, py-cpuinfo, einops and ninja. DeepSpeed compiles its own Adam, so this
takes a C++ compiler and some minutes, which is why the suite doesn't run it.

Each case has `run`, the checkpoint, and `truth.safetensors`, with these under each weight's name:
`live`, `master`, `exp_avg` and `exp_avg_sq` as they were saved, and `later`, the master or else the
weight after LATER more updates. Some have `universal` too.
"""

import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

STEPS, LATER = 3, 2
BF16 = {"bf16": {"enabled": True}}
OWN_ADAM = {"optimizer": {"type": "Adam", "params": {"lr": 0.02, "weight_decay": 0.1}}}


class Case(NamedTuple):
    ranks: int
    zero: dict
    config: dict = {}  # noqa: RUF012
    is_old: bool = False
    has_universal: bool = False
    save_options: dict = {}  # noqa: RUF012


CASES = {
    "stage0": Case(2, {"stage": 0}),
    "stage0-bf16": Case(2, {"stage": 0}, BF16),
    "stage0-fused": Case(2, {"stage": 0}, BF16 | OWN_ADAM),
    "stage1": Case(2, {"stage": 1}),
    "stage1-padded": Case(
        3, {"stage": 1}, BF16 | {"data_types": {"grad_accum_dtype": "fp32"}}, has_universal=True
    ),
    "stage2": Case(2, {"stage": 2}, BF16, has_universal=True),
    "stage2-aligned": Case(3, {"stage": 2, "parameter_alignment": True}, BF16),
    "stage2-elastic": Case(3, {"stage": 2, "elastic_checkpoint": True}, BF16),
    "stage2-round-robin": Case(
        2, {"stage": 2, "round_robin_gradients": True}, BF16, has_universal=True
    ),
    "stage2-fused": Case(2, {"stage": 2}, OWN_ADAM),
    "stage3": Case(2, {"stage": 3, "sub_group_size": 30}, has_universal=True),
    "stage3-bf16": Case(3, {"stage": 3}, BF16, has_universal=True),
    "stage3-trained-only": Case(
        2, {"stage": 3}, BF16, save_options={"exclude_frozen_parameters": True}
    ),
    "old-stage0-bf16": Case(2, {"stage": 0}, BF16, is_old=True),
    "old-stage2": Case(2, {"stage": 2}, BF16, is_old=True, has_universal=True),
    "old-stage3": Case(2, {"stage": 3}, BF16, is_old=True),
}


class Tagger(nn.Module):
    """It has a tie, a frozen layer, buffers, weights of one shape, and sizes that need padding."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(13, 3)
        self.first, self.fixed, self.second = (nn.Linear(3, 3) for _ in range(3))
        self.fixed.requires_grad_(False)
        self.wide = nn.Linear(3, 7)
        self.narrow = nn.Linear(7, 3)
        self.tags = nn.Linear(3, 13)
        self.tags.weight = self.words.weight
        self.register_buffer("order", torch.tensor([2, 0, 1]))

    def forward(self, words):
        hidden = self.second(self.fixed(self.first(self.words(words)).tanh()))
        return self.tags(self.narrow(self.wide(hidden[:, self.order]).tanh()))


def adamw(parameters):
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    matrices = {"params": [p for p in trained if p.ndim == 2], "weight_decay": 0.1}
    vectors = {"params": [p for p in trained if p.ndim == 1], "weight_decay": 0.0}
    return torch.optim.AdamW([matrices, vectors], lr=0.02)


def schedule(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)


def loss_at(step, model):
    """Every rank gets the same batch, so that one process has the very same gradients."""
    words, tags = torch.randint(13, (2, 8), generator=torch.Generator().manual_seed(step))
    return nn.functional.cross_entropy(model(words).float(), tags)


def held_by(engine, model, case):
    """Return what the live engine holds, by DeepSpeed's own accessors."""
    import deepspeed
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    stage = case.zero["stage"]
    if hasattr(engine.optimizer, "_hp_optimizer_states_linked"):  # Else only one group is linked.
        engine.optimizer._hp_optimizer_states_linked = False
        engine.optimizer._lazy_init_hp_params_optimizer_state()
    held = {f"live/{name}": buffer for name, buffer in model.named_buffers()}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        with deepspeed.zero.GatheredParameters([parameter], enabled=stage == 3):
            held[f"live/{name}"] = parameter.detach().clone()
        if parameter.requires_grad and (stage or case.is_old):
            held[f"master/{name}"] = safe_get_full_fp32_param(parameter)
            for slot in ("exp_avg", "exp_avg_sq"):
                held[f"{slot}/{name}"] = safe_get_full_optimizer_state(parameter, slot)
    return {key: tensor.detach().clone() for key, tensor in held.items()}


def run_case(case, folder):
    import deepspeed
    from safetensors.torch import save_file

    torch.manual_seed(0)
    model = Tagger()
    config = {
        "train_micro_batch_size_per_gpu": 8,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"reduce_bucket_size": 500, "allgather_bucket_size": 500, **case.zero},
        **case.config,
    }
    engine, *_ = deepspeed.initialize(
        model=model,
        model_parameters=[p for p in model.parameters() if p.requires_grad],
        optimizer=None if "optimizer" in config else adamw(model.parameters()),
        lr_scheduler=schedule,
        config=config,
    )
    for step in range(STEPS + LATER):
        if step == STEPS:
            engine.save_checkpoint(folder / "run", client_state={"epoch": 1}, **case.save_options)
            truth = held_by(engine, model, case)
        engine.backward(loss_at(step, engine))
        engine.step()
    later = held_by(engine, model, case)
    for name, _ in model.named_parameters():
        truth[f"later/{name}"] = later.get(f"master/{name}", later[f"live/{name}"])
    if torch.distributed.get_rank() == 0:
        save_file(truth, folder / "truth.safetensors")
    engine.destroy()


def run_rank(root, store, names):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled.
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
    deepspeed.init_distributed("gloo")
    for name in names:
        run_case(CASES[name], Path(root, name))
    torch.distributed.barrier()
    for name in names if rank == 0 else ():
        if CASES[name].has_universal:
            make_universal(Path(root, name))


def make_universal(folder):
    from deepspeed.checkpoint import ds_to_universal

    sys.argv[1:] = [
        f"--input_folder={folder}/run/global_step{STEPS}",
        f"--output_folder={folder}/universal/converted",
        "--num_extract_workers=1",
        "--num_merge_workers=1",
        "--inject_missing_state",
    ]
    ds_to_universal.main(ds_to_universal.parse_arguments())


def launch(root, names, ranks, packages):
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(packages),
        "PATH": os.pathsep.join([f"{packages[-1]}/bin", os.environ["PATH"]]),
        "DS_ACCELERATOR": "cpu",
        "GLOO_SOCKET_IFNAME": "lo",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "0",
        "WORLD_SIZE": str(ranks),
        "LOCAL_SIZE": str(ranks),
    }
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, __file__, "rank", root, f"{scratch}/store", *names]
        processes = [
            subprocess.Popen(command, env=environment | {"RANK": rank, "LOCAL_RANK": rank})
            for rank in map(str, range(ranks))
        ]
        assert [process.wait() for process in processes] == [0] * ranks


def anonymous(member):
    """Leave out the script that DeepSpeed copies into a checkpoint, and who made the files when."""
    if member.name.endswith(".py"):
        return None
    return member.replace(mtime=0, uid=0, gid=0, uname="", gname="", deep=False)


def main(new, old):
    with tempfile.TemporaryDirectory() as root:
        launches = {}
        for name, case in CASES.items():
            launches.setdefault((case.ranks, case.is_old), []).append(name)
        for (ranks, is_old), names in launches.items():
            launch(root, names, ranks, [old, new] if is_old else [new])
        with tarfile.open(Path(__file__).with_name("deepspeed.tar.xz"), "w:xz") as archive:
            for name in CASES:
                archive.add(Path(root, name), name, filter=anonymous)


if __name__ == "__main__":
    if sys.argv[1] == "rank":
        run_rank(sys.argv[2], sys.argv[3], sys.argv[4:])
    else:
        main(*sys.argv[1:])
