"""Image metadata, and the filters on path, date, camera and file existence."""

import shutil
import zipfile
from datetime import date, datetime
from pathlib import Path

import pytest
from PIL import Image

from cbirfw import Index, InputError, SearchState, load_plugin
from cbirfw.core.validation import parse_date_range
from cbirfw.index.update import extraction, metadata
from cbirfw.scan import planner
from tests.scenes import get_paths, make_patch_image, write_dated_images, write_patch_images

RELEASES = Path(__file__).parents[1] / "releases"


@pytest.fixture(scope="module")
def dated_index(tmp_path_factory):
    return Index.build(write_dated_images(tmp_path_factory.mktemp("archive")), method="hsiao")


def get_result_stems(search):
    return sorted(Path(path).stem for path in get_paths(search.top(99)))


@pytest.mark.parametrize(
    ("text", "first", "last"),
    [
        ("2019", "2019-01-01", "2019-12-31"),
        ("2020-02", "2020-02-01", "2020-02-29"),
        ("2019/6/21", "2019-06-21", "2019-06-21"),
        ("2019-06 .. 2019-08", "2019-06-01", "2019-08-31"),
        ("2019-12..", "2019-12-01", "9999-12-31"),
        ("..2019", "0001-01-01", "2019-12-31"),
    ],
)
def test_date_range_includes_both_endpoints(text, first, last):
    assert [str(end)[:19] for end in parse_date_range(text)] == [f"{first} 00:00:00", f"{last} 23:59:59"]


@pytest.mark.parametrize(
    "text", ["summer", "19", "2019-13", "2019-02-30", "01/02/2019", "2020..2019", "0000", True]
)
def test_date_filter_rejects_invalid_range(dated_index, text):
    with pytest.raises(InputError, match=r"not a date|ends before"):
        dated_index.search("plain.png", taken=text)


def test_info_returns_image_metadata(dated_index):
    info = dated_index.info(dated_index.search("trip/june.jpg").top(1)[0])
    size = (dated_index.folder / "trip/june.jpg").stat().st_size
    assert info[:5] == (datetime(2019, 6, 1), "Canon EOS 40D", 32, 48, size)
    assert 0 <= (datetime.now() - info.added).total_seconds() < 3600
    assert dated_index.info("plain.png")[:4] == (None, "", 48, 32)
    assert dated_index.cameras == {"Canon EOS 40D": 2, "Apple iPhone 4S": 1}


@pytest.mark.parametrize(
    ("filters", "expected", "notices"),
    [
        ({"taken": "2019-06..2019-08"}, ["august", "june"], ["1 image has no date, and is left out"]),
        ({"taken": 2019, "within": "trip"}, ["august", "june"], []),
        ({"taken": date(2019, 8, 31), "camera": "IPHONE"}, ["august"], []),
        ({"camera": "canon 40d"}, ["june", "september"], []),
        ({"added": "2020.."}, ["august", "june", "plain", "september"], []),
        ({"added": "..2020"}, [], ["no image passes the filters"]),
    ],
)
def test_filters_select_expected_images_with_notices(dated_index, filters, expected, notices):
    search = dated_index.search("plain.png", **filters)
    assert (get_result_stems(search), search.notices) == (expected, notices)
    assert dated_index.count(**filters) == len(dated_index.images(**filters)) == len(expected)
    unfiltered_hits = dated_index.search("plain.png").top(99)
    assert search.page() == [hit for hit in unfiltered_hits if Path(hit.path).stem in expected]


def test_saved_search_keeps_filters_and_resume_overrides_them(dated_index, tmp_path):
    dated_index.search("plain.png", taken="2019-06..2019-08", camera="canon").save(
        file := tmp_path / "s.json"
    )
    assert get_result_stems(dated_index.resume(file)) == ["june"]
    assert get_result_stems(dated_index.resume(file, camera="")) == ["august", "june"]
    assert get_result_stems(search := dated_index.resume(file, taken="2019-09")) == ["september"]
    assert get_result_stems(
        dated_index.resume(SearchState.from_json(search.state.to_json()).undo_step())
    ) == ["june"]


def test_added_date_follows_content_across_rename(image_directory, monkeypatch):
    class FixedDatetime(datetime):
        @classmethod
        def now(cls):
            return datetime(2021, 3, 4)

    with monkeypatch.context() as patch:
        patch.setattr(metadata, "datetime", FixedDatetime)
        Index.build(write_patch_images(image_directory, [0, 1]), method="hsiao")
    (image_directory / "0.png").rename(image_directory / "renamed.png")
    index = Index.build(write_patch_images(image_directory, [2]), method="tian", repair=True)
    assert get_paths(index.images(added="2021-03-04")) == ["1.png", "renamed.png"]
    assert get_paths(index.images(added="2022..")) == ["2.png"]


