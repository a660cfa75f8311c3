"""From verdicts on pairs to groups, in which each member has been compared with the best one directly."""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

import numpy as np

from cbirfw.core.arrays import Array
from cbirfw.core.boxes import compute_area, compute_intersection_area
from cbirfw.core.output import ProgressCallback
from cbirfw.duplicates.candidates import PairGraph, PairVerifier
from cbirfw.duplicates.comparison import DIFFERENT, Description, Verdict
from cbirfw.duplicates.copies import Copy
from cbirfw.duplicates.derivation import Derivation
from cbirfw.duplicates.redundancy import FileState, find_replacements, inspect_files
from cbirfw.index.storage.snapshot import Snapshot
from cbirfw.methods import Method
from cbirfw.parallel.runtime import limit_blas_threads
from cbirfw.parallel.workers import get_thread_pool

type Group = tuple[Copy, ...]
type _Compare = Callable[[int, int], Verdict]
_MAX_TRAVERSALS, _MAX_EXCESS_MISMATCHES = 4, 5  # per group; they keep the comparison count linear


def find_identical_groups(snapshot: Snapshot, rows: Array) -> list[Group]:
    """Return the groups of byte-identical files among `rows`. No pixels are compared."""
    rows = rows[snapshot.listing.page_numbers[rows] == 1]
    files = _inspect_files_by_key(snapshot, rows, ())
    return _finish_groups(_build_group([key], files, lambda *_: DIFFERENT) for key in files)


def find_duplicate_groups(
    snapshot: Snapshot, method: Method, rows: Array, similar: bool, progress: ProgressCallback
) -> list[Group]:
    """Return the groups among `rows`, using the local features of `method` to find candidates."""
    rows = rows[snapshot.listing.page_numbers[rows] == 1]
    verifier, kinds = PairVerifier(snapshot, method), ("copy", "similar") if similar else ("copy",)

    def compare(first: int, second: int) -> Verdict:
        verdict = verifier.compare(first, second)
        return verdict if verdict and verdict.kind in kinds else DIFFERENT

    with limit_blas_threads():
        verifier.examine(snapshot.listing.keys[rows], progress)
        graph = verifier.build_graph(kinds)
        files = _inspect_files_by_key(snapshot, rows, list(graph.neighbours))
        components = defaultdict(list)
        for key in files:
            components[graph.find_root(key)].append(key)
        grouper = _Grouper(graph, files, compare, verifier.cache.get)

        def build_groups(component: list[int]) -> list[tuple[Group, list[FileState]]]:
            return [_build_group(keys, files, compare) for keys in grouper.partition(component)]

        groups = []
        for done_count, component_groups in enumerate(
            get_thread_pool().map(build_groups, components.values()), 1
        ):
            groups += component_groups
            verifier.cache.save()
            progress("Checking the groups", done_count, len(components))
    return _finish_groups(groups)


def _inspect_files_by_key(
    snapshot: Snapshot, rows: Array, matched_keys: Sequence[int]
) -> dict[int, list[FileState]]:
    """Inspect the files whose key is repeated or in `matched_keys`. Each list is in order of preference."""
    keys = snapshot.listing.keys[rows]
    unique_keys, counts = np.unique(keys, return_counts=True)
    selected = np.isin(keys, unique_keys[counts > 1]) | np.isin(keys, np.array(matched_keys, np.int64))
    files = defaultdict(list)
    for file in sorted(inspect_files(snapshot, rows[selected].tolist()), key=_rank_file):
        files[file.key].append(file)
    return dict(files)


def _rank_file(file: FileState) -> tuple[int | str, ...]:
    """Return the sort key for files whose pixels do not show which is the original."""
    metadata = file.metadata
    return (
        metadata.mode == "P",
        not metadata.has_extra_samples,
        metadata.capture.time is None,
        metadata.format != "HEIF",
        file.is_link,
        -len(file.companions),
        not file.is_link_target,
        -len(metadata.items),
        -file.stat.st_size,
        int(file.stat.st_mtime),
        len(file.path),
        file.path,
    )


