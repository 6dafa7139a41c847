"""Freed memory goes back to the system."""

import platform
import subprocess
import sys

import pytest

FREEING = """
import sys, psutil
from memtune.meters import heap

heap.return_large_blocks()
if sys.argv[1] == "True":
    heap.return_small_blocks()
before = psutil.Process().memory_info().rss
blocks = [b"x" * size for _ in range(100) for size in (2**19, 2**12)]
del blocks[::2]
print((psutil.Process().memory_info().rss - before) / 2**20)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Only glibc is set up.")
@pytest.mark.parametrize("is_asked", [False, True])
def test_freed_blocks_of_under_a_mebibyte_go_back_only_on_request(is_asked):
    kept_mb = float(subprocess.check_output([sys.executable, "-c", FREEING, str(is_asked)]))
    assert kept_mb < 5 if is_asked else kept_mb > 40
