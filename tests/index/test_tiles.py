"""A very long image is one row, which is found by any of its tiles."""

from io import BytesIO

import numpy as np
import pytest
from PIL import Image

from cbirfw import Index
from cbirfw.core.boxes import FULL_BOX
from cbirfw.images.tiling import MAX_TILE_COUNT, compute_tile_boxes, is_long_image, locate_on_thumbnail
from cbirfw.index.storage import thumbnails
from cbirfw.index.storage.arrays import open_array_store
from cbirfw.index.storage.catalog import open_catalog
from cbirfw.index.storage.tables import FeatureTable
from cbirfw.index.update import tiles
from tests.images.helpers import compute_mean_error, encode_image
from tests.scenes import get_paths, make_patch_image, write_patch_images

SCREENSHOT = Image.fromarray(np.vstack([make_patch_image(100 + seed, (96, 192)) for seed in range(8)]))
SCREENFUL = SCREENSHOT.crop((0, 970, 96, 1150))


@pytest.fixture
def collection(image_directory):
    SCREENSHOT.save(write_patch_images(image_directory, range(24), size=(96, 192)) / "long.png")
    return image_directory


def count_stored_tiles(index):
    with open_catalog(index.path) as catalog:
        tables = [
            FeatureTable(catalog, open_array_store(index.path), table) for table in catalog.list_tables()
        ]
        return max(int((table.open_reader().keys < 0).sum()) for table in tables)


@pytest.mark.parametrize("size", [(720, 14000), (14000, 720), (64, 257), (64, 10**6)])
def test_tile_boxes_reach_both_ends_and_span_short_side(size):
    boxes, axis = compute_tile_boxes(size), int(size[1] > size[0])
    assert len(boxes) <= MAX_TILE_COUNT and (boxes[:, [1 - axis, 3 - axis]] == [0, 1]).all()
    assert (boxes[:, axis].min(), boxes[:, 2 + axis].max()) == pytest.approx((0, 1))


def test_photos_and_thin_rules_are_not_long():
    assert not is_long_image([4000, 1080, 4000, 3000, 0], [3000, 2400, 1000, 2, 0]).any()


@pytest.mark.parametrize("method", ["classic", "hsiao", "detail"])
@pytest.mark.parametrize("angle", [0, 90])
def test_screenful_finds_long_image_once_with_tile_box(collection, method, angle):
    SCREENSHOT.rotate(angle, expand=True).save(collection / "long.png")
    index = Index.build(collection, method=method)
    search = index.search(SCREENFUL.rotate(angle, expand=True))
    hits = search.top(99)
    assert len(index) == len(hits) == len(set(get_paths(hits))) == index.report.extracted_count == 25
    assert (hits[0].path, hits[0].page) == ("long.png", 1)
    start, end = hits[0].box[angle == 0 :: 2]
    assert start < 1060 / SCREENSHOT.height < end < start + 0.13
    terms = search.explain(hits[0])
    assert sum(sum(region.values()) for region in terms.values()) == pytest.approx(hits[0].distance, rel=1e-3)
    if method != "detail":  # In `detail`, `verify` adds a term.
        assert 0 <= sum(terms.get("rest", {}).values()) < 0.05 * hits[0].distance  # the tile's penalty
    assert [(hit.path, hit.box) for hit in index.search("long.png").top(1)] == [("long.png", FULL_BOX)]


def test_filters_and_marks_apply_to_tiles(collection):
    index = Index.build(collection)
    assert "long.png" not in get_paths(index.search(SCREENFUL, within="1*.png").top(99))
    search = index.search(SCREENFUL)
    (hit,) = search.top(1)
    search.mark(irrelevant=hit)
    assert next(other for other in search.top(99) if other.path == hit.path).distance > hit.distance + 0.3
    assert "long.png" not in get_paths(search.top(99, unmarked=True))
    search.mark(relevant=hit)
    assert search.top(1)[0].box == search.matches()[0].box == hit.box and not search.state.marks[0].drawn


