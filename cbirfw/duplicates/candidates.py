"""Finding the pairs of images that are worth comparing, with a bounded number of comparisons per image."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from cbirfw.core.arrays import Array
from cbirfw.core.output import ProgressCallback
from cbirfw.duplicates.cache import PairCache
from cbirfw.duplicates.comparison import DIFFERENT, Verdict, compare_files
from cbirfw.duplicates.redundancy import read_unchanged_file
from cbirfw.errors import ImageError
from cbirfw.index.storage.location import PAIR_CACHE_FILE_NAME
from cbirfw.index.storage.snapshot import Snapshot
from cbirfw.local.keypoints import AffineTransform, compute_polygon_area
from cbirfw.local.verification import KeypointMatcher, QueryKeypoints
from cbirfw.methods import Method
from cbirfw.parallel.workers import get_thread_pool

_BATCH_SIZE = 32
_QUERY_KEYPOINT_COUNT, _POSTINGS_PER_KEYPOINT = 300, 600
_MAX_GEOMETRY_FAILURES, _MAX_REJECTIONS = 5, 3  # per image
_MIN_RELIABLE_KEYPOINT_COUNT, _MAX_RELIABLE_ASPECT_RATIO = 50, 4

type _Candidate = tuple[int, AffineTransform | None]
"""An image's key, and the mapping from the query's plane to that image's, if it is known."""


class PairGraph:
    """An undirected graph of content keys. A path in it only determines which images are compared."""

    def __init__(self, edges: Iterable[tuple[int, int]]) -> None:
        self.neighbours = defaultdict[int, list[int]](list)
        self._components: DisjointSet[int] = DisjointSet()
        for edge in edges:
            self.add_edge(*edge)

    def add_edge(self, first: int, second: int) -> None:
        for key, other in (first, second), (second, first):
            self._components.add(key)
            self.neighbours[key].append(other)
        self._components.merge(first, second)

    def are_connected(self, first: int, second: int) -> bool:
        return self.find_root(first) == self.find_root(second)

    def find_root(self, key: int) -> int:
        """Return the key that represents the connected component of `key`."""
        return self._components[key] if key in self._components else key


def _schedule(pending: Mapping[int, _Candidate], rejected_keys: Iterable[int], graph: PairGraph) -> list[int]:
    """Return the keys that compare their pending candidate in this round.

    Of the keys that may be copies of one image, only the first, which is the largest file, proceeds.
    Grouping then finds most verdicts on the best file cached. After a rejection, all proceed in parallel.
    """
    tentative = PairGraph(
        (graph.find_root(key), graph.find_root(other)) for key, (other, _) in pending.items()
    )

    def find_cluster(key: int) -> int:
        return tentative.find_root(graph.find_root(key))

    parallel_clusters = set(map(find_cluster, rejected_keys))
    scheduled: dict[object, int] = {}
    for key, (other, _) in pending.items():
        cluster = find_cluster(key)
        scheduled.setdefault(frozenset((key, other)) if cluster in parallel_clusters else cluster, key)
    return list(scheduled.values())


