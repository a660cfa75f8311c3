"""The synthetic demo collection: seeded scenes of one object each, in a subdirectory for each class."""

import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from cbirfw.core.output import format_csv
from cbirfw.core.paths import PathLike, get_data_directory, resolve_path
from cbirfw.errors import InputError

_WIDTH, _HEIGHT = 320, 240
_Shape = tuple[str, str, Sequence[float]]
"""An ImageDraw method name, a fill colour, and coordinates as percentages of the object's box."""

# The zenith, horizon and ground colours, and the horizon's y as a fraction of the height.
_BACKGROUNDS = {
    "meadow": ("#4f94dc", "#d5e9f7", "#5a9a42", 0.55),
    "sea": ("#62a8e5", "#e6f1f8", "#1d64a0", 0.45),
    "desert": ("#7db3e0", "#f8e6c0", "#d9ac62", 0.55),
    "dusk": ("#463a7c", "#f7a05c", "#3e3440", 0.65),
    "snow": ("#93a8bf", "#e4eaf0", "#f1f4f8", 0.55),
    "reef": ("#35b6cf", "#0d5f8c", "#c9b783", 0.88),
}
# For each class, its backgrounds and the shapes of its object.
_CLASSES: dict[str, tuple[tuple[str, ...], list[_Shape]]] = {
    "balloon": (("meadow", "dusk", "desert"), [
        ("polygon", "#5b4630", [32, 62, 44, 88, 56, 88, 68, 62, 64, 62, 54, 86, 46, 86, 36, 62]),
        ("ellipse", "#d6409f", [14, 0, 86, 72]), ("ellipse", "#ffd84d", [30, 0, 70, 72]),
        ("ellipse", "#d6409f", [43, 0, 57, 72]), ("rectangle", "#7a5230", [41, 86, 59, 100])]),
    "boat": (("sea", "dusk"), [
        ("polygon", "#fbfaf4", [52, 0, 52, 72, 92, 72]), ("polygon", "#e9e2cf", [47, 12, 47, 72, 14, 72]),
        ("polygon", "#7b3f22", [0, 77, 100, 77, 82, 100, 16, 100])]),
    "bus": (("meadow", "desert", "snow"), [
        ("rectangle", "#d42a24", [0, 12, 100, 86]),
        *[("rectangle", "#cfe8f5", [x, y, x + 17, y + 17]) for x in (6, 30, 54, 78) for y in (19, 47)],
        *[("ellipse", "#222222", [x, 76, x + 22, 100]) for x in (12, 66)]]),
    "cactus": (("desert", "dusk"), [
        ("rectangle", "#2f8148", [41, 8, 59, 100]), ("ellipse", "#2f8148", [41, 0, 59, 16]),
        ("polygon", "#3a9455", [12, 24, 25, 24, 25, 50, 41, 50, 41, 63, 12, 63]),
        ("polygon", "#3a9455", [88, 14, 75, 14, 75, 38, 59, 38, 59, 51, 88, 51])]),
    "fish": (("reef", "sea"), [
        ("polygon", "#f07818", [66, 50, 100, 20, 100, 80]), ("ellipse", "#ff8c1f", [0, 20, 78, 80]),
        *[("ellipse", "#ffffff", [x, 22, x + 9, 78]) for x in (26, 47)],
        ("ellipse", "#111111", [10, 40, 17, 48])]),
    "flower": (("meadow", "desert"), [
        ("rectangle", "#276b2c", [47, 50, 53, 100]),
        *[("ellipse", "#ffd21f", [x, y, x + 28, y + 28])
          for x, y in ((36, 0), (57, 12), (57, 34), (36, 46), (15, 34), (15, 12))],
        ("ellipse", "#5c3a17", [35, 22, 65, 52])]),
    "house": (("meadow", "snow", "dusk"), [
        ("rectangle", "#f0e0bd", [10, 42, 90, 100]), ("polygon", "#9c3d2b", [0, 44, 50, 0, 100, 44]),
        ("rectangle", "#5a3a22", [20, 62, 40, 100]), ("rectangle", "#5d9cc9", [54, 58, 78, 80])]),
    "lighthouse": (("sea", "dusk"), [
        ("polygon", "#fafafa", [39, 22, 61, 22, 72, 100, 28, 100]),
        ("rectangle", "#ffe27a", [41, 10, 59, 22]), ("polygon", "#333333", [35, 11, 50, 0, 65, 11]),
        ("polygon", "#c9302c", [37, 38, 63, 38, 65, 54, 35, 54]),
        ("polygon", "#c9302c", [32, 70, 68, 70, 70, 86, 30, 86])]),
    "snowman": (("snow", "dusk"), [
        ("ellipse", "#9fb4cc", [21, 43, 79, 100]), ("ellipse", "#ffffff", [23, 44, 75, 97]),
        ("ellipse", "#ffffff", [33, 15, 67, 49]), ("rectangle", "#20242b", [37, 0, 63, 20]),
        ("rectangle", "#2a5fc4", [32, 43, 68, 51]), ("polygon", "#f07818", [50, 29, 72, 33, 50, 36])]),
    "tree": (("meadow", "snow"), [
        ("rectangle", "#5a3a22", [44, 80, 56, 100]),
        *[("polygon", "#17552f", [50, y, 74 + y / 2, y + 40, 26 - y / 2, y + 40]) for y in (0, 22, 44)]]),
}  # fmt: skip


