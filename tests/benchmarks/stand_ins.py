"""A plug-in that stands in for `smart`'s two networks, which would take many hours over 100,000 images.

Refining a search by a whole image runs no network, so its cost depends only on the stored vectors' shape.
"""

import re
from functools import cache

import numpy as np

from cbirfw import Descriptor, Method


class StandIn(Descriptor):
    """Random features of a miniature, under a network's name and with as many components."""

    feature: str
    dims: int
    input_size = 8

    def groups(self):
        return {self.feature: self.dims}

    def vector(self, pixels):
        return np.cos(np.resize(pixels, 192) / 255 @ _make_projection(self.dims))


@cache
def _make_projection(dims):
    return np.random.default_rng(dims).normal(0, 0.5, (192, dims))


def make_smart_method():
    """Return the text form of `smart`'s whole-image view and matcher, with `StandIn` for each network."""
    method, dims = Method.parse("smart"), {"meaning": 768, "vit": 384}
    text = re.sub(
        r"(meaning|vit)(?= \+)", lambda name: f"stand_in({name[0]!r}, {dims[name[0]]})", str(method.view)
    )
    return f"{text} | {method.matcher}"
