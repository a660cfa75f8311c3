"""`cbirfw index` and `cbirfw info`."""

import json

from cbirfw import Index
from cbirfw.cli import main
from tests.scenes import write_patch_images


def test_index_and_info_report_counts_and_skipped_files(run_command, image_directory, tmp_path):
    (write_patch_images(image_directory, range(3)) / "bad.jpg").write_text("no")
    location = [image_directory, "--index", tmp_path / "index"]
    skipped = [{"path": "bad.jpg", "reason": "not an image in a supported format"}]
    report = json.loads(run_command("index", *location, "--method", "hsiao", "--json"))
    assert report == {"indexed": 3, "added": 3, "removed": 0, "skipped": skipped}
    assert run_command("index", *location, "--exclude", "1.png").startswith(
        "2 indexed (0 added, 1 removed), 1 skipped"
    )
    assert run_command("index", *location, "--exclude", "").startswith("3 indexed")
    summary = json.loads(run_command("info", *location, "--json"))
    assert summary.items() >= {"format": 2, "images": 3, "method": "hsiao", "skipped": skipped}.items()
    assert run_command("info", *location, "--skipped") == "bad.jpg: not an image in a supported format\n"


def test_index_drop_removes_only_non_default_method(run_command, image_directory):
    run_command("index", write_patch_images(image_directory, range(3)), "--method", "hsiao")
    run_command("search", image_directory, "--image", "0.png", "--method", "tian")
    assert "wavelet" in run_command("info", image_directory)
    run_command("index", image_directory, "--drop", "tian", "--prune")
    assert "wavelet" not in run_command("info", image_directory)
    for method in ("tian", "hsiao"):
        assert main(["index", str(image_directory), "--drop", method]) == 1
    write_patch_images(image_directory, [3])
    assert "1 added" in run_command("index", image_directory, "--method", "tian", "--drop", "hsiao")
    assert "dct" not in run_command("info", image_directory)


def test_exclude_erases_paths_and_thumbnails(run_command, image_directory):
    write_patch_images(write_patch_images(image_directory, [0]) / "confidential", range(1, 200), size=(8, 8))
    (image_directory / "confidential/bad.jpg").write_text("no")
    index = Index.build(image_directory, method="hsiao")
    expected_thumbnail, _ = index.thumbnail("0.png"), index.thumbnail("confidential/1.png")
    run_command("index", image_directory, "--exclude", "confid*", "--exclude", "typo")
    assert "'typo' matches nothing" in run_command.stderr and "confid" not in run_command.stderr
    assert [file.read_bytes() for file in index.path.rglob("*.jpg")] == [expected_thumbnail]
    assert not any(b"confidential" in file.read_bytes() for file in index.path.rglob("*.*"))
    run_command("index", image_directory, "--exclude", "")
    assert "matches nothing" not in run_command.stderr


def test_info_lists_accumulated_exclusions(run_command, image_directory):
    run_command(
        "index", write_patch_images(image_directory, range(3)), "--method", "hsiao", "--exclude", "0.png"
    )
    assert run_command("index", image_directory, "--exclude", "1.*").startswith("1 indexed")
    assert "exclude  0.png\nexclude  1.*\n" in run_command("info", image_directory)
    assert '"exclude": ["0.png", "1.*"]' in run_command("info", image_directory, "--json")


def test_quiet_index_prints_only_warnings(run_command, dated_directory):
    (dated_directory / "bad.jpg").write_text("no")
    assert (run_command("index", dated_directory, "-q"), run_command.stderr) == ("", "")
    (dated_directory / "trip").rename(dated_directory / ".hidden")
    assert (
        run_command("index", dated_directory, "-q") == "" and "no longer holds images" in run_command.stderr
    )
