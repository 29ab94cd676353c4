"""Checkpoints that DeepSpeed itself wrote. samples/make_deepspeed.py says how."""

import json
import re
import shutil
import tarfile
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import ckptfmt
import ckptfmt.torch
from ckptfmt import InvalidFileError, RefusedError, StorageError, UnsupportedError, UsageError
from ckptfmt.converters.torch import saved_objects
from tests.converters.helpers import (
    assert_is_torch_tensor,
    convert,
    flip_bit_in,
    notes_on,
    read_all,
    rezip,
)
from tests.converters.samples.make_deepspeed import (
    CASES,
    LATER,
    STEPS,
    Tagger,
    adamw,
    loss_at,
    schedule,
)

TAG = f"global_step{STEPS}"
MODEL = "mp_rank_00_model_states.pt"
# DeepSpeed's accessors and its converter are both wrong under round_robin_gradients.
SAME_RUN = {"stage2-round-robin": "stage2"}
UNIVERSAL = [name for name, case in CASES.items() if case.has_universal and name not in SAME_RUN]


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepspeed")
    with tarfile.open(Path(__file__).with_name("samples") / "deepspeed.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture
def copy(samples, tmp_path):
    """Gives a copy of a case's checkpoint, to change."""
    return lambda case: shutil.copytree(samples / case / "run", tmp_path / "run")


def truth_of(samples, case, part):
    tensors = load_file(samples / SAME_RUN.get(case, case) / "truth.safetensors")
    return {key.partition("/")[2]: t for key, t in tensors.items() if key.startswith(f"{part}/")}


def assert_has_true_slots(checkpoint, samples, case, key=str):
    slots = checkpoint.optimizers["main"].slots
    for slot in ("master", "exp_avg", "exp_avg_sq"):
        for name, expected in truth_of(samples, case, slot).items():
            if name != "tags.weight":
                held = {"master": checkpoint.weights[key(name)], **slots[key(name)]}
                assert_is_torch_tensor(held[slot], expected)


@pytest.mark.parametrize(
    ("case", "folder"), [*((c, "run") for c in CASES), *((c, "universal") for c in UNIVERSAL)]
)
def test_a_checkpoint_is_what_the_engine_held(samples, case, folder):
    checkpoint, live = ckptfmt.load(samples / case / folder), truth_of(samples, case, "live")
    if case == "stage3-trained-only":
        del live["fixed.weight"], live["fixed.bias"]
        assert "without its frozen weights" in notes_on(samples / case / folder)
    assert list(checkpoint.weights) == [name for name in Tagger().state_dict() if name in live]
    for name, expected in live.items():
        assert_is_torch_tensor(checkpoint.weights[name], expected)
    assert_has_true_slots(checkpoint, samples, case)
    assert checkpoint.aliases == {"tags.weight": "words.weight"}
    assert [name for name, kind in checkpoint.kinds.items() if kind == "buffer"] == ["order"]
    assert (checkpoint.step, checkpoint.epoch) == (STEPS, 1)
    assert checkpoint.state["lr_scheduler"]["last_epoch"] == STEPS
    assert checkpoint.optimizers["main"].algorithm == (None if "elastic" in case else "adamw")


def go_on(source, case, **options):
    """Restore a run into plain torch, train it on, and return the tensors that it optimizes."""
    model = Tagger().to(torch.bfloat16 if "bf16" in CASES[case].config else torch.float32)
    weights = {name: p for name, p in model.named_parameters() if p.requires_grad}
    masters = {n: p.detach().float().requires_grad_() for n, p in weights.items()}
    if model.words.weight.dtype == torch.float32:
        masters = weights
    else:
        options["masters"] = masters
    one_group = partial(torch.optim.AdamW, lr=1)
    optimizer = (one_group if "optimizer" in CASES[case].config else adamw)(masters.values())
    scheduler = schedule(optimizer)
    ckptfmt.torch.restore(source, model, optimizer, scheduler=scheduler, **options)
    for step in range(STEPS, STEPS + LATER):
        model.zero_grad()
        loss_at(step, model).backward()
        for name, weight in weights.items():
            masters[name].grad = weight.grad.float()
        optimizer.step()
        scheduler.step()
        for name, weight in weights.items():
            weight.data.copy_(masters[name])
    return masters


@pytest.mark.parametrize("case", ["stage1", "stage2", "stage2-round-robin", "stage3", "old-stage3"])
def test_a_run_goes_on_in_plain_torch_as_it_did_in_deepspeed(samples, case):
    later = truth_of(samples, case, "later")
    for name, master in go_on(samples / case / "run", case).items():
        assert torch.equal(master, later[name]), name


def test_deepspeeds_own_adam_goes_on_as_adamw(samples):
    later = truth_of(samples, "stage2-fused", "later")
    for name, master in go_on(samples / "stage2-fused/run", "stage2-fused").items():
        torch.testing.assert_close(master.detach(), later[name], rtol=0, atol=1e-6)


def test_a_converted_file_loads_by_position(samples, tmp_path):
    for case in ("stage2-round-robin", "stage0-bf16"):
        saved = torch.load(convert(samples / case / "run", tmp_path / "run.pt", "torch"))
        optimizer = adamw((model := Tagger()).parameters())
        optimizer.load_state_dict(saved["optimizer"])
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                master = optimizer.state[parameter]["master"]
                assert torch.equal(master.bfloat16(), saved["model"][name])


def test_it_is_the_same_checkpoint_as_a_distributed_one(samples, tmp_path):
    folder = convert(samples / "stage3-bf16/run", tmp_path / "dcp", "dcp")
    optimizer, original = (
        ckptfmt.load(f).optimizers["main"] for f in (folder, samples / "stage3-bf16/run")
    )
    assert (optimizer.algorithm, optimizer.roles) == ("adamw", original.roles)
    assert_has_true_slots(ckptfmt.load(folder), samples, "stage3-bf16")


def test_flat_masters_of_stage_0_are_found_by_value(samples):
    checkpoint = ckptfmt.load(samples / "stage0-fused/run")
    optimizer = checkpoint.optimizers["main"]
    assert optimizer.parameters == [n for n, p in Tagger().named_parameters() if p.requires_grad]
    for name, slots in optimizer.slots.items():
        weight = checkpoint.weights[name].numpy()
        assert slots["master"].numpy().astype(weight.dtype).tobytes() == weight.tobytes()
        assert slots["exp_avg"].shape == weight.shape


def test_scrambled_slots_are_refused_and_the_weights_are_not(samples, tmp_path):
    folder = samples / "stage2-round-robin/universal"
    with pytest.raises(InvalidFileError, match="ds_to_universal has scrambled"):
        convert(folder, tmp_path / "out")
    weights = ckptfmt.load(convert(folder, tmp_path / "out", weights_only=True)).weights
    assert_is_torch_tensor(weights["wide.bias"], truth_of(samples, "stage2", "live")["wide.bias"])


@pytest.mark.parametrize("case", ["stage2-fused", "stage3"])
def test_ranks_in_the_wrong_order_are_found_out(copy, tmp_path, case):
    first, second, *_ = sorted((copy(case) / TAG).glob("*optim*"))
    first.rename(tmp_path / "first"), second.rename(first), (tmp_path / "first").rename(second)
    with pytest.raises(InvalidFileError):
        read_all(tmp_path / "run")


def test_a_rank_of_another_step_is_refused(copy):
    folder = copy("stage3")
    three, four = (torch.tensor(float(step)).numpy().tobytes() for step in (3, 4))
    rezip(max((folder / TAG).glob("*optim*")), lambda _, data: four if data == three else data)
    with pytest.raises(InvalidFileError, match="different steps"):
        ckptfmt.load(folder)


@pytest.mark.parametrize("rank", range(3))
@pytest.mark.parametrize(
    ("case", "kind"),
    [("stage2-aligned", "optim"), ("stage3-bf16", "optim"), ("stage3-bf16", "model")],
)
def test_a_missing_rank_is_named(copy, case, kind, rank):
    [file] = (folder := copy(case)).glob(f"*/*rank_{rank}_mp_rank_00_{kind}*")
    file.unlink()
    with pytest.raises(InvalidFileError, match=f"rank {rank} is missing.*{file.name}"):
        ckptfmt.load(folder)


@pytest.mark.parametrize(
    ("name", "feature"),
    [
        ("mp_rank_01_model_states.pt", "tensor parallelism"),
        ("zero_pp_rank_0_mp_rank_10_optim_states.pt", "tensor parallelism"),
        ("layer_01-model_00-model_states.pt", "pipeline parallelism"),
        ("layer_0_expert_1_mp_rank_00_model_states.pt", "expert parallelism"),
        ("expp_rank_0_mp_rank_00_optim_states.pt", "expert parallelism"),
        ("offloaded_tensors", "NVMe"),
    ],
)
def test_what_is_not_read_is_named(copy, name, feature):
    ((folder := copy("stage2")) / TAG / name).touch()
    with pytest.raises(UnsupportedError, match=feature):
        ckptfmt.load(folder)


def test_a_part_of_a_model_is_known_without_the_others(copy):
    file = copy("stage0") / TAG / MODEL
    torch.save(torch.load(file) | {"mp_world_size": 2}, file)
    for source in (file, file.parent):
        with pytest.raises(UnsupportedError, match="tensor parallelism"):
            ckptfmt.load(source)


def test_a_nested_state_dict_is_not_taken_for_a_model_without_weights(copy):
    saved = torch.load(file := copy("stage1") / TAG / MODEL)
    torch.save(saved | {"module": {"language_model": saved["module"]}}, file)
    with pytest.raises(UnsupportedError, match="no plain state dict, but 'language_model'"):
        ckptfmt.load(file.parent)


def test_only_a_file_with_the_whole_model_is_read_alone(samples, tmp_path):
    for file in [*samples.glob("stage[23]/run/*/*"), *samples.glob("old-stage3/run/*/*")]:
        renamed = shutil.copy(file, tmp_path / "model.pt")
        if file.name == MODEL:
            assert ckptfmt.load(renamed).step == STEPS
            continue
        with pytest.raises(UnsupportedError, match="one rank's part"):
            ckptfmt.load(renamed)


def test_the_tag_is_the_one_that_latest_names(copy, samples):
    folder = copy("stage1")
    shutil.copytree(samples / "stage2/run" / TAG, folder / "global_step9")
    assert ckptfmt.load(folder).weights["wide.bias"].dtype == "float32"
    assert ckptfmt.load(folder / "global_step9").weights["wide.bias"].dtype == "bfloat16"
    (folder / "latest").write_text("../elsewhere")
    with pytest.raises(InvalidFileError, match="which is gone"):
        ckptfmt.load(folder)
    (folder / "latest").unlink()
    with pytest.raises(UnsupportedError, match="name one of 'global_step3', 'global_step9'"):
        ckptfmt.load(folder)


def test_what_each_rank_saved_of_its_own_is_kept(copy):
    for rank, file in enumerate(sorted(copy("stage3").glob("*/*model_states.pt"))):
        torch.save(torch.load(file) | {"seed": 10 + rank}, file)
    state = ckptfmt.load(file.parent).state
    assert (state["seed"], state["other_ranks"]) == (10, {"seed": {1: 11}})


def test_damage_is_found(copy, samples):
    folder = copy("stage3")
    flip_bit_in(
        folder / TAG, truth_of(samples, "stage3", "live")["wide.weight"][0].numpy().tobytes()
    )
    with pytest.raises(InvalidFileError, match="optim_states.pt.*damaged"):
        read_all(folder)


def test_more_files_than_may_be_open(copy, samples, monkeypatch):
    monkeypatch.setattr(saved_objects, "_MOST_OPEN", 1)
    checkpoint = ckptfmt.load(folder := copy("stage3"))
    assert_has_true_slots(checkpoint, samples, "stage3")
    for file in (folder / TAG).iterdir():
        Path(shutil.copy(file, folder / "new")).replace(file)
    with pytest.raises(StorageError):
        checkpoint.weights["wide.weight"].numpy()
    checkpoint.close()
    with pytest.raises(UsageError, match="closed"):
        checkpoint.weights["wide.weight"].numpy()


def as_trainers(folder, weights):
    (folder / "config.json").write_text("{}")
    (folder / "trainer_state.json").write_text(json.dumps({"global_step": STEPS, "epoch": 2.5}))
    if weights is not None:
        save_file(weights, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("model_file", ["whole", "hollow", "absent", "masters"])
def test_inside_a_trainers_folder(copy, samples, tmp_path, model_file):
    live = truth_of(samples, "stage3-bf16", "live")
    del live["tags.weight"]
    files = {"whole": live, "hollow": {name: torch.ones(0) for name in live}, "absent": None}
    files["masters"] = live | truth_of(samples, "stage3-bf16", "master")
    folder = as_trainers(copy("stage3-bf16"), files[model_file])
    (tmp_path / "output").mkdir()
    folder.rename(tmp_path / "output/checkpoint-3")
    for source in (
        tmp_path / "output",
        convert(tmp_path / "output", tmp_path / "hf", "huggingface"),
    ):
        checkpoint = ckptfmt.load(source)
        assert (checkpoint.step, checkpoint.epoch) == (STEPS, 2)
        assert checkpoint.state["scheduler.pt"]["last_epoch"] == STEPS
        assert_has_true_slots(checkpoint, samples, "stage3-bf16")
    ckptfmt.convert(tmp_path / "output", tmp_path / "public", weights_only=True)
    published = load_file(tmp_path / "public/model.safetensors")["wide.bias"]
    assert torch.equal(published.bfloat16(), live["wide.bias"])


def test_a_trainers_model_of_another_step_gets_no_slots(copy, samples):
    other = {name: t + 1 for name, t in truth_of(samples, "stage3", "live").items()}
    with pytest.raises(InvalidFileError, match="is not that weight"):
        read_all(as_trainers(copy("stage3"), other))


def test_a_trainers_folder_whose_optimizer_was_deleted(copy, samples):
    folder = as_trainers(copy("stage2"), truth_of(samples, "stage2", "live"))
    shutil.rmtree(folder / TAG)
    assert not ckptfmt.load(folder).optimizers


def test_an_adapter_goes_by_the_names_in_its_file(copy, samples):
    folder = as_trainers(copy("stage2"), None)
    saved = torch.load(file := folder / TAG / MODEL)
    for names in (saved["module"], *saved["param_shapes"]):
        for name in list(names):
            names[re.sub(r"\.(?=weight|bias)", ".default.", name)] = names.pop(name)
    torch.save(saved, file)
    (folder / "adapter_config.json").write_text("{}")
    save_file(truth_of(samples, "stage2", "live"), folder / "adapter_model.safetensors")
    assert_has_true_slots(ckptfmt.load(folder), samples, "stage2")


def test_accelerates_two_models(samples, tmp_path):
    shutil.copytree(samples / "stage2/run" / TAG, tmp_path / "pytorch_model")
    shutil.copytree(samples / "stage3/run" / TAG, tmp_path / "pytorch_model_1")
    (tmp_path / "latest").write_text("pytorch_model_1")
    torch.save({"step": 0}, tmp_path / "random_states_0.pkl")
    checkpoint = ckptfmt.load(tmp_path)
    assert (checkpoint.step, list(checkpoint.optimizers)) == (STEPS, ["optimizer", "optimizer_1"])
    moment = checkpoint.optimizers["optimizer_1"].slots["model_1.wide.bias"]["exp_avg"]
    assert_is_torch_tensor(moment, truth_of(samples, "stage3", "exp_avg")["wide.bias"])


@pytest.mark.filterwarnings("ignore:scheduler has its saved")
def test_an_elastic_save_is_not_given_hyperparameters(samples):
    folder = samples / "stage2-elastic/run"
    assert "no hyperparameters" in notes_on(folder)
    with pytest.raises(RefusedError, match="'betas'"):
        go_on(folder, "stage2-elastic")
    assert go_on(folder, "stage2-elastic", hyperparameters="keep")
