"""The manifest: pydantic records that describe one state of an index.

Arrays are referred to by their names in the `ArrayStore`. The field names are part of the stored format.
"""

from collections.abc import Iterator

from pydantic import BaseModel

from cbirfw.core.arrays import FeatureGroup
from cbirfw.methods import StoredMethodText


class ListingRecord(BaseModel):
    """The array names of a `Listing`."""

    names: str
    """The concatenated paths."""
    starts: str
    """The offset of each path in `names`."""
    keys: str
    """The content hashes. An array's name is its checksum, so this name also identifies the rows' content."""
    pages: str
    sample: str


class MetadataRecord(BaseModel):
    """The array names of `MetadataColumns`."""

    columns: str
    cameras: str
    is_complete: bool
    """False if some files could not be read. The next update retries them."""

    def list_array_names(self) -> tuple[str, str]:
        return self.columns, self.cameras


class TableRecord(BaseModel):
    """A feature table: the output of one descriptor on one layout. The catalog lists its shards."""

    id: int
    layout: str
    descriptor: str
    """The identities of the layout and the descriptor. `descriptor` is empty for a table of boxes."""
    groups: tuple[FeatureGroup, ...]
    probe: str | None = None
    """The array of its features for the probe images, which detect code changes. None if imported."""
    fitted: dict[str, str] = {}
    """The array names of the descriptor's fitted state."""
    fitted_on: int = 0
    """The number of images on which the descriptor was fitted."""

    @property
    def is_imported(self) -> bool:
        """Whether its features come from `Index.add_features`, and so cannot be extracted from an image."""
        return not self.probe

    @property
    def is_ragged(self) -> bool:
        """Whether the table holds local features, whose rows vary in length."""
        return not self.groups

    def list_array_names(self) -> Iterator[str]:
        yield from self.fitted.values()
        if self.probe:
            yield self.probe


class SegmentRecord(BaseModel, frozen=True):
    """Consecutive rows of a view, as an array of shape (regions, rows, dims)."""

    array: str
    rows: int
    keys: str
    """The checksum of its rows' keys. An update reuses the segment if that is unchanged."""
    bunches: tuple[str, ...] = ()
    """The array names of its `Sketch`, if any. Format 1 stored sketches in a field that is ignored."""
    cells: tuple[str, ...] = ()
    """The array names of its `InvertedLists`, if the view has a quantizer."""
    sums: str | None = None
    """The array of per-vector checksums. None in an earlier release's index, until its next update."""

    def list_array_names(self) -> Iterator[str]:
        yield from filter(None, (self.array, *self.bunches, *self.cells, self.sums))


class TilesRecord(BaseModel):
    """The vectors of the tiles of a view's very long images, and each tile's row and box."""

    segment: SegmentRecord
    rows: str
    boxes: str
    is_complete: bool
    """False if some files could not be read. The next update retries them."""

    def list_array_names(self) -> Iterator[str]:
        yield from (*self.segment.list_array_names(), self.rows, self.boxes)


class TransformProbe(BaseModel):
    """A few images' features before and after the transforms, which detect changes to their code."""

    raw: str
    groups: tuple[FeatureGroup, ...]
    transformed: str
    fitting_code: list[str]
    """The result of `compute_fit_checksums`."""


class ViewRecord(BaseModel):
    """A view: feature tables that were concatenated, transformed and stored in listing order."""

    identity: str
    """The result of `View.get_identity`: its parts' names, versions and parameters. "" forces a rebuild."""
    tables: list[TableRecord]
    listing: str
    """The name of the listing's `keys` array when the view was derived. If it differs, the view is stale."""
    fitted_keys: str
    """The array of the keys that the transforms were fitted on."""
    fitted: list[dict[str, str]]
    """The array names of each transform's fitted state, or of the vocabulary of local features."""
    regions: tuple[str, ...] = ()
    groups: tuple[FeatureGroup, ...] = ()
    segments: list[SegmentRecord] = []
    coder: tuple[str, ...] = ()
    """The array names of its `IVFPQQuantizer`. Only a large int8 view has one."""
    postings: list[dict[str, str]] = []
    """For local features, instead of `segments`: the array names of each segment of the inverted index."""
    probe: TransformProbe | None = None
    tiles: TilesRecord | None = None

    def list_array_names(self) -> Iterator[str]:
        yield self.fitted_keys
        yield from (name for arrays in [*self.fitted, *self.postings] for name in arrays.values())
        yield from (self.probe.raw, self.probe.transformed) if self.probe else ()
        yield from (name for segment in self.segments for name in segment.list_array_names())
        yield from self.coder
        yield from self.tiles.list_array_names() if self.tiles else ()


class Manifest(BaseModel):
    """The root record. An update replaces it in one transaction."""

    method: StoredMethodText
    listing: ListingRecord | None = None
    """None until the first update has finished."""
    facts: MetadataRecord | None = None
    """The images' metadata. None also in an earlier release's index, until its next update."""
    views: dict[str, ViewRecord] = {}
    """Keyed by the view's text form."""
    methods: dict[StoredMethodText, list[str]] = {}
    """The text forms of the views that each added method requires."""

    def list_array_names(self) -> Iterator[str]:
        if self.listing:
            yield from self.listing.model_dump().values()
        if self.facts:
            yield from self.facts.list_array_names()
        for view in self.views.values():
            yield from view.list_array_names()
