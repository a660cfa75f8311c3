"""The feature cache of evaluations, and a collection's exclusions in caches and reports."""

import base64
import shutil

import pytest

from cbirfw import Dataset, Index, InputError, delete_index, evaluate, evaluate_duplicates
from cbirfw.cli import main
from cbirfw.index.registry import delete_evaluation_caches, find_image_files
from tests.scenes import make_patch_image, write_patch_images

PUBLIC_PATHS = ("cat/0.png", "cat/1.png", "dog/2.png", "dog/3.png")
PRIVATE_PATHS = ("cat/private-5.png", "dog/private/4.png")


@pytest.fixture
def collection(tmp_path, monkeypatch):
    """`photos/pets` has the classes `cat` and `dog`, and one private image of each."""
    monkeypatch.setenv("CBIRFW_HOME", str(tmp_path / "home"))
    write_patch_images(tmp_path / "photos/pets/cat", [0, 1])
    write_patch_images(tmp_path / "photos/pets/dog", [2, 3])
    write_patch_images(tmp_path / "photos/pets/dog/private", [4])
    make_patch_image(5, (48, 32)).save(tmp_path / "photos/pets/cat/private-5.png")
    return tmp_path / "photos"


def write_labels(collection, header="image,class", public_cells="", private_cells=""):
    rows = [f"{path},{path[:3]}{public_cells}" for path in PUBLIC_PATHS]
    rows += [f"{path},{path[:3]}{private_cells}" for path in PRIVATE_PATHS]
    (file := collection / "pets/truth.csv").write_text("\n".join([header, *rows]))
    return file


def find_traces(directory, secrets):
    """Return the files under `directory` that contain one of the byte strings `secrets`."""
    files = [file for file in directory.rglob("*") if file.is_file()]
    return [file for file in files if any(secret in file.read_bytes() for secret in secrets)]


def collect_secrets(index):
    """Return the name, content key and thumbnail of each private image, and cache the thumbnail."""
    keys = [index.keys[index.get_rows(path)[0]].tobytes() for path in PRIVATE_PATHS]
    return [b"private-5", b"private/4", *keys, *map(index.thumbnail, PRIVATE_PATHS)]


@pytest.mark.parametrize(
    ("indexed_directory", "patterns"),
    [
        ("pets", ["private*"]),
        (".", ["private*"]),
        (".", ["pets/dog/private", "pets/cat/private-5.png"]),
    ],
)
@pytest.mark.parametrize("is_listed", [False, True])
def test_evaluate_omits_excluded_images(collection, indexed_directory, patterns, is_listed):
    Index.build(collection / indexed_directory, method="hsiao", exclude=patterns)
    report = evaluate(write_labels(collection) if is_listed else collection / "pets", "hsiao")
    assert report.index.paths == PUBLIC_PATHS
    assert "2 images were omitted because their collection excludes them" in str(report)
    assert "private" not in report.to_html() + report.to_json() + report.to_trec() + report.to_qrels()
    assert not find_traces(report.index.path, [b"private"])


def test_evaluate_applies_exclusions_of_a_collection_inside_the_data_set(collection):
    Index.build(collection / "pets/dog", method="hsiao", exclude=["private*"])
    assert set(evaluate(collection / "pets", "hsiao").index.paths) == {*PUBLIC_PATHS, "cat/private-5.png"}


def test_evaluate_omits_excluded_queries_distractors_and_link_targets(collection, tmp_path):
    Index.build(collection, method="hsiao", exclude=["private*"])
    file = write_labels(collection, "image,class,split", ",database", ",query")
    file.write_text(file.read_text() + "\ncat/0.png,cat,query")
    (write_patch_images(tmp_path / "extra", [9]) / "link.png").symlink_to(
        collection / "pets/dog/private/4.png"
    )
    report = evaluate(Dataset.load(file, distractors=[collection / "pets/dog", tmp_path / "extra"]), "hsiao")
    assert [query.short_name for query in report.cases] == ["photos/pets/cat/0.png"]
    assert report.index.paths == ("extra/9.png", *(f"photos/pets/{path}" for path in PUBLIC_PATHS))


def test_evaluate_applies_exclusions_of_the_index_at_path(collection, tmp_path):
    index = Index.build(collection, tmp_path / "index", "hsiao", exclude=["private*"])
    file = write_labels(collection, "image,class,split", ",database", ",query")
    file.write_text(file.read_text() + "\ncat/0.png,cat,query")
    assert len(evaluate(file, "hsiao", path=index.path).cases) == 1


