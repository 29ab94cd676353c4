"""Writes tensorflow.tar.xz: python make_tensorflow.py. It needs TensorFlow 2.22 and tf-keras.

Each case is a folder with `save/` and `truth.npz`. The truth has "all|KEY" for what
`tf.train.load_checkpoint` gives, and "weight|NAME" and "slot|NAME|SLOT" from the live objects.
"""

import os
import tarfile
import tempfile
from pathlib import Path

os.environ["KERAS_BACKEND"] = "tensorflow"

import keras
import numpy as np
import tensorflow as tf
import tf_keras

v1 = tf.compat.v1
STEPS = 3
X = np.linspace(-1, 1, 12, dtype="f4").reshape(4, 3)


def write_truth(folder, prefix, weights, slots=()):
    reader, truth = tf.train.load_checkpoint(str(prefix)), {}
    for key, dtype in reader.get_variable_to_dtype_map().items():
        if dtype not in (tf.string, tf.variant):
            truth[f"all|{key}"] = np.frombuffer(np.asarray(reader.get_tensor(key)).tobytes(), "u1")
    truth |= {f"weight|{name}": np.asarray(value) for name, value in weights.items()}
    truth |= {f"slot|{name}|{slot}": np.asarray(value) for name, slot, value in slots}
    np.savez(folder / "truth.npz", **truth)


def saver(folder, make_optimizer, *, partitioned=False, write_version=2):
    with tf.Graph().as_default(), v1.Session() as session:
        partitioner = v1.fixed_size_partitioner(2, axis=1) if partitioned else None
        kernel = v1.get_variable("dense/kernel", (3, 70), partitioner=partitioner)
        bias = v1.get_variable("dense/bias", (70,))
        optimizer, step = make_optimizer(), v1.train.get_or_create_global_step()
        update = optimizer.minimize(tf.reduce_sum((X @ tf.identity(kernel) + bias) ** 2), step)
        averages = tf.train.ExponentialMovingAverage(0.5)
        average = averages.apply([bias])
        session.run(v1.global_variables_initializer())
        for _ in range(STEPS):
            session.run(update)
            session.run(average)
        prefix = v1.train.Saver(write_version=write_version).save(
            session, str(folder / "save/model.ckpt"), step, write_meta_graph=False
        )
        weights = {"dense/kernel": tf.identity(kernel), "dense/bias": bias}
        slots = [
            ("dense/bias", slot, session.run(optimizer.get_slot(bias, slot)))
            for slot in optimizer.get_slot_names()
        ]
        write_truth(folder, prefix, session.run(weights), slots)


def trained(library, optimizer):
    library.backend.clear_session()
    layers = library.layers
    stack = [library.Input((3,)), layers.Dense(3), layers.BatchNormalization(), layers.Dense(3)]
    model = library.Sequential(stack)
    model.compile(optimizer, "mse", run_eagerly=True)
    for _ in range(STEPS):
        model.train_on_batch(X, X)
    return model


def name_of(variable):
    return getattr(variable, "path", variable.name).removesuffix(":0")


def slots_of(model, lists):
    optimizer = model.optimizer
    for position, variable in enumerate(model.trainable_variables):
        for slot, attribute in lists.items():
            if attribute is None:
                yield name_of(variable), slot, optimizer.get_slot(variable, slot)
            else:
                yield name_of(variable), slot, getattr(optimizer, attribute)[position]


def keras_case(folder, library, optimizer, lists, how="checkpoint"):
    model, save = trained(library, optimizer), folder / "save"
    prefix = save / "variables/variables"
    if how == "checkpoint":
        root = tf.train.Checkpoint(model=model, optimizer=model.optimizer)
        manager = tf.train.CheckpointManager(root, str(save), 2)
        manager.save()
        model.train_on_batch(X, X)
        prefix = manager.save()
    elif how == "export":
        model.export(str(save), verbose=False)
    else:
        model.save(str(save), save_format="tf", save_traces=False)
    for program in save.glob("*.pb"):
        program.write_bytes(b"")  # It is large, and is not read.
    weights = {name_of(variable): variable for variable in model.weights}
    write_truth(folder, prefix, weights, slots_of(model, lists))


