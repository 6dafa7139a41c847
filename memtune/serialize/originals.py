"""The caller's objects, while a task runs on copies of them. `copies` is the task's side."""

import sys
import types
import warnings
from collections.abc import Iterable, Mapping, Sequence

from memtune.process.task import Task
from memtune.serialize import generators, object_paths, own_code, returning, variables
from memtune.serialize.own_code import Member, Origin
from memtune.serialize.patches import Description
from memtune.serialize.payload import Packer, Payload, data_in
from memtune.serialize.pickling import Pickler


class SearchHistory:
    """What the tasks of one search have done to their copies.

    Attributes:
        named: The variables that the user has been told of.
        drawn_from: The generators, by `id`, whose numbers tasks in parallel have used.
    """

    def __init__(self) -> None:
        self.named: set[str] = set()
        self.drawn_from: dict[int, object] = {}

    def close(self) -> None:
        """Reseeds those generators, so that another search does not get the same streams."""
        while self.drawn_from:
            generators.derive(self.drawn_from.popitem()[1], "search")


class Originals:
    """Answers the calls that one task makes about its copies.

    A task that runs alone gets each random generator in its present state, and hands back the state
    that it leaves it in. Meanwhile the caller's generator is on a stream derived from the first,
    where it stays if the task is killed: whoever draws next must not repeat the task's numbers.
    """

    def __init__(
        self, task: Task, payload: Payload, packer: Packer, history: SearchHistory
    ) -> None:
        self._task, self._payload, self._packer, self._history = task, payload, packer, history
        self._sent: list[list[tuple[object, bytes]]] = []
        self._note_sent(payload.generators)
        self._picklers = [payload.pickler]
        self._memos = returning.Memos(self._picklers)
        self._interim: bytes | None = b""

    def _note_sent(self, sent: list[object]) -> int:
        if not (self._task.is_parallel or self._task.is_probe):
            for generator in sent:
                generators.derive(generator, self._task.name)
        self._sent.append([(one, generators.state_of(one)) for one in sent])
        return len(self._sent) - 1

    def stream(self) -> str | None:
        """Returns the name that the task derives its own streams by, if it has to."""
        return self._task.name if self._task.is_parallel else None

    def take_states(self, number: int, before: Sequence[bytes], after: Sequence[bytes]) -> None:
        """Takes over what the task has made of the generators that it got at one time."""
        if self._task.is_probe:
            return
        # One that has moved on here meanwhile, to feed the task, is already past its numbers.
        is_idle = [generators.state_of(one) == state for one, state in self._sent[number]]
        for (one, _), idle, old, new in zip(
            self._sent[number], is_idle, before, after, strict=True
        ):
            if self._task.is_parallel and new != old:
                self._history.drawn_from[id(one)] = one
            elif idle and not self._task.is_parallel:
                generators.set_state(one, new)

    def take_changes(self, data: bytes, messages: Mapping[str, str]) -> None:
        """Repeats the changes of a task that has ended, and tells of those that stay there."""
        self._interim = None
        if data:
            returning.apply(data, self._memos)
        for name in self._not_yet_named(messages):
            warnings.warn(messages[name], stacklevel=1)

    def keep_changes(self, data: bytes) -> None:
        """Keeps the changes so far, in case the task is killed."""
        if self._interim is not None:
            self._interim = data

    def end(self) -> None:
        """The task's process is gone."""
        self.take_changes(self._interim or b"", {})

    def learned_by(self, address: returning.Address) -> object:
        """See `variables.learned_by`."""
        return variables.learned_by(self._memos.find(address))

    def warn_of_changes(self, names: Sequence[str]) -> None:
        """Says, once for each variable, that the task's changes to it do not come back."""
        if not (names := self._not_yet_named(names)):
            return
        remedy = "Return what you need from the function, or write it to a file."
        if self._task.is_parallel:
            remedy = (
                "Changes come back only if trials run one at a time, on this machine. Use "
                "tuner.get_best_models() and tuner.epoch_table(), return other results from the "
                "trial as metrics, or write them to a file in tuner.get_trial_dir(trial_id)."
            )
        warnings.warn(
            f"Your code changed {', '.join(names)} in a separate process, which works on copies. "
            f"The change does not reach this process or the next run. {remedy}",
            stacklevel=1,
        )

    def _not_yet_named(self, names: Iterable[str]) -> list[str]:
        new = [name for name in dict.fromkeys(names) if name not in self._history.named]
        self._history.named.update(new)
        return new

    def send_globals(
        self, module: str, name: str | None, known: Mapping[str, Sequence[str]]
    ) -> tuple[int, bytes, bool] | bool:
        """Pickles one global of a module, or all, that the task has asked for as it runs.

        Args:
            known: The globals that the task has already, by module.

        Returns:
            The number of the pickles, the pickles, and False if the task must also run the module
            itself. With nothing to send, only the last.
        """
        owner = sys.modules.get(module)
        if owner is None:
            return False
        if must_run := module in self._packer.workarounds.modules:
            names = data_in(owner)
        elif name is None:
            names = [one for one in vars(owner) if one == "__all__" or not own_code.is_special(one)]
        elif hasattr(owner, name):
            names = [name]
        else:
            return True
        wanted = {one: getattr(owner, one) for one in names if one not in known[module]}
        members = {
            id(vars(home)[one]): Member(Origin.of(home), one)
            for home in filter(None, map(sys.modules.get, known))
            for one in vars(home).keys() & known[home.__name__]
            if isinstance(vars(home)[one], type | types.FunctionType)
        }
        servers, substitutes = self._payload.pickler.servers, {**members, **self._task.substitutes}
        pickler = Pickler(self._packer.workarounds, None, servers, substitutes)
        try:
            pickler.add(wanted)
            data, contents = pickler.finish()
        except Exception as error:
            roots = {f"{module}.{one}": value for one, value in wanted.items()}
            found = object_paths.find(roots, pickler.recent)
            if module == "__main__":
                raise self._packer.refusal(found, "cannot be sent to", str(error)) from error
            if must_run:
                return False
            self._packer.import_afresh(module, found)
            return self.send_globals(module, name, known)
        self._picklers.append(pickler)
        return self._note_sent(contents.generators), data, not must_run

    def send_patches(self, fresh: Mapping[str, Description]) -> dict[str, list[tuple[str, bytes]]]:
        """See `Packer.pack_patches`."""
        packed = {name: self._packer.pack_patches(name, one) for name, one in fresh.items()}
        return {name: patches for name, patches in packed.items() if patches}

    def leave_out_patch(self, name: str, cause: str) -> None:
        """See `Packer.leave_out`."""
        self._packer.leave_out(name, cause)

    def explain(self, place: int, cause: str) -> str:
        """Says which object could not be loaded, given its place in the memo."""
        sent = dict(self._payload.pickler.memo.copy().values())
        found = object_paths.find(self._payload.roots, [sent[place]]) if place in sent else None
        return str(self._packer.refusal(found, "cannot be loaded in", cause))
