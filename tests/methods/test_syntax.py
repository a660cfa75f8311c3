"""The text form of methods: parsing, formatting and errors."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from cbirfw import InputError, Method
from cbirfw.core.parts import REGISTRY
from cbirfw.descriptors import DCT, Imported, Moments
from cbirfw.layouts import Five, Grid, Whole
from cbirfw.matchers import SSD, Kernel
from cbirfw.methods import resolve_method
from cbirfw.methods.presets import PRESETS

TOKENS = [
    *sorted(name for name, _ in REGISTRY),
    "cbirfw.",
    "plugin.",
    *PRESETS,
    *"|+;(),=*-.'\"#[]{}\n\\",
    "n=",
    "self=",
    "3",
    "0.5",
    "1e999",
    ".toml",
]
VALUES = st.one_of(st.integers(), st.floats(), st.text(max_size=5), st.none(), st.lists(st.integers()))


@st.composite
def draw_part_call(draw, kind):
    """Return the text of a built-in part of `kind` with arbitrary parameters."""
    part = draw(st.sampled_from([p for _, p in sorted(REGISTRY.items()) if p.kind == kind]))
    parameters = draw(
        st.dictionaries(st.sampled_from([*part.get_parameter_names(), "self"]), VALUES, max_size=1)
    )
    return f"{part.name}({', '.join(f'{name}={value!r}' for name, value in parameters.items())})"


ANY_TEXT = st.one_of(
    st.text(),
    st.lists(st.sampled_from(TOKENS)).map("".join),
    st.tuples(*map(draw_part_call, ["layout", "descriptor", "transform", "matcher"])).map(" | ".join),
)


@settings(max_examples=10 * settings().max_examples)
@given(ANY_TEXT)
@example("(" * 500)
@example("whole" + "+whole" * 300)
@example("a\nb.toml")
@example("\0.json")
@example("whole | imported('\ud800')")
@example("grid(**{'n': 3}) | dct")
@example("grid(" + "9" * 1500 + ") | dct")
def test_resolve_method_returns_method_or_raises_one_line_error(text):
    try:
        method = resolve_method(text)
    except InputError as error:
        assert len(str(error).split("\n")) == 1
    else:
        assert Method.parse(str(method)) == method


@given(st.integers(1, 32), st.floats(0, 0.9), st.text(), st.floats(0, 4), st.booleans())
def test_text_form_round_trips_parameters(n, overlap, label, power, has_box_view):
    box_view = [Five(), DCT("yuv")] * has_box_view
    method = Method.of(Whole(), Grid(n, overlap), Moments(), Imported(label), *box_view, SSD(power))
    assert Method.parse(str(method)) == method


@pytest.mark.parametrize("name", PRESETS)
def test_spelled_out_preset_prints_as_its_name(name):
    assert str(Method.parse(Method.parse(name).spelled_out())) == name


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" Hsiao\n", "hsiao"),
        ("hsiao | ssd(0.5)", "hsiao | ssd(power=0.5)"),
        ("whole\xa0|dct;five|dct|best_region", "hsiao"),
        ("Grid(3)\n | DCT('yuv')\n | SSD", "grid | dct(channels='yuv') | ssd"),
    ],
)
def test_equivalent_texts_have_one_canonical_form(text, expected):
    assert str(Method.parse(text)) == expected


def test_parse_defaults_to_kernel_matcher():
    assert Method.parse("whole | dct") == Method.of(Whole(), DCT(), Kernel())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "give a preset"),
        ("method.yaml", r"a \.toml or \.json file"),
        ("hsaio", "did you mean 'hsiao'"),
        ("dct | ssd", "this one has: descriptor dct"),
        ("whole | ssd | dct", "this one has: layout whole . matcher ssd"),
        ("hsiao | pca", "only a matcher may follow"),
        ("whole | tian", "can only come first"),
        ("grid(0) | dct", "grid: n: Input should be greater"),
        ("grid(size=3) | dct", "grid: size"),
        ("grid(n=2, n=3) | dct", "given twice"),
        ("grid(1, 0, 1) | dct", "it takes: n, overlap"),
        ("whole | dct(yuv)", "'quoted text'"),
    ],
)
def test_invalid_text_raises_specific_error(text, message):
    with pytest.raises(InputError, match=message):
        resolve_method(text)


def test_parse_never_evaluates_text(tmp_path):
    with pytest.raises(InputError, match="parameters must be"):
        Method.parse(f"grid(open({str(tmp_path / 'ran')!r}, 'w')) | dct")
    assert not any(tmp_path.iterdir())


def test_method_rejects_arguments_of_wrong_type():
    with pytest.raises(InputError, match="made of parts"):
        Method.of(Whole, DCT)
    with pytest.raises(InputError, match="a method is"):
        resolve_method(DCT())
