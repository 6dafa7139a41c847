"""Packing a task for another process."""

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
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import cloudpickle

from memtune.backends import feeds, keras_objects, transfer
from memtune.backends.base import Handle
from memtune.backends.keras_state import KerasState
from memtune.errors import MemtuneError, TransferError
from memtune.isolation import channel, own_code, shared, trail
from memtune.isolation.channel import Proxy, Remote
from memtune.isolation.folder import Folder
from memtune.isolation.own_code import Origin
from memtune.isolation.run import Place
from memtune.isolation.shared import SharedArrays

T = TypeVar("T")

_CACHED_FUNCTION = type(functools.cache(len))


@dataclass(frozen=True)
class Task:
    """A call to make under a budget.

    Attributes:
        arguments: By keyword. Their names are used to point at anything that cannot travel.
        substitutes: Objects, by `id`, that another process gets something else in place of.
        wants_place: Whether the function also takes its `Place`, as `place`.
        folder: Where it writes its files. From another machine, they are brought there.
    """

    function: Callable[..., Any]
    arguments: Mapping[str, Any]
    substitutes: Mapping[int, object] = field(default_factory=dict)
    wants_place: bool = False
    folder: Folder | None = None

    def call(self, place: Place) -> Any:
        """Makes the call."""
        return self.function(**self.arguments, **{"place": place} if self.wants_place else {})


@dataclass(frozen=True)
class Payload:
    """A packed task.

    Attributes:
        imports: The installed modules that unpacking will import.
        servers: What stays in the caller, in the order of the indices of their `Proxy` objects.
    """

    data: bytes
    imports: list[str]
    servers: list[object]


class _WorkedOut(NamedTuple):
    source: object  # Held so that nothing else takes its `id`.
    version: object
    result: Any


@dataclass
class _Detours:
    """The modules that trials import afresh, and the layers, by `id`, that they load."""

    modules: set[str] = field(default_factory=set)
    layers: dict[int, object] = field(default_factory=dict)


class Packer:
    """Packs the tasks of one search, each as its objects are at that moment.

    Args:
        is_local: Whether they run on this machine, with its files and within reach of its feeds.

    Attributes:
        arrays: The large arrays of the last task, which are not part of its payload.
    """

    def __init__(self, is_local: bool) -> None:
        self.arrays = SharedArrays(is_local)
        self._detours = _Detours()
        self._worked_out: dict[int, _WorkedOut] = {}

    def close(self) -> None:
        """Frees the shared arrays. Packing again starts from nothing."""
        self.arrays.close()
        self._worked_out.clear()

    def pack(self, task: Task, may_overwrite: bool = True) -> Payload:
        """Packs a task.

        Args:
            may_overwrite: False while a run still reads the arrays as they were.

        Raises:
            TransferError: Naming what cannot travel, and the way out.
        """
        self.arrays.may_overwrite = may_overwrite
        payload = self._pack(task)
        if self.arrays.is_mostly_stale():
            self.arrays.close()
            payload = self._pack(task)
        return payload

    def _pack(self, task: Task) -> Payload:
        keras_state = KerasState.capture()
        while True:
            self.arrays.begin_round()
            pickler = _Pickler(self.arrays, task.substitutes, self._detours, self._worked_out)
            try:
                payload = pickler.pack(keras_state, task)
            except Exception as error:
                if isinstance(error, MemtuneError) and not isinstance(error, TransferError):
                    raise
                roots = {**task.arguments, "registered objects": keras_state.registered}
                self._work_around(error, trail.find(roots, pickler.recent))
            else:
                self._worked_out = pickler.worked_out
                return payload

    def _work_around(self, error: Exception, found: trail.Trail | None) -> None:
        """Has trials make anew what holds the guilty object, or else refuses the task."""
        if found and found.layer is not None and id(found.layer) not in self._detours.layers:
            self._detours.layers[id(found.layer)] = found.layer
            return
        what = f"{found.path}, a {type(found.value).__name__}," if found else "An object"
        if found is None or found.module is None or found.module in self._detours.modules:
            way_out = 'pass isolation="inline"' if self.arrays.is_local else "leave cluster= out"
            raise TransferError(
                f"{what} cannot be sent to a trial's process: {str(error).rstrip('.')}. Create it "
                "inside the function that uses it, copy what you need of it into plain variables, "
                f"or {way_out}."
            ) from error
        self._detours.modules.add(found.module)
        warnings.warn(
            f"{what} cannot be sent to a trial's process, so each trial imports {found.module} "
            "afresh, and does not see changes made to that module since it was imported here.",
            stacklevel=2,
        )


