"""A plug-in that inherits the renamed parameters, and one with its own parameter of an old name."""

from cbirfw import Descriptor
from cbirfw.matchers import Kernel


class CustomKernel(Kernel):
    scale: float = 1


class MeanColour(Descriptor):
    input_size = 16

    sharpness: float = 1

    def vector(self, pixels):
        return (pixels.mean(axis=(0, 1)) / 255) ** self.sharpness