@pytest.mark.parametrize("indexed_directory", [".", "pets"])
def test_evaluate_applies_exclusions_of_an_index_outside_the_data_directory(
    collection, tmp_path, indexed_directory
):
    Index.build(collection / indexed_directory, tmp_path / "index", "hsiao", exclude=["private*"])
    assert evaluate(collection / "pets", "hsiao").index.paths == PUBLIC_PATHS


@pytest.mark.parametrize("change", ["cleared", "deleted", "replaced"])
def test_evaluate_ignores_former_exclusions_of_an_index_outside_the_data_directory(
    collection, tmp_path, change
):
    path = Index.build(collection, tmp_path / "index", "hsiao", exclude=["private*"]).path
    if change == "cleared":
        Index.build(collection, path, exclude=[])
    elif change == "deleted":
        delete_index(path)
        assert not list((tmp_path / "home/index-pointers").iterdir())
    else:
        shutil.rmtree(path)
        Index.build(write_patch_images(tmp_path / "other", [7, 8]), path, "hsiao", exclude=["private*"])
    assert len(evaluate(collection / "pets", "hsiao").index) == 6


def test_build_warns_if_the_index_pointer_cannot_be_written(collection, tmp_path, caplog):
    (tmp_path / "home").write_text("not a directory")
    assert len(Index.build(collection, tmp_path / "index", "hsiao", exclude=["private*"])) == 4
    assert "only with --index" in caplog.text


def test_build_writes_no_index_pointer_inside_the_image_directory(collection, tmp_path, monkeypatch):
    monkeypatch.setenv("CBIRFW_HOME", str(collection / ".data"))
    Index.build(collection, tmp_path / "index", "hsiao", exclude=["private*"])
    assert not (collection / ".data").exists()


def test_cache_at_path_keeps_exclusions_that_the_user_adds(collection, tmp_path):
    file, path = write_labels(collection), tmp_path / "cache"
    evaluate(file, "hsiao", path=path)
    Index.build(collection / "pets", path, exclude=["private*"])
    report = evaluate(file, "hsiao", path=path)
    assert (report.index.path, report.index.exclude) == (path, ["private*"])
    assert report.index.paths == PUBLIC_PATHS


def test_evaluate_ranks_no_excluded_image_of_the_index_at_path(collection, tmp_path):
    index = Index.build(collection / "pets", tmp_path / "index", "hsiao")
    Index.build(collection, method="hsiao", exclude=["private*"])
    report = evaluate(collection / "pets", "hsiao", path=index.path)
    assert len(report.index) == 6
    assert "private" not in report.to_html() + report.to_trec()


def test_excluded_data_set_needs_its_own_index(collection):
    write_patch_images(collection / "holiday", [9])
    Index.build(collection, method="hsiao", exclude=["pets"])
    with pytest.raises(InputError, match=r"all images of .*pets are excluded"):
        evaluate(collection / "pets", "hsiao")
    Index.build(collection / "pets", method="hsiao", exclude=["private*"])
    assert evaluate(collection / "pets", "hsiao").index.paths == PUBLIC_PATHS


def test_evaluate_duplicates_omits_excluded_images(collection):
    Index.build(collection, method="hsiao", exclude=["private*"])
    report = evaluate_duplicates(write_labels(collection))
    assert report.images == 4
    assert "private" not in report.to_json()


def test_report_embeds_no_image_excluded_after_the_experiment(collection):
    report = evaluate(collection / "pets", "hsiao")
    thumbnail = base64.b64encode(report.index.thumbnail(PRIVATE_PATHS[0])).decode()
    assert thumbnail in report.to_html()
    Index.build(collection, method="hsiao", exclude=["private*"])
    assert thumbnail not in report.to_html()


def test_index_command_erases_excluded_images_from_evaluation_caches(collection, tmp_path):
    secrets = collect_secrets(evaluate(collection / "pets", "hsiao").index)
    collect_secrets(evaluate(write_labels(collection), "hsiao").index)
    assert find_traces(tmp_path / "home/evaluations", secrets)
    assert main(["index", str(collection), "--method", "hsiao", "--exclude", "private*"]) == 0
    assert not find_traces(tmp_path / "home/evaluations", secrets)


@pytest.mark.parametrize("is_moved", [False, True])
def test_evaluate_erases_excluded_images_from_its_cache_at_path(collection, tmp_path, is_moved):
    secrets = collect_secrets(evaluate(collection / "pets", "hsiao", path=tmp_path / "cache").index)
    for number, path in enumerate(PRIVATE_PATHS if is_moved else ()):
        (collection / "pets" / path).rename(collection / f"private-{number}.png")
    Index.build(collection, method="hsiao", exclude=["private*"])
    assert evaluate(collection / "pets", "hsiao", path=tmp_path / "cache").index.paths == PUBLIC_PATHS
    assert not find_traces(tmp_path / "cache", secrets)


