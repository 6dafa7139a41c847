"""Takes out of a project what must not be on a page that people share.

That is source code, a trial's output, absolute paths, passwords and control characters. A saved
message is plain text, in every format and in keras-tuner's own projects, so it is read as text.
"""

import dataclasses
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from memtune.core.text import as_plain_lines, without_colours
from memtune.reporting.project import Objective, Project
from memtune.storage.records import SavedTrial

_LONGEST_TEXT = 4000
_ELLIPSIS = "\N{HORIZONTAL ELLIPSIS}"

_OUTPUT = "Its last output:"
_HEADING = re.compile(r"^.*\(most recent call (?:last|first)\):?", re.MULTILINE)
_NEXT_ERROR = re.compile(
    r"^(?:During handling of the above exception|The above exception was the direct).*",
    re.MULTILINE,
)
_ERROR = re.compile(r"[\w.<>]+(?::|$)")
# Python's frames, and AutoGraph's and IPython's. Source lines follow, with a deeper indent.
_FRAME = re.compile(r'File "|\S+(?:\.py|>):\d+ \S+ *\**$|Cell In ?\[|\[Previous line repeated')
_GROUP_MARGIN = re.compile(r"^ +\| ?|^ +\+[-+ \d.]*$|^>>>", re.MULTILINE)

_USER_IN_URL = re.compile(r"://[^\s/:@]*(?::\S*)?@")
_QUERY = re.compile(r"(://[^\s?'\"]*\?)[^\s'\"]+")
_PASSWORD = re.compile(
    r"""((?:password|passwd|pwd)['"]? ?[=:] ?)(?:'[^']*'|"[^"]*"|[^\s;,&)]+)""", re.IGNORECASE
)
_NAME = r"""[^\s/\\'"`<>|,;:()\[\]{}]"""
_ROOT = (
    # A slash begins no path in "a/b", "./a", "</b>", "http://a" or "/device:GPU:0".
    r"(?:(?<![\w.)\]}~*%/\\-])|(?<=\\[nt])|(?<=\s-[A-Za-z]))(?!(?<=<)/\w+>)/(?![A-Za-z_]+:\w)"
    r"|(?<=:)/{3,}|(?<!\w)[A-Za-z]:[\\/]+|(?<![\w\\])\\{2,4}(?=[\w.-]+\\)"
)
_PATH = re.compile(
    # Between quotes, a path may have any character. Elsewhere a folder's name may have spaces.
    rf"""(?<=(['"]))(?:{_ROOT})(?={_NAME})[^'"\n]+(?=\1)"""
    rf"|(?:{_ROOT})(?:(?:[\w-]+ ){{0,3}}{_NAME}+[\\/]+)*{_NAME}+"
)
_HOME = re.compile(r"(?:\w:)?/(?:home|users)/[^/]+|/root", re.IGNORECASE)


class _SharedProject(Project):
    @property
    def objective(self) -> Objective:
        own = super().objective
        return own._replace(name=clean(own.name))


def fit_to_share(project: Project) -> Project:
    """Returns the project with its text cleaned, and each message cut down to its error."""
    inside = f"{project.path}{os.sep}" if project.path.is_absolute() else None
    problems = [clean(one.replace(inside, "") if inside else one) for one in project.problems]
    labels = _labels(project)
    trials = [_clean_trial(trial, labels) for trial in project.trials]
    return _SharedProject(project.path, trials, problems)


def _labels(project: Project) -> dict[str, str]:
    """Cleans the hyperparameters' names and values, and keeps apart those that differed."""
    pairs = (pair for trial in project.trials for pair in trial.values.items())
    texts = dict.fromkeys(one for pair in pairs for one in pair if isinstance(one, str))
    labels, taken = {}, set(texts)
    for text in texts:
        label = cleaned = clean(text)
        number = 1
        while cleaned != text and label in taken:
            label = f"{cleaned} ({(number := number + 1)})"
        labels[text] = label
        taken.add(label)
    return labels


def _clean_trial(trial: SavedTrial, labels: Mapping[str, str]) -> SavedTrial:
    def label(value: Any) -> Any:
        if isinstance(value, str):
            return labels[value]
        return clean(str(value)) if isinstance(value, list | dict) else value

    record = trial.record
    message = record.message and clean(only_the_error(record.message))
    return dataclasses.replace(
        trial,
        trial_id=clean(trial.trial_id),
        values={label(name): label(value) for name, value in trial.values.items()},
        record=dataclasses.replace(record, message=message),
    )


def only_the_error(message: str) -> str:
    """Keeps memtune's own sentences, and the type and the message of the last error in a chain."""
    text = without_colours(message).partition(_OUTPUT)[0]
    first, *later = _NEXT_ERROR.split(text)
    if later:
        sentences = "" if _ERROR.match(first) else _HEADING.split(first)[0]
        text = sentences + later[-1].lstrip("\n")
    lines = _without_frames(_GROUP_MARGIN.sub("", text).split("\n"))
    return "\n".join(lines).strip()


def _without_frames(lines: list[str]) -> Iterator[str]:
    frame_indent = None
    for line in filter(str.strip, lines):
        indent = len(line) - len(line.lstrip())
        if _FRAME.match(line.lstrip()):
            frame_indent = indent
        elif frame_indent is None or indent <= frame_indent:
            frame_indent = None
            if not _HEADING.match(line):
                yield line
            elif (error := _ERROR.match(line)) and error[0].endswith(":"):
                yield error[0]  # Its message is another traceback.


def clean(text: str) -> str:
    """Leaves only the last part of each absolute path, and no password or control character."""
    if len(text) > _LONGEST_TEXT:  # Whole words go, since half of a URL might not be recognized.
        text = f"{text[:_LONGEST_TEXT].rpartition(' ')[0]} {_ELLIPSIS}"
    text = _USER_IN_URL.sub("://***@", without_colours(text))
    text = _PASSWORD.sub(r"\1***", _QUERY.sub(r"\1***", text))
    return as_plain_lines(_PATH.sub(_last_part, text)) or ""


def _last_part(path: re.Match[str]) -> str:
    whole = re.sub(r"[\\/]+", "/", path[0]).rstrip("/")
    return "~" if _HOME.fullmatch(whole) else _ELLIPSIS + whole.rpartition("/")[2]
