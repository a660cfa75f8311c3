"""COCO, PASCAL VOC and YOLO annotations, and class directories, in the layouts that tools export."""

import json
import shutil

import pytest

from cbirfw import Dataset, InputError, evaluate
from cbirfw.cli import main
from tests.scenes import make_patch_image, write_patch_images

CLASS_NAMES = ["car", "cat"]
BOX = (0.25, 0.25, 0.5, 0.75)
SPLITS = {"train": range(4), "valid": range(4, 8)}
YAML_NAMES = "names: [car, cat]\n"
CLASS_LIST = "car\ncat\n"


def write_text(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text, "utf-8")
    return file


def format_coco(file_names, bbox=(12, 8, 12, 16)):
    """`file_names` maps image numbers to names. Even numbers are cars, and odd numbers are cats."""
    return json.dumps(
        {
            "images": [
                {"id": n, "file_name": name, "width": 48, "height": 32} for n, name in file_names.items()
            ],
            "annotations": [{"image_id": n, "category_id": n % 2, "bbox": bbox} for n in file_names],
            "categories": [{"id": n, "name": name} for n, name in enumerate(CLASS_NAMES)],
        }
    )


def format_voc(number, file_name=""):
    box = "<bndbox><xmin>13</xmin><ymin>9</ymin><xmax>24</xmax><ymax>24</ymax></bndbox>"
    objects = f"<object><name>{CLASS_NAMES[number % 2]}</name>{box}</object>"
    return f"<annotation><filename>{file_name}</filename>{objects}</annotation>"


def write_export(root, image_template, annotation_template, name_template="", other_files=None):
    """Write eight images and their annotations. The templates take `n`, `split` and `label`."""
    coco_files = {}
    for split, numbers in SPLITS.items():
        for number in numbers:
            fields = {"n": number, "split": split, "label": CLASS_NAMES[number % 2]}
            (image := root / image_template.format(**fields)).parent.mkdir(parents=True, exist_ok=True)
            make_patch_image(number, (48, 32)).save(image)
            file, name = root / annotation_template.format(**fields), name_template.format(**fields)
            if file.suffix == ".json":
                coco_files.setdefault(file, {})[number] = name
            elif file.suffix == ".xml":
                write_text(file, format_voc(number, name))
            elif file.suffix == ".txt":
                write_text(file, f"{number % 2} 0.375 0.5 0.25 0.5\n")
    for file, file_names in coco_files.items():
        write_text(file, format_coco(file_names))
    for name, text in (other_files or {}).items():
        write_text(root / name, text)
    return root


def load_objects(source, **options):
    """Return (image number, label, box) for each labelled annotation."""
    annotations = [
        annotation for annotation in Dataset.load(source, **options).annotations if annotation.label
    ]
    return sorted(
        (int(annotation.image.rpartition(".")[0][-1]), annotation.label, annotation.box)
        for annotation in annotations
    )


def list_expected_objects(numbers=range(8), box=BOX):
    return [(number, CLASS_NAMES[number % 2], box) for number in numbers]


def format_image_list(template, split):
    return "".join(template.format(n=number, split=split) + "\n" for number in SPLITS[split])


