"""Method files in TOML and JSON."""

import json
import tomllib

import pytest

from cbirfw import InputError, Method
from cbirfw.methods import resolve_method

TOML = """\
layout = "whole + grid(2)"  # a comment
descriptors = ["moments", "dct('yuv')"]
transforms = ["standardise"]
matcher = "ssd(power=0.5)"

[box]
layout = "five"
descriptors = "dct"
"""
METHOD = Method.parse("whole + grid(2) | moments + dct('yuv') | standardise; five | dct | ssd(power=0.5)")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("m.toml", TOML),
        ("windows.TOML", "\ufeff" + TOML.replace("\n", "\r\n")),
        ("m.json", json.dumps(tomllib.loads(TOML))),
        ("m.json", json.dumps({"method": str(METHOD)})),
    ],
    ids=["toml", "windows", "json", "text form"],
)
def test_method_file_equals_text_form(tmp_path, name, text):
    (file := tmp_path / name).write_bytes(text.encode())
    assert resolve_method(file) == resolve_method(str(file)) == METHOD


def test_method_file_overrides_matcher_of_preset(tmp_path):
    (file := tmp_path / "m.toml").write_text('method = "hsiao"\nmatcher = "rocchio"')
    assert str(resolve_method(file)) == "hsiao | rocchio"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("m.toml", b"", "needs some of the keys layout"),
        ("m.toml", b"layout = whole", "line 1"),
        ("m.toml", b'layuot = "whole"', "layuot"),
        ("m.toml", b"layout = 3", "layout.0: Input should be a valid string"),
        ("m.toml", b'layout = "whole"\ndescriptors = "dtc"', "unknown method or part 'dtc'"),
        ("m.toml", TOML.encode("utf-16"), "save it as UTF-8"),
        ("m.json", b'["hsiao"]', "needs some of the keys"),
        ("m.json", b'{"a\\nb": 1}', "Extra inputs"),
        ("m.json", b"[" * 100_000, "cannot read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_method_file_raises_one_line_error_with_its_name(tmp_path, name, content, message):
    (file := tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message) as caught:
        resolve_method(file)
    assert name in str(caught.value)
    assert "\n" not in str(caught.value)


def test_missing_method_file_raises_error_with_its_name(tmp_path):
    with pytest.raises(InputError, match=r"absent\.toml.*No such file"):
        resolve_method(tmp_path / "absent.toml")
