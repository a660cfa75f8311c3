import shutil

import pytest

from cbirfw import Dataset, InputError, evaluate
from tests.scenes import make_patch_image, write_patch_images

LABELS = "image,class\n0.png,cat\n1.png,cat\n2.png,dog\n3.png,dog\n"
HEADER = "image,class,xmin,ymin,xmax,ymax\n"
BOXES = HEADER + "0.png,cat,0,0,12,8\n1.png,cat,0,0,48,32\n1.png,dog,24,16,36,32\n2.png,dog,0,0,2,2\n"


def load_annotations(file):
    return [annotation[1:] for annotation in Dataset.load(file).annotations]


def list_queries(dataset, **options):
    report = evaluate(dataset, "hsiao", **options)
    return [(image, report.collection.labels[label], box) for image, _, label, box in report.cases]


def test_evaluate_uses_subdirectories_as_classes(image_directory, caplog):
    for directory, seeds in {"a": [0], "a/deeper": [1], "alone": [2], ".": [3]}.items():
        write_patch_images(image_directory / directory, seeds)
    assert list_queries(image_directory) == [("a/0.png", "a", None), ("a/deeper/1.png", "a", None)]
    warning = "1 queries are omitted because no other image is relevant to them; the first has label 'alone'"
    assert warning in caplog.text


def test_csv_labels_give_same_estimates_as_class_directories(demo_directory, report, tmp_path):
    rows = [f"{demo_directory / path},{path.split('/')[0]}" for path in report.index.paths]
    (file := tmp_path / "labels.csv").write_text("\n".join(["image,class", *rows]))
    csv_report = evaluate(file, ["hsiao", "tian"], k=10)
    assert csv_report.overall_estimates == report.overall_estimates
    assert csv_report.provenance["data"] == report.provenance["data"]


def test_image_with_blank_class_is_distractor(write_csv):
    report = evaluate(write_csv(LABELS + "4.png,").parent, "hsiao", k=4)
    assert (len(report.index), len(report.cases), report["hsiao"]["P@4"]) == (5, 4, 0.25)


def test_dataset_root_is_common_directory_of_images(write_csv, image_directory):
    file = write_csv(LABELS.replace("\n", "\nphotos\\pets\\", 4))
    shutil.move(image_directory, image_directory.parent / "photos" / "pets")
    assert Dataset.load(file).folder == image_directory.parent / "photos" / "pets"
    assert list_queries(file)[0] == ("0.png", "cat", None)


def test_labels_csv_overrides_subdirectories(image_directory):
    write_patch_images(image_directory / "train", [0, 1])
    write_patch_images(image_directory / "test", [2, 3])
    (image_directory / "labels.csv").write_text("file,label\ntrain/0.png,x\ntest/2.png,x\ntrain/1.png,y")
    assert list_queries(image_directory) == [("test/2.png", "x", None), ("train/0.png", "x", None)]


def test_box_area_selects_box_queries(write_csv):
    file = write_csv(BOXES, "boxes.csv")
    assert list_queries(file.parent) == [
        ("0.png", "cat", (0, 0, 0.25, 0.25)),
        ("1.png", "dog", (0.5, 0.5, 0.75, 1)),
    ]
    assert len(list_queries(Dataset.load(file, box_area=(0, 1)))) == 4
    assert list_queries(file, queries=[("1.png", (0, 0, 1, 1))]) == [("1.png", "cat", (0, 0, 1, 1))]
    assert Dataset.load(file).name == file.parent.name


def test_load_normalizes_box_by_exif_rotated_size(write_csv, image_directory):
    image = make_patch_image(9, (48, 32))
    (exif := image.getexif())[0x0112] = 6
    image.save(image_directory / "rotated.jpg", exif=exif)
    assert list_queries(write_csv(BOXES + "rotated.jpg,cat,0,36,16,48"))[-1][2] == (0, 0.75, 0.5, 1)


def test_evaluate_skips_and_counts_undecodable_image(write_csv, image_directory):
    (image_directory / "broken.png").write_bytes(b"not an image")
    assert "4 images (1 files skipped)" in str(evaluate(write_csv(LABELS + "broken.png,cat"), "hsiao"))


def test_fingerprint_depends_on_content_and_labels_but_not_file_names(write_csv, image_directory):
    def compute_fingerprint(labels):
        return evaluate(write_csv(labels), "hsiao").provenance["data"]["fingerprint"]

    original = compute_fingerprint(LABELS)
    assert compute_fingerprint(LABELS + "4.png,dog") != original
    (image_directory / "0.png").rename(image_directory / "z.png")
    assert compute_fingerprint(renamed := LABELS.replace("0.png", "z.png")) == original
    make_patch_image(9).save(image_directory / "z.png")
    assert compute_fingerprint(renamed) != original


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + BOXES.replace("\n", "\r\n"),
        BOXES.replace("\n", "\r"),
        BOXES.replace(",", "\t"),
        BOXES.replace(",", ", "),
        BOXES.replace(",", ";").replace(";12", ";12,0"),
        "My boxes\n\n" + BOXES.replace("\n", "\n,,,,,\n"),
        BOXES.replace(HEADER, "File name,Label,x_min,y_min,X max,Y max\n"),
        BOXES.replace("\n", ",a note\n"),
        BOXES.replace("1.png,cat", '"1.png"," CAT "'),
        BOXES.replace("1.png,cat", "1.png,\uff43\uff41\uff54."),
        BOXES + HEADER,
        BOXES.replace("\n", ',"a note,\nin two lines"\n').replace(',"a note,\nin two lines"', ",note", 1),
    ],
    ids=repr,
)
def test_load_accepts_csv_formatting_variants(write_csv, text):
    assert load_annotations(write_csv(text)) == load_annotations(write_csv(BOXES))