SPLIT_LAYOUTS = {
    "roboflow-coco": ("{split}/{n}.jpg", "{split}/_annotations.coco.json", "{n}.jpg"),
    "fiftyone-zoo-coco": ("{split}/data/{n}.jpg", "{split}/labels.json", "{n}.jpg"),
    "coco-mirrored": ("images/{split}/{n}.jpg", "annotations/{split}/coco.json", "{n}.jpg"),
    "roboflow-voc": ("{split}/p_jpg.rf.a{n}.jpg", "{split}/p_jpg.rf.a{n}.xml", "p_jpg.rf.a{n}.jpg"),
    "voc-in-splits": ("{split}/images/{n}.png", "{split}/annotations/{n}.xml", "stale.jpg"),
    "voc-suffixed-splits": ("{split}_images/{n}.JPG", "{split}_xml/{n}.xml"),
    "cvat-voc": (
        "JPEGImages/day {n}/photo {n}.jpg",
        "Annotations/day {n}/photo {n}.xml",
        "day {n}/photo {n}.jpg",
        {f"ImageSets/Main/{s}.txt": format_image_list("day {n}/photo {n}", s) for s in SPLITS},
    ),
    "vocdevkit": (
        "VOC2007/JPEGImages/{n}.jpg",
        "VOC2007/Annotations/{n}.xml",
        "{n}.jpg",
        {f"VOC2007/ImageSets/Main/{s}.txt": format_image_list("{n} -1", s) for s in SPLITS},
    ),
    "roboflow-yolo": (
        "{split}/images/{n}.jpg",
        "{split}/labels/{n}.txt",
        "",
        {
            "data.yaml": "train: ../train/images\nval: ../valid/images\ntest: ../test/images\n" + YAML_NAMES,
            "README.roboflow.txt": "8 images\n",
        },
    ),
    "roboflow-darknet": (
        "{split}/{n}.jpg",
        "{split}/{n}.txt",
        "",
        {f"{split}/_darknet.labels": CLASS_LIST for split in SPLITS},
    ),
    "ultralytics": (
        "images/{split}/{n}.jpg",
        "labels/{split}/{n}.txt",
        "",
        {"pets.yaml": "path: /absent\ntrain: images/train\nval: [images/valid]\nnames:\n 0: car\n 1: cat"},
    ),
    "cvat-ultralytics": (
        "images/all/{n}.jpg",
        "labels/all/{n}.txt",
        "",
        {"data.yaml": "path: .\ntrain: a.txt\nval: b.txt\n" + YAML_NAMES}
        | {
            f"{f}.txt": format_image_list("data/images/all/{n}.jpg", s)
            for f, s in zip("ab", SPLITS, strict=True)
        },
    ),
    "cvat-darknet": (
        "obj_{split}_data/{n}.jpg",
        "obj_{split}_data/{n}.txt",
        "",
        {"obj.names": CLASS_LIST, "obj.data": "classes = 2\n"}
        | {f"{s}.txt": format_image_list("data/obj_{split}_data/{n}.jpg", s) for s in SPLITS},
    ),
}
UNSPLIT_LAYOUTS = {
    "cvat-coco": ("images/default/{n}.jpg", "annotations/instances_default.json", "{n}.jpg"),
    "fiftyone-coco": ("data/{n}.jpg", "labels.json", "{n}.jpg"),
    "coco-other-directory": ("shots/{n}.jpg", "export/coco.json", "{n}.jpg"),
    "coco-nested": ("batch{n}/{n}.jpg", "coco.json", "batch{n}/{n}.jpg"),
    "label-studio-coco": ("images/ab-{n}.jpg", "result.json", "..\\..\\media\\upload\\2\\ab-{n}.jpg"),
    "label-studio-local-files": ("images/p {n}.jpg", "result.json", "/data/local-files/?d=set/p%20{n}.jpg"),
    "coco-urls": ("images/{n}.jpg", "result.json", "s3://bucket/set/{n}.jpg?version=2"),
    "coco-windows-paths": ("images/{split}/{n}.jpg", "result.json", "C:\\set\\{split}\\{n}.jpg"),
    "labelimg-voc": ("{n}.jpg", "{n}.xml", "{n}.jpg"),
    "labelimg-voc-batches": ("day{n}/{n}.jpg", "day{n}/{n}.xml", "{n}.jpg"),
    "labelimg-voc-save-directory": ("shots/{n}.jpg", "output/{n}.xml", "{n}.jpg"),
    "label-studio-voc": ("images/{n}.jpg", "Annotations/{n}.xml", "{n}.jpg"),
    "fiftyone-voc": ("data/{n}.jpg", "labels/{n}.xml", "{n}.jpg"),
    "voc-renamed-xml": ("images/{n}.jpg", "Annotations/task-{n}.xml", "{n}.jpg"),
    "labelimg-yolo-one-class-list": (
        "{split}/{n}.jpg",
        "{split}/{n}.txt",
        "",
        {"train/classes.TXT": CLASS_LIST},
    ),
    "labelimg-yolo": ("{n}.jpg", "{n}.txt", "", {"classes.txt": CLASS_LIST}),
    "labelimg-yolo-save-directory": ("shots/{n}.jpg", "out/{n}.txt", "", {"out/classes.txt": CLASS_LIST}),
    "label-studio-yolo": (
        "images/{n}.jpg",
        "labels/{n}.txt",
        "",
        {"classes.txt": CLASS_LIST, "notes.json": "{}"},
    ),
    "fiftyone-yolov4": (
        "data/{n}.jpg",
        "data/{n}.txt",
        "",
        {"obj.names": CLASS_LIST, "images.txt": "data/0.jpg"},
    ),
}
LAYOUTS = SPLIT_LAYOUTS | UNSPLIT_LAYOUTS


