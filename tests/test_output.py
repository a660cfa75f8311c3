import pytest

from cbirfw.core.output import format_byte_count


@pytest.mark.parametrize(
    ("byte_count", "expected"),
    [
        (0, "0 kB"),
        (1, "1 kB"),
        (410_000, "410 kB"),
        (3_140_000, "3.1 MB"),
        (904_600_000, "905 MB"),
        (1_540_000_000, "1.5 GB"),
    ],
)
def test_format_byte_count_selects_unit_and_precision(byte_count, expected):
    assert format_byte_count(byte_count) == expected
