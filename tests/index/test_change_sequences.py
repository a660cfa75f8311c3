"""After any sequence of file changes, an incrementally updated index ranks exactly like a fresh one."""

import shutil
import tempfile
from io import BytesIO
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

from cbirfw import Index
from tests.scenes import make_patch_image, rank_all_images

NAMES = st.sampled_from(["a.png", "b.png", "c.tif", "sub/a.png", "sub/deep/é.jpg", "sub.png"])
PAGES = st.lists(st.integers(0, 5), max_size=2).map(tuple)


def encode_tiff(pages):
    """Return a TIFF with one page for each seed in `pages`; an invalid file if there are none."""
    file, images = BytesIO(), [make_patch_image(seed, (24, 16)) for seed in pages]
    if images:
        images[0].save(file, "TIFF", save_all=True, append_images=images[1:])
    return file.getvalue() or b"broken"


class IndexUpdateMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.image_directory, self.files, self.extracted = self.root / "images", {}, set()
        (self.image_directory / "sub" / "deep").mkdir(parents=True)
        for seed, name in enumerate(
            ["always.png", *(f"{name}{n}.png" for name in "abt" for n in range(2))], 9
        ):
            (self.image_directory / name).write_bytes(encode_tiff([seed]))
        Index.build(self.image_directory, self.root / "index", "hsiao").add("tian")

    def teardown(self):
        try:
            self.update_and_compare(prune=False)
        finally:
            shutil.rmtree(self.root)

    @rule(name=NAMES, pages=PAGES)
    def write_file(self, name, pages):
        (self.image_directory / name).write_bytes(encode_tiff(pages))
        self.files[name] = pages

    @precondition(lambda self: self.files)
    @rule(data=st.data(), target_name=NAMES, is_copy=st.booleans())
    def copy_or_rename_file(self, data, target_name, is_copy):
        name = data.draw(st.sampled_from(sorted(self.files)))
        if name != target_name:
            (shutil.copy2 if is_copy else shutil.move)(
                self.image_directory / name, self.image_directory / target_name
            )
            self.files[target_name] = self.files[name] if is_copy else self.files.pop(name)

    @rule(name=NAMES)
    def delete_file(self, name):
        (self.image_directory / name).unlink(missing_ok=True)
        self.files.pop(name, None)

    @rule(prune=st.booleans())
    def update_and_compare(self, prune):
        present = set(self.files.values())
        updated = Index.build(self.image_directory, self.root / "index", prune=prune)
        assert updated.report.extracted_count == sum(map(len, present - self.extracted))
        self.extracted = present if prune else self.extracted | present

        shutil.rmtree(self.root / "fresh", ignore_errors=True)
        fresh = Index.build(self.image_directory, self.root / "fresh", "hsiao")
        assert updated.skipped == fresh.skipped and updated.has_method("tian")
        for options in {}, {"region": "center"}, {"method": "tian"}:
            assert (expected := rank_all_images(fresh, **options)) == rank_all_images(updated, **options)
            assert updated.search(make_patch_image(0), **options).top(3) == expected[:3]


@pytest.mark.usefixtures("small_thresholds")
def test_updated_index_equals_fresh_index_after_any_change_sequence():
    machine_settings = settings(max_examples=settings().max_examples // 3, stateful_step_count=16)
    run_state_machine_as_test(IndexUpdateMachine, settings=machine_settings)
