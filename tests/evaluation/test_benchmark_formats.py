"""Small data sets in the published layouts of the benchmarks, scored against their definitions."""

import json

import numpy as np
import pytest

from cbirfw import Dataset, InputError, evaluate
from tests.scenes import make_patch_image


def write_images(image_directory, names):
    for seed, name in enumerate(names):
        (image_directory / name).parent.mkdir(parents=True, exist_ok=True)
        make_patch_image(seed, (48, 32)).save(image_directory / name)
    return image_directory


def compute_trapezoid_ap(ranking, relevant, junk):
    """Return the benchmarks' average precision: the trapezoid area under the curve, starting at (0, 1)."""
    cumulative_hits = np.cumsum([name in relevant for name in ranking if name not in junk])
    return np.trapezoid(
        [1, *cumulative_hits / np.arange(1, len(cumulative_hits) + 1)], [0, *cumulative_hits / len(relevant)]
    )


def rank_names(report, query):
    image = report.index.preview(query.image)
    if query.box:
        image = image.crop(np.multiply(query.box, image.size * 2).tolist())
    hits = report.index.search(image).top(len(report.index))
    return [hit.path.rpartition("/")[2].removesuffix(".jpg") for hit in hits]


@pytest.mark.parametrize(("images", "prefix"), [("oxbuild_images", "oxc1_"), ("paris/tower", "")])
def test_oxford_and_paris_scores_follow_published_protocol(tmp_path, images, prefix):
    names = [f"tower_{number:06}" for number in range(14)]
    write_images(tmp_path / "set" / images, [f"{name}.jpg" for name in names])
    names_by_list = {"good": names[:3], "ok": names[3:6], "junk": names[6:9]}
    (ground_truth_directory := tmp_path / "set" / "gt_files").mkdir()
    for number in 1, 2:
        (ground_truth_directory / f"tower_{number}_query.txt").write_text(
            f"{prefix}{names[number]} 12.0 8.0 36.0 32.0\n"
        )
        for list_name, listed_names in names_by_list.items():
            (ground_truth_directory / f"tower_{number}_{list_name}.txt").write_text(
                "\n".join(listed_names) + "\n"
            )
    report = evaluate(tmp_path / "set", "hsiao")
    expected = [
        compute_trapezoid_ap(rank_names(report, query), names[:6], names[6:9]) for query in report.cases
    ]
    assert report["hsiao"].scores["mAP-trapezoid"] == pytest.approx(expected)
    assert (len(report.index), [query.box for query in report.cases]) == (14, [(0.25, 0.25, 0.75, 1)] * 2)
    assert report.columns[0] == "mAP-trapezoid"
    assert evaluate(tmp_path / "set", "hsiao", crop_query=False).overall_estimates != report.overall_estimates
    assert report["hsiao"]["mAP-trapezoid"] < report["hsiao"]["mAP"]
    with pytest.raises(InputError, match="--images"):
        Dataset.load(ground_truth_directory)
    assert (
        evaluate(
            Dataset.load(ground_truth_directory, images=tmp_path / "set" / images), "hsiao"
        ).overall_estimates
        == report.overall_estimates
    )


def test_holidays_scores_follow_published_protocol(tmp_path):
    groups = [["100000", "100001", "100002"], ["100100", "100101"], ["149900", "149901", "149902", "149903"]]
    write_images(tmp_path / "holidays/jpg", [f"{name}.jpg" for group in groups for name in group])
    report = evaluate(tmp_path / "holidays", "hsiao")
    pairs = zip(report.cases, groups, strict=True)
    expected = [
        compute_trapezoid_ap(rank_names(report, query), group[1:], group[:1]) for query, group in pairs
    ]
    assert report["hsiao"].scores[report.columns[0]] == pytest.approx(expected)
    assert "Truth: INRIA Holidays" in str(report)


def test_numbered_images_in_several_directories_are_not_holidays(tmp_path):
    write_images(tmp_path / "set", ["a/100000.jpg", "a/100001.jpg", "b/100002.jpg", "b/100003.jpg"])
    assert Dataset.load(tmp_path / "set").annotations is None