@pytest.mark.parametrize(
    ("header", "row", "options"),
    [
        ("x1,y1,x2,y2", "12,8,24,32", {}),
        ("x0,y0,x1,y1", "12,8,24,32", {}),
        ("x,y,w,h", "12,8,12,24", {}),
        ("left,top,width,height", "12,8,12,24", {}),
        ("width,height,xmin,ymin,xmax,ymax", "48,32,12,8,24,32", {}),
        ("xmin,ymin,xmax,ymax", "13,9,24,32", {"one_based": True}),
        ("x,y,w,h", "13,9,12,24", {"one_based": True}),
        ("a,b,c,d", "12,8,12,24", {"columns": {"x": "a", "y": "b", "width": "c", "height": "d"}}),
    ],
)
def test_load_accepts_box_column_aliases(write_csv, header, row, options):
    (annotation,) = Dataset.load(write_csv(f"image,class,{header}\n0.png,cat,{row}"), **options).annotations
    assert annotation.box == (0.25, 0.25, 0.5, 1)


def test_load_applies_columns_and_encoding(write_csv):
    file = write_csv("Bild;Art;label;Ort\n0.png;Bär;x;Köln\n1.png;Bär;y;Bonn\n2.png;Uhu;y;".encode("cp1252"))
    dataset = Dataset.load(file, columns={"image": "bild", "class": "Art"}, encoding="cp1252")
    assert list_queries(dataset) == [("0.png", "Bär", None), ("1.png", "Bär", None)]
    assert "Columns ignored: label, Ort." in str(evaluate(dataset, "hsiao"))


def test_load_lists_all_invalid_rows_or_skips_them(write_csv, caplog):
    file = write_csv(BOXES + "9.png,dog,0,0,8,8\n3.png,dog,0,0,wide,8\n4.png,dog,0,0,99,8\n")
    with pytest.raises(InputError, match="3 bad row") as error:
        Dataset.load(file)
    assert all(f"line {line}:" in str(error.value) for line in (6, 7, 8))
    report = evaluate(Dataset.load(file, skip_bad_rows=True), "hsiao")
    assert report.index.paths == ("0.png", "1.png", "2.png")
    assert "3 bad rows were skipped" in str(report)
    assert caplog.text.count("skipped labels.csv, line") == 3


@pytest.mark.parametrize("rows", ['1.png,"cat\n2.png,dog\n3.png,dog', '1.png,"cat\n2.png,dog\n3.png,dog"\n'])
def test_load_rejects_unclosed_quote_despite_skip_bad_rows(write_csv, rows):
    with pytest.raises(InputError, match="line 3: a quote is not closed"):
        Dataset.load(write_csv(f"image,class\n0.png,cat\n{rows}"), skip_bad_rows=True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("0.png,cat", "has no header"),
        ("image,class\n", "no rows"),
        ("image,class,label\n0.png,a,b", "two columns"),
        ("image,class,xmin,ymin\n", "no column xmax"),
        (LABELS.encode("utf-16"), "not UTF-8"),
        (LABELS + ",cat", "line 6: the image is empty"),
        (LABELS + "4.png,cat,dog", "line 6: more cells"),
        (LABELS + "9.png,cat", r"line 6: there is no '9\.png'"),
        ("image,class\n9.png,cat", r"line 2: there is no '9\.png'"),
        ("image,class,grade\n0.png,cat,-1", "must be a non-negative number"),
        ("image,class,x,y,w\n0.png,cat,1,1,1", "no column h"),
        ("image,class,junk\n0.png,cat,perhaps", "junk must be 1 or 0"),
        ("image,class,split\n0.png,cat,train\n1.png,cat,test", "splits 'train', 'test'"),
        ("image,class,split\n0.png,cat,query\n1.png,cat,test", "line 3: the split 'test' is neither"),
        ("image,class,split\n0.png,cat,query", "no image for the database"),
        ("query,image,relevance\n0.png,1.png,1\n0.png,1.png,0", "line 3: .*line 2 gives"),
        ("query,image,score\n0.png,1.png,0", "--column relevance=NAME"),
        ("query,image,relevance\n0.png,1.png,", "the relevance is empty"),
        ("image,class\n0.png,cat\n1.png,dog", "a class needs two images"),
        (BOXES + "3.png,dog,0,0,wide,8", "line 6: the xmax 'wide' is not a number"),
        (BOXES + '3.png,dog,0,0,"1,200",8', "ambiguous"),
        (BOXES + "3.png,dog,0.1,0.1,0.5,0.5", "give pixels"),
        (BOXES + "3.png,dog,0,0,96,8", "outside the image of 48 x 32"),
        (BOXES + "3.png,dog,20,20,10,10", "is empty"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_evaluate_reports_cause_of_invalid_csv(write_csv, content, message):
    with pytest.raises(InputError, match=message):
        evaluate(write_csv(content), "hsiao")


def test_evaluate_rejects_missing_directory_or_missing_classes(image_directory):
    with pytest.raises(InputError, match="does not exist"):
        evaluate(image_directory / "absent", "hsiao")
    with pytest.raises(InputError, match="two or more classes"):
        evaluate(write_patch_images(image_directory, range(3)), "hsiao")