def get_demo_path() -> Path:
    """Return the demo collection's path in the user's data directory. It may not exist yet."""
    return resolve_path(get_data_directory() / "synthetic-demo")


def ensure_demo_directory() -> Path:
    """Return `get_demo_path()`, first creating the collection atomically if it does not exist."""
    directory = get_demo_path()
    if not directory.is_dir():
        directory.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=directory.parent) as temporary_directory:
            temporary_path = make_demo(Path(temporary_directory, "demo"))
            if not directory.is_dir():  # Another thread or process may have created it meanwhile.
                os.rename(temporary_path, directory)
    return directory


def make_demo(folder: PathLike, per_class: int = 30, seed: int = 0) -> Path:
    """Write synthetic images of ten classes, and return the absolute path of their directory.

    The files are `<class>/<class>-<n>.jpg`, and `boxes.csv` with each object's bounding box in pixels.

    Args:
        folder: the output directory, which must be new or empty.
        per_class: the number of images of each class.
        seed: the random seed.

    >>> index = Index.build(make_demo("demo", per_class=10))
    """
    directory, rng = resolve_path(folder), np.random.default_rng(seed)
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise InputError(f"{directory} is not empty; give a new or empty directory")
    rows: list[list[object]] = [["image", "class", "xmin", "ymin", "xmax", "ymax"]]
    for class_name, (backgrounds, shapes) in _CLASSES.items():
        (directory / class_name).mkdir(parents=True)
        for number in range(1, per_class + 1):
            scene, box = _draw_scene(backgrounds[rng.integers(len(backgrounds))], shapes, rng)
            scene.save(directory / (name := f"{class_name}/{class_name}-{number:02}.jpg"), quality=90)
            rows.append([name, class_name, *box])
    (directory / "boxes.csv").write_text(format_csv(rows), newline="")
    return directory


def _draw_scene(
    background: str, shapes: list[_Shape], rng: np.random.Generator
) -> tuple[Image.Image, list[int]]:
    """Return an image of the object that `shapes` draw, and its (x0, y0, x1, y1) in pixels."""

    def apply_cast(colour: str) -> tuple[int, ...]:
        rgb = np.add(list(bytes.fromhex(colour[1:])), colour_cast)
        return tuple(rgb.clip(0, 255).astype(int).tolist())

    colour_cast = rng.normal(0, 7, 3) + rng.normal(0, 8)
    scene, horizon = _draw_background(background, apply_cast, rng)
    side = int(rng.integers(80, 150))
    left = int(rng.integers(4, _WIDTH - side - 4))
    top = int(rng.integers(min(max(4, horizon + 20 - side), _HEIGHT - side - 24), _HEIGHT - side - 4))
    sprite = Image.new("RGBA", (404, 404))
    for method, colour, points in shapes:
        getattr(ImageDraw.Draw(sprite), method)([4 * point for point in points], fill=apply_cast(colour))
    if rng.random() < 0.5:
        sprite = sprite.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    sprite = sprite.resize((side, side), Image.Resampling.BILINEAR)
    scene.paste(sprite, (left, top), sprite)
    return scene, np.add(sprite.getbbox() or 0, [left, top, left, top]).tolist()


def _draw_background(
    background: str, apply_cast: Callable[[str], tuple[int, ...]], rng: np.random.Generator
) -> tuple[Image.Image, int]:
    """Return an image of sky and ground, and the horizon's y in pixels."""
    *colours, horizon_fraction = _BACKGROUNDS[background]
    zenith_rgb, horizon_rgb, ground_rgb = map(apply_cast, colours)
    horizon = int(_HEIGHT * min(0.92, horizon_fraction + rng.uniform(-0.1, 0.1)))
    y, x = np.ogrid[:_HEIGHT, :_WIDTH]
    sky_fraction = np.minimum(y / horizon, 1)[..., None]
    sky = np.multiply(zenith_rgb, 1 - sky_fraction) + np.multiply(horizon_rgb, sky_fraction)
    clouds = Image.fromarray(rng.integers(0, 256, (7, 5), np.uint8)).resize(
        (_WIDTH, _HEIGHT), Image.Resampling.BICUBIC
    )
    sky = sky + (255 - sky) * np.maximum(np.asarray(clouds)[..., None] / 255 - 0.6, 0)
    noise = Image.fromarray(rng.integers(0, 256, (_HEIGHT, _WIDTH // 4), np.uint8)).filter(ImageFilter.SMOOTH)
    land = np.add(ground_rgb, np.asarray(noise.resize((_WIDTH, _HEIGHT)))[..., None] / 6 - 21)
    horizon_offsets = (
        0 if background == "sea" else rng.uniform(3, 12) * np.sin(x / rng.uniform(40, 90) + rng.uniform(0, 7))
    )
    land_alpha = np.clip(y - horizon - horizon_offsets + 0 * x, 0, 1)[..., None]
    return Image.fromarray((sky + (land - sky) * land_alpha).clip(0, 255).astype(np.uint8)), horizon
