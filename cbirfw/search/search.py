"""`Search`, the public interface to one query, and the conversion of its `mark` arguments to marks."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import NamedTuple

import numpy as np
from PIL import Image

from cbirfw.core.arrays import Array
from cbirfw.core.boxes import FULL_BOX, Box, validate_box
from cbirfw.core.output import write_atomically
from cbirfw.core.paths import PathLike, validate_output_path
from cbirfw.core.validation import validate_integer
from cbirfw.errors import InputError
from cbirfw.images import MAX_PREVIEW_SIDE
from cbirfw.index.storage.snapshot import Snapshot
from cbirfw.methods import Method
from cbirfw.scan import ScanPlan
from cbirfw.search import display
from cbirfw.search.alignment import Match
from cbirfw.search.context import SearchContext
from cbirfw.search.explain import (
    OUTDATED_PAGES_NOTICE,
    Breakdown,
    compute_mean_contributions,
    decompose_distance,
    get_collection_notices,
    get_deleted_file_notices,
    get_filter_notices,
    get_missing_mark_notices,
    get_missing_query_notices,
)
from cbirfw.search.feedback import select_placements
from cbirfw.search.filters import FilterConditions, apply_conditions
from cbirfw.search.inputs import parse_boxed_items
from cbirfw.search.marks import IRRELEVANT, ImageId, Mark
from cbirfw.search.paging import Paginator
from cbirfw.search.query import resolve_match_mode
from cbirfw.search.results import Hit, HitOrPath, Ranking, resolve_image_rows
from cbirfw.search.state import PAGE_SIZE, SearchState
from cbirfw.search.threshold import find_matches
from cbirfw.search.tiles import is_tile_box, take_matched_vectors

type MarkTarget = HitOrPath | tuple[HitOrPath, Sequence[float]]
"""An image to mark: a hit, a path, or a pair of either and an (x0, y0, x1, y1) box."""
type MarkTargets = MarkTarget | Iterable[MarkTarget]
"""One image to mark, or several."""

_PORTABLE_MARK_SIDE = 448
_INITIAL_EXPLAIN_DEPTH = 200  # Few explained hits rank lower, and ranking the whole collection is slow.


class Search:
    """A query with relevance feedback. `Index.search` and `Index.resume` create one.

    Its results depend only on `state` and the index. One `Search` must not be used by two threads at once.

    >>> search = index.search("photos/bus/bus-01.jpg")
    >>> hits = search.top(20)
    >>> search.mark(relevant=hits[1:3], irrelevant=hits[5])
    >>> refined_hits = search.top(20, unmarked=True)
    """

    _state: SearchState

    def __init__(self, context: SearchContext, state: SearchState) -> None:
        """:meta private:"""
        self._context = context
        self.state = state
        self._original_collection_id = state.collection

    @property
    def state(self) -> SearchState:
        """The query, marks, filters, pages and undo history. Assign to it to continue from another state."""
        loader = self._context.example_loader
        images = tuple(loader.attach_pixels(image, MAX_PREVIEW_SIDE) for image in self._state.images)
        if images != self._state.images:
            self._state = self._state.copy_with(images=images)
        # Not in `mark`, since it may decode files, and a search that is never stored needs none.
        self._state = self._context.add_fingerprints(self._state)
        return self._state

    @state.setter
    def state(self, state: SearchState) -> None:
        context = self._context.bind_state(state)
        state = context.resolve_state(state)
        context.build_filter(state)  # Raises for an unknown subdirectory before anything is changed.
        if state.unrecorded_page_count:
            state = Paginator(context, state).record_migrated_pages()
        self._context, self._state = context, state

    @property
    def method(self) -> Method:
        """The method that ranks the results."""
        return self._context.method

    @property
    def match(self) -> Match:
        """The match mode in effect: "same" or "any"."""
        return resolve_match_mode(self._state, self.method)

    @property
    def missing(self) -> tuple[Mark, ...]:
        """The marks whose images are not in the index. They apply again if the images are restored."""
        return tuple(mark for mark in self._state.marks if self._context.resolver.find_row(mark) is None)

    @property
    def notices(self) -> list[str]:
        """Warnings for the user, such as missing images, or undated images that a filter excludes."""
        context, state, snapshot = self._context, self._state, self._context.snapshot
        notices = [
            *get_collection_notices(self._original_collection_id, context.collection_id),
            *context.query.text_notices,
            *get_missing_query_notices(context.query.missing_images),
            *get_missing_mark_notices([mark for mark in self.missing if not mark.pixels]),
            *get_filter_notices(apply_conditions(snapshot, state.conditions)),
        ]
        if "gone" in state.hide:
            deleted_paths = context.deleted_file_filter.deleted_paths
            notices += get_deleted_file_notices(snapshot.image_directory, deleted_paths)
        if context.has_outdated_pages(state):
            notices.append(OUTDATED_PAGES_NOTICE)
        return notices

    def top(self, k: int = 20, unmarked: bool = False) -> list[Hit]:
        """Return the nearest images, with ties broken by path.

        The first 20 are recorded as returned. Only a later `refine` excludes those from the results.

        Args:
            k: the maximum number of hits.
            unmarked: whether to exclude every marked image.

        >>> [hit.path for hit in search.top(5, unmarked=True)]
        """
        snapshot, ranking = self._context.snapshot, self.ranking(k, unmarked)
        self._record_rows(ranking.rows[:PAGE_SIZE].tolist())
        return display.make_gallery(snapshot, ranking.to_hits(snapshot.listing))

    def ranking(self, k: int = 20, unmarked: bool = False, *, exact: bool = False) -> Ranking:
        """Return the results of `top` as arrays: (k,) `rows` and `distances`, and (k, 4) `boxes`.

        Args:
            k: the maximum number of results.
            unmarked: whether to exclude every marked image.
            exact: whether to skip approximate retrieval, which in a large collection may lose one result
                in a hundred.

        >>> search.ranking(100, exact=True).distances
        """
        ranking = self._context.get_ranking(self._state, validate_integer(k, "k"), unmarked, exact)
        if self._state.learnt != self._state.active_marks:  # Record the marks that this ranking used.
            self._state = self._state.copy_with(learnt=self._state.active_marks)
        return ranking.override_boxes(self._context.query.get_user_boxes(self._state.marks))

    def matches(self, unmarked: bool = False) -> list[Hit]:
        """Return all images that are predicted to be relevant, nearest first, however many there are.

        The distance threshold is estimated from the marks, of which at least one must be relevant. It does
        not depend on the filters, so it also applies to newly indexed images.

        Args:
            unmarked: whether to exclude every marked image.

        >>> index.resume("vans.json", within="inbox").matches()
        """
        return find_matches(self._context, self._state, unmarked).to_hits(self._context.snapshot.listing)

    def plan(self, k: int = 20) -> ScanPlan:
        """Return the algorithm that `top(k)` would use, such as "plain" (brute force) or "codes" (IVF-PQ).

        Args:
            k: the number of results.

        >>> print(search.plan(100))
        """
        model = self._context.get_feedback_model(self._state.active_marks)
        return self._context.ranker.get_plan(model, self._context.build_filter(self._state), k)

    def mark(
        self,
        relevant: MarkTargets | Mapping[MarkTarget, float] = (),
        irrelevant: MarkTargets = (),
        *,
        learn: bool = True,
    ) -> None:
        """Add relevance judgements. A later mark on an image replaces an earlier one.

        Args:
            relevant: hits, paths or (hit or path, box) pairs; or a mapping from those to grades above 0.
            irrelevant: hits, paths or (hit or path, box) pairs.
            learn: whether the marks apply at once. Otherwise the results are unchanged until `refine`.

        >>> search.mark(relevant=["a.jpg", ("b.jpg", (0.1, 0.2, 0.4, 0.6))], irrelevant=hits[5])
        >>> search.mark({"a.jpg": 1, "c.jpg": 0.5})
        """
        context, state = self._context, self._state
        if not (judgements := _parse_judgements(context.snapshot, relevant, irrelevant)):
            return
        marks = {mark.identity: mark for mark in state.marks}
        for row, mark in _create_marks(judgements, context, state).items():
            if mark.drawn and mark.box:
                context.query.encode_box(mark, mark.box)  # Raises now if the box cannot be encoded.
            marks[mark.identity] = context.resolver.cache_row(mark, row)
        self._state = state.replace_marks(tuple(marks.values()), learn)

    def unmark(self, images: HitOrPath | Mark | Iterable[HitOrPath | Mark], *, learn: bool = True) -> None:
        """Remove marks.

        Args:
            images: hits, paths, or marks such as those in `missing`.
            learn: whether the change applies at once. Otherwise the results are unchanged until `refine`.

        >>> search.unmark(search.missing)
        """
        context, identities, rows = self._context, set(), set[int]()
        for image, _ in [(images, None)] if isinstance(images, Mark) else parse_boxed_items(images):
            if isinstance(image, Mark):
                identities.add(image.identity)
            else:
                rows.update(resolve_image_rows(context.snapshot, image))
        marks = tuple(
            mark
            for mark in self._state.marks
            if mark.identity not in identities and context.resolver.find_row(mark) not in rows
        )
        self._state = self._state.replace_marks(marks, learn)

    def page(self) -> list[Hit]:
        """Return the 20 results of the current page, and record them. No other page repeats them.

        >>> search.mark(relevant=search.page()[:2], learn=False)
        """
        self._state = Paginator(self._context, self._state).record_current_page()
        return self._get_recorded_hits([self._state.page])

    def get_returned_hits(self) -> list[Hit]:
        """Return the current page and all others returned since the ranking last changed, in page order.

        >>> [hit.path for hit in search.get_returned_hits()]
        """
        self.page()
        return self._get_recorded_hits()

    @property
    def has_next_page(self) -> bool:
        """Whether there are results after the current page."""
        return Paginator(self._context, self._state).has_next_page()

    def turn(self, pages: int = 1) -> None:
        """Change the current page.

        Args:
            pages: the number of pages to advance; negative to go back.

        >>> search.turn()
        >>> second_page = search.page()
        """
        self._state = self._state.turn_page(validate_integer(pages, "pages", None))

    def record_returned(self, hits: Iterable[Hit]) -> None:
        """Record hits as returned, so that the next `refine` hides them.

        Args:
            hits: results that were displayed other than through `page`.

        >>> search.record_returned(search.top(50))
        """
        snapshot = self._context.snapshot
        self._record_rows([resolve_image_rows(snapshot, hit)[0] for hit, _ in parse_boxed_items(hits)])

    def refine(self, also_seen: Iterable[Hit] = ()) -> None:
        """Apply all marks, and hide the images returned so far from later results.

        Args:
            also_seen: further hits to hide.

        >>> search.mark(relevant=search.page()[:2], learn=False)
        >>> search.refine()
        """
        self.record_returned(also_seen)
        seen = dict.fromkeys([*self._state.seen, *self._state.discard_pages().returned])
        self._state = self._state.apply_feedback(seen=tuple(seen), returned=())

    def undo(self) -> None:
        """Revert the last mark, refinement or change of the query. The history holds 200 steps.

        >>> search.mark("a.jpg")
        >>> search.undo()
        """
        self.state = self._state.undo_step()

    @property
    def weights(self) -> Breakdown:
        """Each region's and feature's fraction of the mean distance, as `weights[region][feature]`."""
        with self.method.matcher.wrap_errors():
            model = self._context.get_feedback_model(self._state.active_marks)
            return compute_mean_contributions(self._context.query.alignment, model)

    @property
    def regions(self) -> dict[str, Box]:
        """The box on the query image of each region in `weights`."""
        query, alignment = self._context.query, self._context.query.alignment
        if alignment.slot_mapping.is_single_region:
            return {alignment.slot_names[0]: alignment.query_box}
        layout = alignment.reader.stored_view.view.layout
        boxes = dict(zip(layout.region_names(), query.region_boxes, strict=True))
        names = (group.region or slot for slot in alignment.slot_names for group in alignment.space.groups)
        return {name: validate_box(boxes.get(name, FULL_BOX)) for name in names}

    def explain(self, image: HitOrPath) -> Breakdown:
        """Return terms by region and feature that sum to an image's distance.

        Terms that no feature accounts for are under the region "rest".

        Args:
            image: a hit or a path.

        >>> search.explain(hits[3])["whole"]["colour"]
        """
        context, alignment = self._context, self._context.query.alignment
        model = context.get_feedback_model(self._state.active_marks)
        rows = np.array(resolve_image_rows(context.snapshot, image)[:1])
        (placement_index,) = select_placements(alignment, self.method.matcher, model.scorer, rows)
        distances = context.ranker.compute_matcher_distances(model, rows)
        if any(reranker.can_reorder for reranker in self.method.rerankers):
            for k in _INITIAL_EXPLAIN_DEPTH, len(context.snapshot.listing):
                ranking = context.get_ranking(self._state, k)
                if (reranked_distances := ranking.distances[ranking.rows == rows[0]]).size:
                    distances = reranked_distances
                    break
        with self.method.matcher.wrap_errors():
            regions = alignment.slot_mapping.placements[placement_index]
            vectors = take_matched_vectors(alignment, model.scorer, rows)[0, regions]
            return decompose_distance(alignment, model, vectors, float(distances[0]))

    def get_query_previews(self, max_side: int = 640) -> list[Image.Image]:
        """Return the query images, upright.

        Args:
            max_side: the maximum width and height, in pixels.

        >>> search.get_query_previews(256)[0].size
        """
        previews = []
        for image in self._state.images:
            if not (page := self._context.example_loader.load_page(image)):
                raise InputError(f"the query image {image.path!r} is missing")
            previews.append(page.decode_preview(validate_integer(max_side, "max_side")))
        return previews

    def save(self, file: PathLike, *, portable: bool = False) -> None:
        """Write the state as JSON, for `Index.resume`. It embeds the query's pixels, but no metadata.

        Args:
            file: the output path, outside the image directory.
            portable: whether to embed small copies of the marked images too, and omit the filters and the
                undo history, so that the search can be resumed on any collection.

        >>> search.save("buses.json")
        """
        state, loader = self.state, self._context.example_loader
        if portable:
            marks = tuple(loader.attach_pixels(mark, _PORTABLE_MARK_SIDE) for mark in state.marks)
            state = state.change_query(marks=marks, **FilterConditions()._asdict())
            state = state.copy_with(learnt=(), earlier=())
        output_path = validate_output_path(self._context.snapshot.image_directory, file)
        write_atomically(output_path, state.to_json().encode())

    def _repr_html_(self) -> str:
        return display.render_search(self._context, self._state, self.page(), self.notices)

    def _get_recorded_hits(self, page_indices: list[int] | None = None) -> list[Hit]:
        hits = Paginator(self._context, self._state).get_hits(page_indices)
        return display.make_gallery(self._context.snapshot, hits)

    def _record_rows(self, rows: list[int]) -> None:
        added = (ImageId.from_row(self._context.snapshot.listing, row) for row in rows)
        self._state = self._state.copy_with(returned=tuple(dict.fromkeys([*self._state.returned, *added])))


class _Judgement(NamedTuple):
    image: HitOrPath
    user_box: Box | None
    grade: float


def _parse_judgements(
    snapshot: Snapshot, relevant: MarkTargets | Mapping[MarkTarget, float], irrelevant: MarkTargets
) -> dict[int, _Judgement]:
    """Validate the arguments of `Search.mark`, and return them by row."""
    pairs, judgements = parse_boxed_items(relevant), []
    grades = list(relevant.values()) if isinstance(relevant, Mapping) else [1] * len(pairs)
    for (image, box), grade in zip(pairs, grades, strict=True):
        if not isinstance(grade, Real) or not 0 < float(grade) < np.inf:
            raise InputError(f"the grade of {_get_path(image)!r} must be a number above 0, not {grade!r}")
        judgements.append(_Judgement(image, box, float(grade)))
    judgements += [_Judgement(image, box, IRRELEVANT) for image, box in parse_boxed_items(irrelevant)]
    by_row: dict[int, _Judgement] = {}
    for judgement in judgements:
        for row in resolve_image_rows(snapshot, judgement.image):
            if by_row.get(row, judgement).grade * judgement.grade < 0:
                raise InputError(f"{_get_path(judgement.image)!r} is marked both relevant and irrelevant")
            by_row[row] = judgement
    return by_row


def _create_marks(
    judgements: Mapping[int, _Judgement], context: SearchContext, state: SearchState
) -> dict[int, Mark]:
    """Return the marks by row, each with the first box that applies.

    1. A new box from the user: in an (image, box) pair, or a `Hit.box` that no ranking computed.
    2. The user's earlier box on that image, from a mark or the query.
    3. The hit's computed box or, for a path, the one that the latest ranking returned.

    A box from the user (1 and 2) sets `Mark.drawn`, and is encoded from the pixels. For a computed box (3),
    the stored vectors of the region with the highest IoU are used.

    The bounding box that a query image inherits from the mask is not `drawn`, so the mask still applies.
    """
    query, alignment, ranker = context.query, context.query.alignment, context.ranker
    drawn_boxes, computed_boxes = query.get_user_boxes(state.marks), dict[int, Box | None]()
    placement_boxes, unresolved_rows = alignment.get_placement_boxes(np.array(list(judgements))), []
    for (row, judgement), region_boxes in zip(judgements.items(), placement_boxes, strict=True):
        box = _get_hit_box(judgement.image)
        if judgement.user_box:
            drawn_boxes[row] = judgement.user_box
        elif box and (_is_among_boxes(box, region_boxes) or (row, box) in ranker.refined_boxes):
            computed_boxes[row] = box
        elif alignment.has_multiple_placements or not (
            box in (None, FULL_BOX) or is_tile_box(alignment, row, box)
        ):
            unresolved_rows.append(row)
    if unresolved_rows:
        ranked_boxes = ranker.compute_boxes(
            context.get_feedback_model(state.learnt), np.array(unresolved_rows)
        )
        for row, ranked_box in zip(unresolved_rows, ranked_boxes, strict=True):
            box = _get_hit_box(judgements[row].image)
            if box and box != FULL_BOX and not _is_among_boxes(box, ranked_box[None]):
                drawn_boxes[row] = box
            else:
                computed_boxes[row] = validate_box(ranked_box)
    boxes = computed_boxes | drawn_boxes if alignment.has_multiple_placements else drawn_boxes
    listing, marks = context.snapshot.listing, {}
    for row, (_, user_box, grade) in judgements.items():
        mark = Mark.from_row(listing, row, grade=grade, box=boxes.get(row), drawn=row in drawn_boxes)
        if not user_box and query.get_masked_vectors(mark) is not None:
            was_drawn = any(old.drawn and old.identity == mark.identity for old in state.marks)
            mark = mark.copy_with(drawn=was_drawn)
        marks[row] = mark
    return marks


def _get_hit_box(image: HitOrPath) -> Box | None:
    """Return the box of a search result; None for a path, or for `Hit(path)`, which is not a result."""
    if not isinstance(image, Hit) or ((box := validate_box(image.box)) == FULL_BOX and not image.distance):
        return None
    return box


def _is_among_boxes(box: Box, boxes: Array) -> bool:
    return bool(np.abs(boxes - box).max(axis=1).min() < 1e-6)


def _get_path(image: HitOrPath) -> str:
    return image.path if isinstance(image, Hit) else str(image)
