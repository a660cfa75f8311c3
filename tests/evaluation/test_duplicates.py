import json
import shutil

import pytest

from cbirfw import InputError, evaluate_duplicates
from cbirfw.cli import main


def test_evaluate_duplicates_computes_pairwise_precision_and_recall(write_csv, image_directory, capsys):
    for name, original in {"a": 0, "b": 0, "c": 1, "junk": 0}.items():
        shutil.copy(image_directory / f"{original}.png", image_directory / f"{name}.png")
    rows = "0.png,x,\na.png,x,\nb.png,x,\njunk.png,,1\n1.png,,\nc.png,,\n2.png,y,\n3.png,y,\n4.png,y,"
    report = evaluate_duplicates(file := write_csv("image,class,junk\n" + rows))
    assert (report.precision, report.recall, report.wrong) == (3 / 4, 3 / 6, [("1.png", "c.png")])
    assert "8 images: precision 0.750, recall 0.500" in str(report)
    assert main(["evaluate", str(file), "--duplicates", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["missed"][0] == ["2.png", "3.png"]


def test_evaluate_duplicates_rejects_data_set_without_duplicates(write_csv):
    with pytest.raises(InputError, match="no class has two images"):
        evaluate_duplicates(write_csv("image,class\n0.png,x\n1.png,y"))
