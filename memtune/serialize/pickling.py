"""Pickling the user's objects as they are now, code and models included.

The result is a series of pickles that share one memo. The value comes first. Pickling it shows
which other parts of the user's code and models it needs, and those follow.
"""

import collections
import contextlib
import functools
import importlib
import io
import linecache
import marshal
import pickle
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import cloudpickle

from memtune.compat import keras_copying, pickled_functions
from memtune.errors import TransferError
from memtune.process import channel
from memtune.process.channel import Handle, Proxy, Remote
from memtune.serialize import (
    backend_objects,
    feeds,
    generators,
    keras_objects,
    own_code,
    shared_arrays,
)
from memtune.serialize.object_paths import ObjectPath
from memtune.serialize.own_code import Origin
from memtune.serialize.patches import Patch
from memtune.serialize.shared_arrays import SharedArrays

T = TypeVar("T")

_CACHED_FUNCTION = type(functools.cache(len))


class Cached(NamedTuple):
    """What `Pickler.once` has made of an object."""

    source: object  # Held so that nothing else takes its `id`.
    version: object
    result: Any


@dataclass
class Workarounds:
    """The modules that trials import afresh, and the layers, by `id`, that they load."""

    modules: set[str] = field(default_factory=set)
    layers: dict[int, object] = field(default_factory=dict)

    def add_layer(self, found: ObjectPath | None) -> bool:
        """Has the layer that holds an object loaded from now on. Tells whether that is new."""
        if found is None or found.layer is None or id(found.layer) in self.layers:
            return False
        self.layers[id(found.layer)] = found.layer
        return True


@dataclass(frozen=True)
class _GlobalsOf:
    module: str

    def __reduce__(self) -> tuple[Any, ...]:
        return own_code.globals_of, (self.module,)


class _Needed(NamedTuple):
    members: list[tuple[Origin, str, object]]
    unfilled: list[tuple[object, dict[str, Any]]]


class Contents(NamedTuple):
    """The last pickle of a series.

    Attributes:
        generators: The random generators in it whose state is to come back.
        code: The user's functions and classes in it.
        sources: The text of the notebook cells that those are from.
    """

    generators: list[object]
    code: list[Any]
    sources: dict[str, Any]


