"""A Manager driven at random, against a plain model of a run's history.

CKPTFMT_HISTORIES sets the number of histories of each kind.
"""

import itertools
import os
import random
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import ckptfmt
from ckptfmt import Checkpoint, Manager
from ckptfmt._model.frozen_weights import FROZEN

HISTORIES = int(os.environ.get("CKPTFMT_HISTORIES", "8"))
EVENTS = 50
BASE_LENGTH = 2**14

pytestmark = pytest.mark.filterwarnings("ignore::ckptfmt.CheckpointWarning")


@dataclass(eq=False)
class Made:
    """A save as the model knows it.

    Attributes:
        base: the value of its frozen weight, if it has one.
        has_bad_base: whether the shard with that weight is damaged, which can be mended.
    """

    number: int
    run: int
    parent: "Made | None"
    step: int
    loss: float | None
    is_nan: bool
    base: int | None
    name: str | None = None
    is_broken: bool = False
    has_bad_base: bool = False
    was_killed: bool = False

    @property
    def is_damaged(self):
        return self.is_broken or self.has_bad_base

    @property
    def is_healthy(self):
        return not self.is_nan and not self.is_damaged

    def checkpoint(self):
        weights = np.full(64, self.number, "f4")
        weights[7] = np.nan if self.is_nan else self.number
        state = {"number": self.number, "loss": self.loss}
        mask = np.array([0, -np.inf], "f4")
        tensors = {"mask": mask, "w": weights}
        if self.base is not None:
            tensors["base"] = ckptfmt.Tensor(np.full(BASE_LENGTH, self.base))._tagged([FROZEN])
        return Checkpoint(weights=tensors, step=self.step, state=state)