def test_metadata_has_size_per_page_and_no_gps_position(image_directory):
    (exif := Image.Exif()).get_ifd(0x8825)[18] = "SecretDatum"
    make_patch_image(0).save(image_directory / "gps.jpg", exif=exif)
    make_patch_image(1, (40, 30)).save(
        image_directory / "scan.tif", save_all=True, append_images=[make_patch_image(2, (20, 50))]
    )
    index = Index.build(image_directory, method="hsiao")
    assert [index.info(hit)[2:4] for hit in index.images(1)] == [(40, 30), (20, 50)]
    assert not any(b"SecretDatum" in file.read_bytes() for file in index.path.rglob("*.*"))


def test_update_of_released_index_reads_metadata_from_headers(tmp_path, monkeypatch):
    zipfile.ZipFile(RELEASES / "ee88b49.zip").extractall(tmp_path)
    load_plugin(RELEASES / "parts.py")
    old_index = Index.open(directory := tmp_path / "images", tmp_path / "index")
    assert old_index.info("0.png")[2:4] == (24, 16)
    with pytest.raises(InputError, match="no dates or cameras yet"):
        old_index.search("0.png", taken=2019)
    monkeypatch.setattr(extraction, "resize_for_extractors", None)
    index = Index.build(directory, tmp_path / "index")
    change_time = datetime.fromtimestamp(int((directory / "0.png").stat().st_ctime))
    assert index.info("0.png") == old_index.info("0.png")._replace(added=change_time)
    assert index.search("0.png", taken=2019).notices[0] == "9 images have no date, and are left out"


def test_hide_gone_excludes_deleted_files(image_directory):
    search = Index.build(write_patch_images(image_directory, range(30)), method="hsiao").search("0.png")
    order = get_paths(search.top(30))
    for path in order[1:20]:
        (image_directory / path).unlink()
    assert get_paths(search.top(3)) == order[:3]
    search.state = search.state.replace(hide=["gone"])
    assert get_paths(search.top(3)) == [order[0], *order[20:22]]
    assert search.notices == [
        f"19 results, such as {order[1]!r}, have been removed since the index was last updated"
    ]
    assert len(search.page()) == 11 and not search.has_next_page
    shutil.rmtree(image_directory)
    assert get_paths(search.top(3)) == order[:3] and "drive mounted" in search.notices[0]


def test_plan_is_compiled_unless_filter_is_selective(index, monkeypatch):
    monkeypatch.setattr(planner, "MIN_COMPILED_SCAN_VALUES", 30 * index.features("hsiao").values[0].size)
    half_search, selective_search = (
        index.search("bus/bus-01.jpg", method="hsiao", within=patterns)
        for patterns in ("*[02468].jpg", ["bus", "tree/tree-0[1-8].jpg"])
    )
    assert (half_search.plan(1), selective_search.plan(1)) == ("compiled", "plain")


def test_incremental_metadata_update_equals_repair(image_directory):
    write_dated_images(image_directory)
    (image_directory / "trip").rename(moved_directory := image_directory.with_name("aside"))
    Index.build(image_directory, method="hsiao")
    for change in (
        lambda: moved_directory.rename(image_directory / "a trip"),
        lambda: shutil.rmtree(image_directory / "a trip"),
    ):
        change()
        updated, repaired = Index.build(image_directory), Index.build(image_directory, repair=True)
        assert list(map(updated.info, updated.paths)) == list(map(repaired.info, repaired.paths))
        assert updated.is_current and updated.cameras == repaired.cameras


CAMERAS = [
    "FUJIFILM X-T3",
    "FUJIFILM X-T30",
    "Fujifilm X-T3",
    "Canon",
    "Canon EOS 5D",
    "Canon EOS 5D Mark II",
]


@pytest.fixture(scope="module")
def camera_index(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cameras")
    for seed, camera in enumerate([*CAMERAS, "Pentax 645D", "NIKON D300"]):
        (exif := Image.Exif())[0x0110] = camera
        make_patch_image(seed, (48, 32)).save(directory / f"{seed}.jpg", exif=exif)
    return Index.build(directory, method="hsiao")


def test_camera_filter_with_a_listed_name_selects_only_that_camera(camera_index):
    assert {name: camera_index.count(camera=name) for name in CAMERAS} == dict.fromkeys(CAMERAS, 1)
    assert get_paths(camera_index.search("1.jpg", camera=CAMERAS[0]).top(9)) == ["0.jpg"]


@pytest.mark.parametrize(
    ("camera", "expected_seeds"),
    [
        ("x-t3", [0, 2]),
        ("fuji", [0, 1, 2]),
        ("canon", [3, 4, 5]),
        ("canon  eos 5d", [4]),
        ("5D", [4, 5]),
        ("NIKON D3", []),
        ("(", []),
    ],
)
def test_camera_filter_matches_words_without_splitting_numbers(camera_index, camera, expected_seeds):
    assert get_paths(camera_index.images(camera=camera)) == [f"{seed}.jpg" for seed in expected_seeds]
