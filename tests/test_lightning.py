"""Lightning's own checkpoints and the plug-in, judged by a real Trainer."""

import dataclasses
import enum
import random
from argparse import Namespace
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from omegaconf import OmegaConf
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ckptfmt
from ckptfmt.lightning import CheckpointIO, ExactResume
from ckptfmt.torch import ResumableLoader
from tests.converters.helpers import anatomy, assert_bound_truly, there_and_back

pytestmark = [pytest.mark.xdist_group("lightning"), pytest.mark.filterwarnings("ignore")]


class Model(pl.LightningModule):
    def __init__(self, width=3):
        super().__init__()
        self.save_hyperparameters()
        layers = [nn.Linear(width, width) for _ in range(3)]
        layers[2].weight = layers[0].weight
        self.net = nn.Sequential(*layers, nn.BatchNorm1d(width), nn.Dropout(0.3))

    def training_step(self, batch, index):
        return (self.net(batch[0]) - batch[0] * random.random()).square().mean()

    def validation_step(self, batch, index):
        self.log("loss", self.net(batch[0]).square().mean())

    def configure_optimizers(self):
        # In this order, no shape tells which parameter a slot belongs to.
        optimizer = torch.optim.AdamW(list(self.parameters())[::-1], lr=0.05)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


class Hooked(Model):
    def on_train_epoch_start(self):
        torch.rand(1)


def fit(
    folder,
    resume=None,
    *,
    seed=0,
    native=False,
    every=None,
    validate=None,
    own_rng=False,
    model=Model,
    wrap=lambda loader: loader,
):
    """Three epochs of four batches. `every` and `validate` are intervals, in batches."""
    pl.seed_everything(seed, verbose=False)
    data = TensorDataset(torch.randn(16, 3, generator=torch.Generator().manual_seed(1)))
    saver = ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=every)
    trainer = pl.Trainer(
        max_epochs=3,
        accelerator="cpu",
        val_check_interval=validate,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[saver, ExactResume()] if native else [saver],
        plugins=[CheckpointIO()] if native else None,
    )
    generator = torch.Generator().manual_seed(2) if own_rng else None
    loaders = [wrap(DataLoader(data, 4, shuffle=True, generator=generator))]
    trainer.fit(model(), *loaders, *[DataLoader(data, 8)] * bool(validate), ckpt_path=resume)
    return trainer


def outcome(trainer):
    optimizer = trainer.optimizers[0].state_dict()
    return anatomy([trainer.global_step, trainer.lightning_module.state_dict(), optimizer])


def test_a_run_resumes_from_its_checkpoint_after_a_trip_through_the_native_format(tmp_path, run):
    fit(tmp_path, every=6, validate=4)
    original = tmp_path / "step=6.ckpt"
    with ckptfmt.load(original) as checkpoint:
        assert (checkpoint.origin.format, checkpoint.step, checkpoint.epoch) == ("lightning", 6, 1)
        assert list(checkpoint.weights) == list(Model().state_dict())
        assert checkpoint.optimizers["main"].algorithm == "adamw"
    assert "after 2 batches of epoch 1" in run("inspect", original).output
    back = there_and_back(original)
    assert anatomy(torch.load(back)) == anatomy(torch.load(original))
    actual, expected = (fit(tmp_path / "later", path, seed=1) for path in (back, original))
    assert actual.global_step == 12
    assert outcome(actual) == outcome(expected)


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"every": 2}, (2, 4, 6)),
        ({"every": 2, "wrap": ResumableLoader}, (2, 4, 6)),
        ({"wrap": ResumableLoader}, (8,)),
        ({"every": 2, "own_rng": True}, (2, 4, 6)),
        ({"every": 3, "validate": 4, "model": Hooked}, (3, 6)),
        ({"model": Hooked}, (4,)),
        ({"validate": 2}, (2, 4, 6)),
    ],
    ids=[
        "mid-epoch",
        "own generator",
        "hooks",
        "epochs",
        "after validation",
        "wrapped",
        "wrapped epochs",
    ],
)
def test_the_plug_in_resumes_as_if_the_run_had_not_stopped(tmp_path, options, steps):
    expected = outcome(fit(tmp_path / "plain", **options))
    assert outcome(fit(tmp_path, native=True, **options)) == expected
    for step in steps:
        path = tmp_path / f"step={step}.ckpt"
        resumed = fit(tmp_path / f"from{step}", path, seed=5, native=True, **options)
        assert outcome(resumed) == expected, step


def test_the_plug_in_takes_urls(tmp_path):
    folder = f"memory://{tmp_path}"
    expected = outcome(fit(folder, native=True))
    url = f"{folder}/step=4.ckpt"
    assert outcome(fit(tmp_path, url, seed=5, native=True)) == expected
    CheckpointIO().remove_checkpoint(url)
    with pytest.raises(FileNotFoundError):
        CheckpointIO().load_checkpoint(url)