class Pickler(cloudpickle.Pickler):
    """One attempt at pickling. It is also the `Sender` that the backends work with.

    Args:
        arrays: Where large arrays go. Without it, they are pickled like small ones.
        servers: The objects that stay in the caller. Those that are found are added to it.
        substitutes: Objects, by `id`, that another process gets something else in place of.
        earlier: What `once` has cached for the last task.

    Attributes:
        imports: The installed modules that unpickling will import.
        recent: The last objects that it met, of which one is the cause if it fails.
    """

    def __init__(
        self,
        workarounds: Workarounds,
        arrays: SharedArrays | None = None,
        servers: list[object] | None = None,
        substitutes: Mapping[int, object] | None = None,
        earlier: Mapping[int, Cached] | None = None,
    ) -> None:
        self._buffer = io.BytesIO()
        super().__init__(self._buffer, pickle.HIGHEST_PROTOCOL)
        self._workarounds, self._arrays = workarounds, arrays
        self._substitutes, self._earlier = substitutes or {}, earlier or {}
        self._needed = _Needed([], [])
        self._contents = Contents([], [], {})
        self._replacement: object = None
        self._cells: dict[int, types.CellType] = {}
        self._left_alone: set[int] = set()
        self.is_probe = False
        self.servers = [] if servers is None else servers
        self.imports: dict[str, None] = {}
        self.cached: dict[int, Cached] = {}
        self.recent: collections.deque[object] = collections.deque([None], maxlen=64)

    def add(self, value: object) -> None:
        """Pickles a value, and all that it needs."""
        self.dump(value)
        while any(self._needed):
            needed, self._needed = self._needed, _Needed([], [])
            self.dump(needed)

    def add_patch(self, patch: Patch) -> None:
        """Pickles a patch. The name of its function may be that of the one which it replaces."""
        value = getattr(patch.value, "__func__", patch.value)
        is_function = isinstance(value, types.FunctionType)
        is_renamed = is_function and value.__qualname__ != value.__code__.co_qualname
        self._replacement = value if is_renamed and value.__name__ == patch.name else patch
        try:
            self.add(patch)
        finally:
            self._replacement = None

    def finish(self) -> tuple[bytes, Contents]:
        """Ends the series, and returns it."""
        moving = [one for one in self._contents.generators if id(one) not in self._left_alone]
        contents = self._contents._replace(generators=moving)
        self.dump(contents)
        return self._buffer.getvalue(), contents

    def once(self, source: object, make: Callable[[], T], version: object = None) -> T:
        known = self.cached.get(id(source)) or self._earlier.get(id(source))
        if known is None or known.version != version:
            known = Cached(source, version, make())
        self.cached[id(source)] = known
        result: T = known.result
        return result

    def fill_later(self, empty: object, attributes: dict[str, Any]) -> None:
        self._needed.unfilled.append((empty, attributes))

    def leave_behind(self, server: object) -> Handle:
        if self._arrays and not self._arrays.is_local:
            raise TransferError(
                "it must be fed from this process, and a cluster's trials are not. Arrays and a "
                "keras.utils.PyDataset can go, and so can a tf.data pipeline that calls no Python, "
                "has nothing random before its cache(), and has a seed for what it draws only once"
            )
        return Remote(server)

    def reducer_override(self, value: Any) -> Any:
        self.recent.append(value)
        if id(value) in self._substitutes:
            return _identity, (self._substitutes[id(value)],)
        if isinstance(value, Remote):
            self.servers.append(value.server)
            return Proxy, (channel.FIRST_OF_TASK + len(self.servers) - 1,)
        if self._arrays and shared_arrays.is_large_array(value):
            return self._arrays.reduce(value)
        if isinstance(value, types.ModuleType):
            return self._reduce_module(value)
        if isinstance(value, types.CodeType):
            # cloudpickle drops the file's name, by which tracebacks and AutoGraph find the source.
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, type | types.FunctionType):
            return self._reduce_code(value)
        if self._replacement and _is_replaced_builtin(value):
            return getattr, (value.__self__, value.__name__)  # It is loaded before the patch.
        # A generator goes on from trial to trial, as in keras-tuner.
        if isinstance(value, types.GeneratorType):
            return feeds.items_of, (self.leave_behind(feeds.Feed(lambda: value)),)
        if isinstance(value, _CACHED_FUNCTION) and self._by_value(
            sys.modules.get(value.__module__)
        ):
            return _cached, (value.__wrapped__, value.cache_parameters())
        if generators.is_generator(value):
            if reduction := generators.reduce_global(value):
                return reduction
            self._contents.generators.append(value)
        self._left_alone.update(map(id, generators.used_in_training(value)))
        if id(value) in self._workarounds.layers:
            return keras_objects.reduce_by_saving(value, self)
        reduction = keras_objects.reduce(value, self) or backend_objects.reduce(value, self)
        return reduction or NotImplemented

    def _reduce_module(self, module: types.ModuleType) -> Any:
        if self._by_value(module):
            return own_code.reduce_module(module)
        if type(module) is not types.ModuleType and sys.modules.get(module.__name__) is module:
            return importlib.import_module, (module.__name__,)  # cloudpickle takes no subclass.
        return NotImplemented

    def _by_value(self, module: types.ModuleType | None) -> bool:
        """Tells whether a module is pickled by value, and notes it if trials will import it."""
        if module is None or sys.modules.get(module.__name__) is not module:
            return False
        if not own_code.is_own(module):
            self.imports[module.__name__] = None
            return False
        return module.__name__ not in self._workarounds.modules

    def _reduce_code(self, value: type | types.FunctionType) -> Any:
        home = self._home_of(value) if isinstance(value, types.FunctionType) else None
        module = sys.modules.get(value.__module__)
        # `functools.wraps` may have given it a library's name, and `exec` none at all.
        is_own = self._by_value(home) or value.__module__ is None
        if module and self._by_value(module):
            is_own = True
            if vars(module).get(value.__qualname__) is value:
                self._needed.members.append((Origin.of(module), value.__qualname__, value))
        if is_own:
            self._contents.code.append(value)
        with _pickled_by_value(module if is_own or value is self._replacement else None):
            reduction = super().reducer_override(value)
        if isinstance(value, type) or reduction is NotImplemented:
            return reduction
        if home and self._replacement and not own_code.is_own(home):
            # A patch works on its library's own globals, and not on copies of them.
            make, (code, _, *others), *rest = pickled_functions.without_globals(reduction)
            reduction = make, (code, _GlobalsOf(home.__name__), *others), *rest
        return pickled_functions.sharing_cells(reduction, value, self._cells)

    def _home_of(self, function: types.FunctionType) -> types.ModuleType | None:
        """Returns the module whose globals a function has, and notes what it needs of that."""
        self._note_source(function.__code__.co_filename)
        home = sys.modules.get(function.__globals__.get("__name__", ""))
        if home is None or vars(home) is not function.__globals__:
            return None
        if self._by_value(home):
            self.globals_ref.setdefault(id(function.__globals__), own_code.Globals(home))
            for owner, name in own_code.looked_up_by(function):
                if self._by_value(owner):
                    self._needed.members.append((Origin.of(owner), name, vars(owner)[name]))
        return home

    def _note_source(self, filename: str) -> None:
        """Keeps a notebook cell's text, which tracebacks and AutoGraph cannot read from a file."""
        entry = linecache.cache.get(filename)
        if entry is not None and len(entry) == 4 and entry[1] is None:
            self._contents.sources[filename] = entry


@contextlib.contextmanager
def _pickled_by_value(module: types.ModuleType | None) -> Iterator[None]:
    if module is None or module.__name__ in cloudpickle.list_registry_pickle_by_value():
        yield
        return
    cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        cloudpickle.unregister_pickle_by_value(module)


def _is_replaced_builtin(value: Any) -> bool:
    is_builtin = (
        type(value) is types.BuiltinFunctionType and type(value.__self__) is types.ModuleType
    )
    return is_builtin and getattr(value.__self__, value.__name__, value) is not value


def _cached(function: Callable[..., T], parameters: dict[str, Any]) -> Callable[..., T]:
    cached: Callable[..., T] = functools.lru_cache(**parameters)(function)
    return cached


def _identity(value: T) -> T:
    return value


def load(unpickler: pickle.Unpickler) -> tuple[Any, Contents]:
    """Reads the rest of a series, and returns its first value."""
    value, unfilled = unpickler.load(), []
    while not isinstance(part := unpickler.load(), Contents):
        if isinstance(part, _Needed):
            own_code.publish(part.members)
            unfilled += part.unfilled
    keras_copying.fill(unfilled)
    linecache.cache.update(part.sources)
    return value, part