@pytest.mark.parametrize("layout", LAYOUTS)
def test_load_reads_exported_layout(tmp_path, layout, caplog):
    assert load_objects(write_export(tmp_path, *LAYOUTS[layout])) == list_expected_objects()
    assert not caplog.text


@pytest.mark.parametrize("layout", SPLIT_LAYOUTS)
def test_load_selects_split(tmp_path, layout):
    write_export(tmp_path, *LAYOUTS[layout])
    for split in "val", "valid":
        assert load_objects(tmp_path, split=split) == list_expected_objects(SPLITS["valid"])
    with pytest.raises(InputError, match="has no split 'test'"):
        Dataset.load(tmp_path, split="test")


@pytest.mark.parametrize("layout", ["roboflow-coco", "roboflow-voc", "roboflow-yolo"])
def test_evaluate_merges_splits_and_reports_them(tmp_path, layout):
    report = evaluate(write_export(tmp_path / "export", *LAYOUTS[layout]), "hsiao")
    assert (len(report.index), len(report.cases), report.collection.labels) == (8, 8, CLASS_NAMES)
    assert "split train + valid" in str(report)


@pytest.mark.parametrize("layout", ["roboflow-coco", "roboflow-voc", "roboflow-yolo"])
def test_load_reads_one_split_directory(tmp_path, layout):
    assert load_objects(write_export(tmp_path, *LAYOUTS[layout]) / "train") == list_expected_objects(range(4))


@pytest.mark.parametrize("layout", ["fiftyone-coco", "fiftyone-voc", "fiftyone-yolov4"])
def test_load_finds_images_elsewhere_only_with_images_option(tmp_path, layout):
    root = write_export(tmp_path / "a/export", *LAYOUTS[layout])
    (image_directory := tmp_path / "moved").mkdir()
    for image in root.glob("data/*.jpg"):
        shutil.move(image, image_directory)
    with pytest.raises(InputError, match="--images"):
        Dataset.load(root)
    assert load_objects(root, images=image_directory) == list_expected_objects()


@pytest.mark.parametrize("suffix", ["xml", "txt"])
def test_load_keeps_equal_names_in_different_splits_apart(tmp_path, suffix):
    for number, split in enumerate(SPLITS):
        write_patch_images(tmp_path / "images" / split, [0])
        text = format_voc(number) if suffix == "xml" else f"{number} 0.5 0.5 0.2 0.2"
        write_text(tmp_path / f"labels/{split}/0.{suffix}", text)
    write_text(tmp_path / "classes.txt", CLASS_LIST)
    labels = {annotation.image: annotation.label for annotation in Dataset.load(tmp_path).annotations}
    assert labels == {
        str(tmp_path / "images/train/0.png"): "car",
        str(tmp_path / "images/valid/0.png"): "cat",
    }


def test_load_asks_for_split_among_coco_files_in_one_directory(tmp_path):
    write_export(tmp_path, "images/{split}/{n}.jpg", "annotations/{split}.json", "{n}.jpg")
    with pytest.raises(InputError, match="--split: train, valid"):
        Dataset.load(tmp_path)
    assert load_objects(tmp_path, split="valid") == list_expected_objects(SPLITS["valid"])


def test_load_refuses_two_coco_files_for_one_image(tmp_path):
    write_export(tmp_path, *LAYOUTS["fiftyone-coco"], {"predicted/coco.json": format_coco({0: "0.jpg"})})
    with pytest.raises(InputError, match=r"both .*labels\.json and .*coco\.json list"):
        Dataset.load(tmp_path)


def test_load_does_not_map_two_server_paths_to_one_file(tmp_path):
    write_patch_images(tmp_path / "images", [0, 1])
    write_text(tmp_path / "result.json", format_coco({0: "/a/0.png", 1: "/a/1.png", 2: "/b/1.png"}))
    with pytest.raises(InputError, match=r"there is no '/b/1\.png'"):
        Dataset.load(tmp_path)


def test_load_reports_voc_file_without_image(tmp_path):
    (write_export(tmp_path, *LAYOUTS["voc-in-splits"]) / "train/images/0.png").unlink()
    with pytest.raises(InputError, match=r"train/annotations/0\.xml: there is no image"):
        Dataset.load(tmp_path)


