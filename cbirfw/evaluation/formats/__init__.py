"""The readers of the ground-truth formats, and the detection of a directory's format.

A reader returns a `GroundTruth`, and decodes no image.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from cbirfw.core.output import escape_unprintable
from cbirfw.errors import InputError
from cbirfw.evaluation.formats.benchmarks import read_holidays, read_oxford, read_ukbench
from cbirfw.evaluation.formats.coco_voc import read_coco, read_coco_directory, read_voc
from cbirfw.evaluation.formats.csv_files import read_csv_annotations
from cbirfw.evaluation.formats.directories import (
    DirectoryListing,
    find_split_names,
    group_by_split_directory,
    is_image_directory_name,
    is_in_split,
    label_by_class_directory,
    make_split_error,
)
from cbirfw.evaluation.formats.ground_truth import (
    Annotation,
    GroundTruth,
    InvalidRowsError,
    ReadOptions,
    normalize_label,
)
from cbirfw.evaluation.formats.yolo import find_dataset_root, read_yolo

__all__ = [
    "DEFAULT_CSV_FILE_NAMES",
    "Annotation",
    "GroundTruth",
    "InvalidRowsError",
    "ReadOptions",
    "read_ground_truth",
]

log = logging.getLogger("cbirfw")

DEFAULT_CSV_FILE_NAMES = ("boxes.csv", "labels.csv")
"""The CSV files that are read as the ground truth of their directory."""
_SPLIT_CSV_FILES = (*DEFAULT_CSV_FILE_NAMES, "_annotations.csv", "metadata.csv")
_ANNOTATION_READERS: dict[str, Callable[[DirectoryListing], list[GroundTruth]]] = {
    "voc": read_voc,
    "coco": read_coco_directory,
    "yolo": read_yolo,
}


def read_ground_truth(path: Path, options: ReadOptions) -> list[GroundTruth]:
    """Return the ground truth in a file or a directory, as several parts if each split has its own file.

    The list is empty for a directory whose sub-directories are its classes.
    """
    if path.is_dir():
        return _read_directory(DirectoryListing(path, options))
    options.reject_options("a file, whose suffix determines its format", "format")
    match path.suffix.lower():
        case ".pkl" | ".pickle":
            raise InputError(
                f"{path} is a pickle, which can run code; give it as CSV with query,image,relevance"
            )
        case ".xml":
            raise InputError(f"{path} is a single XML file; give the directory of a PASCAL VOC export")
        case ".json":
            options.reject_options("a single COCO file", "split")
            return [read_coco(path, options, path.name)]
        case ".yaml" | ".yml":
            root = find_dataset_root(path, options.encoding)
            if not (ground_truths := read_yolo(DirectoryListing(root, options), path)):
                raise InputError(f"there are no YOLO label files in {root}, the data set root of {path.name}")
            return ground_truths
    return [read_csv_annotations(path, options)]


def _read_directory(listing: DirectoryListing) -> list[GroundTruth]:
    root, options = listing.root, listing.options
    if options.format == "classes":
        return []
    if options.format is not None:
        if options.format not in _ANNOTATION_READERS:
            choices = ", ".join(["classes", *_ANNOTATION_READERS])
            raise InputError(f"there is no format {options.format!r}; choose from {choices}")
        if not (ground_truths := _ANNOTATION_READERS[options.format](listing)):
            raise InputError(f"there are no annotations of the format {options.format!r} in {root}")
        return ground_truths
    if ground_truth := _read_default_csv_file(root, options):
        return [ground_truth]
    splits = group_by_split_directory(listing.images)
    class_labels = label_by_class_directory(splits) if splits else _label_by_top_directory(listing.images)
    if options.split is not None:
        class_labels = {
            p: c for p, c in class_labels.items() if is_in_split(p.split("/")[:-1], options.split)
        }
    if ground_truths := _detect_annotations(listing, {} if options.images else class_labels):
        return ground_truths
    benchmarks = (reader(root, options) for reader in (read_oxford, read_ukbench, read_holidays))
    if ground_truth := next(filter(None, benchmarks), None):
        return [ground_truth]
    return _read_split_directories(listing, splits, class_labels) if splits and not options.images else []


def _read_default_csv_file(directory: Path, options: ReadOptions) -> GroundTruth | None:
    """Read labels.csv or boxes.csv. Next to class directories, boxes.csv is ignored as a second data set."""
    has_classes = not (directory / "images").is_dir() and any(path.is_dir() for path in directory.iterdir())
    file = _find_csv_file(directory, ["labels.csv"] if has_classes else DEFAULT_CSV_FILE_NAMES)
    return read_csv_annotations(file, options) if file else None


def _find_csv_file(directory: Path, names: Sequence[str]) -> Path | None:
    files = (file for name in names for file in sorted(directory.glob(name, case_sensitive=False)))
    return next(filter(Path.is_file, files), None)


def _label_by_top_directory(image_paths: Sequence[str]) -> dict[str, str]:
    """Return {} if the top-level directories cannot be classes: there is only one, or one is `images`."""
    labels = {path: path.partition("/")[0] for path in image_paths if "/" in path}
    names = set(labels.values())
    return labels if len(names) > 1 and not any(map(is_image_directory_name, names)) else {}


def _detect_annotations(listing: DirectoryListing, class_labels: Mapping[str, str]) -> list[GroundTruth]:
    """Return the annotations of the first format found, or [] if `class_labels` is the likelier ground truth.

    It is if the annotations are unreadable, label under half the images, or use the directories' names.
    """
    try:
        ground_truths = next(filter(None, (reader(listing) for reader in _ANNOTATION_READERS.values())), [])
    except InputError as error:
        if not class_labels:
            raise
        log.warning(
            "the directories in %s are used as classes, since %s",
            listing.root,
            escape_unprintable(str(error)),
        )
        return []
    directory_names = {name.casefold().removesuffix("s") for name in class_labels.values()}
    labels = {
        annotation.label.casefold().removesuffix("s")
        for ground_truth in ground_truths
        for annotation in ground_truth.annotations
    }
    labelled_count = sum(
        len({annotation.image for annotation in ground_truth.annotations if annotation.label})
        for ground_truth in ground_truths
    )
    if ground_truths and (
        2 * labelled_count < len(class_labels) or 2 * len(directory_names & labels) > len(directory_names)
    ):
        log.warning(
            "the directories in %s are used as classes; --format selects its %s annotations instead",
            listing.root,
            ground_truths[0].format,
        )
        return []
    return ground_truths


def _read_split_directories(
    listing: DirectoryListing, splits: Mapping[str, Sequence[str]], class_labels: Mapping[str, str]
) -> list[GroundTruth]:
    """Read splits that hold a directory for each class or, otherwise, a CSV file each."""
    root, options = listing.root, listing.options
    directories = [
        name for name in splits if not options.split or is_in_split(name.split("/"), options.split)
    ]
    if options.split and not directories:
        raise make_split_error(root, options.split, [Path(name).name for name in splits])
    ground_truths = []
    if images := [image for name in directories for image in splits[name] if image in class_labels]:
        options.reject_options("class directories", "columns", "one_based")
        annotations = [
            Annotation(image, str(root / image), normalize_label(class_labels[image])) for image in images
        ]
        ground_truths.append(
            GroundTruth("a directory for each class in each split", [], [], root.name, annotations)
        )
        listing.set_images(ground_truths[0], images)
        ground_truths[0].splits = [
            Path(name).name for name in directories if class_labels.keys() & splits[name]
        ]
    for directory in () if ground_truths else directories:
        if file := _find_csv_file(root / directory, _SPLIT_CSV_FILES):
            ground_truth = read_csv_annotations(file, replace(options, split=None))
            ground_truths.append(
                replace(ground_truth, name=root.name, splits=find_split_names([f"{directory}/"]))
            )
    if not ground_truths:
        raise InputError(
            f"{root} has the splits {', '.join(directories)}, but no class directories in them and no COCO, "
            "PASCAL VOC, YOLO or CSV annotations; export the labels in one of these formats or, if these "
            "directories are the classes, give --format classes"
        )
    return ground_truths
