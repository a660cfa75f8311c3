"""The scan writes packed codes directly into FAISS's inverted lists. These tests check that layout.

The reference is an index that FAISS fills itself, through its public `add_with_ids`.
"""

import faiss
import numpy as np
import pytest

from cbirfw.index.storage.ivfpq import (
    FAST_SCAN_BLOCK_SIZE,
    PADDING_ID,
    PQ_CENTROID_COUNT,
    InvertedLists,
    split_ids_and_codes,
)
from cbirfw.scan.ivfpq import ScanPartition, scan_inverted_lists
from tests.scan.test_ivfpq import DIMS, REGION_COUNT, STEP, write_ivfpq_vectors


def build_reference_index(codes, ids):
    """Return a one-list fast-scan index of one-hot vectors, which FAISS itself encodes as `codes`."""
    code_count, one_hot = codes.shape[1], np.eye(PQ_CENTROID_COUNT, dtype=np.float32)
    quantizer = faiss.IndexFlatIP(dims := PQ_CENTROID_COUNT * code_count)
    quantizer.add(np.zeros((1, dims), np.float32))
    index = faiss.IndexIVFPQFastScan(quantizer, dims, 1, code_count, 4, faiss.METRIC_INNER_PRODUCT)
    faiss.copy_array_to_vector(np.tile(one_hot.ravel(), code_count), index.pq.centroids)
    index.is_trained, index.by_residual = True, False
    index.add_with_ids(one_hot[codes].reshape(len(codes), dims), ids)
    return index


@pytest.mark.parametrize("code_count", [2, 26, 32, 78])
@pytest.mark.parametrize("vector_count", [1, FAST_SCAN_BLOCK_SIZE, 3 * FAST_SCAN_BLOCK_SIZE + 5])
def test_stored_codes_equal_the_bytes_that_faiss_packs(code_count, vector_count):
    codes = np.random.default_rng(0).integers(
        PQ_CENTROID_COUNT, size=(vector_count, code_count), dtype=np.uint8
    )
    _, packed = split_ids_and_codes(
        InvertedLists.from_assignments(np.zeros(vector_count, np.uint16), codes, 1).blocks
    )
    index = build_reference_index(codes, np.arange(vector_count))
    lists = faiss.downcast_InvertedLists(index.invlists)
    assert (lists.n_per_block, lists.block_size) == (FAST_SCAN_BLOCK_SIZE, packed.shape[1])
    assert faiss.rev_swig_ptr(lists.get_codes(0), packed.size).tolist() == packed.ravel().tolist()


@pytest.mark.parametrize("is_filtered", [False, True])
def test_scan_of_stored_codes_equals_public_faiss_search(tmp_path, is_filtered):
    rng, row_count = np.random.default_rng(0), 1001
    values = rng.integers(-127, 128, (row_count, REGION_COUNT, DIMS), dtype=np.int8)
    vectors = write_ivfpq_vectors(tmp_path, values)
    table = rng.random((vectors.quantizer.code_count, PQ_CENTROID_COUNT), np.float32)
    allowed_mask = rng.random(row_count) < 0.3 if is_filtered else None
    vector_count, list_ids = row_count * REGION_COUNT, np.arange(len(vectors.quantizer.coarse_centroids))

    # The count allows for the padding of each list's last block, so every vector is returned.
    partition = ScanPartition(vectors.segment_indices, list_ids)
    candidates = scan_inverted_lists(
        vectors, np.arange(REGION_COUNT), table, 2 * vector_count, allowed_mask, partition
    )
    is_vector = candidates.regions != PADDING_ID
    actual_ids = candidates.rows[is_vector] * REGION_COUNT + candidates.regions[is_vector]

    (ids,) = (np.ones(vector_count) if allowed_mask is None else allowed_mask.repeat(REGION_COUNT)).nonzero()
    reference = build_reference_index(
        vectors.quantizer.compute_codes(values.reshape(-1, DIMS)[ids] * STEP), ids
    )
    (scores,), (expected_ids,) = reference.search(-table.reshape(1, -1), len(ids))
    assert sorted(actual_ids) == sorted(expected_ids) == ids.tolist()
    distances = candidates.distances[is_vector][actual_ids.argsort()]
    assert distances == pytest.approx(-scores[expected_ids.argsort()], abs=1e-4)
