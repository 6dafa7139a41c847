"""A full disk ends a search with a clear error, and is never held against a trial."""

import contextlib
import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest

import memtune
from tests.support import ROOT, classifier, digits, tuner_for

IN_NAMESPACE = ["unshare", "--user", "--map-root-user", "--mount"]


def misbehave(how):
    if Path("room").exists():
        return 1.0
    if how == "quota":
        raise RuntimeError("Cannot log.") from OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))
    if how == "native":
        os.write(2, os.strerror(errno.ENOSPC).encode())
        os.abort()
    with contextlib.suppress(Exception):
        logger = keras.callbacks.CSVLogger("/dev/full")
        classifier().fit(*digits(8), callbacks=[logger], verbose=0)
    return 0.0


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize("how", ["quota", "native", "caught"])
def test_however_a_trial_meets_a_full_disk_it_runs_again(how):
    tuner = tuner_for(misbehave, [how])
    with pytest.raises(memtune.MemtuneError, match="Make room on that disk"):
        tuner.search(verbose=0)
    Path("room").touch()
    tuner.search(verbose=0)
    assert list(tuner.memory_table().score) == [1]


def write_files(what):
    if what == "model":
        model = classifier(keras.layers.Dense(2000), run_eagerly=True)
        model.fit(
            *digits(8), callbacks=[keras.callbacks.ModelCheckpoint("disk/m.keras")], verbose=0
        )
    elif what == "h5py":
        with h5py.File("disk/own.h5", "w") as file:
            for number in range(100):
                file[str(number)] = np.ones(500)
    else:  # The kernel kills a process that writes to a mapped file without room.
        np.memmap("disk/own", mode="w+", shape=2**20)[:] = 1
    return 1.0


def search_on_small_disks():
    """Prints how each trial ended, after searches with too little room and one with enough."""
    os.mkdir("disk")
    for what, kib, times in [("model", 8, 1), ("model", 40, 1), ("h5py", 40, 1), ("map", 40, 4)]:
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={kib}k", "tmpfs", "disk"], check=True)
        for _ in range(times):
            with pytest.raises(memtune.MemtuneError, match="Make room on that disk"):
                tuner_for(write_files, [what], directory="disk").search(verbose=0)
            Path("disk/own").unlink(missing_ok=True)
        subprocess.run(["mount", "-o", "remount,size=9m", "disk"], check=True)
        tuner = tuner_for(write_files, [what], directory="disk")
        tuner.search(verbose=0)
        print("ended", json.dumps(list(tuner.memory_table().status)))
        subprocess.run(["umount", "-l", "disk"], check=True)


def test_a_disk_that_really_fills_costs_no_trial():
    if not shutil.which("unshare") or subprocess.run([*IN_NAMESPACE, "true"]).returncode:
        pytest.skip("needs a mount namespace")
    code = (
        "from memtune.process.launcher import shared_launcher; shared_launcher().hold();"
        f"from {__name__} import search_on_small_disks; search_on_small_disks()"
    )
    done = subprocess.run(
        [*IN_NAMESPACE, sys.executable, "-c", code],
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert done.stdout.count('ended ["completed"]') == 4, done.stdout + done.stderr
