from dataclasses import replace

import numpy as np
import pytest

from cbirfw.core.arrays import FeatureGroup, Features
from cbirfw.errors import InputError
from cbirfw.transforms import Favour

GROUPS = (FeatureGroup("network", 4), FeatureGroup("colour", 3), FeatureGroup("edges", 2))


def make_features(image_count: int) -> Features:
    scales = np.repeat([1, 1000, 0.01], [group.size for group in GROUPS])
    values = np.random.default_rng(0).random((image_count, 2, 9)) * scales
    return Features(values.astype(np.float32), ("left", "right"), GROUPS)


@pytest.mark.parametrize("image_count", [1, 200])
def test_favour_gives_first_group_its_share_of_unit_vector(image_count: int) -> None:
    favour, features = Favour(share=0.8), make_features(image_count)
    result = favour.apply(features, favour.fit(features))
    assert result.groups == GROUPS
    assert result.values.dtype == np.float32
    assert np.square(result.values).sum(axis=-1) == pytest.approx(1, abs=1e-5)
    assert np.square(result.values[..., :4]).sum(axis=-1) == pytest.approx(0.8, abs=1e-5)


def test_favour_balances_other_groups_regardless_of_scale() -> None:
    favour, features = Favour(share=0.8), make_features(200)
    energy = np.square(favour.apply(features, favour.fit(features)).values).mean(axis=(0, 1))
    assert [energy[4:7].sum(), energy[7:].sum()] == pytest.approx([0.1, 0.1], abs=0.02)


def test_favour_rejects_single_group() -> None:
    with pytest.raises(InputError, match="not network alone"):
        Favour().fit(replace(make_features(5), groups=(FeatureGroup("network", 9),)))