class _Pickler(cloudpickle.Pickler):
    """One attempt at packing. It is also the `Carrier` that the back end works with."""

    def __init__(
        self,
        arrays: SharedArrays,
        substitutes: Mapping[int, object],
        detours: _Detours,
        worked_out: Mapping[int, _WorkedOut],
    ) -> None:
        self._buffer = io.BytesIO()
        super().__init__(self._buffer, pickle.HIGHEST_PROTOCOL)
        self._arrays = arrays
        self._substitutes = substitutes
        self._detours = detours
        self._earlier = worked_out
        self._imports: dict[str, None] = {}
        self._servers: list[object] = []
        self._members: list[tuple[Origin, str, object]] = []
        self._unfilled: list[tuple[object, dict[str, Any]]] = []
        self._sources: dict[str, Any] = {}
        self.worked_out: dict[int, _WorkedOut] = {}
        self.recent: collections.deque[object] = collections.deque([None], maxlen=64)

    def pack(self, keras_state: KerasState, task: Task) -> Payload:
        # In parts, since the settings must be in force while the task is unpickled, and only
        # pickling one part tells what else of the user's code and models it needs.
        self.dump(keras_state)
        self.dump((task.function, dict(task.arguments), task.wants_place))
        while self._members or self._unfilled:
            part, self._members, self._unfilled = (self._members, self._unfilled), [], []
            self.dump(part)
        self.dump(self._sources)
        return Payload(self._buffer.getvalue(), list(self._imports), self._servers)

    def once(self, source: object, make: Callable[[], T], version: object = None) -> T:
        known = self.worked_out.get(id(source)) or self._earlier.get(id(source))
        if known is None or known.version != version:
            known = _WorkedOut(source, version, make())
        self.worked_out[id(source)] = known
        result: T = known.result
        return result

    def fill_later(self, empty: object, attributes: dict[str, Any]) -> None:
        self._unfilled.append((empty, attributes))

    def leave_behind(self, server: object) -> Handle:
        if not self._arrays.is_local:
            raise TransferError(
                "it must be fed from this process, and a cluster's trials are not. Arrays and a "
                "keras.utils.PyDataset can go"
            )
        return Remote(server)

    def reducer_override(self, value: Any) -> Any:
        self.recent.append(value)
        if id(value) in self._substitutes:
            return _identity, (self._substitutes[id(value)],)
        if isinstance(value, Remote):
            self._servers.append(value.server)
            return Proxy, (channel.FIRST_OF_TASK + len(self._servers) - 1,)
        if shared.is_large_array(value):
            return self._arrays.reduce(value)
        if isinstance(value, types.ModuleType):
            return self._reduce_module(value)
        if isinstance(value, types.CodeType):
            # cloudpickle drops the file's name, by which tracebacks and AutoGraph find the source.
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, type | types.FunctionType):
            return self._reduce_code(value)
        if isinstance(value, types.GeneratorType):  # It goes on from trial to trial, as in stock.
            return feeds.items_of, (self.leave_behind(feeds.Feed(lambda: value)),)
        if isinstance(value, _CACHED_FUNCTION) and self._by_value(
            sys.modules.get(value.__module__)
        ):
            return _cached, (value.__wrapped__, value.cache_parameters())
        if id(value) in self._detours.layers:
            return keras_objects.reduce_by_saving(value, self)
        reduction = keras_objects.reduce(value, self) or transfer.reduce(value, self)
        return reduction or NotImplemented

    def _reduce_module(self, module: types.ModuleType) -> Any:
        if self._by_value(module):
            return own_code.reduce_module(module)
        if type(module) is not types.ModuleType and sys.modules.get(module.__name__) is module:
            return importlib.import_module, (module.__name__,)  # cloudpickle takes no subclass.
        return NotImplemented

    def _by_value(self, module: types.ModuleType | None) -> bool:
        """Tells whether a module travels by value, and notes it if trials will import it."""
        if module is None or sys.modules.get(module.__name__) is not module:
            return False
        if not own_code.is_own(module):
            self._imports[module.__name__] = None
            return False
        return module.__name__ not in self._detours.modules

    def _reduce_code(self, value: type | types.FunctionType) -> Any:
        if isinstance(value, types.FunctionType):
            self._note_source(value.__code__.co_filename)
            home = sys.modules.get(value.__globals__.get("__name__", ""))
            if home and vars(home) is value.__globals__ and self._by_value(home):
                self.globals_ref.setdefault(id(value.__globals__), own_code.Globals(home))
                for owner, name in own_code.looked_up_by(value):
                    if self._by_value(owner):
                        self._members.append((Origin.of(owner), name, vars(owner)[name]))
        module = sys.modules.get(value.__module__)
        if module is None or not self._by_value(module):
            return super().reducer_override(value)
        if vars(module).get(value.__qualname__) is value:
            self._members.append((Origin.of(module), value.__qualname__, value))
        with _pickled_by_value(module):
            return super().reducer_override(value)

    def _note_source(self, filename: str) -> None:
        """Keeps a notebook cell's text, which tracebacks and AutoGraph cannot read from a file."""
        entry = linecache.cache.get(filename)
        if entry is not None and len(entry) == 4 and entry[1] is None:
            self._sources[filename] = entry


@contextlib.contextmanager
def _pickled_by_value(module: types.ModuleType) -> Iterator[None]:
    if module.__name__ in cloudpickle.list_registry_pickle_by_value():
        yield
        return
    cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        cloudpickle.unregister_pickle_by_value(module)


def _cached(function: Callable[..., T], parameters: dict[str, Any]) -> Callable[..., T]:
    cached: Callable[..., T] = functools.lru_cache(**parameters)(function)
    return cached


def _identity(value: T) -> T:
    return value


def unpack(data: bytes) -> Task:
    """Unpacks a payload in the trial's process, and takes over the caller's Keras settings."""
    unpickler = pickle.Unpickler(io.BytesIO(data))
    unpickler.load().take_over()
    function, arguments, wants_place = unpickler.load()
    unfilled = []
    while isinstance(part := unpickler.load(), tuple):
        own_code.publish(part[0])
        unfilled += part[1]
    keras_objects.fill(unfilled)
    linecache.cache.update(part)
    return Task(function, arguments, wants_place=wants_place)
