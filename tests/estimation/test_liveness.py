"""The arithmetic of estimates, on made-up steps."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from memtune.backends.dataflow import Buffer, Operation
from memtune.core.result import TrialResult
from memtune.estimation import liveness, pool
from memtune.estimation.calibration import Calibration
from memtune.tools.size_search import find_largest

MIB = 2**20


@st.composite
def steps(draw, most=7):
    operations = []
    for _ in range(draw(st.integers(1, most))):
        after = (
            draw(st.lists(st.sampled_from(operations), unique=True, max_size=3))
            if operations
            else []
        )
        reads = [buffer for earlier in after for buffer in earlier.writes]
        writes = [Buffer(draw(st.sampled_from([1, 2, 5, 40])) * MIB, "")]
        in_place = draw(st.booleans())
        operations.append(Operation("", reads, writes, after, in_place, not in_place))
    return operations


def orders(operations):
    for order in itertools.permutations(operations):
        if all(set(one.after) <= set(order[:index]) for index, one in enumerate(order)):
            yield order


def peak_of(order):
    held, peak = set(), 0
    for index, operation in enumerate(order):
        needed = {buffer for later in order[index + 1 :] for buffer in later.reads}
        during = (held & needed if operation.in_place else held) | set(operation.writes)
        peak = max(peak, sum(buffer.size for buffer in during))
        held = during & needed
    return peak


@given(steps(most=6))
def test_no_order_of_operations_takes_less_than_what_is_certain(operations):
    assert liveness.certain_bytes(operations) <= min(map(peak_of, orders(operations)))


@given(steps(most=30))
def test_a_step_gives_back_all_that_it_takes_and_a_pool_holds_at_least_its_peak(operations):
    events = list(liveness.likely_events(operations))
    taken = [buffer for buffer, is_taken in events if is_taken]
    assert sorted(map(id, taken)) == sorted(id(one) for one, is_taken in events if not is_taken)
    assert len(taken) == len(operations)
    peak = sum(buffer.size for buffer in liveness.fullest(events))
    assert liveness.certain_bytes(operations) <= peak <= pool.touched_bytes(events)
    assert pool.touched_bytes(events) <= sum(buffer.size for buffer in taken)


def test_what_the_backward_pass_needs_is_certain():
    forward = []
    for _ in range(4):
        last = forward[-1:]
        forward.append(
            Operation("", [b for one in last for b in one.writes], [Buffer(10, "")], last)
        )
    backward = Operation("", [one.writes[0] for one in forward], after=forward)
    assert liveness.certain_bytes([*forward, backward]) == 40


def test_a_pool_cannot_use_a_freed_block_for_a_larger_request():
    small, large = Buffer(3 * MIB, ""), Buffer(20 * MIB, "")
    assert pool.touched_bytes([(small, True), (small, False), (large, True)]) == 23 * MIB
    assert pool.touched_bytes([(large, True), (large, False), (small, True)]) == 20 * MIB


@given(st.integers(0, 10**6), st.integers(1, 10**6), st.sampled_from([0, 0.1, 0.9, 1, 1.2, 10]))
def test_the_largest_size_is_found_however_poor_the_estimate(largest, guess, error):
    tries = []

    def share_taken(size):
        tries.append(size)
        return 0.5 + 0.5 * size / largest if size <= largest else None

    found = find_largest(share_taken, guess, error * 0.5 / max(1, largest))
    assert largest / 1.04 - 1 <= found <= largest
    assert found == 0 or found in tries
    assert len(tries) <= 32


def test_a_good_estimate_needs_few_tries():
    tries = []

    def share_taken(size):
        tries.append(size)
        return size / 1000 if size < 1070 else None

    assert find_largest(share_taken, 900, 1 / 1000) >= 960
    assert len(tries) <= 3


def finished(estimated, measured, **fields):
    sizes = {"estimated_ram_bytes": estimated * MIB, "peak_ram_bytes": measured * MIB}
    return TrialResult(**{"device": "cpu", **sizes, **fields})


def predicted(calibration, estimated):
    return calibration.predict(finished(estimated, 0)).predicted_ram_bytes / MIB


def test_earlier_trials_correct_estimates_of_about_their_size():
    calibration = Calibration([finished(20, 40)] * 4 + [finished(1000, 1200)] * 4)
    assert 38 < predicted(calibration, 20) < 40
    assert 1180 < predicted(calibration, 1000) < 1205


def test_trials_that_were_cut_short_or_ran_elsewhere_correct_nothing():
    others = [finished(100, 30, peak_is_lower_bound=True), finished(100, 300, device="H100")]
    assert predicted(Calibration(others), 100) == 100
