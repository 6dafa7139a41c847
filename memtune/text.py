"""Users' text, made safe to show."""


def as_text(value: object) -> str:
    """Writes a user's value on one line, with nothing in it that a terminal would act on."""
    text = f"{value:.4g}" if isinstance(value, float) else str(value)
    return "".join(one if one.isprintable() else repr(one)[1:-1] for one in text)