@pytest.mark.parametrize("bbox", [[12, 8, 1.03, 0], [12, 8, 0, 9], [0, 0, 0, 0]])
def test_zero_area_coco_box_labels_its_image_but_is_no_query(tmp_path, bbox, get_grades_by_query):
    record = json.loads(format_coco({number: f"{number}.png" for number in range(4)}))
    record["annotations"][2]["bbox"] = bbox
    file = write_text(write_patch_images(tmp_path / "coco", range(4)) / "labels.json", json.dumps(record))
    grades = get_grades_by_query(evaluate(file, "hsiao"))
    assert {name for name, _ in grades} == {"0.png", "1.png", "3.png"}
    assert grades["0.png", BOX] == {"0.png": -1, "2.png": 1}


def test_load_names_exif_rotation_if_sizes_are_swapped(tmp_path):
    image = make_patch_image(0, (48, 32))
    (exif := image.getexif())[0x0112] = 6
    image.save(tmp_path / "0.jpg", exif=exif)
    write_text(tmp_path / "result.json", format_coco({0: "0.jpg"}))
    with pytest.raises(InputError, match="EXIF rotation"):
        Dataset.load(tmp_path)


def write_yolo_image(root, label_text, config_text=YAML_NAMES):
    write_patch_images(root / "images", [0])
    write_text(root / "labels/0.txt", label_text)
    return write_text(root / "data.yaml", config_text)


@pytest.mark.parametrize(
    ("line", "config_text"),
    [
        ("0 0.375 0.5 0.25 0.5 0.93", YAML_NAMES),
        ("\ufeff0.0\t3.75e-01\t.5\t0,25\t0.5\r\n\r\n", YAML_NAMES),
        ("0 0.25 0.25 0.5 0.3 0.4 0.75", YAML_NAMES),
        ("0 0.25 0.25 0.5 0.25 0.5 0.75 0.25 0.75 17", YAML_NAMES),
        ("0 0.375 0.5 0.25 0.5 0.1 0.1 2 0.9 0.9 2", YAML_NAMES + "kpt_shape: [2, 3]"),
    ],
    ids=["confidence", "number-formats", "polygon", "oriented-box-with-track", "pose"],
)
def test_load_reads_yolo_line(tmp_path, line, config_text):
    assert load_objects(write_yolo_image(tmp_path, line, config_text)) == list_expected_objects([0])


@pytest.mark.parametrize(
    ("line", "config_text", "message"),
    [
        ("2 0.5 0.5 0.2 0.2", YAML_NAMES, r"0\.txt, line 2: the class ID 2 has no name in data\.yaml"),
        ("car 0.5 0.5 0.2 0.2", YAML_NAMES, "the class ID 'car' is not a number"),
        ("0 0.5 0.5", YAML_NAMES, "at least 4 coordinates"),
        ("0 24 16 10 10", YAML_NAMES, "outside the range of 0 to 1"),
        ("", "names: [car", "not valid YAML"),
        ("", "names: car", "needs `names`"),
    ],
)
def test_load_names_yolo_error(tmp_path, line, config_text, message):
    write_yolo_image(tmp_path, f"0 0.5 0.5 0.2 0.2\n{line}", config_text)
    with pytest.raises(InputError, match=message):
        Dataset.load(tmp_path)


@pytest.mark.parametrize(
    ("config_text", "expected_label"),
    [("names: [no]", "no"), ("names: [cafe\u0301\xa0x]", "caf\xe9 x"), ("", "0")],
)
def test_yolo_label_is_yaml_text_or_class_id(tmp_path, config_text, expected_label):
    write_yolo_image(tmp_path, "0 0.375 0.5 0.25 0.5", config_text)
    assert load_objects(tmp_path) == [(0, expected_label, BOX)]


def test_yolo_uses_the_class_list_of_each_directory(tmp_path):
    class_lists = {"train/classes.txt": CLASS_LIST, "valid/classes.txt": "cat\ncar\n"}
    write_export(tmp_path, "{split}/{n}.jpg", "{split}/{n}.txt", "", class_lists)
    assert [label for _, label, _ in load_objects(tmp_path)] == ["car", "cat"] * 2 + ["cat", "car"] * 2
    write_text(write_patch_images(tmp_path / "test", [8]) / "8.txt", "0 0.5 0.5 0.2 0.2")
    with pytest.raises(InputError, match=r"test has no classes\.txt"):
        Dataset.load(tmp_path)


