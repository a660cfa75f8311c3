"""The selection of an experiment's database images, queries and relevance judgements."""

import shutil

import numpy as np
import pytest

from cbirfw import Dataset, Index, System, User, evaluate
from tests.scenes import make_patch_image, write_patch_images


def test_listed_subset_scores_like_directory_of_same_images(demo_directory, report, tmp_path):
    listed_paths = report.index.paths[::3]
    for path in listed_paths:
        (tmp_path / "copy" / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(demo_directory / path, tmp_path / "copy" / path)
    rows = [f"{demo_directory / path},{path.split('/')[0]}" for path in listed_paths]
    (file := tmp_path / "test.csv").write_text("\n".join(["image,class", *rows]))
    assert (
        evaluate(file, "classic", k=3).overall_estimates
        == evaluate(tmp_path / "copy", "classic", k=3).overall_estimates
    )


def test_evaluate_indexes_no_unlisted_image_of_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("CBIRFW_HOME", str(tmp_path / "data"))
    for name, seeds in {"cats": [0, 1], "work/dogs": [2, 3], "private": [4, 5]}.items():
        write_patch_images(tmp_path / name, seeds)
    rows = "image,class\ncats/0.png,cat\ncats/1.png,cat\nwork/dogs/2.png,dog\nwork/dogs/3.png,dog"
    (tmp_path / "labels.csv").write_text(rows)
    report = evaluate(tmp_path / "labels.csv", "hsiao")
    report.save(tmp_path / "report.html")
    assert len(report.index) == 4
    assert "private" not in (tmp_path / "report.html").read_text()


def test_evaluate_keeps_index_at_path_and_scores_only_listed_images(image_directory, tmp_path):
    write_patch_images(image_directory / "train", range(10, 14))
    write_patch_images(image_directory / "test", range(4))
    index = Index.build(image_directory, method="hsiao")
    method = index.add_features("mine", index.paths, np.array([[0], [9], [20], [29], [1], [2], [21], [22]]))
    rows = [f"images/test/{number}.png,{number // 2}" for number in range(4)]
    (file := tmp_path / "test.csv").write_text("\n".join(["image,class", *rows]))
    report = evaluate(file, method, k=1, path=index.path, user=User(rounds=1, page_size=1))
    assert (report[method]["P@1"], report[method]["found/seen"], len(Index.open(image_directory))) == (
        1,
        0.5,
        8,
    )
    assert "The index has 4 more images" in str(report)
    assert "train" not in report.to_html() + report.to_trec()


@pytest.mark.parametrize("method", ["hsiao", "classic"])
def test_crop_query_ignores_pixels_outside_the_box(write_csv, tmp_path, method):
    canvas = make_patch_image(1, (192, 128))
    canvas.paste(make_patch_image(3, (48, 32)), (96, 64))
    canvas.save(query := write_patch_images(tmp_path / "queries", []) / "pasted.png")
    rows = [f"{query},{number}.png,{int(number == 3)},96,64,144,96" for number in range(5)]
    file = write_csv("\n".join(["query,image,relevance,x0,y0,x1,y1", *rows]))
    report = evaluate(file, method, crop_query=True)
    expected_rows = report.index.search(make_patch_image(3, (48, 32))).ranking(5).rows
    assert report[method].scores["top"][0, :5].tolist() == expected_rows.tolist()
    assert "Each query image was cropped to its box." in str(report)


def test_distractors_are_searched_but_never_relevant(write_csv, image_directory, tmp_path):
    distractor_directory = write_patch_images(tmp_path / "elsewhere" / "flickr", [8, 9])
    for source in (
        write_csv("image,class\n0.png,a\n1.png,a\n2.png,b"),
        write_patch_images(tmp_path / "classes/a", [0, 1]).parent,
    ):
        write_patch_images(tmp_path / "classes/b", [2])
        report = evaluate(Dataset.load(source, distractors=distractor_directory), "hsiao", k=4)
        assert (len(report.index), len(report.cases), report["hsiao"]["P@4"]) == (5, 2, 0.25)
        assert report.collection.labels == ["a", "b"]


def test_explicit_queries_are_not_indexed_and_may_be_external(write_csv, tmp_path, get_grades_by_query):
    external_query = write_patch_images(tmp_path / "queries", [1]) / "1.png"
    rows = f"{external_query},a,query,0,0,48,16\n4.png,b,Query\n"
    rows += "0.png,a,database\n1.png,a,gallery\n2.png,b,database\n3.png,,database"
    report = evaluate(
        write_csv("image,class,split,x1,y1,x2,y2\n" + rows),
        System("tian", match="same"),
        k=1,
        user=User(rounds=1),
    )
    assert report.index.paths == ("0.png", "1.png", "2.png", "3.png")
    assert get_grades_by_query(report) == {
        ("1.png", (0, 0, 1, 0.5)): {"0.png": 1, "1.png": 1},
        ("4.png", None): {"2.png": 1},
    }
    assert report[report.baseline].scores["top"][1, 0] == 1
    assert "Queries: 1 boxes and 1 whole images, all apart from the database." in str(report)
    assert str(tmp_path) not in report.to_html()
    assert evaluate(report.collection.dataset, "tian", queries=[external_query]).cases == report.cases[1:]


def test_junk_image_does_not_affect_scores(write_csv):
    rows = "image,class,junk\n0.png,a,0\n1.png,a,\n2.png,b,no\n3.png,b,0\n"
    options = {"k": [1, 2], "user": User(rounds=1, page_size=1)}
    with_junk, without_junk = (
        evaluate(write_csv(text), "hsiao", **options) for text in (rows + "4.png,a,1", rows)
    )
    assert with_junk.overall_estimates == without_junk.overall_estimates
    assert "Database: 5 images, 0 unlabelled, 1 junk." in str(with_junk)
    assert "4.png" not in with_junk.to_trec() + with_junk.to_qrels()


def test_junk_box_applies_only_to_its_class(write_csv, get_grades_by_query):
    rows = ["0.png,a,0", "1.png,a,0", "1.png,a,1", "2.png,a,1", "3.png,b,0", "4.png,b,0"]
    file = write_csv("\n".join(["image,class,difficult,x,y,w,h", *(f"{row},0,0,12,8" for row in rows)]))
    grades_by_name = {
        name: grades for (name, _), grades in get_grades_by_query(evaluate(file, "hsiao")).items()
    }
    assert grades_by_name.keys() == {"0.png", "1.png", "3.png", "4.png"}
    assert grades_by_name["0.png"] == {"0.png": -1, "1.png": 1, "2.png": -1}
    assert grades_by_name["3.png"] == {"3.png": -1, "4.png": 1}


@pytest.mark.parametrize(("count_query", "self_grade"), [(False, -1), (True, 1)])
def test_per_query_judgements_set_grades(write_csv, get_grades_by_query, count_query, self_grade):
    rows = "0.png,1.png,2\n0.png,2.png,0\n0.png,3.png,JUNK\n1.png,2.png,0.5\n1.png,3.png,0\n4.png,1.png,0"
    report = evaluate(write_csv("query,image,relevance\n" + rows), "hsiao", count_query=count_query)
    assert get_grades_by_query(report) == {
        ("0.png", None): {"1.png": 2, "3.png": -1},
        ("1.png", None): {"1.png": self_grade, "2.png": 0.5},
    }
    assert "1 queries with no relevant image were left out." in str(report)


def test_each_box_of_query_image_is_separate_query(write_csv, get_grades_by_query):
    file = write_csv("query,image,relevance,x,y,w,h\n0.png,1.png,1,0,0,24,32\n0.png,2.png,1,24,0,24,32")
    assert get_grades_by_query(evaluate(file, "hsiao")) == {
        ("0.png", (0, 0, 0.5, 1)): {"1.png": 1},
        ("0.png", (0.5, 0, 1, 1)): {"2.png": 1},
    }
