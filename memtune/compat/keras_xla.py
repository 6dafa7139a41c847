"""Whether Keras would compile a model with XLA on a GPU, on a machine that has none."""

import weakref
from collections.abc import Callable
from typing import Any

import keras

from memtune.compat import versions
from memtune.compat.keras_copying import all_layers
from memtune.core.patching import patched

_assumed: "weakref.WeakSet[Any]" = weakref.WeakSet()


@versions.needed_to(versions.ESTIMATING)
def build_as_on_a_gpu(build: Callable[[], Any]) -> Any:
    """Returns the model that `build` does, with the `jit_compile` that it would have on a GPU.

    Keras resolves "auto" at once, and on TensorFlow without a GPU to False. So in a model that
    `build` does not compile itself, False is assumed to have been "auto".
    """
    if keras.config.backend() != "tensorflow":
        return build()
    from keras.src.trainers.trainer import model_supports_jit

    trainer: Any = next(one for one in keras.Model.__mro__ if "compile" in vars(one))
    compile_model, from_config = trainer.compile, trainer.compile_from_config
    compiled_here: weakref.WeakSet[Any] = weakref.WeakSet()

    def choose(model: Any) -> None:
        is_off = model.run_eagerly or layer_outside_xla(model)
        model.jit_compile = not is_off and model_supports_jit(model)

    def compile_as_there(model: Any, *args: Any, **kwargs: Any) -> None:
        compile_model(model, *args, **kwargs)
        compiled_here.add(model)
        if kwargs.get("jit_compile", "auto") == "auto":
            choose(model)

    def compile_as_saved(model: Any, config: Any) -> None:
        from_config(model, config)
        compiled_here.discard(model)

    # Keras does not compile a loaded model whose class has another `compile` than this one.
    with (
        patched(trainer, "compile", compile_as_there),
        patched(trainer, "compile_from_config", compile_as_saved),
    ):
        model = build()
    was_on = model.jit_compile
    if was_on or model not in compiled_here:  # A layer may have been added after `compile`.
        choose(model)
    if model.compiled and model.jit_compile and not was_on:
        _assumed.add(model)
    return model


def is_assumed(model: Any) -> bool:
    """Tells whether a model has XLA only because `build_as_on_a_gpu` has assumed so."""
    return model in _assumed


def may_use_flash_attention(model: Any) -> bool:
    """On JAX, Keras chooses it by itself for half precision, where the GPU has it."""
    return keras.config.backend() == "jax" and any(
        "Attention" in type(one).__name__ and one.compute_dtype in ("float16", "bfloat16")
        for one in all_layers(model)
    )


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
