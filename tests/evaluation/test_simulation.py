import numpy as np
import pytest

from cbirfw import InputError, Search, User, evaluate


@pytest.fixture
def collect_marks(demo_directory, monkeypatch):
    """A function that simulates a user on one query, and returns the marks by path; -1 is irrelevant."""

    def run_user(source=".", seed=0, **user_options):
        grades_by_path, original_mark = {}, Search.mark

        def record_marks(search, relevant, irrelevant):
            new_grades = relevant | dict.fromkeys(irrelevant, -1)
            assert not grades_by_path.keys() & {hit.path for hit in new_grades}
            grades_by_path.update((hit.path, grade) for hit, grade in new_grades.items())
            original_mark(search, relevant, irrelevant)

        with monkeypatch.context() as patch:
            patch.setattr(Search, "mark", record_marks)
            evaluate(
                demo_directory / source,
                "tian",
                queries=["bus/bus-01.jpg"],
                user=User(**user_options),
                seed=seed,
            )
        return grades_by_path

    return run_user


def test_simulated_feedback_equals_manual_feedback_loop(demo_directory):
    report = evaluate(demo_directory, "tian", k=5, queries=4, user=User(rounds=2, page_size=6))
    index, scores = report.index, report["tian"].scores
    for query_index, (_, row, label, _) in enumerate(report.cases):
        query, class_prefix = index.paths[row], report.collection.labels[label] + "/"
        search, found_counts, hit_counts = index.search(query, method="tian"), [], []
        for _ in range(3):
            top_paths = [hit.path for hit in search.top(6) if hit.path != query][:5]
            page = [hit.path for hit in search.top(7, unmarked=True) if hit.path != query][:6]
            relevant_paths = [path for path in page if path.startswith(class_prefix)]
            search.mark(relevant_paths, set(page) - set(relevant_paths))
            found_counts.append(len(relevant_paths))
            hit_counts.append(sum(path.startswith(class_prefix) for path in top_paths))
        assert scores["found by round"][query_index].tolist() == np.cumsum(found_counts).tolist()
        assert scores["hits by round"][query_index].tolist() == hit_counts
        assert scores["found/seen"][query_index] == sum(found_counts) / 18


def test_found_per_seen_rises_only_if_feedback_changes_ranking(demo_directory):
    static_method = "tian | rocchio(beta=0, gamma=0)"
    report = evaluate(
        demo_directory, {"static": static_method, "adaptive": "tian"}, queries=30, user=User(page_size=5)
    )
    assert report["static"]["found/seen"] == report["static"]["without marks"]
    assert report["adaptive"]["found/seen"] > report["adaptive"]["without marks"]
    assert report.overall_estimates[0].measure == "found/seen"


def test_binary_marks_follow_ground_truth_and_skip_query(collect_marks):
    grades_by_path = collect_marks()
    assert len(grades_by_path) == 80
    assert "bus/bus-01.jpg" not in grades_by_path
    assert all(grade == (1 if path.startswith("bus/") else -1) for path, grade in grades_by_path.items())


def test_positives_only_marks_no_image_irrelevant(collect_marks):
    assert {(path[:4], grade) for path, grade in collect_marks(positives_only=True).items()} == {("bus/", 1)}


def test_graded_user_draws_random_grades_for_binary_ground_truth(collect_marks):
    assert set(collect_marks(graded=True).values()) == {-1, 1, 2, 3}


def test_graded_user_grades_by_box_area(demo_directory, collect_marks):
    report = evaluate(demo_directory / "boxes.csv", "hsiao")
    boxes = {image: np.array(box) for image, *_, box in report.cases}
    positive_grades = {
        path: grade for path, grade in collect_marks("boxes.csv", graded=True).items() if grade > 0
    }
    assert positive_grades
    for path in positive_grades.keys() & boxes.keys():
        assert positive_grades[path] == 1 + (np.prod(boxes[path][2:] - boxes[path][:2]) >= 0.05)


def test_label_noise_has_requested_rate_and_is_seeded(collect_marks):
    grades_by_path = collect_marks(wrong=0.3)
    assert (
        0.15
        < np.mean([(grade > 0) != path.startswith("bus/") for path, grade in grades_by_path.items()])
        < 0.45
    )
    assert collect_marks(wrong=0.3) == grades_by_path != collect_marks(wrong=0.3, seed=1)


def test_found_per_seen_is_limited_by_database_size(demo_directory):
    report = evaluate(demo_directory, "hsiao", queries=2, user=User(page_size=100))
    assert report["hsiao"]["found/seen"] == pytest.approx(11 / 119)


def test_user_validates_and_describes_parameters():
    user = User(rounds=1, graded=True, positives_only=True, wrong=0.1)
    assert str(user) == "2 pages of 20, graded marks, positives only, 10 % of them wrong"
    with pytest.raises(InputError, match="wrong: Input should be less"):
        User(wrong=10)
