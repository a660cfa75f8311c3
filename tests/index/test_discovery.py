"""File discovery: corrupt files, unusual names, links, system directories and exclusion patterns."""

import errno
import json
import os
import unicodedata

import pytest

from cbirfw import Index, InputError
from cbirfw.cli import main
from cbirfw.index.update import discovery, extraction
from tests.scenes import get_paths, make_patch_image, write_patch_images

UNUSUAL_NAMES = [
    "a b",
    'it\'s "x"',
    "<b>",
    "[x](y)",
    "=1+1",
    "-rf",
    "😀",
    "%s;--",
    "new\nline",
    os.fsdecode(b"\xff\xfe"),
]
UNUSUAL_NAMES.append(unicodedata.normalize("NFD", "café"))


@pytest.fixture
def read_spy(monkeypatch):
    """Record the names of the files that are opened. Those in `failing_names` raise an I/O error."""

    class ReadSpy(list):
        failing_names = ()

        def __call__(self, path):
            self.append(name := os.fsdecode(os.path.basename(path)))
            if name in self.failing_names:
                raise OSError(errno.EIO, "Input/output error")
            return open_file(path)

    open_file = extraction.open_image_stream
    monkeypatch.setattr(extraction, "open_image_stream", spy := ReadSpy())
    return spy


