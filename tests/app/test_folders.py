"""Opening folders, and the long work that they need."""

import shutil
import threading
from types import SimpleNamespace

import pytest

from cbirfw import Descriptor, Index
from cbirfw.app import jobs, methods
from cbirfw.app.doing import choosing
from cbirfw.descriptors.pretrained import PretrainedDescriptor
from cbirfw.methods.presets import PRESETS
from tests.app.browser import PATIENCE
from tests.app.page import Page
from tests.scenes import get_paths, write_patch_images


@pytest.fixture
def held_up():
    """A method whose preparation reports progress until it is let go."""
    gate = SimpleNamespace(has_begun=threading.Event(), is_open=threading.Event())

    class HeldUp(Descriptor):
        in_process = True

        def prepare(self, progress):
            while progress and not gate.is_open.wait(0.01):
                progress("Fetching", 1, 4)
                gate.has_begun.set()

        def vector(self, pixels):
            return pixels.mean(axis=(0, 1))

    return gate


def test_a_new_folder_is_indexed_in_the_background_left_untouched_and_offered_smart(
    page, image_directory, monkeypatch
):
    monkeypatch.setattr(PretrainedDescriptor, "get_download_size", lambda _: 450_000_000)
    (write_patch_images(image_directory, range(3)) / "broken.jpg").write_text("not an image")
    before = sorted(image_directory.rglob("*"))
    page.use("Open a folder", str(image_directory))
    assert "search: 3. Skipped: 1" in page.after_jobs().says("notice")
    assert "broken.jpg: " in page.says("skips")
    assert "Recommended: Smart" in page.says("note")
    assert "downloads 900 MB once, and then takes about 5 seconds" in page.says("note")
    assert str(page.search("0.png").desk.search().method) == "classic"
    assert sorted(image_directory.rglob("*")) == before


@pytest.mark.parametrize("form", ["{}", '"{}"', " '{}' ", "uri"])
def test_a_path_is_taken_as_a_file_manager_gives_it(page, tmp_path, form):
    image_directory = Index.build(write_patch_images(tmp_path / "the Kids'", range(2)), method="hsiao").folder
    assert not page.use(
        "Open a folder", image_directory.as_uri() if form == "uri" else form.format(image_directory)
    )
    assert page.desk.index.folder == image_directory


def test_a_wrong_path_is_refused_at_its_field_and_the_work_stays(page, tmp_path):
    work = page.desk.work
    assert "does not exist" in page.use("Open a folder", str(tmp_path / "absent"))
    assert page.desk.work == work


@pytest.mark.parametrize(("files", "message"), [([], "no images"), (["a.jpg", "b.png"], "No image in this")])
def test_a_folder_with_nothing_to_show_says_why_and_offers_another(image_directory, index, files, message):
    for name in files:
        (image_directory / name).write_text(f"{name} is not an image")
    page = Page(image_directory).after_jobs()
    assert message in page.says("error")
    assert all(name in page.says("skips") for name in files)
    page.use("Open a folder", str(index.folder))
    assert len(page.desk.index) == len(index)


def test_a_known_folder_says_that_it_may_have_changed_and_an_update_shows_how(small):
    page = Page(small)
    assert "as it was last indexed" in page.says("note")
    (write_patch_images(small, [8, 9]) / "0.png").unlink()
    page.use("Update")
    assert "2 new, 1 gone" in page.after_jobs().says("notice")
    assert "last indexed" not in page.says()
    (small / "broken.jpg").write_text("not an image")
    Index.build(small)
    page.post()
    assert "broken.jpg" in page.says("skips")
    shutil.rmtree(small)
    page.post()
    assert "is missing or empty" in page.says("warning")


def test_a_moved_folder_is_offered_its_old_index(page, tmp_path):
    old = Index.build(write_patch_images(tmp_path / "old", range(900, 905)), method="hsiao").folder
    page.use("Open a folder", str(old.rename(tmp_path / "new")))
    page.use("Use that index")
    assert str(page.after_jobs().desk.method()) == "hsiao"


def test_a_job_outlasts_clicks_and_a_reload_and_its_method_then_takes_over(small, held_up):
    page = Page(small).search("0.png")
    page.do(choosing.adopt, "whole | held_up")
    assert held_up.has_begun.wait(PATIENCE)
    page.mark(0)
    page.use("Look for changes")
    page = page.reloaded()
    assert "Fetching: 25%" in page.says("job") and "Waiting for its turn" in page.says("job")
    assert (page.frame["isBusy"], len(page.hits)) == (True, 7)
    held_up.is_open.set()
    assert "is ready" in page.after_jobs().says("notice")
    assert (str(page.desk.method().view), len(page.desk.state.marks)) == ("whole | held_up", 1)


def test_a_cancelled_job_leaves_the_search_as_it_was(small, held_up):
    page = Page(small).search("0.png")
    page.do(choosing.adopt, "whole | held_up")
    assert held_up.has_begun.wait(PATIENCE)
    page.use("Cancel")
    assert "Stopped" in page.after_jobs().says("notice")
    page.use("Not now")
    assert (str(page.desk.chosen), len(page.hits), page.says("error")) == ("hsiao", 7, "")


def test_the_time_left_follows_from_the_pace_so_far(monkeypatch, tmp_path):
    clock = SimpleNamespace(monotonic=lambda: now[0])
    monkeypatch.setattr(jobs, "time", clock)
    now = [100]

    def work(progress):
        progress("Describing", 200, 1000)
        now[0] += 10
        progress("Describing", 300, 1000)

    (job := jobs.BackgroundJob("Indexing", tmp_path, work, threading.Lock())).thread.join()
    assert (job.share, job.seconds_left) == (0.3, 70)


def test_a_box_under_classic_offers_the_better_two_in_one_click(image_directory):
    page = Page(Index.build(write_patch_images(image_directory, range(4))).folder).search("0.png")
    assert not page.root.controls("Use Smart")
    page.post(page.drawing([0.1, 0.1, 0.9, 0.9]))
    assert page.root.controls("Use Smart")
    page.use("Use Detail")
    assert (str(page.after_jobs().desk.method()), page.desk.state.has_box) == ("detail", True)
    assert page.hits and not page.root.controls("Use Smart")


def test_duplicates_are_shown_side_by_side_and_exported(index, image_directory):
    for name in ("bus", "boat", "tree"):
        shutil.copy(index.folder / name / f"{name}-01.jpg", image_directory / f"{name}.jpg")
    shutil.copy(image_directory / "bus.jpg", image_directory / "copy.jpg")
    page = Page(Index.build(image_directory, method="hsiao").folder)
    page.use("Duplicates")
    page.use("Find duplicates")
    (group,) = page.after_jobs().root.all("group")
    assert sorted(get_paths(page.hits)) == ["bus.jpg", "copy.jpg"]
    assert "best copy" in group.text and "identical" in group.text
    assert str(image_directory).encode() in page.download("Export CSV")


def test_every_preset_is_offered():
    assert methods.OFFERS.keys() == PRESETS.keys()
