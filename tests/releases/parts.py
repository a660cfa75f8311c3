"""One plug-in of each kind whose output an index stores."""

from dataclasses import replace

import numpy as np

from cbirfw import Descriptor, Layout, Transform


class Brightest(Layout):
    def boxes(self, image):
        y, x = np.divide(divmod(int(image.sum(axis=2).argmax()), len(image)), 2 * len(image))
        return [(x, y, x + 0.5, y + 0.5)]


class Offset(Descriptor):
    input_size = 16

    def fit(self, sample):
        return {"mean": sample.mean(axis=(0, 1, 2))}

    def vector(self, pixels):
        return pixels.mean(axis=(0, 1)) - self.state["mean"]


class Cubed(Transform):
    def apply(self, features, state):
        return replace(features, values=features.values**3)