class Simulation:
    """The model is `made`, which has each save's parent, and `kept`, which is on the disk."""

    def __init__(self, folder, seed, shard_size, base):
        self.base = base
        self.folder, self.chance, self.shard_size = folder / "run", random.Random(seed), shard_size
        self.keep_last = self.chance.choice([1, 2, 3])
        self.numbers = itertools.count(1)
        self.made, self.kept = [], []
        self.start_new_run()

    def new_manager(self):
        return Manager(
            self.folder,
            keep_last=self.keep_last,
            keep_best=1,
            metric="loss",
            background=self.chance.random() < 0.3,
            max_shard_size=self.shard_size,
        )

    def is_live(self, save):
        """Whether the last save of its run descends from it."""
        ancestor = [other for other in self.made if other.run == save.run][-1]
        while ancestor not in (save, None):
            ancestor = ancestor.parent
        return ancestor is save

    def to_resume(self, saves):
        healthy = [save for save in saves if save.is_healthy]
        return max(healthy, key=lambda save: (self.is_live(save), save.number), default=None)

    def best(self, saves):
        scored = [save for save in saves if save.is_healthy and save.loss is not None]
        return min(scored, key=lambda save: save.loss, default=None)

    def start_new_run(self):
        self.manager, self.run, self.head = self.new_manager(), next(self.numbers), None

    def restart(self):
        expected = self.to_resume(self.kept)
        self.start_new_run()
        if expected is not None:
            self.go_on_from(expected, self.manager.load())

    def go_on_from(self, save, loaded):
        with loaded:
            assert loaded.state["number"] == save.number
        self.run, self.head = save.run, save

    def copy_and_restart(self):
        """The copy's files are made in a random order, and have new times."""
        copy = self.folder.with_name(f"copy-{next(self.numbers)}")
        files = [path for path in sorted(self.folder.rglob("*")) if path.is_file()]
        for path in self.chance.sample(files, len(files)):
            target = copy / path.relative_to(self.folder)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target)
        self.folder = copy
        self.restart()

    def go_back(self):
        if healthy := [save for save in self.kept if save.is_healthy]:
            step = self.chance.choice(healthy).step
            expected = self.to_resume([save for save in healthy if save.step == step])
            self.go_on_from(expected, self.manager.load(step=step))
            self.save()

    def go_back_by_path(self):
        """Only the step of the next save shows that this was more than a look."""
        run = [save for save in self.kept if save.run == self.run and save.is_healthy]
        if earlier := [save for save in run if self.head and save.step < self.head.step]:
            save, step = self.chance.choice(earlier), self.head.step
            self.go_on_from(save, ckptfmt.load(self.folder / save.name))
            self.save(self.chance.randrange(save.step, step))

    def next_save(self, step=None):
        if step is None:
            step = (self.head.step if self.head else 1) + self.chance.choice([0, 1, 1, 2])
        loss = self.chance.choice([None, self.chance.random(), self.chance.random()])
        is_nan = self.chance.random() < 0.2
        return Made(next(self.numbers), self.run, self.head, step, loss, is_nan, self.base)

    def save(self, step=None):
        new = self.next_save(step)
        self.manager.save(new.checkpoint())
        self.manager.wait()
        self.take_stock(new)
        assert new in self.kept
        assert not new.has_bad_base
        if self.head is not None and self.head in self.kept and self.head.base == new.base:
            self.check_shared(self.head, new)
        self.head = new
        line = [save for save in self.kept if save.run == self.run and self.is_live(save)]
        if self.best(line) is not None:  # Nothing is pruned until a save has the metric.
            assert sum(save.is_healthy for save in line) <= self.keep_last + 1

    def base_shard(self, save):
        return next((self.folder / save.name).glob("shard-00000-000-000-*"), None)

    def check_shared(self, old, new):
        """A base that has not changed is one file, and has been mended if it was damaged."""
        if not old.is_broken and self.base_shard(old) and self.base_shard(new):
            assert self.base_shard(old).samefile(self.base_shard(new))

    def edit_base(self):
        if self.base is not None:
            self.base = self.chance.randrange(3)

    def damage_base(self):
        """This reaches every save that has a link to the file."""
        if (save := self.victim()) is None or (shard := self.base_shard(save)) is None:
            return
        written = shard.stat().st_mtime
        shard.write_bytes(shard.read_bytes()[:-1] + b"?")
        os.utime(shard, (written + 1, written + 1))
        self.look_at_bases(self.kept)

    def look_at_bases(self, saves):
        for save in saves:
            if (shard := self.base_shard(save)) is not None:
                save.has_bad_base = shard.read_bytes().endswith(b"?")

    def kill_during_a_save(self):
        most_calls = 10 if self.base is None else 25
        new, calls = self.next_save(), iter(range(self.chance.randrange(most_calls)))
        new.was_killed = True
        if (child := os.fork()) == 0:

            def deadly(real):
                def call(*arguments, **options):
                    if next(calls, None) is None:
                        os._exit(0)
                    return real(*arguments, **options)

                return call

            try:
                for name in ("replace", "unlink", "fsync", "rmdir", "link"):
                    setattr(os, name, deadly(getattr(os, name)))
                self.manager.save(new.checkpoint())
                self.manager.wait()
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        self.take_stock(new)
        self.restart()

    def take_stock(self, new):
        """See what a save has left on the disk, and that it is all that had to be left."""
        names = {}
        for path in self.folder.glob("step-*"):
            try:
                with ckptfmt.load(path, verify=False) as checkpoint:
                    names[checkpoint.state["number"]] = path.name
            except ckptfmt.CheckpointError:
                continue
        before = list(self.kept)
        if new.number in names:
            new.name = names[new.number]
            self.made.append(new)
            before.append(new)
        self.kept = [save for save in before if save.number in names]
        self.look_at_bases(self.kept)
        line = [save for save in before if save.run == self.run and self.is_live(save)]
        recent = {save.step: save for save in line if not save.is_nan}
        needed = [self.to_resume(before), self.best(before), self.best(line)]
        needed += [save for save in before if save.run != self.run]
        needed += [recent[step] for step in sorted(recent)[-self.keep_last :]]
        assert not [
            save for save in needed if save and not save.is_damaged and save not in self.kept
        ]

    def victim(self):
        # A kill may come before a rollback has left the note that outlives its save.
        saves = [save for save in self.kept if not save.was_killed and not save.is_damaged]
        return self.chance.choice(saves[-3:]) if saves else None

    def damage(self):
        if (save := self.victim()) is None:
            return
        save.is_broken, path = True, self.folder / save.name
        file = path
        if path.is_dir():
            file = max(set(path.glob("shard-*")) - set(path.glob("shard-*-*-*-*")))
        data, written = file.read_bytes(), file.stat().st_mtime
        match self.chance.randrange(3):
            case 0:
                file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
                os.utime(file, (written + 1, written + 1))
            case 1 if path.is_dir():
                (path / "ckptfmt.json").unlink()
            case _:
                file.write_bytes(data[: self.chance.randrange(len(data))])

    def delete_by_hand(self):
        if (save := self.victim()) is not None:
            path = self.folder / save.name
            (shutil.rmtree if path.is_dir() else Path.unlink)(path)
            self.kept.remove(save)

    def evaluate(self):
        if (best := self.best(self.kept)) is not None:
            with self.manager.load_best() as loaded:
                assert loaded.state["number"] == best.number

    def check_resume(self):
        if (expected := self.to_resume(self.kept)) is not None:
            with self.new_manager().load() as loaded:
                assert (loaded.weights["w"].numpy() == expected.number).all()
                if expected.base is not None:
                    assert (loaded.weights["base"].numpy() == expected.base).all()


@pytest.mark.parametrize(
    ("shard_size", "base"),
    [(None, None), (200, None), (None, 0)],
    ids=["files", "shards", "shared"],
)
@pytest.mark.parametrize("seed", range(HISTORIES))
def test_the_save_to_resume_and_the_best_are_never_lost(
    tmp_path, monkeypatch, seed, shard_size, base
):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    simulation = Simulation(tmp_path, seed, shard_size, base)
    frequencies = {
        simulation.save: 16,
        simulation.go_back: 2,
        simulation.go_back_by_path: 2,
        simulation.restart: 2,
        simulation.start_new_run: 1,
        simulation.copy_and_restart: 1,
        simulation.kill_during_a_save: 2,
        simulation.damage: 3,
        simulation.delete_by_hand: 1,
        simulation.evaluate: 2,
    }
    if base is not None:
        frequencies |= {simulation.edit_base: 2, simulation.damage_base: 3}
    for event in simulation.chance.choices(list(frequencies), frequencies.values(), k=EVENTS):
        event()
        simulation.check_resume()
    simulation.evaluate()
