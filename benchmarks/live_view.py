"""What the live view costs a search: the CPU time of its thread, as a share of the search's time.

The view draws on a pseudo-terminal, while small real trials are added to a project that has some
finished trials already. The difference in the whole search's time would be lost in the noise.

Usage: python benchmarks/live_view.py [SECONDS]
"""

import contextlib
import os
import pty
import threading
import time

import harness


def side(earlier, seconds):
    import keras
    import numpy as np
    import psutil

    import memtune

    def build(hp):
        hidden = keras.layers.Dense(hp.Int("units", 8, 64), "relu")
        model = keras.Sequential([keras.Input((8,)), hidden, keras.layers.Dense(1)])
        model.compile(keras.optimizers.Adam(hp.Float("rate", 1e-4, 1e-2)), "mse")
        return model

    class Empty(memtune.Tuner):
        def run_trial(self, trial, **kwargs):
            return 1e6

    class Timing(memtune.Tuner):
        def on_search_end(self):
            [view] = [one for one in threading.enumerate() if one.name == "memtune live view"]
            [times] = [one for one in psutil.Process().threads() if one.id == view.native_id]
            figures["view"] = times.user_time + times.system_time

    if int(earlier):
        Empty(build, "loss", int(earlier), isolation="inline", predict=False).search(verbose=0)
    near, far = pty.openpty()
    threading.Thread(
        target=lambda: list(iter(lambda: os.read(near, 2**16), b"")), daemon=True
    ).start()
    os.environ["TERM"] = "xterm"
    figures, x = {}, np.random.default_rng(0).random((2000, 8))
    tuner = Timing(build, "loss", None, live=True, search_timeout=int(seconds))
    with open(far, "w", closefd=False) as terminal, contextlib.redirect_stdout(terminal):
        began = time.perf_counter()
        tuner.search(x, x.sum(axis=1), epochs=20)
        figures["search"] = time.perf_counter() - began
    harness.report(**figures)


def compare(seconds=60):
    for earlier in (0, 300):
        run = harness.run_side(__file__, earlier, seconds)
        share = run["view"] / run["search"]
        print(f"After {earlier} trials: {run['view']:.2f} s in {run['search']:.0f} s, {share:.2%}")


if __name__ == "__main__":
    harness.main(compare, side)
