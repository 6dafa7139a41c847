"""The epoch table: one row for each epoch of each execution of each trial."""

import pandas as pd

from memtune.storage import epochs
from memtune.storage.files import StrPath

_KEYS = {"trial_id": object, "execution": int, "epoch": int}


def epoch_table(project_dir: StrPath) -> pd.DataFrame:
    """Returns the table. A metric with the name of one of the first columns gets a prefix."""
    rows = [
        {"trial_id": trial_id, "execution": one.execution, "epoch": one.epoch}
        | {f"log_{name}" if name in _KEYS else name: value for name, value in one.logs.items()}
        for trial_id, one in epochs.read(project_dir)
    ]
    return pd.DataFrame(rows, columns=None if rows else list(_KEYS)).astype(_KEYS)
