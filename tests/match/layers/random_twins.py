"""Random models, each built in two frameworks that name, group and order its layers differently.

    python -m tests.match.layers.random_twins FIRST_SEED TRIALS

A trial moves one twin's weights into the other, gives true answers to what `match` asks, and runs
both. Models whose files are those of another model are left out: so numbered names keep to the
order of the calls, and an author numbers square layers on parallel branches only if the other twin
has a config that shows the branches.
"""

import random
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import flax.linen as fl
import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import nnx, serialization
from safetensors.torch import save_file
from torch import nn

import ckptfmt
from tests.match.layers.three_frameworks import keras

kl = keras.layers
SIDE = 2
WORDS = (  # Each twin has its own, so that no name is on both sides by chance.
    ["mix", "gate", "left", "right", "proj", "shift", "blend", "inner", "outer", "lift", "fuse"],
    ["value", "query", "side", "core", "wide", "slim", "near", "far", "upper", "lower", "rear"],
)


@dataclass(eq=False)
class Part:
    """A layer. A norm or a PReLU has an `owner`: the layer that it stands before or after."""

    kind: str
    inputs: int
    outputs: int
    window: int = 0
    owner: "Part | None" = None


@dataclass(eq=False)
class Block:
    """One or two branches, each a list of parts, and what is done with their results."""

    merge: str
    branches: list


@dataclass
class Model:
    """Blocks on a feature map, if there are any, then `reduction`, then blocks on features."""

    is_sequential: bool
    on_maps: list
    reduction: str
    on_features: list
    blocks: list = field(init=False)

    def __post_init__(self):
        self.blocks = self.on_maps + self.on_features

    def run(self, x, call, ops, flipped):
        """Compute the outputs. `call` runs a block's branches, in the order that it is given."""
        for block in self.blocks:
            if self.on_maps and block is self.on_features[0]:
                x = ops[self.reduction](x)
            order = block.branches[:: -1 if block in flipped else 1]
            results = call(block, order, x)[:: -1 if block in flipped else 1]
            if block.merge == "concatenate":
                x = ops["concatenate"](results)
            elif block.merge == "chain":
                x = results[0]
            else:
                x = results[0] + 0.5 * (results[1] if len(results) == 2 else x)
            x = ops["tanh"](x)
        return x


def random_model(rng, is_sequential):
    norm = rng.choice(["batch", "layer"])
    share_of_norms, has_prelu = rng.choice([0, 0.6, 1]), rng.random() < 0.15

    def unit(inputs, outputs, window):
        layer = Part("conv" if window else "dense", inputs, outputs, window)
        parts = [layer]
        if rng.random() < share_of_norms:
            if is_pre_norm:
                parts.insert(0, Part(norm, inputs, inputs, owner=layer))
            else:
                parts.append(Part(norm, outputs, outputs, owner=layer))
        return parts + [Part("prelu", outputs, outputs, owner=layer)] * has_prelu

    def blocks(width, window, count):
        made = []
        for _ in range(count):
            outputs = rng.choice([width, width, 4, 16])
            shape = "chain" if is_sequential else rng.choice(["chain", "residual", "parallel"])
            if shape == "chain":
                made.append(Block("chain", [unit(width, outputs, window)]))
            elif shape == "residual":
                main = unit(width, outputs, window) + unit(outputs, outputs, window)
                # Adding a flattened map to features would tie their order to the framework's.
                has_shortcut = outputs != width or rng.random() < 0.3 or count == 1
                shortcut = [unit(width, outputs, min(window, 1))] * has_shortcut
                made.append(Block("residual", [main, *shortcut]))
            else:
                merge = rng.choice(["add", "concatenate"]) if outputs <= 16 else "add"
                each = outputs // 2 if merge == "concatenate" else outputs
                windows = (window, rng.choice([window, min(window, 1)]))
                made.append(Block(merge, [unit(width, each, size) for size in windows]))
            width = outputs
        return made, width

    is_pre_norm = rng.random() < 0.25
    on_maps, width = blocks(4, 3, rng.choice([0, 2, 3]))
    reduction = rng.choice(["flatten", "pool"])
    width *= SIDE**2 if on_maps and reduction == "flatten" else 1
    return Model(
        is_sequential, on_maps, reduction, blocks(width, 0, 1 if on_maps else rng.randint(2, 4))[0]
    )