def test_a_resumed_run_can_be_resumed_within_the_same_epoch(tmp_path):
    options = {"native": True, "every": 1}
    expected = outcome(fit(tmp_path, **options))
    for first in (1, 5):
        fit(tmp_path / "b", tmp_path / f"step={first}.ckpt", seed=5, **options)
        again = fit(tmp_path / "c", tmp_path / f"b/step={first + 1}.ckpt", seed=6, **options)
        assert outcome(again) == expected


def test_the_plug_in_saves_with_names_and_ties(tmp_path, run):
    trainer = fit(tmp_path, native=True)
    path, model = tmp_path / "step=12.ckpt", trainer.lightning_module
    assert "lightning" in run("inspect", path).output
    with ckptfmt.load(path) as checkpoint:
        optimizer = checkpoint.optimizers["main"]
        assert (optimizer.binding, checkpoint.aliases) == (
            "recorded",
            {"net.2.weight": "net.0.weight"},
        )
        assert_bound_truly(optimizer, trainer.optimizers[0], model.named_parameters())
    loaded = Model.load_from_checkpoint(path)
    assert anatomy(loaded.state_dict()) == anatomy(model.state_dict())
    CheckpointIO().remove_checkpoint(path)
    assert not path.exists()


def test_a_native_file_of_the_plug_in_resumes_and_damage_is_found(tmp_path):
    expected = outcome(fit(tmp_path, native=True))
    path, native = tmp_path / "step=4.ckpt", tmp_path / "native.ckpt"
    ckptfmt.convert(path, native, format="ckptfmt")
    assert outcome(fit(tmp_path / "later", native, seed=5, native=True)) == expected
    with ckptfmt.load(path) as checkpoint:
        weight = checkpoint.weights["net.1.weight"].tobytes()
    path.write_bytes(path.read_bytes().replace(weight, weight[::-1]))
    with pytest.raises(ckptfmt.InvalidFileError):
        CheckpointIO().load_checkpoint(path)


class Configured(Model):
    def __init__(self, cfg):
        super().__init__(cfg.net.width)
        self.cfg = cfg


class WhollyConfigured(pl.LightningModule):
    training_step, configure_optimizers = Model.training_step, Model.configure_optimizers

    def __init__(self, cfg):
        super().__init__()
        self.save_hyperparameters(cfg)
        self.cfg, self.net = cfg, nn.Linear(cfg.net.width, cfg["net"]["width"])


@dataclasses.dataclass
class Settings:
    net: Namespace
    sizes: list


def hydra_config():
    secrets = {"token": "${oc.env:TEST_TOKEN}", "url": "db://${token}"}
    return OmegaConf.create(
        {"net": {"width": "${sizes[0]}", "later": "???"}, "sizes": [3, 4], **secrets}
    )


@pytest.mark.parametrize(
    ("module", "config"),
    [
        (Configured, hydra_config),
        (WhollyConfigured, hydra_config),
        (Configured, lambda: Settings(Namespace(width=3), [3, 4])),
    ],
    ids=["an argument", "all the hyperparameters", "dataclass"],
)
def test_configs_are_saved_and_come_back_in_load_from_checkpoint(
    tmp_path, monkeypatch, module, config
):
    monkeypatch.setenv("TEST_TOKEN", "not-for-the-file")
    options = {"native": True, "model": lambda: module(config())}
    trainer, path = fit(tmp_path, **options), tmp_path / "step=12.ckpt"
    loaded = module.load_from_checkpoint(path)
    assert (loaded.cfg.net.width, loaded.cfg["sizes"]) == (3, [3, 4])
    assert anatomy(loaded.state_dict()) == anatomy(trainer.lightning_module.state_dict())
    assert b"not-for-the-file" not in path.read_bytes()
    assert outcome(fit(tmp_path / "b", tmp_path / "step=4.ckpt", **options)) == outcome(trainer)


class Kind(enum.Enum):
    WIDE = 3


class Assembled(Model):
    """It is given objects, as `hydra.utils.instantiate` makes them."""

    def __init__(self, head, optimizer, activation, kind):
        super().__init__(kind.value)
        self.head = nn.Sequential(head, activation())

    def configure_optimizers(self):
        return self.hparams.optimizer(self.parameters())


def test_other_objects_are_saved_as_lightning_would_and_never_run_by_a_resume(tmp_path):
    def model():
        return Assembled(nn.Linear(3, 2), partial(torch.optim.Adam, lr=0.1), nn.ReLU, Kind.WIDE)

    trainer, path = fit(tmp_path, native=True, model=model), tmp_path / "step=12.ckpt"
    loaded = Assembled.load_from_checkpoint(path, weights_only=False)
    assert (loaded.hparams.kind, loaded.hparams.optimizer.keywords) == (Kind.WIDE, {"lr": 0.1})
    assert anatomy(loaded.state_dict()) == anatomy(trainer.lightning_module.state_dict())
    with ckptfmt.load(path) as checkpoint:
        assert list(checkpoint.weights) == list(loaded.state_dict())
    resumed = fit(tmp_path / "b", tmp_path / "step=4.ckpt", native=True, model=model)
    assert outcome(resumed) == outcome(trainer)
    inert = CheckpointIO().load_checkpoint(path)
    assert not callable(inert["hyper_parameters"]["optimizer"])
    with pytest.raises(ckptfmt.CheckpointError, match="functools.partial"):
        CheckpointIO().save_checkpoint(inert, tmp_path / "again.ckpt")


