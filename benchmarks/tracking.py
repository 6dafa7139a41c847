"""How much `track` and `MemoryCallback` slow a `fit` with short steps, where they cost most.

One process fits the same model again and again: plainly, tracked, and with the callback. Single
fits vary by more than that cost, so the CPU time of the sampling thread is given too.

Usage: python benchmarks/tracking.py [ROUNDS]
"""

import itertools
import statistics
import threading
import time

import harness
import keras
import numpy as np

import memtune


def compare(rounds=90):
    hidden = [keras.layers.Dense(128, "relu") for _ in range(2)]
    model = keras.Sequential([keras.Input((64,)), *hidden, keras.layers.Dense(10, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy")
    random = np.random.default_rng(0)
    x, y = random.random((20_000, 64), np.float32), random.integers(0, 10, 20_000)

    def plain(*callbacks):
        model.fit(x, y, verbose=0, callbacks=list(callbacks))

    sampling = []

    def tracked():
        with memtune.track():
            plain()
            [thread] = [one for one in threading.enumerate() if one.name == "memtune"]
            sampling.append(time.clock_gettime(time.pthread_getcpuclockid(thread.ident)))

    sides = {"plain": plain, "track": tracked, "callback": lambda: plain(memtune.MemoryCallback())}
    orders = list(itertools.permutations(sides))
    seconds = {name: [] for name in sides}
    for number in range(-1, rounds):  # The first round traces the step.
        for name in orders[number % len(orders)]:
            began = time.perf_counter()
            sides[name]()
            seconds[name] += [time.perf_counter() - began] * (number >= 0)
    print(f"A plain fit takes {statistics.median(seconds['plain']):.2f} s.")
    for name in ("track", "callback"):
        low, median, high = np.percentile(np.divide(seconds[name], seconds["plain"]), [25, 50, 75])
        print(f"{name} / plain, median of {rounds}: {median:.3f} (quartiles {low:.3f}, {high:.3f})")
    print(f"Sampling takes {sum(sampling[1:]) / sum(seconds['track']):.1%} of one core.")


if __name__ == "__main__":
    harness.main(compare, side=None)