def chosen_names(model, flipped, style, side, rng):
    """Return each part's path, in the order of the calls, as an author might choose it."""
    names, counts, words = {}, Counter(), []
    stems = {"conv": "conv", "dense": "fc", "prelu": "act"}
    if side:
        stems = {"conv": "convolution", "dense": "linear", "prelu": "prelu"}

    def count(key):
        counts[key] += 1
        return counts[key]

    def word():
        if not words:
            suffix = "x" * (count("words") - 1)
            words.extend(each + suffix for each in rng.sample(WORDS[side], len(WORDS[side])))
        return words.pop()

    for number, block in enumerate(model.blocks):
        scope = f"{('blocks', 'stages')[side]}.{number}."
        for branch in block.branches[:: -1 if block in flipped else 1]:
            tags = {part: word() for part in branch if part.owner is None}
            branch_name = "" if len(block.branches) == 1 else f"{word()}."
            for position, part in enumerate(branch):
                stem, tag = stems.get(part.kind, ("bn", "norm")[side]), tags[part.owner or part]
                is_apart = part.owner is not None
                names[part] = {
                    "numbers": f"{stem}{count(stem)}",
                    "list": f"{('net', 'layers')[side]}.{count('list')}",
                    "tags": f"{stem}_{tag}",
                    "tags in blocks": f"{scope}{stem}_{tag}",
                    "units": f"{scope}{tag}.{stem}",
                    "branch lists": f"{scope}{branch_name}{position}",
                    "norms in a list": f"{stem}s.{counts[stem]}" if is_apart else tag,
                    "words": word() if is_apart else tag,
                }[style]
    return names


NUMBERED = ("numbers", "list")
NAMED = ("tags", "tags in blocks", "units", "branch lists", "norms in a list", "words")


def declared(names, is_sequential, rng):
    """Return the parts in one of the orders in which an author might declare them."""
    parts = list(names)
    if is_sequential or all(name.startswith(("net.", "layers.")) for name in names.values()):
        return parts
    return rng.choice(
        [
            parts,
            sorted(parts, key=lambda part: part.owner is not None),
            rng.sample(parts, len(parts)),
        ]
    )


def through(branches, x, apply):
    results = []
    for branch in branches:
        y = x
        for part in branch:
            y = apply(part, y)
        results.append(y)
    return results


def attach(root, name, layer, module_class):
    *path, last = name.split(".")
    for segment in path:
        if not hasattr(root, segment):
            setattr(root, segment, module_class())
        root = getattr(root, segment)
    setattr(root, last, layer)


def random_values(name, shape, rng):
    low = 0.5 if any(word in name for word in ("var", "scale", "gamma")) else -0.5
    return np.asarray(rng.uniform(low, low + 1, shape), "f4")


JAX_OPS = {
    "tanh": jnp.tanh,
    "concatenate": lambda results: jnp.concatenate(results, -1),
    "flatten": lambda x: x.reshape(len(x), -1),
    "pool": lambda x: x.mean((1, 2)),
}


class Twin:
    """One framework's build of a model. `names` has each part's name in its file."""

    def __init__(self, model, flipped, style, side, rng, x):
        self.model, self.flipped, self.style, self.x = model, flipped, style, x
        is_chosen = style in NUMBERED + NAMED
        self.names = chosen_names(model, flipped, style, side, rng) if is_chosen else {}
        self.build(rng, np.random.default_rng(rng.getrandbits(32)))

    def run(self, x, apply, ops):
        return self.model.run(x, lambda _, order, x: through(order, x, apply), ops, self.flipped)


class TorchTwin(Twin):
    styles = NUMBERED + NAMED

    def build(self, rng, values):
        makers = {
            "dense": lambda part: nn.Linear(part.inputs, part.outputs),
            "conv": lambda part: nn.Conv2d(part.inputs, part.outputs, part.window, padding="same"),
            "batch": lambda part: nn.BatchNorm1d(part.outputs),
            "layer": lambda part: nn.LayerNorm(part.outputs),
            "prelu": lambda part: nn.PReLU(),
        }
        self.module, self.layers = nn.Module(), {}
        for part in declared(self.names, self.model.is_sequential, rng):
            self.layers[part] = makers[part.kind](part).eval()
            attach(self.module, self.names[part], self.layers[part], nn.Module)
        for name, tensor in self.module.state_dict().items():
            if tensor.is_floating_point():
                tensor.copy_(torch.tensor(random_values(name, tensor.shape, values)))
        self.suffix = rng.choice([".pt", ".pt", ".safetensors"])

    def outputs(self):
        def apply(part, x):
            if part.kind == "conv":
                return self.layers[part](x.movedim(-1, 1)).movedim(1, -1)
            return self.layers[part](x.reshape(-1, part.inputs)).reshape(*x.shape[:-1], -1)

        ops = JAX_OPS | {
            "tanh": torch.tanh,
            "concatenate": lambda results: torch.cat(results, -1),
            "flatten": lambda x: x.movedim(-1, 1).flatten(1),
        }
        return self.run(torch.tensor(self.x), apply, ops).detach().numpy()

    def save(self, path):
        (torch.save if self.suffix == ".pt" else save_file)(self.module.state_dict(), path)

    def load(self, path):
        self.module.load_state_dict(torch.load(path))


