"""The callback and `latest`, judged by a stock Trainer that never stopped."""

import os
import shutil
import signal
import threading

import peft
import pytest
import torch
import transformers
from transformers import TrainerCallback

import ckptfmt
from ckptfmt import CheckpointWarning, InvalidFileError, RefusedError, StorageError
from ckptfmt._files.runs import trainer_seal
from ckptfmt.transformers import Checkpointer, latest
from tests.converters.helpers import anatomy
from tests.transformers.runs import Kill, Killed, fused, gpt2, lora, outcome, renamed, trainer

pytestmark = [
    pytest.mark.xdist_group("transformers"),
    pytest.mark.filterwarnings("error::ckptfmt.CheckpointWarning"),
    pytest.mark.filterwarnings("ignore:skipped .* did not finish"),
]
either_way = pytest.mark.parametrize("background", [False, True], ids=["foreground", "background"])


def steps_in(folder):
    return sorted(int(path.name.partition("-")[2]) for path in folder.glob("checkpoint-*"))


def killed(folder, kill, background=False, **settings):
    checkpointer = Checkpointer(background=background)
    with pytest.raises(Killed):
        trainer(folder, kill, checkpointer, **settings).train(latest(folder))
    checkpointer.wait()


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-20] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("model", "background"),
    [(gpt2, False), (gpt2, True), (lora, False), (lora, True), (renamed, False), (fused, True)],
)
def test_a_run_killed_mid_epoch_and_in_a_save_ends_as_a_stock_one(tmp_path, model, background):
    expected = outcome(trainer(tmp_path / "stock", model=model, save_strategy="no"))
    settings = {"model": model, "save_total_limit": 1}
    killed(tmp_path, Kill(3), background, **settings)
    killed(tmp_path, Kill(8, "on_save"), background, **settings)
    assert latest(tmp_path) == str(tmp_path / "checkpoint-6")
    last = trainer(tmp_path, Checkpointer(background=background), **settings)
    assert outcome(last, latest(tmp_path)) == expected
    assert steps_in(tmp_path) == [10]


@pytest.mark.parametrize(
    "settings",
    [{"save_strategy": "epoch", "eval_strategy": "epoch"}, {"gradient_accumulation_steps": 2}],
    ids=["epochs", "accumulation"],
)
def test_a_stock_trainer_resumes_from_a_background_save_and_the_reverse(tmp_path, settings):
    expected = outcome(trainer(tmp_path / "stock", **settings))
    trainer(tmp_path / "new", Checkpointer(background=True), **settings).train()
    first = f"checkpoint-{steps_in(tmp_path / 'stock')[0]}"
    assert outcome(trainer(tmp_path / "a", **settings), str(tmp_path / "new" / first)) == expected
    resumed = trainer(tmp_path / "b", Checkpointer(), **settings)
    assert outcome(resumed, str(tmp_path / "stock" / first)) == expected


@either_way
def test_a_process_may_be_killed_at_any_write_of_a_save(tmp_path, background):
    epochs = {"num_train_epochs": 3, "save_total_limit": 1}
    expected = outcome(trainer(tmp_path / "stock", save_strategy="no", **epochs))
    points = [(torch, "save"), (os, "fsync"), (trainer_seal, "writing"), (shutil, "rmtree")]
    for number, (module, name) in enumerate(points, 1):
        if (child := os.fork()) == 0:
            try:
                torch.set_num_threads(1)
                doom = TrainerCallback()
                doom.on_step_end = doom_at(2 * number + 2, module, name)
                run = trainer(tmp_path, Checkpointer(background=background), doom, **epochs)
                run.train(latest(tmp_path))
            finally:
                os._exit(0)
        assert os.waitpid(child, 0)[1] == signal.SIGKILL
        assert latest(tmp_path) is not None
    assert outcome(trainer(tmp_path, Checkpointer(), **epochs), latest(tmp_path)) == expected


def doom_at(step, module, name):
    """From this step's save on, the process dies in this function."""

    def on_step_end(args, state, control, **objects):
        if state.global_step == step:
            setattr(module, name, lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL))

    return on_step_end


@pytest.mark.parametrize(("model", "background"), [(gpt2, False), (lora, True), (renamed, True)])
def test_a_save_has_named_slots_and_loads_with_from_pretrained(tmp_path, model, background):
    run = trainer(tmp_path, Checkpointer(background=background), model=model, max_steps=2)
    run.train()
    live = {value.detach().numpy().tobytes(): value for value in run.model.parameters()}
    with ckptfmt.load(tmp_path) as checkpoint:
        optimizer = checkpoint.optimizers["main"]
        assert (optimizer.binding, len(optimizer.slots)) == ("recorded", len(run.optimizer.state))
        for name, slots in optimizer.slots.items():
            moment = run.optimizer.state[live[checkpoint.weights[name].tobytes()]]["exp_avg"]
            assert slots["exp_avg"].tobytes() == moment.numpy().tobytes()
    if model is lora:
        transformers.set_seed(0)
        torch.randint(16, (20, 6))
        loaded = peft.PeftModel.from_pretrained(gpt2(), latest(tmp_path))
    else:
        loaded = transformers.AutoModelForCausalLM.from_pretrained(latest(tmp_path))
    assert anatomy(dict(loaded.state_dict())) == anatomy(dict(run.model.state_dict()))


