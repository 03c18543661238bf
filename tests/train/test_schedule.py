import itertools

from hypothesis import given
from hypothesis import strategies as st

from surefoot.algorithms.base import Budget
from surefoot.train.loop import Schedule

BUDGETS = st.builds(
    Budget, st.integers(101, 3000), st.integers(1, 50), st.just(8), st.integers(0, 100)
)


def steps_of(schedule):
    steps = [schedule.first_step]
    while steps[-1] < schedule.last_step:
        steps.append(schedule.after_epoch(steps[-1]))
    return steps


@given(BUDGETS, st.integers(2, 12))
def test_a_run_reaches_its_budget_and_ends_on_an_evaluation(budget, num_evals):
    schedule = Schedule(budget, num_evals)
    steps = steps_of(schedule)
    evaluated = [schedule.evaluates(*pair) for pair in itertools.pairwise(steps)]
    assert steps[-2] < budget.total_steps <= steps[-1] and evaluated[-1]
    if not budget.warmup_steps:
        assert 1 + sum(evaluated) == min(num_evals, len(steps))


@given(BUDGETS, st.integers(1, 12), st.data())
def test_a_resumed_run_takes_the_same_epochs_and_a_lengthened_one_ends_alike(budget, evals, data):
    steps = steps_of(Schedule(budget, evals))
    index = data.draw(st.integers(0, len(steps) - 1))
    assert steps_of(Schedule(budget, evals, steps[index])) == steps[index:]
    longer = budget._replace(total_steps=steps[-1] + data.draw(st.integers(1, 3000)))
    assert steps_of(Schedule(longer, evals, steps[-1]))[-1] == steps_of(Schedule(longer, evals))[-1]
