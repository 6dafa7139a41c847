"""Users' text, made safe to show."""

import re

# All control characters but the tab and the line feed, and those that reorder the text after them.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
# A terminal's commands: for colours and the cursor, for links and titles, and the short ones.
_SEQUENCES = re.compile(
    r"(?:\x1b\[|\x9b)[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\x1b\(B"
)


def as_text(value: object) -> str:
    """Writes a user's value on one line, with nothing in it that a terminal would act on."""
    text = f"{value:.4g}" if isinstance(value, float) else str(value)
    return "".join(one if one.isprintable() else repr(one)[1:-1] for one in text)


def without_controls(text: str) -> str:
    """Spells out the characters that a terminal would act on, and keeps lines and all else."""
    return _CONTROLS.sub(lambda match: repr(match[0])[1:-1], text)


def without_colours(text: str) -> str:
    """Removes a terminal's commands, such as those that make Keras's error messages bold."""
    return _SEQUENCES.sub("", text)


def as_plain_lines(message: str | None) -> str | None:
    """Writes a message for a table or a page: without colours, and with no control character."""
    return message and without_controls(without_colours(message).replace("\r\n", "\n"))


def describe_error(error: BaseException) -> str:
    """Writes an error's type and the start of its message as a clause, without Keras's colours."""
    text = " ".join(without_colours(str(error)).split())
    return f"{type(error).__name__}: {text[:400].rstrip('.')}"