def test_find_image_files_omits_hidden_files_thumbnails_and_other_content(tmp_path):
    for directory in "a", ".hidden", "a/@eaDir":
        write_patch_images(tmp_path / directory, [0])
    (tmp_path / "README").write_text("not an image")
    make_patch_image(1).save(tmp_path / "no-suffix", "PNG")
    assert find_image_files(tmp_path) == ["a/0.png", "no-suffix"]


@pytest.mark.parametrize(
    ("pattern", "is_kept"), [("private", False), ("pets/cat/1.png", False), ("pets", False), ("*.gif", True)]
)
def test_delete_evaluation_caches_deletes_only_affected_caches(collection, tmp_path, pattern, is_kept):
    cache_directory = evaluate(collection / "pets", "hsiao").index.path
    delete_evaluation_caches(collection, [pattern], tmp_path / "index")
    assert cache_directory.exists() == is_kept


def test_delete_evaluation_caches_follows_symbolic_links(collection, tmp_path):
    write_patch_images(tmp_path / "linked/a", [10, 11])
    (write_patch_images(tmp_path / "linked/b", [12]) / "link.png").symlink_to(
        collection / "pets/dog/private/4.png"
    )
    cache_directory = evaluate(tmp_path / "linked", "hsiao").index.path
    delete_evaluation_caches(collection, ["private"], tmp_path / "index")
    assert not cache_directory.exists()


@pytest.mark.parametrize("is_updated", [False, True])
def test_delete_evaluation_caches_covers_a_file_moved_into_an_excluded_directory(collection, is_updated):
    index = evaluate(collection / "pets", "hsiao").index
    (collection / "pets/cat/private-5.png").rename(write_patch_images(collection / "secret", []) / "5.png")
    if is_updated:
        Index.build(index.folder, index.path)
    delete_evaluation_caches(collection, ["secret"], collection.parent / "index")
    assert not index.path.exists()


@pytest.mark.parametrize(
    ("only", "is_used"), [([], True), (["a", "b", "c/4.png", "c/5.png"], True), (["a", "b/2.png"], False)]
)
def test_evaluate_keeps_method_and_only_list_of_index_at_path(
    image_directory, tmp_path, caplog, only, is_used
):
    for number, name in enumerate("abc"):
        write_patch_images(image_directory / name, [2 * number, 2 * number + 1])
    before = Index.build(image_directory, tmp_path / "index", "hsiao", only=only)
    report = evaluate(image_directory, "tian", path=before.path)
    after = Index.open(image_directory, before.path)
    assert (after.method, after.only, after.paths) == (before.method, only, before.paths)
    assert (report.index.path == before.path, "omits images" not in caplog.text) == (is_used, is_used)
    assert report.overall_estimates == evaluate(image_directory, "tian").overall_estimates


def test_cache_at_path_follows_data_set_until_user_sets_only(write_csv, image_directory, tmp_path):
    rows, path = "image,class\n0.png,a\n1.png,a\n2.png,b", tmp_path / "cache"
    evaluate(write_csv(rows), "hsiao", path=path)
    index = evaluate(write_csv(rows + "\n3.png,b"), "tian", path=path).index
    assert (index.path, len(index), str(index.method)) == (path, 4, "hsiao")
    Index.build(image_directory, path, only=["4.png"])
    evaluate(write_csv(rows), "hsiao", path=path)
    assert Index.open(image_directory, path).only == ["4.png"]


def test_interrupted_cache_at_path_is_completed_with_only_the_listed_images(write_csv, tmp_path):
    def interrupt(stage, done, total):
        if Index.exists(file.parent / "images", tmp_path / "cache"):
            raise KeyboardInterrupt

    file = write_csv("image,class\n0.png,a\n1.png,a\n2.png,b")
    with pytest.raises(KeyboardInterrupt):
        evaluate(file, "hsiao", path=tmp_path / "cache", progress=interrupt)
    index = evaluate(file, "hsiao", path=tmp_path / "cache").index
    assert (index.path, index.paths) == (tmp_path / "cache", ("0.png", "1.png", "2.png"))


def test_each_split_has_separate_cache(write_csv):
    file = write_csv("image,class,split\n0.png,a,x\n1.png,a,x\n2.png,b,x\n2.png,a,y\n3.png,a,y\n4.png,b,y")
    first, second = (evaluate(Dataset.load(file, split=split), "hsiao").index for split in "xy")
    assert (first.paths, second.paths) == (("0.png", "1.png", "2.png"), ("2.png", "3.png", "4.png"))
    assert first.is_current
