"""The random generator objects of Python, NumPy, Keras and the backends, behind one interface."""

import importlib
import operator
import pickle
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import xxhash

from memtune.serialize.per_class import per_class
from memtune.serialize.sender import Reduction

# Each library's own generator, which functions such as `random.shuffle` are methods of.
_GLOBAL = {
    "random": "random.__self__",
    "numpy": "random.random.__self__",
    "torch": "default_generator",
}


class _Kind(NamedTuple):
    read: Callable[[Any], Any]
    write: Callable[[Any, Any], Any]
    seed: Callable[[Any, int], Any]


def _seed_bits(bits: Any, seed: int) -> None:
    bits.__setstate__(type(bits)(seed).__getstate__())


def _seed_legacy(generator: Any, seed: int) -> None:
    bits = getattr(np.random, generator.get_state(legacy=False)["bit_generator"])(seed)
    generator.set_state(np.random.RandomState(bits).get_state(legacy=False))


_KINDS = {
    ("random", "Random"): _Kind(
        lambda one: one.getstate(),
        lambda one, state: one.setstate(state),
        lambda one, seed: one.seed(seed),
    ),
    ("numpy", "BitGenerator"): _Kind(
        lambda one: one.__getstate__(), lambda one, state: one.__setstate__(state), _seed_bits
    ),
    ("numpy", "Generator"): _Kind(
        lambda one: one.bit_generator.__getstate__(),
        lambda one, state: one.bit_generator.__setstate__(state),
        lambda one, seed: _seed_bits(one.bit_generator, seed),
    ),
    ("numpy", "RandomState"): _Kind(
        lambda one: one.get_state(legacy=False),
        lambda one, state: one.set_state(state),
        _seed_legacy,
    ),
    ("keras", "SeedGenerator"): _Kind(
        lambda one: one.state.numpy().tolist(),
        lambda one, state: one.state.assign(state),
        lambda one, seed: one.state.assign([seed % 2**31, 0]),
    ),
    ("tensorflow", "Generator"): _Kind(
        lambda one: one.state.numpy().tolist(),
        lambda one, state: one.state.assign(state),
        lambda one, seed: one.reset_from_seed(seed),
    ),
    ("torch", "Generator"): _Kind(
        lambda one: one.get_state().tolist(),
        lambda one, state: one.set_state(one.get_state().new_tensor(state)),
        lambda one, seed: one.manual_seed(seed),
    ),
}


@per_class
def _kind_of(kind: type) -> _Kind | None:
    names = ((str(base.__module__).partition(".")[0], base.__name__) for base in kind.__mro__)
    return next((_KINDS[name] for name in names if name in _KINDS), None)


def _kind(generator: object) -> _Kind:
    found = _kind_of(type(generator))
    assert found is not None
    return found


def is_generator(value: object) -> bool:
    """Tells whether the functions here take a value."""
    return are_generators(type(value))


def are_generators(kind: type) -> bool:
    """Tells whether they take the objects of a class."""
    return _kind_of(kind) is not None


def state_of(generator: object) -> bytes:
    """Returns a generator's state, which is equal for two that will give the same numbers."""
    return pickle.dumps(_kind(generator).read(generator))


def set_state(generator: object, state: bytes) -> None:
    """Gives a generator what `state_of` returned, in this process or another."""
    _kind(generator).write(generator, pickle.loads(state))


def derive(generator: object, name: str) -> None:
    """Moves a generator to a new stream, which depends only on its state and on `name`."""
    kind = _kind(generator)
    state = kind.read(generator)
    with np.printoptions(threshold=sys.maxsize):
        kind.seed(generator, xxhash.xxh3_64_intdigest(f"{state!r}{name}".encode()) >> 1)


def reduce_global(generator: object) -> Reduction | None:
    """Pickles a library's global generator as the trial's own, which is seeded there."""
    for library in _GLOBAL:
        if library in sys.modules and generator is _global_of(library):
            return _global_of, (library,)
    return None


def _global_of(library: str) -> object:
    return operator.attrgetter(_GLOBAL[library])(importlib.import_module(library))


def used_in_training(value: object) -> list[object]:
    """Returns the generators that Keras keeps in a layer such as `Dropout`.

    They are part of a model's training, which stays in the trial. Those of augmentation are not.
    """
    if not isinstance(value, keras.Layer):
        return []
    module = type(value).__module__
    is_augmentation = ".preprocessing." in module or isinstance(value, keras.layers.GaussianNoise)
    if is_augmentation or not module.startswith("keras."):
        return []
    return [one for one in vars(value).values() if is_generator(one)]
