"""Freeing memory in a process that goes on."""

import gc

from memtune.backends.base import Backend
from memtune.compat import keras_state
from memtune.meters import heap

_is_frozen = _has_user_frozen = False


def freeze(backend: Backend) -> None:
    """Keeps the garbage collector off all that exists now, unless the user has done so.

    A trial collects four times, and a walk over all that Keras has imported takes about 0.3 s.
    """
    global _is_frozen, _has_user_frozen
    if _is_frozen or _has_user_frozen:
        return
    _has_user_frozen = gc.get_freeze_count() > 0  # Counting takes as long as a small trial.
    if not _has_user_frozen:
        clean(backend)
        gc.freeze()
        _is_frozen = True


def unfreeze() -> None:
    """Undoes what an inline search has frozen. Its next trial freezes anew."""
    global _is_frozen, _has_user_frozen
    if _is_frozen:
        gc.unfreeze()
    _is_frozen = _has_user_frozen = False


def clean(backend: Backend) -> None:
    """Frees all that a process can without ending, and keeps Keras's settings."""
    keras_state.clear_session()
    backend.drop_caches()
    heap.trim()