class KerasTwin(Twin):
    styles = ("config", "weights")

    def build(self, rng, values):
        makers = {
            "dense": lambda part: kl.Dense(part.outputs),
            "conv": lambda part: kl.Conv2D(part.outputs, part.window, padding="same"),
            "batch": lambda part: kl.BatchNormalization(epsilon=1e-5),
            "layer": lambda part: kl.LayerNormalization(epsilon=1e-5),
            "prelu": lambda part: kl.PReLU(shared_axes=[1, 2, 3][: 3 if part.owner.window else 1]),
        }
        # Keras counts its layers by the process, so the classes' numbers are out of step.
        keras.backend.clear_session()
        for make in makers.values():
            for _ in range(rng.randint(0, 2)):
                make(Part("", 1, 1, 1, Part("", 1, 1)))
        calls = chosen_names(self.model, self.flipped, "words", 0, rng)
        layers = {
            part: makers[part.kind](part) for part in declared(calls, self.model.is_sequential, rng)
        }
        self.names = {part: layer.name for part, layer in layers.items()}
        ops = {
            "tanh": lambda x: kl.Activation("tanh")(x),
            "concatenate": lambda results: kl.Concatenate()(results),
            "flatten": lambda x: kl.Flatten()(x),
            "pool": lambda x: kl.GlobalAveragePooling2D()(x),
        }
        inputs = keras.Input(self.x.shape[1:])
        self.live = keras.Model(inputs, self.run(inputs, lambda part, x: layers[part](x), ops))
        if all(block.merge == "chain" for block in self.model.blocks):
            self.live = keras.Sequential([inputs, *self.live.layers[1:]])
        for weight in self.live.weights:
            weight.assign(random_values(weight.name, weight.shape, values))
        self.suffix = ".keras" if self.style == "config" else ".weights.h5"

    def outputs(self):
        return np.asarray(self.live(self.x))

    def save(self, path):
        (self.live.save if self.style == "config" else self.live.save_weights)(path)

    def load(self, path):
        self.live.load_weights(path)


class FlaxTwin(Twin):
    suffix = ".msgpack"

    def randomize(self, tree, values):
        def leaf(path, array):
            return random_values(jax.tree_util.keystr(path[-1:]), array.shape, values)

        self.state = jax.tree.map_with_path(leaf, tree)

    def save(self, path):
        path.write_bytes(serialization.to_bytes(self.state))

    def load(self, path):
        self.state = serialization.from_bytes(self.state, path.read_bytes())


class Scope(fl.Module):
    function: object

    @fl.compact
    def __call__(self, x):
        return self.function(x)


class LinenTwin(FlaxTwin):
    styles = ("flat", "blocks")

    def build(self, rng, values):
        makers = {
            "dense": lambda part: fl.Dense(part.outputs),
            "conv": lambda part: fl.Conv(part.outputs, (part.window,) * 2),
            "batch": lambda part: fl.BatchNorm(True),
            "layer": lambda part: fl.LayerNorm(1e-5, use_fast_variance=False),
            "prelu": lambda part: fl.PReLU(),
        }

        def apply(part, x):
            layer = makers[part.kind](part)
            self.names[part] = ".".join(layer.path)
            return layer(x)

        def call(block, order, x):
            if self.style == "flat":
                return through(order, x, apply)
            return Scope(lambda x: through(order, x, apply))(x)

        self.module = Scope(lambda x: self.model.run(x, call, JAX_OPS, self.flipped))
        self.randomize(jax.eval_shape(self.module.init, jax.random.key(0), self.x), values)

    def outputs(self):
        return np.asarray(self.module.apply(self.state, self.x))


class NnxScope(nnx.Module):
    pass


