"""ResumableLoader against the bare loader, and against the run that never stopped."""

import random
from itertools import islice

import accelerate
import datasets
import pytest
import torch
from torch.optim.optimizer import _global_optimizer_post_hooks
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import ckptfmt.torch
from ckptfmt import CheckpointWarning, RefusedError
from ckptfmt.torch import ResumableLoader, restore
from tests.torch.runs import saved

pytestmark = pytest.mark.filterwarnings("error::ckptfmt.CheckpointWarning")

MODEL = torch.nn.Linear(1, 1)


class Augmented(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return index + random.random()


class Cursor(IterableDataset):
    """Keeps its position, and shuffles by the number of its passes."""

    def __init__(self):
        self.state, self.reads = {"epoch": 0, "next": 0}, 0

    def __iter__(self):
        order = random.Random(self.state["epoch"]).sample(range(7), 7)
        while self.state["next"] < 7:
            self.state["next"] += 1
            self.reads += 1
            yield order[self.state["next"] - 1]
        self.state = {"epoch": self.state["epoch"] + 1, "next": 0}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class SeededByWorker(IterableDataset):
    passes = 0

    def __iter__(self):
        self.passes += 1
        seed = torch.utils.data.get_worker_info().seed + self.passes
        return iter(random.Random(seed).sample(range(8), 8))


def rows(shards):
    return ({"x": 4 * shard + index} for shard in shards for index in range(4))


def stream(source=rows):
    return datasets.IterableDataset.from_generator(source, gen_kwargs={"shards": [0, 1]})


def seeded():
    return torch.Generator().manual_seed(torch.initial_seed())


def prepared(loader, **settings):
    config = accelerate.utils.DataLoaderConfiguration(**settings)
    return accelerate.Accelerator(cpu=True, dataloader_config=config).prepare(loader)


PERSISTENT = {"num_workers": 1, "persistent_workers": True}
LOADERS = {
    "shuffled": lambda: DataLoader(Augmented(), 2, shuffle=True),
    "own generator": lambda: DataLoader(range(8), 2, shuffle=True, generator=seeded()),
    "torchdata": lambda: StatefulDataLoader(range(8), 2, shuffle=True),
    "cursor": lambda: DataLoader(Cursor(), 2),
    "datasets": lambda: DataLoader(stream(), 2),
    "shuffle buffer": lambda: DataLoader(stream().shuffle(seed=0, buffer_size=3), 2),
    "torchdata stream": lambda: StatefulDataLoader(stream(), 2),
    "accelerate": lambda: prepared(DataLoader(Augmented(), 2, shuffle=True)),
    "seedable": lambda: prepared(DataLoader(range(8), 2, shuffle=True), use_seedable_sampler=True),
    "accelerate stream": lambda: prepared(DataLoader(stream(), 2)),
    "workers": lambda: DataLoader(Augmented(), 2, shuffle=True, num_workers=1),
    "persistent": lambda: DataLoader(range(8), 2, shuffle=True, **PERSISTENT),
    "persistent stream": lambda: DataLoader(SeededByWorker(), 2, **PERSISTENT),
}
WITH_WORKERS = ("workers", "persistent", "persistent stream")


def made(kind, seed=0):
    random.seed(seed)
    torch.manual_seed(seed)
    return LOADERS[kind]()


def used(batch):
    """A batch, and a draw such as training makes."""
    values = batch["x"] if isinstance(batch, dict) else batch
    return values.tolist(), torch.rand(()).item(), random.random()


def random_use(loader, seed):
    """Open, advance, finish and drop several iterators in any order, with saves in between."""
    choices, iterators, log = random.Random(seed), [], []
    for _ in range(20):
        action = choices.choice(["open", "next", "next", "next", "finish", "drop", "save"])
        if action == "open" or not iterators:
            iterators.append(iter(loader))
        elif action == "drop":
            iterators.pop(choices.randrange(len(iterators)))
        elif action != "save":
            count = 1 if action == "next" else 99
            log += map(used, islice(choices.choice(iterators), count))
        elif isinstance(loader, ResumableLoader):
            loader.state_dict()
        log.append(torch.rand(()).item())
    return log


@pytest.mark.parametrize("kind", LOADERS)
def test_any_pattern_of_use_gives_what_the_bare_loader_does(kind):
    for seed in range(1 if kind in WITH_WORKERS else 12):
        expected = random_use(made(kind), seed)
        assert random_use(ResumableLoader(made(kind)), seed) == expected, seed


def train(loader, log, stop, style):
    """Train to 12 steps, or return the save of step `stop`. Every epoch has four batches."""
    while len(log) < 12:
        for batch in loader:
            log.append(used(batch))
            if style == "nested" and len(log) % 4 == 2:
                log[-1] += tuple(map(used, loader))
            if len(log) == stop and style != "after the loop":
                if style == "break":
                    break
                return saved(MODEL, loader=loader)
        if style in ("break", "after the loop") and stop is not None and len(log) >= stop:
            return saved(MODEL, loader=loader)
    return None


@pytest.mark.parametrize("kind", LOADERS)
def test_random_stops_give_what_the_unbroken_run_does(kind):
    styles = ["inside", "break", "after the loop"]
    if kind in ("shuffled", "own generator", "datasets"):
        styles.append("nested")
    for seed in range(3 if kind in WITH_WORKERS else 4 * len(styles)):
        style, expected, log = styles[seed % len(styles)], [], []
        train(made(kind), expected, None, style)
        loader = ResumableLoader(made(kind))
        stops = sorted(random.Random(seed).sample(range(1, 12), 2 if kind in WITH_WORKERS else 3))
        for stop in stops:
            if stop > len(log) and (save := train(loader, log, stop, style)):
                loader = ResumableLoader(made(kind, seed=stop))
                restore(save, MODEL, loader=loader)
        train(loader, log, None, style)
        assert log == expected, (style, stops)


def after_a_restore(loader, other, **objects):
    restore(saved(MODEL, loader=loader), MODEL, loader=other, **objects)
    return [batch.tolist() for batch in other]


@pytest.mark.parametrize("kind", ["shuffled", "own generator"])
def test_a_loop_that_counts_its_batches_has_finished_the_epoch(kind):
    loader = ResumableLoader(made(kind))
    for _ in range(2):
        assert len(list(zip(range(4), loader, strict=False))) == 4
    save, expected = saved(MODEL, loader=loader), list(map(used, loader))
    restore(save, MODEL, loader=(other := ResumableLoader(made(kind, 1))))
    assert (other.position, list(map(used, other))) == (0, expected)


def test_a_peek_is_not_taken_for_the_running_pass():
    loader = ResumableLoader(DataLoader(range(3)))
    next(peek := iter(loader))
    assert len(list(loader)) == 3
    assert after_a_restore(loader, ResumableLoader(DataLoader(range(3)))) == [[0], [1], [2]]
    for number, _ in enumerate(loader, loader.position):
        next(iter(loader))
        assert loader.position == number + 1
        if number == 1:
            break
    assert after_a_restore(loader, ResumableLoader(DataLoader(range(3)))) == [[2]]
    loader.end_epoch()
    assert after_a_restore(loader, ResumableLoader(DataLoader(range(3)))) == [[0], [1], [2]]
    assert next(peek).item() == 1


def test_the_users_next_epoch_number_stands():
    def make():
        return ResumableLoader(DataLoader(range(8), 4, sampler=DistributedSampler(range(8), 1, 0)))

    loader, other = make(), make()
    list(islice(loader, 2))
    restore(saved(MODEL, loader=loader), MODEL, loader=other)
    for each in (loader, other):
        each.sampler.set_epoch(1)
    assert [batch.tolist() for batch in other] == [batch.tolist() for batch in loader]


@pytest.mark.parametrize("keywords", [(), ("dataset", "loader"), ("loader", "dataset")])
@pytest.mark.parametrize("taken", [3, 99], ids=["mid-epoch", "between epochs"])
def test_a_stream_goes_on_at_the_next_sample_without_a_replay(keywords, taken):
    def make():
        dataset = datasets.Dataset.from_dict({"x": range(8)}).to_iterable_dataset(num_shards=2)
        dataset = dataset.map(lambda row: read.append(row["x"]) or row)
        objects = {"dataset": dataset, "loader": ResumableLoader(DataLoader(dataset, 2))}
        return {key: objects[key] for key in keywords or ["loader"]}

    read, objects, others = [], make(), make()
    list(islice(objects["loader"], taken))
    restore(saved(MODEL, **objects), MODEL, **others)
    read.clear()
    passes = [[x for batch in others["loader"] for x in batch["x"].tolist()] for _ in range(2)]
    assert passes == [[6, 7] if taken == 3 else list(range(8)), list(range(8))]
    assert read == passes[0] + passes[1]


def test_a_users_stream_is_not_replayed_either():
    loader, other = (ResumableLoader(DataLoader(Cursor(), 2)) for _ in range(2))
    batches = iter(loader)
    next(batches), next(batches)
    assert after_a_restore(loader, other) == [batch.tolist() for batch in batches]
    assert other.dataset.reads == 3


def test_a_streams_position_is_refused_by_a_loader_that_cannot_go_there():
    loader = ResumableLoader(DataLoader(Cursor(), 2))
    next(iter(loader))
    with pytest.raises(RefusedError, match="same number of workers"):
        after_a_restore(loader, ResumableLoader(DataLoader(Cursor(), 2, num_workers=1)))


def test_persistent_workers_that_draw_are_pointed_out_and_keep_the_order():
    def make():
        return ResumableLoader(DataLoader(Augmented(), 2, shuffle=True, **PERSISTENT))

    loader = make()
    list(loader)
    next(batches := iter(loader))
    with pytest.warns(CheckpointWarning, match="not what they draw"):
        rest = after_a_restore(loader, make())
    assert torch.tensor(rest).int().tolist() == [batch.int().tolist() for batch in batches]


def test_a_state_of_release_0_1_resumes():
    loader, other = (
        ResumableLoader(made("own generator")),
        ResumableLoader(made("own generator", 1)),
    )
    generators = [loader.generator.get_state()]
    global_state = ckptfmt.torch._rng.global_state()
    next(batches := iter(loader))
    other.load_state_dict(
        {
            "position": 1,
            "epoch_start": {"global": global_state, "generators": generators},
            "extent": {"batches": 4, "batch_size": 2},
            "generators": [loader.generator.get_state()],
        }
    )
    assert [batch.tolist() for batch in other] == [batch.tolist() for batch in batches]


def test_accelerates_loader_may_be_passed_bare_between_epochs():
    loader, other = made("seedable"), made("seedable", 1)
    list(loader)
    with pytest.warns(CheckpointWarning, match="plain DataLoader"):
        rest = after_a_restore(loader, other)
    assert rest == [batch.tolist() for batch in loader]


def peek_by_next(loader):
    next(iter(loader))


def peek_twice(loader):
    next(iter(loader), None)
    next(iter(loader), None)


def peek_by_for(loader):
    for batch in loader:
        used(batch)
        break


def peek_and_hold(loader):
    used(next(batches := iter(loader)))
    return batches


PEEKS = [peek_by_next, peek_twice, peek_by_for, peek_and_hold]


@pytest.mark.parametrize("kind", [kind for kind in LOADERS if kind not in WITH_WORKERS])
@pytest.mark.parametrize("peek", PEEKS)
def test_a_script_that_begins_with_a_peek_resumes_exactly(kind, peek):
    def script(loader, log, stop, style):
        position = getattr(loader, "position", 0)
        held = peek(loader)
        assert not log or loader.position == position
        return train(loader, log, stop, style), held

    expected = []
    script(made(kind), expected, None, "inside")
    stops = [(stop, "inside") for stop in (2, 3, 4, 5)]
    if peek is not peek_and_hold:
        stops.append((4, "after the loop"))
    for stop, style in stops:
        log = []
        save, _ = script(ResumableLoader(made(kind)), log, stop, style)
        restore(save, MODEL, loader=(loader := ResumableLoader(made(kind, 1))))
        script(loader, log, None, style)
        assert log == expected, (stop, style)


@pytest.mark.parametrize("stop", [2, 3, 4])
def test_a_peek_that_a_resumed_script_leaves_out_is_not_missed(stop):
    expected, log = [], []
    peek_by_next(bare := made("own generator"))
    train(bare, expected, None, "inside")
    peek_by_next(loader := ResumableLoader(made("own generator")))
    save = train(loader, log, stop, "inside")
    restore(save, MODEL, loader=(other := ResumableLoader(made("own generator", 1))))
    train(other, log, None, "inside")
    assert log == expected


def test_a_loop_that_gets_the_batch_of_a_peek_is_refused():
    loader, other = (ResumableLoader(made("own generator")) for _ in range(2))
    peek_by_next(loader)
    restore(train(loader, [], 4, "inside"), MODEL, loader=other)
    with pytest.raises(RefusedError, match="has not repeated"):
        list(other)


@pytest.mark.parametrize(
    ("peek", "stop"), [(peek_by_next, 2), (peek_by_next, 3), (peek_by_for, 2), (peek_and_hold, 2)]
)
def test_a_peek_that_the_saved_run_lacked_is_refused(peek, stop):
    loader, other = (ResumableLoader(made("own generator")) for _ in range(2))
    restore(train(loader, [], stop, "inside"), MODEL, loader=other)
    _held = peek(other)
    with pytest.raises(RefusedError, match="make it before the restore"):
        iter(other)
    other.end_epoch()
    assert len(list(other)) == 4


def test_one_batch_that_is_trained_on_is_no_peek():
    loader, other = (ResumableLoader(made("own generator")) for _ in range(2))
    peek_by_next(loader)
    restore(train(loader, [], 2, "inside"), MODEL, loader=other)
    hooks = len(_global_optimizer_post_hooks)
    next(batches := iter(other))
    torch.optim.SGD(MODEL.parameters()).step()
    del batches
    assert len(list(other)) == 4
    assert len(_global_optimizer_post_hooks) == hooks


def test_a_loop_that_stops_after_one_more_batch_goes_on_to_the_next_epoch():
    loader, other = (ResumableLoader(made("own generator")) for _ in range(2))
    for each in (loader, other):
        next(iter(each))
    restore(train(loader, [], 2, "inside"), MODEL, loader=other)
    assert len(list(islice(other, 1))) == 1
    other.end_epoch()
    assert len(list(other)) == 4
