"""A naive reference implementation of the equations of Tian et al. 2000, compared with `tian`."""

from itertools import product

import numpy as np
import pytest
from PIL import Image

from cbirfw import Index
from tests.scenes import make_patch_image, write_patch_images

GRID_SIZE, IMAGE_COUNT = 3, 30
SHRINKAGE, POWER, FLOOR = 0.5, 0.5, 0.05
FEATURES = {"colour": slice(0, 6), "texture": slice(6, 24)}
BLOCKS = list(product(range(GRID_SIZE), repeat=2))
MARKS = [{}, {"3.png": 1}, {"3.png": 1, "7.png": 0.5, "11.png": 0.25, "20.png": 1}]


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    return Index.build(
        write_patch_images(tmp_path_factory.mktemp("tian"), range(IMAGE_COUNT), size=(96, 64)), method="tian"
    )


@pytest.fixture(scope="module")
def vectors(index):
    """The feature vectors by path, and then by "global" or a block's (row, column)."""
    table = index.features()
    regions = (dict(zip(["global", *BLOCKS], values, strict=True)) for values in table.values.astype(float))
    return dict(zip(table.paths, regions, strict=True))


def fit_block_metric(vectors, relevant, grades, block, columns):
    """Return the distance function of one block and feature (Eq. 1-3), and d of Eq. 4."""
    deviation = np.std([image[block][columns] for image in vectors.values()], axis=0)
    examples = [image[block][columns] / deviation for image in relevant]
    query = sum(v * x for v, x in zip(grades, examples, strict=True)) / sum(grades)
    inverse = identity = np.eye(len(query))
    if len(examples) > 1:
        scatter = sum(v * np.outer(x - query, x - query) for v, x in zip(grades, examples, strict=True))
        covariance = scatter / sum(grades)
        mean_variance = max(np.trace(covariance) / len(query), FLOOR)
        shrunk = (1 - SHRINKAGE) * covariance + SHRINKAGE * mean_variance * identity
        inverse = np.linalg.inv(shrunk) * np.linalg.det(shrunk) ** (1 / len(query))

    def compute_distance(vector):
        offset = vector[columns] / deviation - query
        return offset @ inverse @ offset

    d = sum(v * compute_distance(image[block]) for v, image in zip(grades, relevant, strict=True)) / sum(
        grades
    )
    return compute_distance, max(d / len(query), FLOOR)


def fit_model(vectors, marks, overlaps):
    relevant, grades = [vectors[path] for path in ["0.png", *marks]], [1, *marks.values()]
    metrics = {
        (block, feature): fit_block_metric(vectors, relevant, grades, block, columns)
        for block, (feature, columns) in product(overlaps, FEATURES.items())
    }
    total = sum(d**-POWER for _, d in metrics.values())
    weights = {key: overlaps[key[0]] * d**-POWER / total for key, (_, d) in metrics.items()}  # Eq. 5, 11

    def compute_distance(image, shift=(0, 0)):
        def shift_block(block):
            return block if block == "global" else (block[0] + shift[0], block[1] + shift[1])

        return sum(weight * metrics[key][0](image[shift_block(key[0])]) for key, weight in weights.items())

    def compute_terms(image):
        return [weight * metrics[key][0](image[key[0]]) for key, weight in weights.items()]

    return compute_distance, compute_terms


def compute_block_overlaps(box):
    """Return the fraction of each block that the ROI covers (Eq. 10)."""
    x0, y0, x1, y1 = np.multiply(box, GRID_SIZE)
    fractions = {
        (row, column): max(0, min(x1, column + 1) - max(x0, column)) * max(0, min(y1, row + 1) - max(y0, row))
        for row, column in BLOCKS
    }
    return {block: fraction for block, fraction in fractions.items() if fraction}


@pytest.mark.parametrize("marks", MARKS)
@pytest.mark.parametrize("box", [None, (0.1, 0.2, 0.6, 0.9)])
def test_tian_distances_and_weights_equal_reference_implementation(index, vectors, marks, box):
    compute_distance, compute_terms = fit_model(
        vectors, marks, compute_block_overlaps(box) if box else dict.fromkeys(["global", *BLOCKS], 1)
    )
    search = index.search("0.png", box=box)
    search.mark(marks)
    assert {hit.path: hit.distance for hit in search.top(IMAGE_COUNT)} == pytest.approx(
        {path: compute_distance(image) for path, image in vectors.items()}, rel=1e-3, abs=1e-6
    )
    fractions = [fraction for region in search.weights.values() for fraction in region.values()]
    mean_terms = np.mean([compute_terms(image) for image in vectors.values()], axis=0)
    assert fractions == pytest.approx(mean_terms / mean_terms.sum(), rel=1e-3)


def test_sliding_roi_uses_shift_with_minimum_distance(index, vectors):
    box = (0.1, 0.05, 0.6, 0.3)
    compute_distance, _ = fit_model(vectors, {}, compute_block_overlaps(box))
    for hit in index.search("0.png", box=box, match="any").top(IMAGE_COUNT):
        expected, (down, right) = min(
            (compute_distance(vectors[hit.path], s), s) for s in product(range(3), range(2))
        )
        assert hit.distance == pytest.approx(expected, rel=1e-3, abs=1e-6)
        assert hit.box == pytest.approx(np.add(box, [right / GRID_SIZE, down / GRID_SIZE] * 2))


def test_block_with_lowest_variance_among_relevant_images_has_highest_weight(image_directory):
    """The paper's Fig. 1(b)."""
    write_patch_images(image_directory, range(10, 40), size=(96, 96))
    for seed in range(6):
        image = make_patch_image(seed, (96, 96))
        image.paste(Image.new("RGB", (32, 32), (220, 30 + seed, 30)), (32, 32))
        image.save(image_directory / f"middle{seed}.png")
    search = Index.build(image_directory, method="tian").search("middle0.png")
    search.mark([f"middle{seed}.png" for seed in (1, 2, 3, 4)])
    assert max(search.weights, key=lambda region: sum(search.weights[region].values())) == "r2c2/3"
