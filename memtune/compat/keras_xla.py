"""Whether Keras would compile a model with XLA on a GPU, on a machine that has none."""

from collections.abc import Callable
from typing import Any

import keras

from memtune.compat.features import Feature
from memtune.compat.keras_copying import all_layers
from memtune.core.patching import patched

CHOICE = Feature(
    "tell whether Keras would compile a model with XLA on a GPU",
    ("keras.src.trainers.trainer:model_supports_jit",),
    "On TensorFlow, estimates for a GPU that is not there are uncalibrated.",
)


def build_as_on_a_gpu(build: Callable[[], Any]) -> Any:
    """Returns the model that `build` does, with the `jit_compile` that it would have on a GPU.

    Keras resolves "auto" at once, and on TensorFlow without a GPU to False. So False is taken for
    "auto", unless `build` itself passes it to `compile`.
    """
    if keras.config.backend() != "tensorflow" or not CHOICE.is_available():
        return build()
    from keras.src.trainers.trainer import model_supports_jit

    trainer: Any = next(one for one in keras.Model.__mro__ if "compile" in vars(one))
    compile_model, from_config = trainer.compile, trainer.compile_from_config
    is_turned_off: dict[int, bool] = {}

    def note_choice(model: Any, *args: Any, **kwargs: Any) -> None:
        is_turned_off[id(model)] = not kwargs.get("jit_compile", "auto")
        compile_model(model, *args, **kwargs)

    def forget_choice(model: Any, config: Any) -> None:
        from_config(model, config)
        is_turned_off.pop(id(model), None)

    # Keras does not compile a loaded model whose class has another `compile` than this one.
    with (
        patched(trainer, "compile", note_choice),
        patched(trainer, "compile_from_config", forget_choice),
    ):
        model = build()
    is_off = is_turned_off.get(id(model)) or model.run_eagerly or layer_outside_xla(model)
    model.jit_compile = not is_off and model_supports_jit(model)
    return model


def layer_outside_xla(model: Any) -> Any:
    """Returns a layer that on a GPU runs in cuDNN or keeps XLA from compiling a model, if any."""
    is_tensorflow = keras.config.backend() == "tensorflow"
    for layer in all_layers(model):
        if _uses_cudnn(layer, is_tensorflow) or (is_tensorflow and not layer.supports_jit):
            return layer
    return None


def _uses_cudnn(layer: Any, is_tensorflow: bool) -> bool:
    """Follows the conditions in Keras's documentation. On JAX, only an LSTM has such a kernel."""
    is_gru = isinstance(layer, keras.layers.GRU) and is_tensorflow and layer.reset_after
    if not (is_gru or isinstance(layer, keras.layers.LSTM)):
        return False
    usual = keras.activations.tanh, keras.activations.sigmoid
    is_usual = (layer.activation, layer.recurrent_activation) == usual
    return bool(is_usual and layer.use_cudnn and layer.use_bias and not layer.unroll)