class PairVerifier:
    """Compares the images of a snapshot, which are identified by their content keys, through the cache."""

    def __init__(self, snapshot: Snapshot, method: Method) -> None:
        assert method.local_view
        self.cache = PairCache(
            snapshot.index_directory / PAIR_CACHE_FILE_NAME, snapshot.listing.keys.tolist()
        )
        self._snapshot, self._global_view = snapshot, method.view
        self._local_index = snapshot.get_view(method.local_view).get_keypoint_index(
            snapshot.index_directory, snapshot.listing
        )
        self._key_order = np.argsort(snapshot.listing.keys, kind="stable")

    def compare(self, first: int, second: int, mapping: AffineTransform | None = None) -> Verdict | None:
        """Return the verdict, or None if it is not cached and a file has changed or is missing."""
        if verdict := self.cache.get(first, second):
            return verdict
        if not ((first_data := self._read(first)) and (second_data := self._read(second))):
            return None
        try:
            verdict = compare_files(
                (first_data, second_data), lambda: mapping or self._estimate_mapping(first, second)
            )
        except ImageError:  # A file that decodes at a small size may fail at a larger one.
            verdict = DIFFERENT
        self.cache.put(first, second, verdict)
        return verdict

    def build_graph(self, kinds: Collection[str]) -> PairGraph:
        """Return the graph of the cached verdicts of these kinds."""
        return PairGraph(
            sorted(pair for pair, verdict in self.cache.verdicts.items() if verdict.kind in kinds)
        )

    def examine(self, keys: Array, progress: ProgressCallback) -> None:
        """Compare each image that has not been examined with its candidates in the whole snapshot."""
        new_keys = [key for key in np.unique(keys).tolist() if key not in self.cache.examined_keys]
        new_keys.sort(key=lambda key: -self._snapshot.get_info(self._find_rows(key)[0]).bytes)
        # A small crop finds its original, but an examined one does not search again. The original then has
        # to find the crop, which takes all of its keypoints.
        use_all_keypoints, graph = bool(self.cache.examined_keys), self.build_graph(["copy"])
        for start in range(0, len(new_keys), _BATCH_SIZE):
            progress("Looking for copies", start, len(new_keys))
            batch = new_keys[start : start + _BATCH_SIZE]
            candidates = {key: self._iterate_candidates(key, use_all_keypoints, graph) for key in batch}
            self.cache.save(self._examine_batch(candidates, graph))
        progress("Looking for copies", len(new_keys), len(new_keys))

    def _examine_batch(self, candidates: dict[int, Iterator[_Candidate]], graph: PairGraph) -> set[int]:
        """Return the keys for which every file was readable.

        Each round compares at most one candidate per image. The graph changes only between rounds, so the
        result does not depend on thread scheduling.
        """
        completed_keys, rejection_counts = set(candidates), dict.fromkeys(candidates, 0)
        pending: dict[int, _Candidate] = {}

        def get_next_candidate(key: int) -> _Candidate | None:
            if key in pending and not graph.are_connected(key, pending[key][0]):
                return pending[key]
            return next(candidates[key], None) if rejection_counts[key] < _MAX_REJECTIONS else None

        keys = list(candidates)
        while keys:
            found = zip(keys, get_thread_pool().map(get_next_candidate, keys), strict=True)
            pending = {key: candidate for key, candidate in found if candidate}
            keys = list(pending)
            rejected_keys = [key for key, count in rejection_counts.items() if count]
            pairs = [(key, *pending.pop(key)) for key in _schedule(pending, rejected_keys, graph)]
            verdicts = list(get_thread_pool().map(lambda pair: self.compare(*pair), pairs))
            for (key, other, _), verdict in zip(pairs, verdicts, strict=True):
                if verdict is None:
                    completed_keys -= {key, other}
                if verdict and verdict.kind == "copy":
                    graph.add_edge(key, other)
                else:
                    rejection_counts[key] += 1
        return completed_keys

    def _iterate_candidates(
        self, key: int, use_all_keypoints: bool, graph: PairGraph
    ) -> Iterator[_Candidate]:
        """Yield the most likely candidates first, omitting those that `graph` connects to `key` by then."""

        matcher = self._create_matcher(key, use_all_keypoints)
        keypoints, failure_count = matcher.query.keypoints, 0
        shorter_side = min(keypoints.extent.real, keypoints.extent.imag)
        if len(keypoints) < _MIN_RELIABLE_KEYPOINT_COUNT or shorter_side < 1 / _MAX_RELIABLE_ASPECT_RATIO:
            yield from (
                (other, None)
                for other in self._find_global_neighbours(key)
                if not graph.are_connected(key, other)
            )
        listed = self._local_index.is_live
        for image in matcher.rank_by_votes(len(listed), listed).tolist():
            if graph.are_connected(key, other := int(self._local_index.inverted_index.keys[image])):
                continue
            score, mapping, _ = matcher.match_image(image)
            if (
                score >= min(4, 1 + len(keypoints) / 100)
                and 0.01 < compute_polygon_area(mapping(matcher.query.polygon)) < 50
            ):
                yield other, mapping
            elif (failure_count := failure_count + 1) == _MAX_GEOMETRY_FAILURES:
                return

    def _find_global_neighbours(self, key: int) -> list[int]:
        """Return the keys of the two nearest images by global features."""
        keys, vectors = self._global_vectors
        similarities = vectors @ vectors[np.searchsorted(keys, key)]
        nearest = np.argsort(-similarities, kind="stable")[:3]
        return [other for other in keys[nearest].tolist() if other != key][:2]

    @cached_property
    def _global_vectors(self) -> tuple[Array, Array]:
        """The sorted keys of all first pages, and their unit vectors."""
        listing = self._snapshot.listing
        rows = np.flatnonzero(listing.page_numbers == 1)
        keys, indices = np.unique(listing.keys[rows], return_index=True)
        return keys, self._snapshot.get_view(self._global_view).vectors.take_rows(rows[indices])[:, 0]

    def _create_matcher(self, key: int, use_all_keypoints: bool = False) -> KeypointMatcher:
        query = QueryKeypoints.from_keypoints(self._local_index.read_keypoints(self._get_image_index(key)))
        if not use_all_keypoints:
            query = query._replace(keypoints=query.keypoints[:_QUERY_KEYPOINT_COUNT])
        return KeypointMatcher(
            self._local_index, query, _POSTINGS_PER_KEYPOINT * len(query.keypoints), include_inverted=False
        )

    def _estimate_mapping(self, first: int, second: int) -> AffineTransform | None:
        """Match keypoints in both directions, and return the better mapping."""
        forward = self._create_matcher(first).match_image(self._get_image_index(second))
        backward = self._create_matcher(second).match_image(self._get_image_index(first))
        if backward.score > forward.score:
            return backward.transform.invert()
        return forward.transform if forward.score else None

    def _find_rows(self, key: int) -> list[int]:
        start, stop = np.searchsorted(self._snapshot.listing.keys, [key, key + 1], sorter=self._key_order)
        return list(self._key_order[start:stop].tolist())

    def _get_image_index(self, key: int) -> int:
        return int(self._local_index.row_image_ids[self._find_rows(key)[0]])

    def _read(self, key: int) -> bytes | None:
        contents = (read_unchanged_file(self._snapshot, row) for row in self._find_rows(key))
        return next(filter(None, contents), None)
