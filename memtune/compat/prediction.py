"""What estimating a model's memory needs of Keras's private names."""

from memtune.compat.features import Feature

PREDICTION = Feature(
    "estimate memory before training",
    (
        "keras:Variable._initialize_with_initializer",
        "keras:Variable._direct_assign",
        "keras:Model._symbolic_build",
        "keras:Layer._flatten_layers",
    ),
    "Every trial trains under its budget, as with predict=False, and estimates are unknown.",
)
