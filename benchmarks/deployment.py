"""The deployment costs in a search's table, against separate measurements and against LiteRT.

Ten models are from `keras.applications`, and ten are small ones of the kinds in Keras's examples.
memtune's figures come from a search that names a cost as its objective, and from `estimate`, which
measures nothing. The separate measurements are made in interpreters that never import memtune:

- The size is that of the arrays in the saved weights.
- The peak is that size, plus the inputs and the most that the process grows in a warm pass.
- The latency is the median of `predict_on_batch` over three seconds, after a second of warming up.
  It is measured twice, to show how well this machine agrees with itself.
- LiteRT's memory is the most that a process grows as it loads the exported model and runs it once.

Usage: PYTHONPATH=build/data python benchmarks/deployment.py [sizes] [latency]
"""

import concurrent.futures
import ctypes
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

import harness
import numpy as np

MIB = 2**20
APPLICATIONS = (
    *("MobileNet", "MobileNetV2", "MobileNetV3Small", "EfficientNetB0", "EfficientNetV2B0"),
    *("ResNet50", "DenseNet121", "InceptionV3", "Xception", "VGG16"),
)
SMALL = (
    *("perceptron", "convnet", "autoencoder", "keyword_spotter", "time_series"),
    *("residual", "text_convnet", "lstm", "gru", "transformer"),
)
M_MMAP_THRESHOLD = -3


def build(name):
    import keras
    from keras import layers

    if name in APPLICATIONS:
        side = 299 if name in ("InceptionV3", "Xception") else 224
        return getattr(keras.applications, name)(weights=None, input_shape=(side, side, 3))

    def chain(shape, *stack, dtype="float32"):
        return keras.Sequential([keras.Input(shape, dtype=dtype), *stack])

    def conv(kind, filters, size=3, **options):
        return getattr(layers, kind)(filters, size, padding="same", activation="relu", **options)

    def text(*stack):
        return chain((200,), layers.Embedding(10_000, 64), *stack, layers.Dense(1), dtype="int32")

    def residual():
        x = inputs = keras.Input((32, 32, 3))
        for width in (16, 32, 64):
            x = conv("Conv2D", width, strides=1 + (width > 16))(x)
            x = x + layers.BatchNormalization()(conv("Conv2D", width)(conv("Conv2D", width)(x)))
        return keras.Model(inputs, layers.Dense(10)(layers.GlobalAveragePooling2D()(x)))

    def transformer():
        x = layers.Embedding(10_000, 64)(inputs := keras.Input((200,), dtype="int32"))
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 32)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(64)(layers.Dense(128, "relu")(x)))
        return keras.Model(inputs, layers.Dense(1)(layers.GlobalAveragePooling1D()(x)))

    return {
        "perceptron": lambda: chain((784,), *(layers.Dense(n, "relu") for n in (512, 256, 10))),
        "convnet": lambda: chain(
            (28, 28, 1),
            *(one for n in (32, 64) for one in (conv("Conv2D", n), layers.MaxPooling2D())),
            layers.Flatten(),
            layers.Dense(10),
        ),
        "autoencoder": lambda: chain(
            (64, 64, 3),
            *(conv("Conv2D", n, strides=2) for n in (32, 64)),
            *(conv("Conv2DTranspose", n, strides=2) for n in (32, 3)),
        ),
        "keyword_spotter": lambda: chain(
            (49, 10, 1),
            conv("Conv2D", 64, (10, 4), strides=2),
            *(conv("SeparableConv2D", 64) for _ in range(4)),
            layers.GlobalAveragePooling2D(),
            layers.Dense(12),
        ),
        "time_series": lambda: chain(
            (500, 1),
            *(conv("Conv1D", 64) for _ in range(3)),
            layers.GlobalAveragePooling1D(),
            layers.Dense(2),
        ),
        "residual": residual,
        "text_convnet": lambda: text(conv("Conv1D", 128, 7), layers.GlobalMaxPooling1D()),
        "lstm": lambda: text(layers.Bidirectional(layers.LSTM(64))),
        "gru": lambda: chain((120, 14), layers.GRU(32, return_sequences=True), layers.GRU(32)),
        "transformer": transformer,
    }[name]()


def batch_for(model, rows):
    [given] = model.inputs
    return (np.random.default_rng(0).random((rows, *given.shape[1:])) * 99).astype(given.dtype)


def growth_mb(call):
    def status(name):
        return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    call()
    return status("VmHWM") - before


def in_a_search(name, cost, *sizes):
    import keras_tuner

    import memtune

    class Untrained(keras_tuner.HyperModel):
        def build(self, hp):
            return build(name) if hp.values else None

        def fit(self, hp, model, **kwargs):
            return 0.0

    class OneTrial(memtune.Oracle):
        def populate_space(self, trial_id):
            return {"status": "RUNNING", "values": {"model": name}}

    rows = {}
    for size in sizes:
        oracle = OneTrial(cost, max_trials=1)
        tuner = memtune.Tuner(oracle, Untrained(), inference_batch_size=int(size), overwrite=True)
        tuner.search(verbose=0)
        [row] = tuner.memory_table().to_dict("records")
        assert row["status"] == "completed", row["message"]
        rows[size] = row[cost]
        if len(sizes) > 1:
            guess = memtune.estimate(lambda: build(name), batch_size=int(size), training=False)
            rows[f"estimate {size}"] = guess.inference_mb
    harness.report(model_mb=row["model_mb"], **rows)