class NnxTwin(FlaxTwin):
    styles = NUMBERED + NAMED

    def build(self, rng, values):
        def make():
            rngs, root = nnx.Rngs(0), NnxScope()
            for part, name in self.names.items():
                attach(root, name, self.layer(part, rngs), NnxScope)
            return root

        self.definition, state = nnx.split(nnx.eval_shape(make))
        self.randomize(nnx.to_pure_dict(state), values)

    def layer(self, part, rngs):
        if part.kind == "dense":
            return nnx.Linear(part.inputs, part.outputs, rngs=rngs)
        if part.kind == "conv":
            return nnx.Conv(part.inputs, part.outputs, (part.window,) * 2, rngs=rngs)
        if part.kind == "batch":
            return nnx.BatchNorm(part.outputs, use_running_average=True, rngs=rngs)
        if part.kind == "layer":
            return nnx.LayerNorm(part.outputs, epsilon=1e-5, use_fast_variance=False, rngs=rngs)
        return nnx.PReLU()

    def outputs(self):
        root = nnx.merge(self.definition, jax.tree.map(jnp.asarray, self.state))

        def apply(part, x):
            layer = root
            for segment in self.names[part].split("."):
                layer = getattr(layer, segment)
            return layer(x)

        return np.asarray(self.run(jnp.asarray(self.x), apply, JAX_OPS))


def random_twins(seed, is_sequential):
    """Return a target and a source. Those of a sequential model number their layers."""
    rng = random.Random(seed)
    model = random_model(rng, is_sequential)
    shape = (3, SIDE, SIDE, 4) if model.on_maps else (3, 4)
    x = np.random.default_rng(seed).normal(size=shape).astype("f4")
    classes = rng.sample([TorchTwin, KerasTwin, rng.choice([LinenTwin, NnxTwin])], 2)
    styles = [
        rng.choice([style for style in cls.styles if not is_sequential or style not in NAMED])
        for cls in classes
    ]
    flips = [{block for block in model.blocks if rng.random() < 0.5} for _ in classes]
    if "config" not in styles and any(map(_looks_like_a_chain, model.blocks)):
        styles = [rng.choice(NAMED) if style in NUMBERED else style for style in styles]
    return [cls(model, flips[side], styles[side], side, rng, x) for side, cls in enumerate(classes)]


def _looks_like_a_chain(block):
    """Tell whether a block has two branches that would also fit together end to end."""
    firsts = [branch[0].owner or branch[0] for branch in block.branches]
    return len(firsts) == 2 and firsts[0].inputs == firsts[0].outputs


def _answer(report, target, source, answers):
    """Add a true answer to one of the report's questions."""
    questions, model = " ".join(report.unmatched.values()), target.model
    if '"flipped"' in questions:
        answers["flipped"] = "none"
    elif '"pairs"' in questions:
        asked = {name for name, why in report.unmatched.items() if '"pairs"' in why}
        parts = [
            part
            for part, name in target.names.items()
            if any(tensor.startswith((f"{name}.", f"{name}/")) for tensor in asked)
        ]
        part = min(parts, key=lambda part: part.owner is not None)
        answers.setdefault("pairs", {})[target.names[part]] = source.names[part]
    elif '"flatten"' in questions:
        names = (target if isinstance(target, TorchTwin) else source).names
        answers["flatten"] = {name: 1 for part, name in names.items() if part.kind != "conv"}
        for branch in model.on_features[0].branches if model.reduction == "flatten" else ():
            for part in branch[: 2 if branch[0].owner else 1]:
                answers["flatten"][names[part]] = part.inputs // SIDE**2
    elif '"unflatten"' in questions:
        answers["unflatten"] = "none"


def trial(seed, folder, is_sequential=False):
    """Return whether the twins agree in the end, and the answers that `match` needed."""
    target, source = random_twins(seed, is_sequential)
    paths = folder / f"target{target.suffix}", folder / f"source{source.suffix}"
    target.save(paths[0])
    source.save(paths[1])
    answers = {}
    while (report := ckptfmt.match(*paths, assume=answers)).unmatched:
        before = repr(answers)
        _answer(report, target, source, answers)
        assert repr(answers) != before, report.unmatched
    result = folder / f"moved{'.pt' if isinstance(target, TorchTwin) else target.suffix}"
    ckptfmt.reset(*paths, result, rules=report.rules, fsync=False)
    target.load(result)
    return np.allclose(target.outputs(), source.outputs(), atol=2e-3), answers


if __name__ == "__main__":
    first, trials = map(int, sys.argv[1:])
    tally = Counter()
    for seed in range(first, first + trials):
        kind = "branched" if seed % 4 else "sequential"
        with tempfile.TemporaryDirectory() as temporary:
            agree, answers = trial(seed, Path(temporary), kind == "sequential")
        tally[kind, "WRONG" if not agree else "asked" if answers else "right"] += 1
        if not agree or (kind == "sequential" and answers):
            print(seed, kind, agree, answers, flush=True)
    print(dict(tally))
