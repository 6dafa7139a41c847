"""Runs every check that needs a real GPU, for at most nine minutes, and writes one results file.

The self-test runs beside the GPU tests of each backend that is installed. Together they need about
12 GiB of the GPU. Whatever has no result by the time limit is listed as unfinished.

Usage: python tests/on_gpu.py RESULTS.json
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT))

from memtune import backends  # noqa: E402
from memtune.tools import doctor  # noqa: E402

SECONDS = 540
TEST = re.compile(r"^\S+::(\S+) (PASSED|FAILED|ERROR|SKIPPED)", re.MULTILINE)
PYTEST = ["pytest", "tests/backends/test_real_gpu.py", "--verbose", "--tb=short"]


def run_together(commands, seconds):
    """Returns each command's exit code, which is `None` if it ran out of time, and its output."""
    deadline, running = time.monotonic() + seconds, {}
    for name, (arguments, backend) in commands.items():
        paths = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
        env = {**os.environ, "KERAS_BACKEND": backend, "PYTHONPATH": paths, "PYTHONUNBUFFERED": "1"}
        log = tempfile.TemporaryFile("w+")  # noqa: SIM115 - it is closed below
        command = [sys.executable, *arguments]
        running[name] = subprocess.Popen(command, cwd=ROOT, env=env, stdout=log, stderr=log), log
    results = {}
    for name, (process, log) in running.items():
        with log, process:
            try:
                code = process.wait(max(0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                code = None
                process.kill()
            log.seek(0)
            results[name] = code, log.read()
    return results


def main(path):
    from memtune.cli.self_test import MARK

    self_test = ["-c", "from memtune.cli.self_test import checks; checks.main()"]
    commands = {
        (backend, part): (arguments, backend)
        for backend in backends.installed()
        for part, arguments in (("self_test", self_test), ("tests", ["-m", *PYTEST]))
    }
    began, findings = time.monotonic(), {"machine": doctor.examine()}
    has_passed = any(gpu["index"] is not None for gpu in findings["machine"]["gpus"])
    if not has_passed:
        sys.exit("No NVIDIA GPU is visible. Run this on a machine that has one.")
    for (backend, part), (code, output) in run_together(commands, SECONDS).items():
        checks = [json.loads(one) for one in re.findall(f"{MARK}(.*)", output)]
        is_good = code == 0 and all(one["passed"] is not False for one in checks)
        findings.setdefault(backend, {})[part] = {
            "outcome": "unfinished" if code is None else "passed" if is_good else "failed",
            "results": checks or dict(TEST.findall(output)),
            "output": None if is_good else output[-20_000:],
        }
        print(backend, part, findings[backend][part]["outcome"])
        has_passed &= is_good
    findings["seconds"] = round(time.monotonic() - began)
    Path(path).write_text(json.dumps(findings, indent=1))
    return int(not has_passed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
