"""Views: the pipelines of layouts, descriptors and transforms that turn images into stored vectors."""

from collections.abc import Sequence
from functools import reduce
from itertools import groupby
from operator import add
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict

from cbirfw.core.arrays import Array, FeatureGroup, Features, FittedState, validate_fitted_state
from cbirfw.core.output import ProgressCallback
from cbirfw.core.parts import Part
from cbirfw.descriptors import Descriptor
from cbirfw.errors import InputError
from cbirfw.layouts import Layout, Whole
from cbirfw.local import LocalFeatures
from cbirfw.methods.extraction import Extractor
from cbirfw.transforms import Transform


class View(BaseModel):
    """Every descriptor on every region of the layout, followed by the transforms.

    With no descriptor, a region's vector is its box. An index stores such a view for a layout that is
    not `fixed`, to report where a hit matched.

    >>> str(View(layout=Grid(2), descriptors=(Moments(), Wavelet())))
    'grid(n=2) | moments + wavelet'
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    layout: Layout
    """The layout, which may be a union."""
    descriptors: tuple[Descriptor, ...] = ()
    """The descriptors, whose vectors are concatenated for each region."""
    transforms: tuple[Transform, ...] = ()
    """The transforms, in the order of application."""

    @classmethod
    def from_parts(cls, parts: Sequence[Any]) -> View:
        """Return the view that consists of `parts`.

        Args:
            parts: layouts, then descriptors, then transforms; or one `LocalFeatures` alone.

        >>> str(View.from_parts([Whole(), Five(), DCT()]))
        'whole + five | dct'
        """
        if [part.kind for part in parts] == [LocalFeatures.kind]:
            return LocalFeatureView(features=parts[0])
        runs = [(kind, tuple(run)) for kind, run in groupby(parts, key=lambda part: part.kind)]
        if not runs or tuple(kind for kind, _ in runs) != ("layout", "descriptor", "transform")[: len(runs)]:
            raise make_part_order_error(parts)
        layouts, descriptors, transforms = (*(run for _, run in runs), (), ())[:3]
        for descriptor in descriptors:
            if descriptor.fit_on is not None and not descriptor.needs_fit:
                raise InputError(f"{descriptor.name} has nothing to fit, so it takes no fit_on")
        return cls(layout=reduce(add, layouts), descriptors=descriptors, transforms=transforms)

    @property
    def parts(self) -> tuple[Part, ...]:
        """The layouts, descriptors and transforms, in order."""
        return (*self.layout.get_members(), *self.descriptors, *self.transforms)

    @property
    def extractors(self) -> list[Extractor]:
        """The extractor of each feature table that this view is derived from, in layout-major order.

        :meta private:
        """
        descriptors = self.descriptors or (None,)
        return [
            Extractor(layout, descriptor)
            for layout in self.layout.get_members()
            for descriptor in descriptors
        ]

    @property
    def joins_regions(self) -> bool:
        """Whether a transform concatenates all regions into one vector."""
        return any(transform.joins_regions for transform in self.transforms)

    @property
    def is_computed_from_pixels(self) -> bool:
        """Whether features can be extracted from a new image, which is false for imported features."""
        return all(descriptor.is_computed_from_pixels for descriptor in self.descriptors)

    @property
    def supports_text(self) -> bool:
        """Whether a descriptor can embed text."""
        return any(descriptor.supports_text for descriptor in self.descriptors)

    @property
    def coordinates_view(self) -> View | None:
        """The view that stores each image's boxes; None if the layout is fixed.

        :meta private:
        """
        return None if all(layout.fixed for layout in self.layout.get_members()) else View(layout=self.layout)

    def prepare(self, progress: ProgressCallback | None) -> None:
        """Call each descriptor's `prepare`.

        :meta private:
        """
        for descriptor in self.descriptors:
            with descriptor.wrap_errors():
                descriptor.prepare(progress)

    def concatenate_features(
        self, values: Sequence[Array], groups: Sequence[Sequence[FeatureGroup]]
    ) -> Features:
        """Return float32 (images, regions, dims) features from the values and groups of each extractor.

        :meta private:
        """
        descriptor_count = len(self.descriptors) or 1
        by_layout = [
            values[start : start + descriptor_count] for start in range(0, len(values), descriptor_count)
        ]
        layout_values = [np.concatenate(arrays, -1, dtype=np.float32) for arrays in by_layout]
        groups_by_name: dict[str, FeatureGroup] = {}
        for extractor, descriptor_groups in zip(self.extractors[:descriptor_count], groups, strict=False):
            for group in descriptor_groups:
                feature = (
                    f"{extractor.descriptor}:{group.feature}"
                    if group.feature in groups_by_name
                    else group.feature
                )
                if feature in groups_by_name:
                    raise InputError(f"the descriptor {extractor.descriptor} is in the view more than once")
                groups_by_name[feature] = group._replace(feature=feature)
        joined = layout_values[0] if len(layout_values) == 1 else np.concatenate(layout_values, axis=1)
        return Features(joined, tuple(self.layout.region_names()), tuple(groups_by_name.values()))

    def fit(self, sample: Features) -> list[FittedState]:
        """Return the state of each transform, fitted on `sample` as the preceding transforms output it.

        :meta private:
        """
        fitted = []
        for transform in self.transforms:
            with transform.wrap_errors():
                fitted.append(validate_fitted_state(transform.fit(sample)))
                sample = transform.apply(sample, fitted[-1])
        return fitted

    def transform(self, features: Features, fitted: Sequence[FittedState]) -> Features:
        """Return `features` after all transforms. `fitted` is the result of `fit`.

        :meta private:
        """
        for transform, state in zip(self.transforms, fitted, strict=True):
            with transform.wrap_errors():
                features = transform.apply(features, state)
        return features

    def transform_text(self, features: Features, fitted: Sequence[FittedState]) -> Features:
        """As `transform`, for a text embedding. The components of descriptors without text support are zero.

        :meta private:
        """
        for transform, state in zip(self.transforms, fitted, strict=True):
            with transform.wrap_errors():
                features = transform.apply_to_direction(features, state)
        return features

    def get_quantization_step(self, fitted: Sequence[FittedState]) -> Array | None:
        """Return the (dims,) value of one int8 unit; None if the view is stored as float32.

        :meta private:
        """
        return self.transforms[-1].get_quantization_step(fitted[-1]) if self.transforms else None

    def get_identity(self) -> str:
        """Return a string of everything that determines the view's output.

        :meta private:
        """
        return " ".join(part.get_identity() for part in self.parts)

    def __str__(self) -> str:
        terms = [self.layout, " + ".join(map(str, self.descriptors)), *self.transforms]
        return " | ".join(filter(None, map(str, terms)))


class LocalFeatureView(View):
    """Each image's local features and their inverted index. It has no vectors to scan."""

    layout: Layout = Whole()
    features: LocalFeatures

    @property
    def parts(self) -> tuple[Part, ...]:
        return (self.features,)

    @property
    def extractors(self) -> list[Extractor]:
        return [Extractor(self.layout, None, self.features)]

    def __str__(self) -> str:
        return str(self.features)


def make_part_order_error(parts: Sequence[Part]) -> InputError:
    return InputError(
        "a method is: layouts | descriptors | any transforms | one matcher | any re-rankers, "
        f"but this one has: {' | '.join(f'{part.kind} {part}' for part in parts) or 'no layout'}"
    )