def modules(folder):
    """Unnamed variables of many types, a tie, text and an iterator."""
    net = tf.Module()
    net.w = tf.Variable(np.arange(120, dtype="f4").reshape(2, 6, 10))
    net.tied = net.w
    kinds = ("bfloat16", "float16", "float64", "int8", "uint16", "int32", "bool", "complex64")
    net.typed = {kind: tf.Variable(tf.cast([0, 1, 2], kind)) for kind in kinds}
    net.odd = {"a.b/c": tf.Variable(tf.zeros((0, 2)))}
    net.words = tf.Variable(["one", "", "é" * 100])
    optimizer = v1.train.AdamOptimizer()
    optimizer.apply_gradients([(tf.ones_like(net.w), net.w)])
    batches = iter(tf.data.Dataset.range(3))
    root = tf.train.Checkpoint(net=net, opt=optimizer, step=tf.Variable(7), batches=batches)
    prefix = root.save(str(folder / "save/ckpt"))
    slots = [("net/w", slot, optimizer.get_slot(net.w, slot)) for slot in "mv"]
    write_truth(folder, prefix, {"net/w": net.w, "net/tied": net.w}, slots)


def shards(folder):
    w = tf.Variable(np.arange(2400, dtype="f4").reshape(2, 6, 200))
    policy = tf.train.experimental.MaxShardSizePolicy(4000)
    options = tf.train.CheckpointOptions(experimental_sharding_callback=policy)
    write_truth(folder, tf.train.Checkpoint(w=w).save(str(folder / "save/ckpt"), options), {"w": w})


def two_models(folder):
    """A GAN's two models, whose variables have the same names, each with an optimizer."""
    parts, weights, slots = {}, {}, []
    for role in ("generator", "critic"):
        model = trained(keras, keras.optimizers.Adam())
        parts |= {role: model, f"{role}_optimizer": model.optimizer}
        weights |= {f"{role}/{name_of(variable)}": variable for variable in model.weights}
        found = slots_of(model, {"momentum": "_momentums"})
        slots += [(f"{role}/{name}", slot, value) for name, slot, value in found]
    prefix = tf.train.Checkpoint(**parts).save(str(folder / "save/ckpt"))
    write_truth(folder, prefix, weights, slots)


MOMENTS = {"momentum": "_momentums", "velocity": "_velocities"}
OLD_MOMENTS = {"m": "_momentums", "v": "_velocities"}
CASES = {
    "saver-adam": lambda at: saver(at, v1.train.AdamOptimizer, partitioned=True),
    "saver-rmsprop": lambda at: saver(
        at, lambda: v1.train.RMSPropOptimizer(0.1, 0.9, 0.5, centered=True)
    ),
    "saver-momentum": lambda at: saver(at, lambda: v1.train.MomentumOptimizer(0.01, 0.9)),
    "saver-v1": lambda at: saver(at, v1.train.AdamOptimizer, write_version=1),
    "legacy-adam": lambda at: keras_case(
        at, tf_keras, tf_keras.optimizers.legacy.Adam(0.01), {"m": None, "v": None}
    ),
    "tf-keras-adam": lambda at: keras_case(
        at, tf_keras, tf_keras.optimizers.Adam(0.01), OLD_MOMENTS
    ),
    "tf-keras-saved-model": lambda at: keras_case(
        at, tf_keras, tf_keras.optimizers.Adam(0.01), OLD_MOMENTS, "saved_model"
    ),
    "keras-adam": lambda at: keras_case(at, keras, keras.optimizers.Adam(0.01), MOMENTS),
    "keras-sgd": lambda at: keras_case(
        at, keras, keras.optimizers.SGD(0.01, 0.9), {"momentum": "momentums"}
    ),
    "keras-export": lambda at: keras_case(at, keras, "sgd", {}, "export"),
    "modules": modules,
    "shards": shards,
    "two-models": two_models,
}


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


if __name__ == "__main__":
    archive_path = Path(__file__).resolve().with_name("tensorflow.tar.xz")
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(archive_path, "w:xz") as archive:
        os.chdir(scratch)
        for case, write in CASES.items():
            keras.utils.set_random_seed(0)
            Path(case, "save").mkdir(parents=True)
            write(Path(case))
            archive.add(case, filter=anonymous)