def test_what_could_not_be_loaded_is_refused_when_it_is_saved(tmp_path):
    saved = {"state_dict": {}, "callbacks": {"loss": nn.MSELoss()}}
    with pytest.raises(ckptfmt.CheckpointError, match="callbacks/loss"):
        CheckpointIO().save_checkpoint(saved, tmp_path / "a.ckpt")
    assert list(tmp_path.iterdir()) == []


def test_a_checkpoint_without_random_state_is_warned_of(tmp_path):
    fit(tmp_path)
    with pytest.warns(Warning, match="no random state"):
        assert fit(tmp_path / "later", tmp_path / "step=8.ckpt", native=True).global_step == 12


def test_a_validation_that_lightning_skips_is_warned_of(tmp_path):
    options = {"native": True, "every": 4, "validate": 4}
    fit(tmp_path, **options)
    with pytest.warns(Warning, match="epoch's last batch"):
        fit(tmp_path / "later", tmp_path / "step=8.ckpt", **options)


@pytest.mark.filterwarnings("error:.*saved settings")
def test_a_changed_setting_is_kept_or_warned_of(tmp_path):
    class Changed(Model):
        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(list(self.parameters())[::-1], 0.4, weight_decay=0.3)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    def resumed(model, **options):
        trainer = pl.Trainer(
            max_epochs=3,
            accelerator="cpu",
            logger=False,
            enable_checkpointing=False,
            callbacks=[ExactResume(**options)],
        )
        data = DataLoader(TensorDataset(torch.randn(16, 3)), 4)
        trainer.fit(model(), data, ckpt_path=tmp_path / "step=8.ckpt")
        (group,) = trainer.optimizers[0].param_groups
        return group["lr"], group["weight_decay"]

    fit(tmp_path, native=True)
    assert resumed(Model) == (0.05 / 8, 0.01)
    with pytest.warns(ckptfmt.CheckpointWarning, match="lr was 0.05 and is 0.4 here, weight_decay"):
        assert resumed(Changed) == (0.05 / 8, 0.01)
    assert resumed(Changed, hyperparameters="keep") == pytest.approx((0.4 / 8, 0.3))


@pytest.mark.filterwarnings("error:.*saved settings")
@pytest.mark.parametrize(
    ("kind", "name", "values"),
    [("CosineAnnealingLR", "T_max", (4, 9)), ("ReduceLROnPlateau", "patience", (5, 9))],
)
def test_a_schedulers_changed_argument_is_kept_or_warned_of(tmp_path, kind, name, values):
    class Scheduled(Model):
        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 0.05)
            scheduler = getattr(torch.optim.lr_scheduler, kind)(optimizer, **{name: self.value})
            return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "loss"}

    def run(value, path=None, **options):
        model, data = Scheduled(), DataLoader(TensorDataset(torch.randn(8, 3)), 4)
        model.value = value
        saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1, save_on_train_epoch_end=True)
        callbacks = [saver, ExactResume(**options)]
        trainer = pl.Trainer(max_epochs=3, accelerator="cpu", logger=False, callbacks=callbacks)
        trainer.fit(model, data, data, ckpt_path=path)
        scheduler = trainer.lr_scheduler_configs[0].scheduler
        return getattr(scheduler, name), scheduler.last_epoch, scheduler.get_last_lr()

    path = tmp_path / "epoch=1.ckpt"
    old, new = map(run, values)
    assert run(values[0], path=path) == old
    with pytest.warns(ckptfmt.CheckpointWarning, match=f"{name} was {values[0]} and is 9 here"):
        assert run(values[1], path=path) == old
    assert run(values[1], path=path, hyperparameters="keep") == new


@pytest.mark.filterwarnings("error:.*saved settings")
def test_a_changed_patience_is_kept_or_warned_of(tmp_path):
    def run(patience, path=None, **options):
        stopper, data = EarlyStopping("loss", patience=patience), TensorDataset(torch.randn(4, 3))
        callbacks = [stopper, ModelCheckpoint(tmp_path, "a"), ExactResume(**options)]
        trainer = pl.Trainer(max_epochs=1, accelerator="cpu", logger=False, callbacks=callbacks)
        trainer.fit(Model(), DataLoader(data, 4), DataLoader(data, 4), ckpt_path=path)
        return stopper.patience

    assert run(2) == run(2, path := tmp_path / "a.ckpt")
    with pytest.warns(ckptfmt.CheckpointWarning, match="patience was 2 and is 5 here"):
        assert run(5, path) == 2
    assert run(5, path, hyperparameters="keep") == 5
