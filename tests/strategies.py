"""Hypothesis strategies that several tests share."""

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

seeds = st.integers(0, 2**32 - 1)
randoms = seeds.map(np.random.default_rng)


@st.composite
def boxes(draw, min_side=0.01):
    """Return (x0, y0, x1, y1) within the unit square, with sides of at least `min_side`."""
    x0, y0 = (draw(st.floats(0, 1 - min_side)) for _ in range(2))
    x1, y1 = (draw(st.floats(min(start + min_side, 1), 1)) for start in (x0, y0))
    return x0, y0, x1, y1


@st.composite
def images(draw, side=64):
    """Return (side, side, 3) pixels: a drawn pattern, enlarged to blocks and tiled. It shrinks to black."""
    shape = draw(st.tuples(st.integers(1, 7), st.integers(1, 7), st.just(3)))
    pattern = draw(arrays(np.uint8, shape, fill=st.nothing()))
    positions = np.arange(side) // draw(st.sampled_from([1, 4, 16]))
    return pattern[np.ix_(positions % shape[0], positions % shape[1])]