@dataclass(frozen=True)
class _Grouper:
    graph: PairGraph
    files: Mapping[int, list[FileState]]
    compare: _Compare
    get_cached_verdict: Callable[[int, int], Verdict | None]

    def partition(self, component: Sequence[int]) -> list[list[int]]:
        """Split a component, which is in order of preference, into groups that start with their best key."""
        groups, remaining = [], dict.fromkeys(component)
        while remaining:
            best = next(iter(remaining))
            # The relation "better" may have cycles, so the last traversal keeps its start as the best.
            for traversal in range(1, _MAX_TRAVERSALS + 1):
                start = best
                best, verdicts = self._traverse(start, remaining, may_replace=traversal < _MAX_TRAVERSALS)
                if best == start:
                    break
            # A cycle can stop at a copy, so follow the derivations, which are evidence, to its original.
            for _ in range(_MAX_TRAVERSALS):
                originals = [key for key, verdict in verdicts.items() if verdict.derivation.original == 1]
                if not originals:
                    break
                best, verdicts = self._traverse(originals[0], remaining, may_replace=False)
            members = verdicts.keys() - _find_collage_tiles(verdicts)
            ranks = {key: (verdicts[key].second.penalty, _rank_file(self.files[key][0])) for key in members}
            groups.append([best, *self._move_originals_forward(sorted(members, key=ranks.__getitem__))])
            for key in groups[-1]:
                del remaining[key]
        best_keys = {group[0] for group in groups}
        shared = {
            key for best, *others in groups for key in others if self._is_shared_part(key, best, best_keys)
        }
        return [[key for key in group if key not in shared] for group in groups] + [[key] for key in shared]

    def _traverse(
        self, start: int, remaining: Collection[int], may_replace: bool
    ) -> tuple[int, dict[int, Verdict]]:
        """Search breadth-first through copies of the best image so far. Return it, and the copies' verdicts.

        The search passes through images that are deleted or filtered out, but not through mismatches.
        """
        best, verdicts, mismatch_count = start, dict[int, Verdict](), 0
        queue, visited = deque([start]), {start}
        while queue:
            for key in self.graph.neighbours.get(queue.popleft(), ()):
                if key in visited:
                    continue
                visited.add(key)
                if key not in self.files:
                    queue.append(key)
                elif key in remaining:
                    if (verdict := self.compare(best, key)) != DIFFERENT:
                        verdicts[key] = verdict
                        queue.append(key)
                        if may_replace and self._is_better(key, best, verdict):
                            best = key
                    elif (mismatch_count := mismatch_count + 1) > len(verdicts) + _MAX_EXCESS_MISMATCHES:
                        return best, verdicts
        return best, verdicts

    def _move_originals_forward(self, keys: Sequence[int]) -> list[int]:
        """Put each key after those of its neighbours among `keys` that it was made from."""
        members, ordered = set(keys), []
        for key in keys:
            for other in members.intersection(self.graph.neighbours.get(key, ())):
                if self.compare(other, key).derivation.original == 0:
                    ordered.append(other)
            ordered.append(key)
        return list(dict.fromkeys(ordered))

    def _is_better(self, key: int, best: int, verdict: Verdict) -> bool:
        """`verdict` is of the pair (best, key)."""
        if verdict.derivation.original is not None:
            return verdict.derivation.original == 1
        if verdict.second.penalty != verdict.first.penalty:
            return verdict.second.penalty < verdict.first.penalty
        file, best_file = self.files[key][0], self.files[best][0]
        is_equally_dated = bool(file.metadata.capture.time) == bool(best_file.metadata.capture.time)
        if verdict.second.differences and is_equally_dated and file.stat.st_mtime != best_file.stat.st_mtime:
            return file.stat.st_mtime < best_file.stat.st_mtime  # An edit is saved after its original.
        return _rank_file(file) < _rank_file(best_file)

    def _is_shared_part(self, key: int, best: int, best_keys: Collection[int]) -> bool:
        """Return whether the image also lies in another group's image, as a logo or a letterhead does."""

        def is_part_of(whole: int) -> bool:
            verdict = self.get_cached_verdict(whole, key) or DIFFERENT
            return (
                "cropped" in verdict.second.differences
                and float(compute_area(np.array(verdict.first.box))) < 0.5
            )

        others = (
            other for other in self.graph.neighbours.get(key, ()) if other in best_keys and other != best
        )
        return is_part_of(best) and any(map(is_part_of, others))


def _find_collage_tiles(verdicts: Mapping[int, Verdict]) -> set[int]:
    """Return the crops that are separate images: each is disjoint from another, and they cover the best."""
    crops = {
        key: verdict.first.box for key, verdict in verdicts.items() if "cropped" in verdict.second.differences
    }
    boxes, covered = np.array(list(crops.values())).reshape(-1, 4), np.zeros((100, 100), bool)
    tiles = set()
    for key, box in zip(crops, boxes, strict=True):
        if (compute_intersection_area(boxes, box) < 0.01).any():
            tiles.add(key)
            x0, y0, x1, y1 = np.rint(100 * box).astype(int)
            covered[y0:y1, x0:x1] = True
    return tiles if covered.mean() > 0.6 else set()


def _build_group(
    keys: Sequence[int], files_by_key: Mapping[int, list[FileState]], compare: _Compare
) -> tuple[Group, list[FileState]]:
    """Return the members of a group, and the state of each one's file."""

    def get_derivation(first: int, second: int) -> Derivation:
        return DIFFERENT.derivation if first == second else compare(first, second).derivation

    files = [file for key in keys for file in files_by_key[key]]
    members: list[Copy] = []
    for file, result in zip(files, find_replacements(files, get_derivation), strict=True):
        if file.key == keys[0]:
            description = Description(("identical",) if members else ())
        else:
            verdict = compare(keys[0], file.key)
            default = ("resaved",) if verdict.kind == "copy" else ("similar",)
            description = verdict.second._replace(differences=verdict.second.differences or default)
        members.append(
            Copy(
                file.path,
                box=description.box,
                differences=description.differences,
                width=file.metadata.width,
                height=file.metadata.height,
                bytes=file.stat.st_size,
                taken=file.metadata.capture.time,
                modified=datetime.fromtimestamp(file.stat.st_mtime),
                replacement=None if isinstance(result, str) else result.path,
                keep_reason=result if isinstance(result, str) else None,
            )
        )
    return tuple(members), files


def _finish_groups(groups: Iterable[tuple[Group, list[FileState]]]) -> list[Group]:
    """Clear `replacement` in groups whose files changed during the run, and sort by redundant bytes."""
    finished = []
    for group, files in groups:
        if len(group) > 1:
            if not all(file.is_unchanged() for file in files):
                reason = "a file of its group has just changed"
                group = tuple(replace(copy, replacement=None, keep_reason=reason) for copy in group)
            finished.append(group)
    return sorted(
        finished,
        key=lambda group: (
            -sum(copy.bytes for copy in group if copy.is_redundant),
            -sum(copy.bytes for copy in group[1:]),
            group[0].path,
        ),
    )