def test_yolo_includes_background_images_but_not_unlabelled_directories(tmp_path):
    write_export(tmp_path, *LAYOUTS["roboflow-yolo"])
    write_patch_images(tmp_path / "train/images", [8])
    write_patch_images(tmp_path / "test/images", [9])
    names = {annotation.image.rpartition("/")[2] for annotation in Dataset.load(tmp_path).annotations}
    assert names == {*(f"{number}.jpg" for number in range(8)), "8.png"}


@pytest.mark.parametrize(
    "template",
    [
        "{split}/{label}/{n}.jpg",
        "data/{split}_set/{label}/{n}.jpg",
        "seg_{split}/seg_{split}/{label}/{n}.jpg",
        "{split}/images/{label}/deeper/{n}.jpg",
    ],
)
def test_load_reads_class_directories_in_splits(tmp_path, template):
    write_export(tmp_path, template, "none")
    assert load_objects(tmp_path) == list_expected_objects(box=None)
    assert load_objects(tmp_path, split="val") == list_expected_objects(SPLITS["valid"], None)


@pytest.mark.parametrize("directory", ["test", "test/unknown"])
def test_load_omits_split_without_class_directories(tmp_path, directory):
    write_export(tmp_path, "{split}/{label}/{n}.jpg", "none")
    (tmp_path / "valid/cat").rename(tmp_path / "valid/Cat")
    write_patch_images(tmp_path / directory, [8])
    assert len(Dataset.load(tmp_path).annotations) == 8
    assert load_objects(tmp_path) == list_expected_objects(box=None)


def test_load_does_not_use_images_and_masks_as_classes(tmp_path):
    for split, numbers in SPLITS.items():
        write_patch_images(tmp_path / "images" / split, numbers)
        write_patch_images(tmp_path / "masks" / split, numbers)
    with pytest.raises(InputError, match="has the splits images/train, images/valid"):
        Dataset.load(tmp_path)


def test_load_reads_csv_file_of_each_split(tmp_path):
    header = "filename,width,height,class,xmin,ymin,xmax,ymax\n"
    for split, numbers in SPLITS.items():
        rows = "".join(f"{number}.png,48,32,{CLASS_NAMES[number % 2]},12,8,24,24\n" for number in numbers)
        write_text(write_patch_images(tmp_path / split, numbers) / "_annotations.csv", header + rows)
    assert load_objects(tmp_path) == list_expected_objects()


@pytest.mark.parametrize("template", ["{split}/{n}.jpg", "{split}/images/{n}.jpg", "{split}2017/{n}.jpg"])
def test_splits_are_classes_only_on_request(tmp_path, template, capsys):
    root = write_export(tmp_path / "export", template, "none", "", {"annotations.xml": "<annotations/>"})
    assert main(["evaluate", str(root), "--method", "hsiao"]) == 1
    assert "--format classes" in capsys.readouterr().err
    assert main(["evaluate", str(root), "--method", "hsiao", "--format", "classes"]) == 0


@pytest.mark.parametrize(
    "names", [["bus", "train"], ["bullet_train", "test_tube", "cat"], ["train_station", "train_interior"]]
)
def test_class_names_with_split_words_stay_classes(tmp_path, names):
    for name in names:
        write_patch_images(tmp_path / name, [0, 1])
    assert Dataset.load(tmp_path).annotations is None


@pytest.mark.parametrize(
    "files",
    [
        {"a/0.xml": format_voc(0)},
        {"a/0.txt": "0 0.5 0.5 0.2 0.2"},
        {"orphan.txt": "0 0.5 0.5 0.2 0.2"},
        {"a/0.txt": "2 cats", "a/1.txt": "9 175 160 239 162", "a/0.png.json": '{"title": "0.png"}'},
    ],
    ids=str,
)
def test_stray_annotation_files_do_not_replace_class_directories(tmp_path, files):
    for name in "ab":
        write_patch_images(tmp_path / name, [0, 1])
    for name, text in files.items():
        write_text(tmp_path / name, text)
    assert Dataset.load(tmp_path).annotations is None


def test_format_selects_annotations_inside_class_directories(tmp_path, caplog):
    write_export(tmp_path, "{label}s/{n}.jpg", "{label}s/{n}.xml")
    assert Dataset.load(tmp_path).annotations is None
    assert "--format selects its PASCAL VOC annotations" in caplog.text
    assert load_objects(tmp_path, format="voc") == list_expected_objects()
    with pytest.raises(InputError, match="no annotations of the format 'coco'"):
        Dataset.load(tmp_path, format="coco")
    with pytest.raises(InputError, match="choose from classes, voc, coco, yolo"):
        Dataset.load(tmp_path, format="kitti")
