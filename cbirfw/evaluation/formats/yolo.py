"""YOLO labels: a text file for each image, with a line for each object."""

import logging
import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from cbirfw.core.boxes import Box
from cbirfw.errors import InputError
from cbirfw.evaluation.formats.directories import (
    DirectoryListing,
    get_split_type,
    is_in_split,
    is_layout_directory_name,
)
from cbirfw.evaluation.formats.ground_truth import (
    Annotation,
    GroundTruth,
    normalize_label,
    parse_number,
    read_text,
)

log = logging.getLogger("cbirfw")

_OBJECT_LINE = r"(?m)^\W*\d+(?:\.0+)?(?:[ \t]+(?:-?[01]?[.,]\d+|[01]|\S+e-\d+)\b){4}"
"""A class ID and four values in or near the range of 0 to 1."""
_CONFIG_FILES = ("data.yaml", "dataset.yaml", "*.yaml", "*.yml")
_CLASS_LIST_FILES = ("classes.txt", "*.names", "_darknet.labels", "labels.txt")


class _Config(NamedTuple):
    files: list[Path]
    class_names: Mapping[str, str] | None = None
    """By class ID. None if no file names the classes, in which case the IDs are the labels."""
    settings: Mapping[str, Any] = {}
    """The content of an Ultralytics YAML file."""


def read_yolo(listing: DirectoryListing, config_file: Path | None = None) -> list[GroundTruth]:
    """Read the label files under `listing.root`. `config_file` replaces the YAML file found there.

    An image without a label file is background, unless no image in its directory has one.
    """
    text_files, options = listing.find_files(".txt"), listing.options
    if not (first_file := next((f for f in text_files if listing.contains_pattern(f, _OBJECT_LINE)), None)):
        return []
    options.reject_options("YOLO", "columns", "one_based")
    ground_truth = GroundTruth("YOLO", [], [], listing.root.name, has_normalized_boxes=True)
    label_files = _pair_label_files(listing, text_files)
    if not label_files:
        raise InputError(
            f"{first_file}: there is no image of that name in {listing.image_root}; "
            "give the image directory with --images"
        )
    labelled_directories = set(map(posixpath.dirname, label_files))
    configs = _load_configs(listing, {path for paths in label_files.values() for path in paths}, config_file)
    ground_truth.files += dict.fromkeys(file for config in configs.values() for file in config.files)
    selected_images = _select_images(listing, configs[""].settings, ground_truth)
    images = sorted(image for image in selected_images if posixpath.dirname(image) in labelled_directories)
    for image in images:
        ground_truth.annotations.append(annotation := Annotation(image, str(listing.image_root / image)))
        for path in label_files.get(image, ()):
            ground_truth.files.append(file := listing.root / path)
            config = configs[posixpath.dirname(path)]
            for line_number, line in enumerate(read_text(file, options.encoding).splitlines(), 1):
                if (fields := line.split()) and not line.startswith("#"):
                    with ground_truth.collect_errors(location := f"{path}, line {line_number}"):
                        label, box = _get_label(fields[0], config), _parse_box(fields[1:], config)
                        ground_truth.annotations.append(
                            annotation._replace(location=location, label=label, box=box)
                        )
    listing.set_images(ground_truth, images)
    return [ground_truth]


def find_dataset_root(config_file: Path, encoding: str) -> Path:
    """Return the directory that the setting `path` names if it exists here, else that of `config_file`."""
    root = config_file.parent / str(_read_yaml(config_file, encoding).settings.get("path", ""))
    return root.resolve() if root.is_dir() else config_file.parent


def _pair_label_files(listing: DirectoryListing, text_files: Sequence[str]) -> dict[str, list[str]]:
    """Return the label files of each image that has any."""
    label_files, orphans = dict[str, list[str]](), []
    for path, images in listing.match_images(dict.fromkeys(text_files, "")).items():
        if len(images) > 1:
            raise InputError(f"{path} matches both {images[0]} and {images[1]}; rename one of the images")
        if images:
            label_files.setdefault(images[0], []).append(path)
        elif listing.contains_pattern(path, _OBJECT_LINE):
            orphans.append(path)
    if label_files and orphans:
        log.warning("%d label file(s) have no image and are ignored, such as %r", len(orphans), orphans[0])
    return label_files


def _select_images(
    listing: DirectoryListing, settings: Mapping[str, Any], ground_truth: GroundTruth
) -> set[str]:
    """Return the images of the requested split or of all splits, as `settings` define them if it does."""
    split, images = listing.options.split, set[str]()
    for name, value in settings.items():
        if get_split_type(name) and (split is None or is_in_split([name], split)):
            for location in value if isinstance(value, list) else [value]:
                images.update(_find_images_at(listing, str(location), ground_truth))
    return images or (set(listing.images) if split is None else listing.select_split(split, ground_truth))


