"""Fine-tunes all of DistilBERT in a third of the memory that Model.fit takes.

It needs `pip install keras-hub==0.22.2 huggingface_hub safetensors`, and downloads 255 MiB. The
texts are drawn here: random tokens, among which one word is to be found. Micro-batches draw
other dropout masks, so the two runs' losses differ as those of two seeds would.
"""

import tempfile

import keras
import keras_hub
import numpy as np

import memtune

BATCH_SIZE, TOKENS, WORD = 32, 128, 2204


def download(folder):
    """Converting the weights takes more memory than training will, so it has its own process."""
    keras_hub.models.Backbone.from_preset("hf://distilbert/distilbert-base-uncased").save_to_preset(
        folder
    )


def texts(count):
    random = np.random.default_rng(0)
    tokens, labels = random.integers(3000, 20000, (count, TOKENS)), np.arange(count) % 2
    tokens[:, 1:9] = np.where(labels[:, None], WORD, tokens[:, 1:9])
    return {"token_ids": tokens, "padding_mask": np.ones_like(tokens)}, labels


def train(folder, **budget):
    keras.utils.set_random_seed(0)
    backbone = keras_hub.models.Backbone.from_preset(folder)
    model = keras_hub.models.DistilBertTextClassifier(backbone, num_classes=2)
    model.compile(keras.optimizers.AdamW(5e-5, global_clipnorm=1.0))
    fit = memtune.fit if budget else keras.Model.fit
    history = fit(model, *texts(BATCH_SIZE), batch_size=BATCH_SIZE, epochs=3, verbose=2, **budget)
    return history.history["loss"]


def peak_of(result):
    return result.peak_gpu_mb or result.peak_ram_mb


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as preset:
        memtune.run_isolated(download, preset)
        plain = memtune.run_isolated(train, preset)
        budget = int(peak_of(plain) / 3)
        # The outer limit is enforced, and covers loading the model too.
        lean = memtune.run_isolated(lambda: train(preset, max_gpu_mb=budget), max_gpu_mb=budget)
    print(f"Model.fit took {peak_of(plain):.0f} MiB, and memtune.fit {peak_of(lean):.0f} MiB.")
    print(
        f"Their losses differ by at most {np.abs(np.subtract(plain.value, lean.value)).max():.1e}."
    )
