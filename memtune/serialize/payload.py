"""Packing a task for another process."""

import re
import sys
import types
import warnings
from collections.abc import Mapping
from dataclasses import dataclass

from memtune.compat.keras_state import KerasState
from memtune.errors import MemtuneError, TransferError
from memtune.process import plain
from memtune.process.task import Task
from memtune.serialize import generators, object_paths, own_code, patches, variables
from memtune.serialize.own_code import Origin
from memtune.serialize.patches import Patch
from memtune.serialize.pickling import Cached, Pickler, Workarounds
from memtune.serialize.shared_arrays import SharedArrays

_FLAGS = ("wants_place", "is_parallel", "is_probe", "is_trial")


@dataclass(frozen=True)
class Payload:
    """A packed task.

    Attributes:
        pickler: What packed it, which knows the objects in it and those that stay in the caller.
        generators: The random generators in it whose state is to come back.
        roots: The named values from which an error message spells the path to an object.
    """

    data: bytes
    pickler: Pickler
    generators: list[object]
    roots: Mapping[str, object]


class Packer:
    """Packs the tasks of one search, each as its objects are at that moment.

    Args:
        is_local: Whether they run on this machine, where they can read its files and feeds.

    Attributes:
        arrays: The large arrays of the last task, which are not part of its payload.
        survey: What trials compare their libraries with.
    """

    def __init__(self, is_local: bool) -> None:
        self.arrays = SharedArrays(is_local)
        self.workarounds = Workarounds()
        self._cached: dict[int, Cached] = {}
        self._patches: list[Patch] | None = None
        self.survey = patches.Survey()
        self._unsent_patches: set[str] = set()

    def close(self) -> None:
        """Frees the shared arrays. Packing again starts from nothing."""
        self.arrays.close()
        self._cached.clear()
        self._patches = None

    def check(self, task: Task) -> None:
        """Starts from nothing, and raises `TransferError` if a task's own objects cannot be sent.

        Patches are slow to find, and are left to the first `pack`.
        """
        self.close()
        self._patches = []
        try:
            self.pack(task)
        finally:
            self._patches = None

    def pack(self, task: Task, may_overwrite: bool = True) -> Payload:
        """Packs a task.

        Args:
            may_overwrite: False while a run still reads the arrays as they were.

        Raises:
            TransferError: Naming what cannot be sent, and the way out.
        """
        self.arrays.may_overwrite = may_overwrite
        payload = self._pack(task)
        if self.arrays.is_mostly_stale():
            self.arrays.close()
            payload = self._pack(task)
        return payload

    def _pack(self, task: Task) -> Payload:
        keras_state = KerasState.capture()
        roots = {**task.arguments, "registered objects": keras_state.registered}
        if self._patches is None:
            self._patches, self.survey = patches.find()
        while True:
            self.arrays.begin_round()
            pickler = Pickler(self.workarounds, self.arrays, [], task.substitutes, self._cached)
            pickler.is_probe = task.is_probe
            modules = own_code.loaded_modules()
            origins = {
                name: Origin.of(modules[name]) for name in modules.keys() - self.workarounds.modules
            }
            patch = None
            try:
                pickler.dump((origins, self.workarounds.modules))
                pickler.dump(keras_state)  # It must be in force while the rest is unpickled.
                flags = {name: getattr(task, name) for name in _FLAGS}
                pickler.add(Task(task.function, dict(task.arguments), **flags))
                used = list(pickler.imports)
                for patch in (*self._patches, *self._data_of_fresh_imports()):
                    if patch.exists and str(patch) not in self._unsent_patches:
                        pickler.add_patch(patch)
                data, contents = pickler.finish()
            except Exception as error:
                if isinstance(error, MemtuneError) and not isinstance(error, TransferError):
                    raise
                if patch is None:
                    self._work_around(error, object_paths.find(roots, pickler.recent))
                elif patches.matters(patch, used):
                    found = object_paths.ObjectPath(patch.value, f"The patch of {patch}")
                    raise self.refusal(found, "cannot be sent to", str(error)) from error
                else:
                    self.leave_out(str(patch), str(error))
            else:
                self._cached = pickler.cached
                return Payload(data, pickler, contents.generators, roots)

    def _data_of_fresh_imports(self) -> list[Patch]:
        modules = [sys.modules[name] for name in sorted(self.workarounds.modules)]
        return [Patch(module, name) for module in modules for name in data_in(module)]

    def pack_patches(self, module: str, fresh: patches.Description) -> list[tuple[str, bytes]]:
        """Names and pickles each attribute in which a trial's copy of a module differs."""
        packed = []
        for patch in patches.differences(module, fresh, self.arrays.is_local):
            try:
                pickler = Pickler(self.workarounds)
                pickler.add_patch(patch)
                packed.append((str(patch), pickler.finish()[0]))
            except Exception as error:
                self.leave_out(str(patch), str(error))
        if packed:
            self.survey.packed[module] = packed
        elif module not in self.survey.packed:
            self.survey.digests.pop(module, None)
        return packed

    def leave_out(self, patch: str, cause: str) -> None:
        """Gives up on a patch that does not reach a trial, and says so."""
        if patch in self._unsent_patches:
            return
        self._unsent_patches.add(patch)
        warnings.warn(
            f"{patch} has been replaced, and its new value cannot be sent to a trial's "
            f"process: {cause.rstrip('.')}. Trials use the library's own. Replace it inside "
            "the function that needs it.",
            stacklevel=2,
        )

    def _work_around(self, error: Exception, found: object_paths.ObjectPath | None) -> None:
        """Has trials rebuild the layer or module that holds an unpicklable object, or refuses."""
        if self.workarounds.add_layer(found):
            return
        if found is None or found.module is None or found.module in self.workarounds.modules:
            raise self.refusal(found, "cannot be sent to", str(error)) from error
        self.import_afresh(found.module, found)

    def import_afresh(self, module: str, found: object_paths.ObjectPath | None) -> None:
        """Has trials run one of the user's modules again, since something in it cannot be sent."""
        self.workarounds.modules.add(module)
        warnings.warn(
            f"{_name(found)} cannot be sent to a trial's process, so each trial imports {module} "
            "afresh. Its plain data and random generators are then as they are here, but its other "
            "objects are made anew.",
            stacklevel=2,
        )

    def refusal(
        self, found: object_paths.ObjectPath | None, fault: str, cause: str
    ) -> TransferError:
        """Returns the error for an object that does not reach a trial, with the remedy."""
        otherwise = 'pass isolation="inline"' if self.arrays.is_local else "leave cluster= out"
        remedy = (
            "Create it inside the function that uses it, copy what you need of it into plain "
            f"variables, or {otherwise}."
        )
        # keras-tuner copies callbacks in one process too, so no other isolation would help.
        if callback := re.match(r"kwargs\['callbacks']\[\d+]", found.path if found else ""):
            remedy = (
                f"Take {callback[0]} out of the arguments of search, and create it in the fit "
                "method of a HyperModel, which adds it to the callbacks that it is given."
            )
        return TransferError(
            f"{_name(found)} {fault} a trial's process: {cause.rstrip('.')}. {remedy}"
        )


def data_in(module: types.ModuleType) -> list[str]:
    """Returns the globals that a module is given even if a trial has to run it again."""
    return [
        name
        for name, value in vars(module).items()
        if not (own_code.is_special(name) or callable(value))
        and (variables.is_data(value) or generators.is_generator(value) or plain.is_plain(value))
    ]


def _name(found: object_paths.ObjectPath | None) -> str:
    return f"{found.path}, a {type(found.value).__name__}," if found else "An object"