def test_batch_ranking_equals_single_search(collection):
    SCREENFUL.save(collection / "screenful.png")
    index = Index.build(collection, method="hsiao")
    ranking = index.rank([0, len(index) - 1])
    for rows, path in zip(ranking.rows, ["0.png", "screenful.png"], strict=True):
        assert get_paths(index.get_hits(rows)) == get_paths(index.search(path).top(99))
    assert get_paths(index.get_hits(ranking.rows[1, :2])) == ["screenful.png", "long.png"]


def test_accidental_tile_match_is_penalised(collection):
    search = Index.build(collection).search("3.png")
    hit = next(hit for hit in search.top(99) if hit.path == "long.png")
    assert hit.box != FULL_BOX and search.explain(hit)["rest"]["re-ranking"] > 0.05 * hit.distance


def test_thumbnail_shows_top_of_long_image(collection):
    SCREENSHOT.resize((720, 11520)).save(collection / "long.png", compress_level=1)
    thumbnail = Image.open(BytesIO(Index.build(collection, method="hsiao").thumbnail("long.png")))
    assert compute_mean_error(thumbnail, SCREENSHOT.crop((0, 0, 96, 240)).resize((128, 320))) < 4


def test_locate_on_thumbnail_centres_box_within_image():
    assert locate_on_thumbnail((0, 0.05, 0.5, 0.1), (100, 1000)) == pytest.approx((0, 0.2, 0.5, 0.4))
    assert locate_on_thumbnail((0, 0.5, 1, 0.7), (100, 1000)) == pytest.approx((0, 0.1, 1, 0.9))
    assert locate_on_thumbnail((0.9, 0, 1, 1), (1000, 100)) == pytest.approx((0.6, 0, 1, 1))
    assert locate_on_thumbnail(FULL_BOX, (100, 1000)) == FULL_BOX
    assert locate_on_thumbnail((0, 0.5, 1, 0.7), (100, 200)) == (0, 0.5, 1, 0.7)


def test_index_without_tiles_gains_them_and_keeps_saved_marks(collection, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(tiles.TileIndexer, "update_view", lambda *arguments: None)
        old = Index.build(collection)
    thumbnails.write_thumbnail(
        old.path, int(old.keys[-1]), encode_image(SCREENSHOT.resize((20, 320)), "JPEG"), collection
    )
    (search := old.search("3.png")).mark(relevant="long.png")
    search.save(tmp_path / "saved.json")
    index = Index.build(collection)
    assert index.report.extracted_count == 0 and get_paths(index.search(SCREENFUL).top(1)) == ["long.png"]
    assert Image.open(BytesIO(index.thumbnail("long.png"))).width == 96
    resumed = index.resume(tmp_path / "saved.json")
    assert not resumed.missing and "long.png" in get_paths(resumed.top(2))


def test_tiles_survive_rename_copy_and_prune_without_recomputation(collection, monkeypatch):
    count = count_stored_tiles(Index.build(collection))
    monkeypatch.setattr(tiles, "render_tiles", lambda *arguments: pytest.fail("tiles were rendered again"))
    (collection / "long.png").rename(collection / "00-renamed.png")
    (collection / "copy.png").write_bytes((collection / "00-renamed.png").read_bytes())
    index = Index.build(collection, prune=True)
    assert get_paths(index.search(SCREENFUL).top(2)) == ["00-renamed.png", "copy.png"]
    assert count_stored_tiles(index) == count == len(compute_tile_boxes(SCREENSHOT.size))


def test_exclusion_erases_tiles(collection):
    Index.build(collection)
    index = Index.build(collection, exclude="long.png")
    assert count_stored_tiles(index) == 0 and "long.png" not in get_paths(index.search(SCREENFUL).top(99))


def test_unreadable_long_image_is_tiled_by_next_update(collection, monkeypatch):
    def raise_io_error(path):
        raise OSError(5, "Input/output error")

    with monkeypatch.context() as patch:
        patch.setattr(tiles, "open_image_stream", raise_io_error)
        assert count_stored_tiles(Index.build(collection)) == 0
    assert get_paths(Index.build(collection).search(SCREENFUL).top(1)) == ["long.png"]