def test_update_skips_bad_files_and_keeps_features_aligned_with_paths(image_directory, read_spy):
    write_patch_images(image_directory, range(40), "jpg", size=(300, 200))
    (image_directory / "11.jpg").write_text("not an image")
    (image_directory / "12.jpg").write_bytes(b"")
    os.truncate(image_directory / "20.jpg", (image_directory / "20.jpg").stat().st_size * 6 // 10)
    read_spy.failing_names = ["25.jpg"]
    index = Index.build(image_directory, method="hsiao")
    expected_reasons = {
        "11.jpg": "not an image",
        "12.jpg": "empty",
        "20.jpg": "truncated",
        "25.jpg": "Input/output",
    }
    assert dict(index.skipped).keys() == expected_reasons.keys()
    assert all(expected_reasons[path] in reason for path, reason in index.skipped)
    for path in index.paths:
        assert get_paths(index.search(make_patch_image(int(path[:-4]))).top(1)) == [path]

    read_spy.clear()
    assert Index.build(image_directory).skipped == index.skipped
    assert read_spy == ["25.jpg"], "only the I/O error is retried"
    read_spy.failing_names = []
    make_patch_image(11).save(image_directory / "11.jpg")
    assert dict(Index.build(image_directory).skipped).keys() == {"12.jpg", "20.jpg"}


def test_update_reports_and_retries_unreadable_directory(image_directory, monkeypatch):
    write_patch_images(write_patch_images(image_directory, [0]) / "locked", [1])
    Index.build(image_directory)
    scandir = os.scandir

    def scandir_with_error(path):
        if os.fsdecode(path).endswith("locked"):
            raise PermissionError(errno.EACCES, "Permission denied")
        return scandir(path)

    with monkeypatch.context() as patch:  # Permissions themselves would not stop root.
        patch.setattr(os, "scandir", scandir_with_error)
        assert Index.build(image_directory).skipped == [
            ("locked", "cannot read the directory: Permission denied")
        ]
    report = Index.build(image_directory).report
    assert (report.indexed, report.extracted_count, report.skipped) == (2, 0, [])


def test_report_counts_unsupported_formats(image_directory):
    for name in ("a.xcf", "d.MOV", "notes.txt", "Thumbs.db"):
        (image_directory / name).write_text("x")
    report = Index.build(write_patch_images(image_directory, [0])).report
    assert [reason for _, reason in report.skipped] == ["unsupported: image format", "unsupported: video"]
    assert "0 skipped, 2 unsupported" in str(report)


def test_update_inspects_file_with_unknown_suffix_once(image_directory, monkeypatch):
    images = {"x.jpg_large", "v1.0/plain", "jpg", "shot 2019.06.21", "a.png?w=800", "b.jpglarge"}
    (image_directory / "v1.0").mkdir()
    for seed, name in enumerate([*images, "backup.jpg_original", "backup.jpg~"]):
        make_patch_image(seed).save(image_directory / name, "JPEG")
    for name, text in {"README": "BMW and P1 cars", "empty": "", "notes.txt": "x"}.items():
        (image_directory / name).write_text(text)
    os.mkfifo(image_directory / "pipe")
    inspected_paths, has_signature = [], discovery.has_image_signature
    monkeypatch.setattr(
        discovery, "has_image_signature", lambda path: inspected_paths.append(path) or has_signature(path)
    )
    index = Index.build(image_directory)
    assert (set(index.paths), index.skipped, len(inspected_paths)) == (images, [], len(images) + 2)
    inspected_paths.clear()
    assert Index.build(image_directory).report.added == 0 and not inspected_paths
    make_patch_image(9).save(image_directory / "README", "PNG")
    assert "README" in Index.build(image_directory).paths and len(inspected_paths) == 1


def test_walk_skips_previews_in_photo_libraries(image_directory):
    originals = ["X.photoslibrary/originals/A", "resources/derivatives", "Y.photolibrary/Masters"]
    previews = ["X.photoslibrary/resources/derivatives/masters", "X.photoslibrary/scopes/shared/resources"]
    previews += ["Lightroom/X Previews.lrdata/0", "X Smart Previews.lrdata", "Y.photolibrary/Thumbnails"]
    for name in originals + previews:
        write_patch_images(image_directory / name, [0])
    assert set(Index.build(image_directory).paths) == {f"{name}/0.png" for name in originals}
    assert Index.build(image_directory / "X.photoslibrary").paths == ("originals/A/0.png",)


def test_unusual_names_are_indexed_searched_marked_and_printed(image_directory, capsys, tmp_path):
    for seed, name in enumerate(UNUSUAL_NAMES):
        (image_directory / name).mkdir()
        make_patch_image(seed).save(image_directory / name / f"{name}.png")
    index = Index.build(image_directory)
    for seed, name in enumerate(UNUSUAL_NAMES):
        path = f"{name}/{name}.png"
        assert get_paths(index.search(make_patch_image(seed)).top(1)) == [path]
        search = index.search(path, within=unicodedata.normalize("NFC", name))
        search.mark(path)
        search.save(tmp_path / "search.json")
        assert get_paths(index.resume(tmp_path / "search.json").top()) == [path]

    def run_search(*flags):
        query = image_directory / "<b>" / "<b>.png"
        assert main(["search", str(image_directory), "--image", str(query), *flags]) == 0
        return capsys.readouterr().out

    assert {hit["path"] for hit in json.loads(run_search("--json"))} == set(index.paths)
    assert len(run_search().splitlines()) == len(UNUSUAL_NAMES)
    assert '"\'=1+1/=1+1.png"' in run_search("--csv")


def test_walk_skips_system_hidden_and_excluded_files(image_directory):
    for name in ("@eaDir", ".thumbnails", "$RECYCLE.BIN", "keep/Old", "keep/older", "drafts"):
        write_patch_images(image_directory / name, [1])
    for name in ("._0.png", "0.png", "keep/0_small.PNG"):
        make_patch_image(0).save(image_directory / name)
    assert Index.build(image_directory, exclude=["old", "*_small.png", "drafts/"]).paths == (
        "0.png",
        "keep/older/1.png",
    )
    assert len(Index.build(image_directory)) == 2, "the patterns are stored"
    assert len(Index.build(image_directory, exclude=[])) == 5


def test_walk_follows_links_once_and_skips_cycles_and_pipes(image_directory, tmp_path):
    write_patch_images(write_patch_images(image_directory, [0]) / "sub", [1])
    write_patch_images(tmp_path / "elsewhere", [2])
    write_patch_images(tmp_path / "beside", [3])
    links = {
        "sub/loop": image_directory,
        "up": tmp_path,
        "a-link.png": "sub/1.png",
        "a-sub": "sub",
        "self.png": "self.png",
    }
    links |= {
        "drive": tmp_path / "elsewhere",
        "twice.png": tmp_path / "elsewhere/2.png",
        "dead.png": "nowhere",
    }
    for name, target in links.items():
        (image_directory / name).symlink_to(target)
    os.mkfifo(image_directory / "pipe.jpg")
    index = Index.build(image_directory)
    assert index.paths == ("0.png", "drive/2.png", "sub/1.png")
    assert dict(index.skipped).keys() == {"dead.png", "pipe.jpg", "self.png"}


def test_update_does_not_modify_read_only_image_directory(image_directory):
    def get_ctimes():
        return {path: path.stat().st_ctime_ns for path in (image_directory, *image_directory.rglob("*"))}

    write_patch_images(image_directory, range(3)).chmod(0o555)
    before = get_ctimes()
    index = Index.build(image_directory, prune=True, repair=True)
    assert all(index.thumbnail(hit) for hit in index.search("0.png", method="tian").top())
    assert get_ctimes() == before


def test_thumbnail_is_cached(image_directory):
    jpeg = Index.build(write_patch_images(image_directory, [0, 1])).thumbnail("0.png")
    (image_directory / "0.png").unlink()
    assert Index.open(image_directory).thumbnail("0.png") == jpeg


@pytest.mark.parametrize(
    "pattern", ["private", "images/private/", "{}/private", "**/private", "images/priv*"]
)
def test_exclusion_matches_every_path_form_and_applies_to_links(
    image_directory, monkeypatch, pattern, caplog
):
    monkeypatch.chdir(image_directory.parent)
    write_patch_images(write_patch_images(image_directory, [0]) / "private", [1])
    (image_directory / "favourites").symlink_to("private")
    (image_directory / "best.png").symlink_to("private/1.png")
    assert get_paths(
        Index.build(image_directory).search("0.png", within=pattern.format(image_directory)).top()
    ) == ["private/1.png"]
    assert Index.build(image_directory, exclude=pattern.format(image_directory)).paths == ("0.png",)
    assert not caplog.text


def test_corrupt_thumbnail_is_regenerated(image_directory):
    index = Index.build(write_patch_images(image_directory, [0]))
    jpeg = index.thumbnail("0.png")
    next(index.path.rglob("*.jpg")).write_bytes(bytes(len(jpeg)))
    assert index.thumbnail("0.png") == jpeg


@pytest.mark.parametrize("name", ["thumbnails", "arrays"])
def test_build_rejects_image_directory_that_index_writes_to(tmp_path, name):
    with pytest.raises(InputError, match="inside the image directory"):
        Index.build(write_patch_images(tmp_path / name, [0]), tmp_path)


def test_only_entry_inside_excluded_directory_is_not_indexed(image_directory):
    write_patch_images(write_patch_images(image_directory, [0]) / "trip" / "private", [1])
    assert Index.build(image_directory, only=["0.png", "trip/private/1.png"], exclude=["private"]).paths == (
        "0.png",
    )
