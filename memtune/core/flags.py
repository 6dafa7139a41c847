"""memtune's messages name Python keywords. A command's user needs its flags in their place."""

import re

_BUDGETS = {"max_gpu_mb": "--max-gpu-mb", "max_ram_mb": "--max-ram-mb"}
_GPUS = {
    r"pass gpus=\[\] or set": "set",
    r"To use the CPU, pass gpus=\[\]\.": "",  # Said of devices that CUDA's variable cannot hide.
    r"(?:pass )?gpus=\[\]": 'set CUDA_VISIBLE_DEVICES=""',
    "gpus=": "CUDA_VISIBLE_DEVICES",
}
_REPLACEMENTS = {
    "run": {**_BUDGETS, **_GPUS, r'allocation="(\w+)"': r"--allocation \1"},
    "demo": {
        **_BUDGETS,
        **_GPUS,
        "directory(?= takes)": "--directory",
        "another project_name": "another --directory",
        "(?:change the `project_name`, or )?pass `?overwrite=True[^.]*": "use another --directory",
        "budget or max_consecutive_pruned_trials": "budget",
        r"max_trials=(\d+)": r"\1",
        "max_trials": "the number of trials",
    },
    "estimate": {
        **_BUDGETS,
        "approximate=True": "--approximate",
        r'(device|method)="([\w-]+)"': r"--\1 \2",
        "device=(?=')": "--device ",
        "(?<=as )device|device(?= takes)": "--device",
        r"gpus=\[\]": "--device cpu",
        "training=False": "--inference",
        "Pass input_shape=(.*), or some data as x=": r"Pass --input-shape\1",
        "pass arrays as x= and y=": "call memtune.estimate in Python with arrays as x= and y=",
    },
    "doctor": _GPUS,
}


def in_flags(command: str, message: str) -> str:
    """Rewrites one of memtune's messages for the user of a command, such as "run"."""
    for pattern, replacement in _REPLACEMENTS.get(command, {}).items():
        # A file's name may look like a keyword.
        message = re.sub(rf"(?<![\w/\\.-]){pattern}(?![\w/\\]|\.\w)", replacement, message)
    return message