def test_slots_go_by_name_if_the_order_has_changed(tmp_path):
    def adam(order):
        return lambda model: torch.optim.Adam(list(model.parameters())[order], lr=0.01)

    expected = outcome(trainer(tmp_path, Checkpointer(), optimizer=adam(slice(None))))
    first = str(tmp_path / "checkpoint-2")
    other = trainer(tmp_path / "b", Checkpointer(), optimizer=adam(slice(None, None, -1)))
    assert outcome(other, first) == expected
    trainer(tmp_path, Checkpointer(), optimizer=adam(slice(1, None)), max_steps=2).train()
    with pytest.raises(RefusedError, match="differ in whether they train"):
        trainer(tmp_path, Checkpointer(), optimizer=adam(slice(-1))).train(first)


def test_latest_passes_over_damage_to_any_file(tmp_path):
    assert latest(tmp_path / "absent") is None
    trainer(tmp_path, Checkpointer(), max_steps=4).train()
    for file in sorted((tmp_path / "checkpoint-4").iterdir()):
        original = file.read_bytes()
        flip_a_bit(file)
        with pytest.warns(CheckpointWarning, match="skipped .*checkpoint-4"):
            assert latest(tmp_path) == str(tmp_path / "checkpoint-2"), file
        file.write_bytes(original)
    assert latest(tmp_path) == str(tmp_path / "checkpoint-4")
    (tmp_path / "checkpoint-4/optimizer.pt").unlink()
    flip_a_bit(tmp_path / "checkpoint-2/model.safetensors")
    with pytest.warns(CheckpointWarning, match="skipped"):
        assert latest(tmp_path) is None
    with pytest.raises(InvalidFileError, match="model.safetensors has changed"):
        trainer(tmp_path / "other", Checkpointer()).train(str(tmp_path / "checkpoint-2"))


def test_an_unfinished_save_is_neither_given_nor_resumed_from(tmp_path):
    killed(tmp_path, Kill(2, "on_save"), background=True)
    assert latest(tmp_path) is None
    with pytest.raises(RefusedError, match="did not finish"):
        trainer(tmp_path, Checkpointer()).train(True)
    (tmp_path / "checkpoint-2/trainer_state.json").unlink()
    assert latest(tmp_path) is None


def test_latest_follows_a_rollback_and_a_trainer_without_the_callback(tmp_path):
    trainer(tmp_path, Checkpointer(), save_steps=4, max_steps=8).train()
    with pytest.raises(Killed):
        trainer(tmp_path, Checkpointer(), save_now(6), Kill(7)).train(f"{tmp_path}/checkpoint-4")
    assert latest(tmp_path) == str(tmp_path / "checkpoint-6")
    trainer(tmp_path, save_strategy="epoch").train(latest(tmp_path))
    assert latest(tmp_path) == str(tmp_path / "checkpoint-10")


def save_now(step):
    class SaveNow(TrainerCallback):
        def on_step_end(self, args, state, control, **objects):
            control.should_save |= state.global_step == step

    return SaveNow()


def test_the_last_healthy_save_outlives_those_that_have_diverged(tmp_path):
    class Diverge(TrainerCallback):
        def on_step_end(self, args, state, control, model, **objects):
            if state.global_step == 5:
                model.lm_head.weight.data.fill_(float("nan"))

    trainer(tmp_path, Diverge(), Checkpointer(), save_total_limit=1).train()
    assert steps_in(tmp_path) == [4, 10]
    with pytest.warns(CheckpointWarning, match="NaN"):
        assert latest(tmp_path) == str(tmp_path / "checkpoint-4")


@pytest.mark.parametrize(
    ("model", "limit", "background"), [(gpt2, 1, True), (lora, 2, True), (renamed, 3, False)]
)
def test_the_best_model_is_kept_and_loaded_at_the_end(tmp_path, model, limit, background):
    expected = trainer(tmp_path / "stock", Kill(2), model=model)
    with pytest.raises(Killed):
        expected.train()
    # The first evaluation has the highest loss, which counts as the best here.
    settings = {"eval_strategy": "steps", "eval_steps": 2, "greater_is_better": True}
    settings |= {"model": model, "load_best_model_at_end": True, "save_total_limit": limit}
    killed(tmp_path, Kill(7), background, **settings)
    run = trainer(tmp_path, Checkpointer(background=background), **settings)
    run.train(latest(tmp_path))
    assert anatomy(run.model.state_dict()) == anatomy(expected.model.state_dict())
    assert steps_in(tmp_path) == ([2, 8, 10] if limit == 3 else [2, 10])


