"""Models that others have designed, with random weights, and the small ones that people tune.

`CASES` has each under its family's name. keras-hub's backbones have four layers of width 512, which
keeps their compilation short. keras-hub is imported only when one of them is built.
"""

import dataclasses

import architectures
import keras
import unseen
from architectures import CLASSES, Case
from keras import layers

WORDS, WIDTH = 30_000, 512


def application(name, optimizer, rows=32):
    def network():
        make = getattr(keras.applications, name)
        return make(weights=None, input_shape=(224, 224, 3), classifier_activation=None)

    return Case(name, network, [((224, 224, 3), None)], rows, [((), 1000)], optimizer)


def backbone(name, **more):
    import keras_hub

    sizes = {"vocabulary_size": WORDS, "num_layers": 4, "num_heads": 8, "hidden_dim": WIDTH}
    arguments = {**sizes, "intermediate_dim": 4 * WIDTH, **more}
    make = getattr(keras_hub.models, f"{name}Backbone")
    return make(**{key: value for key, value in arguments.items() if value is not None})


def text(name, length, rows, writes_text=False, **more):
    """A classifier on a backbone, or with `writes_text` a language model."""

    def network():
        base, tokens = backbone(name, **more), keras.Input((length,), dtype="int32")

        def feed(key):
            if "mask" in key:
                return keras.ops.cast(tokens > 0, "int32")
            return tokens if "token" in key else tokens % 2

        x = base({key: feed(key) for key in base.input})
        if isinstance(x, dict):
            x = x.get("decoder_sequence_output", x.get("sequence_output"))
        if writes_text:
            return keras.Model(tokens, base.token_embedding(x, reverse=True))
        return keras.Model(tokens, layers.Dense(CLASSES)(x[:, 0]))

    targets = [((length,), WORDS)] if writes_text else [((), CLASSES)]
    return Case(name, network, [((length,), WORDS)], rows, targets, "adamw")


def vision(name, **more):
    def network():
        base = backbone(name, vocabulary_size=None, image_shape=(224, 224, 3), **more)
        return keras.Model(base.input, layers.Dense(CLASSES)(base.output[:, 0]))

    return Case(name, network, [((224, 224, 3), None)], 48)


def small(module, family, *turns):
    seeds = [module.FAMILIES.index(family) + turn * len(module.FAMILIES) for turn in turns]
    return [module.draw(seed) for seed in seeds]


GROUPED = {"num_heads": None, "num_query_heads": 8, "num_key_value_heads": 2}
PUBLISHED = {
    "vgg": [application("VGG16", "momentum"), application("VGG19", "adam", 16)],
    "resnet": [application("ResNet50", "momentum"), application("ResNet50V2", "adam", 64)],
    "xception": [application("Xception", "adam")],
    "inception": [application("InceptionV3", "rmsprop")],
    "mobilenet": [
        application("MobileNet", "adam", 64),
        application("MobileNetV2", "sgd"),
        application("MobileNetV3Small", "adam", 128),
    ],
    "efficientnet": [application("EfficientNetB0", "adam"), application("EfficientNetV2B0", "sgd")],
    "densenet": [application("DenseNet121", "sgd")],
    "convnext": [application("ConvNeXtTiny", "adamw")],
    "bert": [
        text("Bert", 512, 16),
        text("DistilBert", 128, 64),
        text("Roberta", 256, 16),
        text("Albert", 256, 32, embedding_dim=128),
    ],
    "gpt": [
        text("GPT2", 512, 8, True),
        text("OPT", 256, 32),
        text("GPTNeoX", 256, 16, True),
    ],
    "llama": [
        text("Llama", 512, 8, True, **GROUPED),
        text("Mistral", 256, 32, **GROUPED),
        text("Phi3", 256, 16, True, **GROUPED),
    ],
    "gemma": [text("Gemma", 512, 8, True, head_dim=64, **GROUPED)],
    "bloom": [text("Bloom", 256, 16, True)],
    "falcon": [text("Falcon", 256, 32, num_heads=None, num_attention_heads=8)],
    "t5": [text("T5", 128, 32, True)],
    "bart": [text("Bart", 256, 16, True)],
    "deberta": [text("DebertaV3", 256, 16)],
    "fnet": [text("FNet", 512, 32, num_heads=None)],
    "vit": [vision("ViT", patch_size=(16, 16), intermediate_dim=None, mlp_dim=4 * WIDTH)],
    "deit": [vision("DeiT", patch_size=(16, 16))],
}
SMALL = {
    **{
        family.__name__: small(architectures, family, 0, 1)
        for family in architectures.FAMILIES
        if family.__name__ not in ("application", "without_input", "mixed_precision")
    },
    **{f"small_{one.__name__}": small(unseen, one, 0) for one in unseen.FAMILIES},
}
CASES = {**PUBLISHED, **SMALL}

# Every other family. DeiT is too much like ViT to count as unseen.
CALIBRATED_ON = {*list(CASES)[::2], "deit"}


def variants(case, number):
    """Returns a case in float32, and in one of the two kinds of mixed precision by turns."""
    mixed = ("mixed_float16", "mixed_bfloat16")[number % 2]
    return [dataclasses.replace(case, policy=policy) for policy in ("float32", mixed)]
