import jax.numpy as jnp
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from surefoot.runs.checkpoints import RolloutState

DTYPES = st.sampled_from([bool, np.uint8, np.int32, np.float32, np.float64])
ARRAYS = hnp.arrays(DTYPES, hnp.array_shapes(min_side=0, max_side=3))


@given(st.dictionaries(st.text(), ARRAYS, min_size=1, max_size=5))
def test_any_leaves_come_back_bit_for_bit(leaves):
    leaves |= {"half": np.ones((1, 3), jnp.bfloat16), "transposed": np.eye(2, 3).T}
    restored = RolloutState.pack(leaves).arrays_of(0)
    described = [
        {k: (x.shape, x.dtype, x.tobytes()) for k, x in y.items()} for y in (leaves, restored)
    ]
    assert described[0] == described[1]
