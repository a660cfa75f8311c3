"""An inverted index from visual words to keypoints (Sivic and Zisserman 2003), stored in segments."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from cbirfw.core.arrays import Array
from cbirfw.local.keypoints import MAX_KEYPOINTS
from cbirfw.local.vocabulary import Vocabulary

_MAX_PROBES = 16  # inverted lists per query descriptor
_STOP_WORD_FACTOR = 8  # A list longer than this many times a descriptor's posting budget is skipped.
_MAX_HAMMING_DISTANCE = 24
_VOTE_BY_HAMMING_DISTANCE = np.exp(-np.square(np.arange(65)) / 128)
_KEYPOINT_COUNT_OFFSET = 50  # so that normalising by the count does not favour images with few keypoints


class Postings(NamedTuple):
    """One segment's inverted lists, concatenated in word order. The field names are stored."""

    keys: Array
    """(images,) int64 content keys. Row indices would change with every update."""
    counts: Array
    """(images,) keypoint counts."""
    starts: Array
    """(words + 1,) uint32 offsets of the inverted lists."""
    entries: Array
    """(postings,) uint32: the image's index in `keys` x `MAX_KEYPOINTS` + the keypoint's index."""
    signatures: Array
    """(postings,) uint64 Hamming signatures."""

    @classmethod
    def from_descriptors(cls, vocabulary: Vocabulary, keys: Array, descriptors: Iterable[Array]) -> Postings:
        """Build a segment from one (keypoints, dims) array for each of `keys`."""
        words, entries, signatures = [], [], []
        for image_id, vectors in enumerate(descriptors):
            words.append(vocabulary.assign_words(vectors).astype(np.uint32))
            entries.append(np.arange(len(vectors), dtype=np.uint32) + image_id * MAX_KEYPOINTS)
            signatures.append(vocabulary.compute_signatures(vectors, words[-1]))
        return cls._from_unsorted(keys, vocabulary.word_count, words, entries, signatures)

    @classmethod
    def from_segments(cls, segments: Sequence[Postings], live_keys: Array) -> Postings:
        """Merge `segments`, dropping the images whose keys are not in `live_keys`."""
        keys = np.concatenate([segment.keys for segment in segments])
        is_live = np.isin(keys, live_keys)
        new_ids = np.where(is_live, np.cumsum(is_live) - 1, -1).astype(np.int32)
        all_words = np.arange(len(segments[0].starts) - 1, dtype=np.uint32)
        words, entries, signatures = [], [], []
        for segment in segments:
            segment_ids, new_ids = np.split(new_ids, [len(segment.keys)])
            image_ids = segment_ids[segment.entries // MAX_KEYPOINTS]
            mask = image_ids >= 0
            words.append(np.repeat(all_words, np.diff(segment.starts))[mask])
            entries.append(
                (image_ids.view(np.uint32) * MAX_KEYPOINTS + segment.entries % MAX_KEYPOINTS)[mask]
            )
            signatures.append(segment.signatures[mask])
        return cls._from_unsorted(keys[is_live], len(all_words), words, entries, signatures)

    @classmethod
    def _from_unsorted(cls, keys: Array, word_count: int, *chunk_lists: list[Array]) -> Postings:
        words, entries, signatures = map(np.concatenate, chunk_lists)
        order = np.argsort(words, kind="stable")
        starts = np.bincount(words + 1, minlength=word_count + 1).cumsum()
        counts = np.bincount(entries // MAX_KEYPOINTS, minlength=len(keys))
        return cls(keys, counts, starts.astype(np.uint32), entries[order], signatures[order])


class TentativeMatches(NamedTuple):
    """Descriptor matches before spatial verification, as four (matches,) arrays."""

    image_ids: Array
    """Indices into `InvertedIndex.keys`."""
    query_indices: Array
    """Indices of the query descriptors."""
    keypoint_indices: Array
    """Indices of the keypoints within their images."""
    votes: Array
    """Signature similarity, normalised by the descriptor's total votes and the image's keypoint count."""


class InvertedIndex:
    """Searches several segments as one. An image id is an index into `keys`."""

    def __init__(self, vocabulary: Vocabulary, segments: Sequence[Postings]) -> None:
        self.vocabulary, self._segments = vocabulary, segments
        self.keys = np.concatenate([segment.keys for segment in segments])
        keypoint_counts = np.concatenate([segment.counts for segment in segments])
        self._image_norms = np.sqrt(keypoint_counts + _KEYPOINT_COUNT_OFFSET)
        self._list_lengths = sum((np.diff(segment.starts) for segment in segments), np.zeros(1, np.int64))

    def find_matches(self, descriptors: Array, posting_budget: int) -> TentativeMatches:
        """Match (n, dims) `descriptors`, reading about `posting_budget` postings at any collection size."""
        from cbirfw.local.kernels import search_hamming_radius

        words = self.vocabulary.find_nearest_words(descriptors, _MAX_PROBES)
        lengths, descriptor_budget = self._list_lengths[words], posting_budget / max(len(descriptors), 1)
        lengths[lengths > _STOP_WORD_FACTOR * descriptor_budget] = 0
        is_probed = (lengths > 0) & (lengths.cumsum(axis=1) - lengths < descriptor_budget)
        query_indices, words = np.nonzero(is_probed)[0], words[is_probed]
        signatures = self.vocabulary.compute_signatures(descriptors[query_indices], words)
        matches, id_offset = [], 0
        for segment in self._segments:
            starts, ends = segment.starts[words], segment.starts[words + 1]
            probes, postings, distances = search_hamming_radius(
                segment.signatures, starts, ends, signatures, _MAX_HAMMING_DISTANCE
            )
            image_ids, keypoint_indices = np.divmod(segment.entries[postings].astype(np.intp), MAX_KEYPOINTS)
            votes = _VOTE_BY_HAMMING_DISTANCE[distances]
            matches.append((id_offset + image_ids, query_indices[probes], keypoint_indices, votes))
            id_offset += len(segment.keys)
        image_ids, query_indices, keypoint_indices, votes = map(np.concatenate, zip(*matches, strict=True))
        votes /= np.sqrt(np.bincount(query_indices, votes) + 1)[query_indices] * self._image_norms[image_ids]
        return TentativeMatches(image_ids, query_indices, keypoint_indices, votes)
