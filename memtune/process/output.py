"""A trial's output, passed on to the caller's streams and remembered for its record."""

import codecs
import io
import os
import re
import sys

from memtune.core import notes
from memtune.core.text import without_colours
from memtune.process import oom

_START = "\0memtune: trial started\0\n"
_MODULE_LIST = "Extension modules: "
_TAIL_CHARACTERS = 64 * 1024

# The hundreds of lines with which TensorFlow's allocator describes itself when it is full.
_ALLOCATOR_DUMP = re.compile(
    r"^(?:.*bfc_allocator\.cc:\d+\].*|If (?:the cause is|this is caused by) memory fragmentation.*"
    r"|Current allocation summary follows\. ?|(?:Limit|InUse|MaxInUse|NumAllocs|MaxAllocSize"
    r"|Reserved|PeakReserved|PeakAllocated|LargestFreeBlock): {2,}[\d.]+(?:B|[KMGT]iB)?)\n",
    re.MULTILINE,
)


def open_streams() -> None:
    """Makes the trial's `print` unbuffered, so that nothing is lost when the trial is killed."""
    for name, descriptor in (("stdout", 1), ("stderr", 2)):
        raw = io.FileIO(descriptor, "w", closefd=False)
        stream = io.TextIOWrapper(raw, "utf-8", "backslashreplace", "\n", write_through=True)
        setattr(sys, name, stream)


def mark_start() -> None:
    """Tells the relay that what came before was only the backend starting, as in every trial."""
    os.write(2, _START.encode())


class Relay:
    """The caller's side.

    Args:
        label: If other trials are writing too, what each line begins with. Only whole lines are
            passed on then, and of a progress bar only its last state.
    """

    def __init__(self, label: str | None = None) -> None:
        self._label = label
        self._unfinished = {"stdout": "", "stderr": ""}
        new_decoder = codecs.getincrementaldecoder("utf-8")
        self._decoders = {"stdout": new_decoder("replace"), "stderr": new_decoder("replace")}
        self._started = False
        self._start_up = ""
        self._tail = ""
        self._open_lines = {"stdout": "", "stderr": ""}
        self._line_is_open = False
        self._errors = ""
        self._signs = oom.Signs()
        self._held_back = ""

    @property
    def log(self) -> str:
        """The end of the trial's standard error, after any signs of a shortage from all of it."""
        return f"{self._signs}{self._errors}"

    def write(self, stream: str, data: bytes) -> None:
        """Passes on what the trial wrote to "stdout" or "stderr"."""
        text = self._decoders[stream].decode(data)
        if stream == "stderr":
            lines = self._errors.rpartition("\n")[2] + text
            self._signs.read(lines.rpartition("\n")[0])
            self._errors = (self._errors + text)[-_TAIL_CHARACTERS:]
            if not self._started:
                self._start_up, mark, text = (self._start_up + text).partition(_START)
                self._started = bool(mark)
                if mark:
                    notes.repeat_from(self._start_up)
            text = self._without_dump(text)
        if text:
            self._remember(stream, text)
            self._pass_on(stream, text)

    def _without_dump(self, text: str) -> str:
        text, dropped = _ALLOCATOR_DUMP.subn("", self._held_back + text)
        # A long dump comes in several reads, which may end in the middle of one of its lines.
        end = text.rfind("\n") + 1 if dropped else len(text)
        self._held_back = text[end:]
        return text[:end]

    def _remember(self, stream: str, text: str) -> None:
        if stream == "stderr" and _MODULE_LIST in self._errors:  # A crash's last, longest line.
            text = text.partition(_MODULE_LIST)[0] if _MODULE_LIST in text else ""
        # The two streams come through two pipes, so a line of one may arrive inside the other's.
        whole, end, rest = (self._open_lines[stream] + text).rpartition("\n")
        self._open_lines[stream] = rest[-_TAIL_CHARACTERS:]
        self._tail = (self._tail + whole + end)[-_TAIL_CHARACTERS:]

    def _pass_on(self, stream: str, text: str) -> None:
        if self._label is None:
            self._line_is_open = not text.endswith("\n")
            _show(stream, text)
            return
        whole, _, rest = (self._unfinished[stream] + text).rpartition("\n")
        self._unfinished[stream] = rest[-_TAIL_CHARACTERS:]
        for line in _final_lines(whole):
            _show(stream, f"{self._label}{line}\n")

    def close(self) -> None:
        """Ends a progress bar that the trial was stopped in the middle of."""
        if self._held_back:
            self.write("stderr", b"")
        if self._line_is_open:
            _show("stdout", "\n")
        for stream in [stream for stream, rest in self._unfinished.items() if rest]:
            self._pass_on(stream, "\n")

    def last_lines(self, count: int = 20) -> str:
        """Returns the end of the output, without colours and redrawn progress bars."""
        parts = [self._tail, *self._open_lines.values()] if self._started else [self._start_up]
        lines = [line for part in parts for line in _final_lines(part.partition(_MODULE_LIST)[0])]
        return "\n".join(line[:300] for line in lines[-count:])


def _final_lines(text: str) -> list[str]:
    """Returns what a terminal would be left showing, without colours and empty lines."""
    text = without_colours(text).replace("\b", "")
    lines = (line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))
    return [line for line in lines if line.strip()]


def _show(stream: str, text: str) -> None:
    target = getattr(sys, stream)
    if target is None:
        return
    encoding = getattr(target, "encoding", None) or "utf-8"
    target.write(text.encode(encoding, "replace").decode(encoding))
    target.flush()