def _find_images_at(listing: DirectoryListing, location: str, ground_truth: GroundTruth) -> list[str]:
    """`location` is a directory or a list file. Exports prefix it with `..` or another machine's path."""
    parts = [part for part in re.split(r"[/\\]", location) if part not in ("", ".", "..")]
    for start in range(len(parts)):
        path = "/".join(parts[start:])
        if (listing.root / path).is_file():
            return listing.read_image_list(path, ground_truth)
        if images := [image for image in listing.images if image.startswith(f"{path}/")]:
            return images
    return []


def _load_configs(
    listing: DirectoryListing, label_files: Iterable[str], config_file: Path | None
) -> dict[str, _Config]:
    """Return the configuration of the root, "", and of each directory of `label_files`.

    A directory without class names takes those of the others, as when only `train` has a `classes.txt`.
    """
    root, encoding = listing.root, listing.options.encoding
    directories = sorted(set(map(posixpath.dirname, label_files)))
    if config_file:
        return dict.fromkeys(["", *directories], _read_yaml(config_file, encoding))
    configs = {directory: _find_config(root / directory, root, encoding) for directory in ["", *directories]}
    if not (named_configs := [config for config in configs.values() if config.files]):
        log.warning("%s has no data.yaml or classes.txt, so the class IDs are used as class names", root)
        return configs
    for directory in directories:
        if not configs[directory].files:
            if any(config.class_names != named_configs[0].class_names for config in named_configs):
                raise InputError(
                    f"{root / directory} has no classes.txt, and those of other directories differ"
                )
            configs[directory] = named_configs[0]
    return configs


def _find_config(directory: Path, root: Path, encoding: str) -> _Config:
    """Search `directory` and its parents. Above `root`, ascend only from directories such as `train`."""
    for parent in directory, *directory.parents:
        for file in _glob_files(parent, _CONFIG_FILES):
            if re.search(r"""(?m)^\W*names["']?\s*:""", read_text(file, encoding)):
                return _read_yaml(file, encoding)
        for file in _glob_files(parent, _CLASS_LIST_FILES):
            names = filter(None, map(str.strip, read_text(file, encoding).splitlines()))
            return _Config([file], {str(class_id): name for class_id, name in enumerate(names)})
        if root.is_relative_to(parent) and not is_layout_directory_name(parent.name):
            break
    return _Config([])


def _glob_files(directory: Path, patterns: Sequence[str]) -> list[Path]:
    files = (file for pattern in patterns for file in sorted(directory.glob(pattern, case_sensitive=False)))
    return [file for file in files if file.is_file() and not file.name.startswith(".")]


def _read_yaml(file: Path, encoding: str) -> _Config:
    try:
        # BaseLoader yields only strings, so that a class named `no` or `007` keeps its name.
        settings = yaml.load(read_text(file, encoding), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{file} is not valid YAML: {' '.join(str(error).split())}") from None
    names = settings.get("names") if isinstance(settings, dict) else None
    if isinstance(names, list):
        names = {str(class_id): name for class_id, name in enumerate(names)}
    if not (isinstance(names, dict) and all(isinstance(name, str) for name in names.values())):
        raise InputError(f"{file} needs `names`: a list of class names, or a mapping from class IDs to names")
    return _Config([file], {class_id: name.strip() for class_id, name in names.items()}, settings)


def _get_label(field: str, config: _Config) -> str:
    if (class_id := parse_number("class ID", field)) < 0 or not class_id.is_integer():
        raise InputError(f"the class ID {field!r} is not a non-negative integer")
    if config.class_names is None:
        return str(int(class_id))
    if not (label := config.class_names.get(str(int(class_id)))):
        raise InputError(f"the class ID {field} has no name in {config.files[0].name}")
    return normalize_label(label)


def _parse_box(fields: Sequence[str], config: _Config) -> Box:
    """Return the corners of a centre and a size, or the bounds of a polygon or an oriented box.

    Keypoints, a confidence or a track ID may follow the coordinates, and are ignored.
    """
    values = [parse_number("coordinate", field) for field in fields]
    if len(values) < 4:
        raise InputError(f"expected a class ID and at least 4 coordinates, but found {len(values)}")
    if len(values) < 6 or "kpt_shape" in config.settings:
        x, y, width, height = values[:4]
        return x - width / 2, y - height / 2, x + width / 2, y + height / 2
    if len(values) % 2 and not config.settings:
        raise InputError(f"{len(values)} values are not a polygon; keypoints need `kpt_shape` in data.yaml")
    x_values, y_values = values[:-1:2], values[1::2]
    return min(x_values), min(y_values), max(x_values), max(y_values)