def test_ukbench_scores_follow_published_protocol(tmp_path):
    write_images(tmp_path / "ukbench/full", [f"ukbench{number:05}.jpg" for number in range(12)])
    report = evaluate(tmp_path / "ukbench", "hsiao")
    top_groups = [[int(name[-5:]) // 4 for name in rank_names(report, query)[:4]] for query in report.cases]
    assert report["hsiao"].scores["top-4"].tolist() == [
        groups.count(n // 4) for n, groups in enumerate(top_groups)
    ]
    assert (report.columns[0], len(top_groups)) == ("top-4", 12)


EXPECTED_GRADES = {
    ("0.jpg", (0.25, 0.25, 0.5, 0.5)): {"0.jpg": -1, "1.jpg": 1, "2.jpg": -1},
    ("1.jpg", (0, 0, 0.25, 0.5)): {"0.jpg": 1, "1.jpg": -1, "2.jpg": -1},
}


@pytest.fixture
def coco_file(tmp_path):
    """The second image was twice as large when its box was drawn. The last is not listed."""
    write_images(tmp_path / "coco/val2017", [f"{number}.jpg" for number in range(5)])
    sizes = [(48, 32), (96, 64), (48, 32), (48, 32)]
    document = {
        "images": [
            {"id": 7 + n, "file_name": f"{n}.jpg", "width": w, "height": h} for n, (w, h) in enumerate(sizes)
        ],
        "categories": [{"id": 18, "name": "dog"}],
        "annotations": [
            {"image_id": 7, "category_id": 18, "bbox": [12, 8, 12, 8], "iscrowd": "0"},
            {"image_id": 8, "category_id": 18, "bbox": [0, 0, 24, 32]},
            {"image_id": 9, "category_id": 18, "bbox": [0, 0, 12, 8], "iscrowd": 1},
        ],
    }
    (tmp_path / "coco/annotations").mkdir()
    (file := tmp_path / "coco/annotations/instances_val2017.json").write_text(json.dumps(document))
    return file


def test_coco_boxes_are_rescaled_and_crowds_are_junk(coco_file, get_grades_by_query):
    for source in coco_file, coco_file.parents[1]:
        report = evaluate(source, "hsiao")
        assert (get_grades_by_query(report), len(report.index)) == (EXPECTED_GRADES, 4)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"categories"', '"kinds"', "not a COCO file"),
        ('"image_id": 8', '"image_id": 80', "annotation 2: it needs a known image_id"),
        ('"dog"', '" "', "its class has no name"),
        ("[12, 8, 12, 8]", "[12, 8, 12]", "annotation 1"),
        ('"width": 96, "height": 64', '"width": 64, "height": 96', "the box is for 64 x 96"),
    ],
)
def test_load_reports_cause_of_invalid_coco_file(coco_file, old, new, message):
    coco_file.write_text(coco_file.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        Dataset.load(coco_file)


def test_voc_boxes_are_one_based_and_inclusive(tmp_path, get_grades_by_query):
    def format_object(corners, difficult=0):
        def format_box(corners):
            return "".join(
                f"<{n}>{c}</{n}>" for n, c in zip(["xmin", "ymin", "xmax", "ymax"], corners, strict=True)
            )

        part_element = f"<part><name>head</name><bndbox>{format_box((1, 1, 9, 9))}</bndbox></part>"
        object_fields = (
            f"<name>dog</name><difficult>{difficult}</difficult><bndbox>{format_box(corners)}</bndbox>"
        )
        return f"<object>{part_element}{object_fields}</object>"

    root = write_images(tmp_path / "VOC2007/JPEGImages", [f"{number}.jpg" for number in range(5)]).parent
    (root / "Annotations").mkdir()
    object_elements = [
        format_object((13, 9, 24, 16)),
        format_object((1, 1, 12, 16)),
        format_object((5, 5, 5, 5), 1),
        "",
        format_object((1, 1, 12, 16)),
    ]
    for number, objects in enumerate(object_elements):
        (root / f"Annotations/{number}.xml").write_text(f"<annotation>{objects}</annotation>")
    (root / "ImageSets/Main").mkdir(parents=True)
    (root / "ImageSets/Main/test.txt").write_text("0\n1\n2\n3\n")
    assert get_grades_by_query(evaluate(Dataset.load(root, split="test"), "hsiao")) == EXPECTED_GRADES
    assert len(evaluate(root, "hsiao").cases) == 3
    (root / "Annotations/3.xml").write_text("<annotation>")
    with pytest.raises(InputError, match=r"3\.xml: it cannot be read as XML"):
        Dataset.load(root)


def test_load_rejects_pickle(tmp_path):
    (file := tmp_path / "gnd_roxford5k.pkl").touch()
    with pytest.raises(InputError, match="is a pickle"):
        Dataset.load(file)