def measured_sizes(name):
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 16384)  # So that a freed tensor leaves the process.
    import h5py
    import keras

    model, sizes, peaks = build(name), [], {}
    model.save_weights("model.weights.h5")
    with h5py.File("model.weights.h5") as file:
        file.visititems(lambda _, one: sizes.append(getattr(one, "nbytes", 0)))
    for rows in (1, 32):
        model.predict_function = None  # Or Keras would trace it for batches of any size.
        x = batch_for(model, rows)
        tensor = keras.ops.convert_to_tensor(x)
        model.predict_on_batch(tensor)
        growths = [growth_mb(lambda x=tensor: model.predict_on_batch(x)) for _ in range(3)]
        peaks[str(rows)] = (sum(sizes) + x.nbytes) / MIB + statistics.median(growths)
    harness.report(model_mb=sum(sizes) / MIB, **peaks)


def measured_latency(name):
    model = build(name)
    x = batch_for(model, 1)
    model.predict_on_batch(x)
    for seconds in (1, 3):
        times = [time.perf_counter()]
        while times[-1] - times[0] < seconds:
            model.predict_on_batch(x)
            times.append(time.perf_counter())
    harness.report(latency_ms=1000 * float(np.median(np.diff(times))))


def export(name, path):
    import keras

    model = build(name)
    for weight in model.weights:  # The converter would drop zeros, and merge equal tensors.
        weight.assign(weight + np.random.default_rng().uniform(0, 0.01, weight.shape))
    [given] = model.inputs
    signature = [keras.InputSpec(given.dtype, (1, *given.shape[1:]))]
    model.export(path, format="litert", input_signature=signature, verbose=False)
    harness.report(file_mb=Path(path).stat().st_size / MIB)


def in_litert(path):
    from ai_edge_litert.interpreter import Interpreter

    def load_and_run():
        interpreter = Interpreter(path)
        interpreter.allocate_tensors()
        interpreter.invoke()

    try:
        harness.report(memory_mb=growth_mb(load_and_run))
    except RuntimeError:  # It needs TensorFlow's own operations, as a recurrent layer may.
        harness.report(memory_mb=float("nan"))


def run(*arguments):
    return harness.run_side(__file__, *arguments, reaps=False)


def summarize(title, ratios):
    for group, names in (("applications", APPLICATIONS), ("small", SMALL), ("all", ratios)):
        own = [ratios[name] for name in names if np.isfinite(ratios[name])]
        errors = np.abs(np.subtract(own, 1))
        print(
            f"{title}, {group} ({len(own)}): ratio {min(own):.2f} to {max(own):.2f}, median "
            f"{np.median(own):.2f}; error {np.median(errors):.1%} in the median, "
            f"{errors.max():.1%} at most, and within 15% for {(errors <= 0.15).sum()}",
            flush=True,
        )


def compare_sizes(name):
    ours, theirs = run("in_a_search", name, "inference_mb", 1, 32), run("measured_sizes", name)
    pairs = {"model_mb": (ours["model_mb"], theirs["model_mb"])}
    for rows in ("1", "32"):
        pairs[f"inference_mb at {rows}"] = ours[rows], theirs[rows]
        pairs[f"estimate at {rows}"] = ours[f"estimate {rows}"], theirs[rows]
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/model.tflite"
        file_mb = run("export", name, path)["file_mb"]
        pairs["LiteRT's file to model_mb"] = file_mb, ours["model_mb"]
        pairs["LiteRT's memory to inference_mb"] = run("in_litert", path)["memory_mb"], ours["1"]
    return pairs


def compare_latency(name):
    ours, theirs = run("in_a_search", name, "latency_ms", 1), run("measured_latency", name)
    again = run("measured_latency", name)
    return {
        "latency_ms": (ours["1"], theirs["latency_ms"]),
        "a second separate measurement": (again["latency_ms"], theirs["latency_ms"]),
    }


def compare(part):
    results, names = {}, (*SMALL, *APPLICATIONS)
    with concurrent.futures.ThreadPoolExecutor(2 if part == "sizes" else 1) as pool:
        for name, pairs in zip(names, pool.map(globals()[f"compare_{part}"], names), strict=True):
            results[name] = pairs
            figures = (f"{title}: {a:.4g} / {b:.4g}" for title, (a, b) in pairs.items())
            print(name, *figures, sep=" | ", flush=True)
    for title in pairs:
        summarize(title, {name: np.divide(*one[title]) for name, one in results.items()})


if __name__ == "__main__":
    if sys.argv[1:2] == ["--side"]:
        globals()[sys.argv[2]](*sys.argv[3:])
    else:
        harness.describe_machine()
        for chosen in sys.argv[1:] or ("sizes", "latency"):
            compare(chosen)
