"""Incidents that wait on the device until an unroll ends, and how seldom the host is called."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from piles import Pile
from toys import RichCounter, assert_same, rollout, unrolls

import surefoot
from surefoot.faults import records


@pytest.fixture
def host_calls(monkeypatch):
    def counted(callback, *args, **kwargs):
        return plain(lambda *x: calls.append(callback(*x)), *args, **kwargs)

    plain, calls = jax.debug.callback, []
    monkeypatch.setattr(jax.debug, "callback", counted)
    return calls


def actions_with(faults):
    return jnp.where(faults, jnp.nan, 0.25)[..., None]


@functools.cache
def listening(refill):
    heard = []
    env = surefoot.wrap(RichCounter(), 5, refill=refill, on_incident=heard.append)
    return heard, jax.jit(lambda faults: unrolls(env, actions_with(faults))[2])


def heard_under(refill, faults):
    heard, run = listening(refill)
    heard.clear()
    jax.block_until_ready(run(faults))
    jax.effects_barrier()
    return list(heard)


@given(hnp.arrays(bool, (3, 4, 6), fill=st.booleans()))
def test_an_unroll_reports_all_that_its_steps_would_have(faults):
    by_unroll, by_step = heard_under("unroll", faults), heard_under("step", faults)
    assert_same([tuple(x) for y in by_unroll for x in y.steps], list(map(tuple, by_step)))
    masks = [x.tolist() for x in faults.reshape(-1, 6) if x.any()]
    assert [(x.fault != 0).tolist() for x in by_unroll] == masks


def test_a_listener_hears_of_each_step_from_one_call_for_each_unroll(host_calls):
    heard = []
    env = surefoot.wrap(RichCounter(), 5, on_incident=heard.append)
    unrolls(env, actions_with(np.ones((2, 4, 3), bool)))
    assert len(host_calls) == 2
    assert [np.count_nonzero(x.fault) for x in heard] == [3] * 8


def test_the_records_are_those_that_the_steps_would_have_saved(tmp_path):
    faults = np.zeros((2, 6, 8), bool)
    faults[0, 2, [1, 6]] = faults[0, 5, 0] = faults[1, 0, [2, 3, 7]] = faults[1, 3, 5] = True
    saved = {}
    for refill in ("step", "unroll"):
        recorder = surefoot.FaultRecorder(tmp_path / refill, history=2)
        env = surefoot.wrap(RichCounter(), 20, refill=refill, record_faults=recorder)
        unrolls(env, actions_with(faults))
        saved[refill] = list(map(records.read_record, sorted(recorder.folder.glob("*.npz"))))
    assert [x.header.env_index for x in saved["unroll"]] == [1, 6, 0, 2, 3, 7, 5]
    for held, direct in zip(saved["unroll"], saved["step"], strict=True):
        assert held.header == direct.header
        assert_same(held.arrays, direct.arrays)
        assert [x.dtype for x in held.arrays.values()] == [x.dtype for x in direct.arrays.values()]


def test_actions_that_were_not_foreseen_are_still_recorded(tmp_path):
    env = surefoot.wrap(RichCounter(), refill="unroll", record_faults=tmp_path)
    env.unwrapped.action_size = 3
    unrolls(env, actions_with(np.ones((1, 2, 1), bool)))
    assert [records.read_record(x).action.shape for x in tmp_path.glob("*.npz")] == [(1,), (1,)]


@pytest.mark.parametrize("refill", ["step", "unroll"])
def test_without_a_listener_the_host_hears_nothing_once_the_records_are_full(
    refill, tmp_path, host_calls
):
    recorder = surefoot.FaultRecorder(tmp_path, limit=3)
    env = surefoot.wrap(RichCounter(), refill=refill, record_faults=recorder)
    unrolls(env, actions_with(np.ones((20, 1, 1), bool)))
    assert len(host_calls) == len(list(tmp_path.glob("*.npz"))) == 3


@pytest.mark.slow
def test_overflows_give_the_same_advice_and_one_record_for_one_call(tmp_path, host_calls):
    pile = Pile(naconmax=64, njmax=4)

    def advice(collect, **options):
        host_calls.clear()
        with pytest.warns(surefoot.SurefootWarning, match="njmax=") as caught:
            overflows = collect(surefoot.wrap(pile, end_on_overflow=False, **options))
        assert overflows.any(axis=1).sum() > 20 and len(host_calls) == len(caught) == 1
        return int(re.findall(r"njmax=(\d+)", str(caught[0].message))[-1])

    def by_step(env):
        overflows = np.asarray(rollout(env, jnp.zeros((60, 4, 1)))[1].info["overflow"])
        jax.effects_barrier()
        return overflows

    def by_unroll(env):
        data = unrolls(env, jnp.zeros((6, 10, 4, 1)), fields=("overflow",))[2]
        return data.extras["state_extras"]["overflow"]

    assert advice(by_unroll, refill="unroll", record_faults=tmp_path) == advice(by_step) > 4
    (path,) = tmp_path.glob("*.npz")
    header = records.read_record(path).header
    assert header.overflow and not header.fault and header.demand.rows > 4