def test_training_goes_on_during_a_background_save(tmp_path, monkeypatch):
    has_trained, save = threading.Event(), torch.save

    def save_later(contents, path):
        assert not path.endswith("optimizer.pt") or has_trained.wait(60)
        save(contents, path)

    signaller = TrainerCallback()
    signaller.on_step_end = lambda args, state, *_, **__: (
        has_trained.set() if state.global_step == 3 else None
    )
    expected = outcome(trainer(tmp_path / "stock"))
    monkeypatch.setattr(torch, "save", save_later)
    trainer(tmp_path, Checkpointer(background=True), signaller).train()
    assert outcome(trainer(tmp_path / "b"), str(tmp_path / "checkpoint-2")) == expected


def test_a_background_failure_stops_the_run_and_deletes_nothing(tmp_path):
    (tmp_path / "checkpoint-4/optimizer.pt").mkdir(parents=True)
    with pytest.raises(StorageError, match="optimizer.pt"):
        trainer(tmp_path, Checkpointer(background=True), save_total_limit=1).train()
    assert latest(tmp_path) == str(tmp_path / "checkpoint-2")


def test_the_arguments_stay_the_users(tmp_path):
    checkpointer = Checkpointer(background=True)
    run = trainer(tmp_path, checkpointer, kill := Kill(4), save_total_limit=2)
    with pytest.raises(Killed):
        run.train()
    run.remove_callback(kill)
    run.train(latest(tmp_path))
    saved = torch.load(tmp_path / "checkpoint-10/training_args.bin", weights_only=False)
    for args in (run.args, saved):
        assert (args.save_total_limit, args.save_only_model) == (2, False)
    run.save_state()
    assert "unfinished" not in (tmp_path / "trainer_state.json").read_text()


def test_a_resume_without_the_optimizer_is_warned_of(tmp_path):
    trainer(tmp_path, Checkpointer(background=True), save_only_model=True, max_steps=2).train()
    assert not (tmp_path / "checkpoint-2/optimizer.pt").exists()
    with pytest.warns(CheckpointWarning, match="no optimizer"):
        trainer(tmp_path, Checkpointer(), max_steps=3).train(latest(tmp_path))


def test_renamed_weights_are_loaded_from_another_folder_or_else_refused(tmp_path):
    expected = outcome(trainer(tmp_path / "a", Checkpointer(), model=renamed, save_steps=7))
    other = trainer(tmp_path / "b", Checkpointer(), model=renamed)
    assert outcome(other, str(tmp_path / "a/checkpoint-7")) == expected
    (tmp_path / "a/checkpoint-7").rename(tmp_path / "moved")
    with pytest.raises(RefusedError, match="other names"):
        trainer(tmp_path / "c", Checkpointer(), model=renamed).train(str(tmp_path / "moved"))


def test_a_save_that_is_converted_or_reset_is_still_sound(tmp_path):
    trainer(tmp_path, Checkpointer(), max_steps=4).train()
    ckptfmt.convert(tmp_path / "checkpoint-2", tmp_path / "two.ckptfmt")
    ckptfmt.convert(tmp_path / "two.ckptfmt", tmp_path / "checkpoint-4", format="huggingface")
    shutil.rmtree(tmp_path / "checkpoint-2")
    assert latest(tmp_path) == str(tmp_path / "checkpoint-4")


def test_a_changed_setting_is_kept_or_warned_of(tmp_path):
    def resumed(**options):
        changed = {"learning_rate": 0.001, "weight_decay": 0.3}
        run = trainer(tmp_path, Checkpointer(**options), Kill(2, "on_step_begin"), **changed)
        with pytest.raises(Killed):
            run.train(latest(tmp_path))
        groups = run.optimizer.param_groups
        return [groups[0]["lr"], *run.lr_scheduler.base_lrs, *(g["weight_decay"] for g in groups)]

    killed(tmp_path, Kill(3))
    with pytest.warns(CheckpointWarning, match="lr was 0.01 and is 0.001 here, weight_decay was"):
        assert resumed() == pytest.approx([0.008, 0.01, 0.01, 0.1, 0])
    assert resumed(hyperparameters="restore") == pytest.approx([0.008, 0.01, 0.01, 0.1, 0])
    assert resumed(hyperparameters="keep") == pytest.approx([0.0008, 0.001, 0.001, 0.3, 0])


def test_a_change_to_a_schedule_of_plateaus_is_kept_or_warned_of(tmp_path):
    def settings(patience=0, **changed):
        arguments = {"patience": patience, "threshold": 0.9}
        plateaus = {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": arguments}
        return {"eval_strategy": "steps", "eval_steps": 1, **plateaus, **changed}

    def resumed(policy=None, **changed):
        callbacks = Checkpointer(hyperparameters=policy), Kill(4, "on_step_begin")
        run = trainer(tmp_path, *callbacks, **settings(**changed))
        with pytest.raises(Killed):
            run.train(latest(tmp_path))
        return run.lr_scheduler.patience, run.optimizer.param_groups[0]["lr"]

    killed(tmp_path, Kill(5), **settings())
    assert resumed() == (0, pytest.approx(1e-5))
    with pytest.warns(CheckpointWarning, match="lr was 1e-05 and is 0.001 here"):
        resumed(learning_rate=0.001)
    with pytest.warns(CheckpointWarning, match="patience was 0 and is 3 here"):
        assert resumed(patience=3)[0] == 0
    assert resumed("keep", patience=3)[0] == 3
