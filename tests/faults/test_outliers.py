"""A calm unroll skips the scan over its rows, which must change nothing."""

import jax
import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st
from toys import assert_same

from surefoot.faults import outliers

UNROLLS, STEPS, FEATURES = 3, 8, 3
ENVS = outliers._SAMPLE + 1  # The last one has no say in what is usual.


@jax.jit
def judged(unrolls):
    """The history and the verdict after each unroll, without the last env."""

    def judge(history, rows):
        history, verdict = outliers.judge(history, rows, np.zeros((ENVS, FEATURES), np.float32))
        # Only a row that is left out is asked how it ends.
        verdict = verdict._replace(terminates=verdict.terminates & verdict.masked)
        kept = jax.tree.map(lambda x: x[:-1], history), jax.tree.map(lambda x: x[:, :-1], verdict)
        return history, kept

    return jax.lax.scan(judge, outliers.init(ENVS, FEATURES), unrolls)[1]


@given(seed=st.integers(0, 99), spike=st.integers(0, STEPS - 1))
@example(seed=0, spike=STEPS - 1)  # Its excursion is still open when the calm unroll begins.
def test_calm_envs_are_judged_alike_whether_or_not_another_is_far(seed, spike):
    rng = np.random.default_rng(seed)
    change = rng.uniform(0.5, 1, (UNROLLS, STEPS, ENVS, FEATURES)).astype(np.float32)
    change[0, spike, 0, 0] = 100
    ending = rng.integers(0, 30, change.shape[:-1])
    calm = outliers.Changes(
        change, fault=ending == 0, terminated=ending <= 1, truncated=ending == 2
    )
    far = change.copy()
    far[:, 0, -1, 0] = 1e3 ** np.arange(1, UNROLLS + 1)
    assert_same(judged(calm), judged(calm._replace(change=far)))
