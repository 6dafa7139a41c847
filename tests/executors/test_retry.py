"""The one policy that says when a task runs again."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from memtune.core.result import Reason, TrialResult
from memtune.executors.diagnosis import Outcome
from memtune.executors.retry import Attempt, first_attempt, next_attempt


def outcome(reason=None, crowded_out=False, **facts):
    result = TrialResult(crowded_out=crowded_out)
    return Outcome(result.ended_by(reason, "") if reason else result, **facts)


@pytest.mark.parametrize("reason", [None, *Reason])
def test_an_outcome_that_is_the_tasks_own_doing_is_final(reason):
    assert next_attempt(Attempt(), outcome(reason)) is None


def test_a_trial_that_ran_out_beside_others_runs_alone_at_once():
    ran_out = outcome(Reason.OUT_OF_MEMORY, ran_beside_others=True, gpu_ran_out=True)
    again = next_attempt(Attempt(), ran_out)
    assert (again.own_gpu, again.own_ram, again.delay) == (True, False, 0)
    assert next_attempt(again, ran_out) is None
    assert next_attempt(Attempt(), outcome(Reason.OVER_BUDGET, ran_beside_others=True)) is None


def test_another_program_gets_time_to_finish_but_only_before_one_run():
    again = next_attempt(Attempt(), outcome(Reason.OUT_OF_MEMORY, crowded_out=True))
    reserved = next_attempt(again, outcome(Reason.OVER_BUDGET, may_fit_reserved=True))
    assert (again.delay, again.own_ram) == (2, True)
    assert (reserved.delay, reserved.reserve, reserved.own_gpu) == (0, True, True)


def test_autotuning_is_given_up_last_since_that_slows_training_most():
    refused = outcome(Reason.OVER_BUDGET, may_fit_reserved=True, may_be_scratch=True)
    reserved = next_attempt(Attempt(), refused)
    untuned = next_attempt(reserved, refused)
    assert [(one.reserve, one.autotunes) for one in (reserved, untuned)] == [
        (True, True),
        (True, False),
    ]
    assert next_attempt(untuned, refused) is None


def test_a_trial_runs_alone_after_the_search_has_died_twice():
    assert [first_attempt(deaths).own_ram for deaths in range(4)] == [False, False, True, True]


FLAGS = ("crowded_out", "may_fit_reserved", "may_be_scratch", "ran_beside_others", "is_lost")
OUTCOMES = st.builds(outcome, st.sampled_from(Reason), **dict.fromkeys(FLAGS, st.booleans()))


@given(st.lists(OUTCOMES, min_size=7, max_size=7))
def test_no_task_runs_more_than_seven_times(outcomes):
    attempt = Attempt()
    for one in outcomes:
        attempt = attempt and next_attempt(attempt, one)
    assert attempt is None
