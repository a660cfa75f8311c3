import numpy as np
import pytest

from cbirfw import evaluate
from tests.scenes import write_patch_images


@pytest.fixture(scope="session")
def report(demo_directory):
    """Both papers' methods on all demo queries, with untruncated rankings."""
    return evaluate(demo_directory, ["hsiao", "tian"], k=10, depth=120)


@pytest.fixture
def write_csv(image_directory):
    """A function that writes a CSV file next to `images/`, which has five images of 48 x 32 pixels."""
    write_patch_images(image_directory, range(5))

    def write_file(content, name="labels.csv"):
        (file := image_directory.parent / name).write_bytes(
            content.encode() if isinstance(content, str) else content
        )
        return file

    return write_file


@pytest.fixture(scope="session")
def get_grades_by_query():
    """A function from a report to {(query name, box): {path: non-zero grade}}. Junk has the grade -1."""

    def get_grades(report):
        grades, paths = map(report.get_grades, range(len(report.cases))), report.index.paths
        return {
            (query.short_name, query.box): {
                paths[row]: query_grades[row] for row in np.flatnonzero(query_grades)
            }
            for query, query_grades in zip(report.cases, grades, strict=True)
        }

    return get_grades
