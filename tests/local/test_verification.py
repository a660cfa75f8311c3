"""Search by spatial verification, with the `detail` method."""

import numpy as np
import pytest
from PIL import Image, ImageOps

from cbirfw import Index, InputError, Method
from tests import pages
from tests.copies import make_photo
from tests.scenes import get_paths

LOGO_BOX = (0.5, 0.2, 0.8, 0.6)
LOGO_VARIANTS = {
    "plain": lambda logo: logo,
    "rotated": lambda logo: logo.rotate(90),
    "mirrored": ImageOps.mirror,
    "negative": ImageOps.invert,
}


def make_photo_with_logos(seed, *logos):
    scene = make_photo(seed)
    for logo, corner in zip(logos, [(200, 60), (30, 150)], strict=False):
        scene.paste(logo.resize((120, 120)), corner)
    return scene


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    image_directory = tmp_path_factory.mktemp("detail")
    for seed, (name, transform) in enumerate(LOGO_VARIANTS.items()):
        make_photo_with_logos(seed, transform(pages.make_logo(1))).save(image_directory / f"{name}.jpg")
    for seed in range(10, 18):
        make_photo(seed).save(image_directory / f"{seed}.jpg")
    make_photo_with_logos(20, pages.make_logo(2), pages.make_logo(4)).save(image_directory / "both.jpg")
    for seed in 2, 4:
        for name in "ab":
            make_photo_with_logos(seed * 100 + ord(name), pages.make_logo(seed)).save(
                image_directory / f"logo{seed}{name}.jpg"
            )
    Image.new("RGB", (300, 200), "teal").save(image_directory / "flat.png")
    Image.new("RGB", (1, 1)).save(image_directory / "dot.png")
    return Index.build(image_directory, method="detail")


def test_verify_finds_and_localises_rotated_mirrored_and_inverted_logos(index):
    search = index.search(pages.make_logo(1))
    hits = search.top(len(index))
    assert search.plan() == "inverted file"
    assert set(get_paths(hits[:4])) == {f"{name}.jpg" for name in LOGO_VARIANTS}
    for hit in hits[:4]:
        assert hit.verified and hit.box == pytest.approx(LOGO_BOX, abs=0.02)


def test_verify_ranks_all_images_with_verified_first(index):
    hits = index.search("plain.jpg", box=LOGO_BOX).top(len(index))
    assert sorted(get_paths(hits)) == list(index.paths)
    verified = [hit.verified for hit in hits]
    assert verified == sorted(verified, reverse=True)
    assert not any(hit.verified for hit in hits if hit.path[0].isdigit())
    assert np.all(np.diff([hit.distance for hit in hits]) >= 0)


def test_verify_falls_back_to_matcher_for_query_without_keypoints(index):
    hits = index.search(Image.new("RGB", (40, 30), "teal")).top(3)
    assert (hits[0].path, hits[0].verified) == ("flat.png", False)


def test_inverted_index_retrieves_candidates_that_matcher_misses(index):
    crop = ImageOps.invert(make_photo(13).crop((40, 30, 150, 120)))
    assert index.search(crop, method="classic").top(1)[0].path != "13.jpg"
    hit = index.search(crop, method="classic | verify(depth=1)").top(1)[0]
    assert (hit.path, hit.verified) == ("13.jpg", True)
    assert hit.box == pytest.approx((0.1, 0.1, 0.375, 0.4), abs=0.01)
    assert index.search(crop, method="classic").top(1)[0].verified is None


def test_verify_applies_to_filtered_and_batch_searches(index):
    assert (
        get_paths(index.search(pages.make_logo(1), within=["1*", "rotated.jpg"]).top(20))[0] == "rotated.jpg"
    )
    ranking = index.rank([row := index.get_rows("both.jpg")[0]], k=5)
    hits = index.search("both.jpg").top(5)
    assert ranking.rows[0, 0] == row
    assert get_paths(index.get_hits(ranking.rows[0])) == get_paths(hits)
    assert ranking.verified[0].tolist() == [hit.verified for hit in hits]


def test_irrelevant_mark_down_weights_its_inlier_keypoints(index):
    for relevant_seed, irrelevant_seed in (2, 4), (4, 2):
        search = index.search("both.jpg")
        search.mark(irrelevant=f"logo{irrelevant_seed}a.jpg")
        paths = [path for path in get_paths(search.top(len(index), unmarked=True)) if path.startswith("logo")]
        assert paths[-1] == f"logo{irrelevant_seed}b.jpg"
        assert paths[0].startswith(f"logo{relevant_seed}")


def test_relevant_mark_adds_its_keypoints_to_query(index):
    search = index.search(make_photo(10).crop((0, 0, 200, 150)))
    assert [hit.path for hit in search.top(9) if hit.verified] == ["10.jpg"]
    search.mark(relevant=("plain.jpg", LOGO_BOX))
    assert {"rotated.jpg", "10.jpg"} <= {hit.path for hit in search.top(9) if hit.verified}


def test_verify_localises_stamp_of_five_percent_of_page_width(image_directory):
    rng, boxes = np.random.default_rng(0), {}
    for seed in range(4):
        page = pages.make_letter(seed)
        boxes[f"{seed}.jpg"] = pages.add_stamp(page, pages.make_logo(seed % 2 + 10), rng)
        pages.simulate_scan(page, rng).save(image_directory / f"{seed}.jpg")
    hits = Index.build(image_directory, method="detail").search(pages.make_logo(10)).top(2)
    assert set(get_paths(hits)) == {"0.jpg", "2.jpg"}
    for hit in hits:
        assert hit.box == pytest.approx(boxes[hit.path], abs=0.01)


def test_method_text_round_trips_local_features():
    method = Method.parse("detail | sift(keypoints=300) | verify(expansions=0)")
    assert method.local_features.keypoints == 300
    assert Method.parse(str(method)) == Method.parse(method.spelled_out()) == method
    assert Method.parse("hsiao | verify").local_view == Method.parse("detail").local_view
    with pytest.raises(InputError, match="verify after them"):
        Method.parse("hsiao | sift")
