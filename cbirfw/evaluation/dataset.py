"""`Dataset`, and the resolution of a ground truth's image names to files and of its boxes to fractions."""

import logging
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from urllib.parse import unquote

import numpy as np

from cbirfw.core.boxes import Box, compute_area, validate_box
from cbirfw.core.output import escape_unprintable
from cbirfw.core.paths import PathLike, get_parent_directories, get_unicode_variants, resolve_path
from cbirfw.errors import ImageError, InputError
from cbirfw.evaluation import formats
from cbirfw.evaluation.formats import Annotation, GroundTruth, InvalidRowsError, ReadOptions
from cbirfw.images import read_image_metadata

log = logging.getLogger("cbirfw")

DEFAULT_BOX_AREA_RANGE = (0.02, 0.25)
_BOX_TOLERANCE = 0.05
"""The relative tolerance for a box that exceeds its image, and for a stated aspect ratio."""
_FOREIGN_PATH = re.compile(r"[/\\]|\.\.|\w+:")
"""The start of an absolute path, a path that leaves its base, or a URL."""
_ROTATION_ADVICE = (
    "width and height are swapped, so the annotation tool probably ignored the image's EXIF rotation: "
    "export with the rotation applied, or remove the orientation tag if the box was drawn without it"
)


@dataclass(frozen=True)
class Dataset:
    """Labelled images. Create one with `Dataset.load`, which `evaluate` calls if it is given a path.

    >>> evaluate(Dataset.load("export", split="test"), "classic")
    """

    folder: Path
    """The parent of the class directories or, for annotated images, the database's common directory."""
    annotations: Sequence[Annotation] | None = field(default=None, repr=False)
    """The annotations, with absolute paths and boxes in fractions. None if each sub-directory is a class."""
    box_area: tuple[float, float] = DEFAULT_BOX_AREA_RANGE
    """The minimum and maximum area of an implicit box query, as fractions of its image."""
    distractors: Sequence[Path] = ()
    """The directories of additional database images, which are relevant to no query."""
    split: str | None = None
    """The requested split; None if all splits are used."""
    ground_truth: GroundTruth = field(
        default_factory=lambda: GroundTruth("a folder for each class", [], []), repr=False
    )
    """The parsed annotation files, with their format and benchmark protocol. :meta private:"""
    excluded_files: Set[str] = field(default=frozenset(), repr=False)
    """The absolute paths that `evaluate` omitted because an indexed collection excludes them."""

    @classmethod
    def load(
        cls,
        source: PathLike,
        box_area: tuple[float, float] = DEFAULT_BOX_AREA_RANGE,
        *,
        images: PathLike | None = None,
        distractors: PathLike | Iterable[PathLike] = (),
        split: str | None = None,
        columns: Mapping[str, str | None] | None = None,
        encoding: str = "utf-8",
        one_based: bool = False,
        skip_bad_rows: bool = False,
        format: str | None = None,
    ) -> Dataset:
        """Read and validate a ground truth. Only the images that it lists are searched.

        Args:
            source: a directory of classes, a CSV file, a COCO file, a YOLO data.yaml, the directory of a
                COCO, PASCAL VOC or YOLO export, or that of Oxford, Paris, INRIA Holidays or UKBench.
            box_area: if the ground truth names no queries, each box is a query whose area, as a fraction
                of its image, is in this range.
            images: the directory that the image names are relative to; by default it is detected.
            distractors: directories of additional database images, which are relevant to no query.
            split: use only this split, such as "test". By default, split directories are merged.
            columns: the CSV column name for each role, as in {"class": "species"}. None ignores a column.
            encoding: the encoding of the text files.
            one_based: whether CSV pixel coordinates start at 1 and include both corners, as in PASCAL VOC.
            skip_bad_rows: log a warning for each invalid row, instead of raising `InputError`.
            format: "classes", "coco", "voc" or "yolo", to override the detection of a directory's format.

        >>> Dataset.load("birds.csv", columns={"class": "species"}, split="test", distractors="flickr")
        """
        path = resolve_path(source)
        if not path.exists():
            raise InputError(f"the data set {source} does not exist")
        distractors = [distractors] if isinstance(distractors, str | os.PathLike) else distractors
        distractor_directories = tuple(map(_resolve_directory, distractors))
        image_directory = None if images is None else _resolve_directory(images)
        options = ReadOptions(image_directory, split, columns or {}, encoding, one_based, format)
        if not (parts := formats.read_ground_truth(path, options)):
            options.reject_options("a directory of classes", "images", "split", "columns", "one_based")
            return cls(path, distractors=distractor_directories)
        ground_truth = merge_parts([locate_images(part, image_directory) for part in parts])
        base, annotations = ground_truth.base_directories[0], ground_truth.annotations
        if ground_truth.problems and not skip_bad_rows:
            raise InvalidRowsError(ground_truth.problems)
        for problem in ground_truth.problems:
            log.warning("skipped %s", escape_unprintable(problem))
        if not (directories := {os.path.dirname(a.image) for a in annotations if a.role != "query"}):
            raise InputError(f"{source} lists no image for the database")
        # The annotation file's directory may be a home or project directory, so it does not widen the root.
        if not any(base == file.parent for file in ground_truth.files[:1]):
            directories.add(str(base))
        root = Path(os.path.commonpath(list(directories)))
        return cls(root, annotations, box_area, distractor_directories, split, ground_truth)

    @property
    def name(self) -> str:
        """The name in reports: that of the ground truth, otherwise that of the data set's directory."""
        root = resolve_path(self.folder)
        return self.ground_truth.name or (root.parent.name if root.name == "images" else root.name)

    @property
    def database_paths(self) -> list[str]:
        """The absolute paths of the files and directories that are searched, distractors included."""
        if self.annotations is None:
            paths = [str(resolve_path(self.folder))]
        else:
            paths = sorted(
                {annotation.image for annotation in self.annotations if annotation.role != "query"}
            )
        return [*paths, *map(str, self.distractors)]

    @property
    def image_directories(self) -> set[Path]:
        """The directories in which no report may be saved.

        `folder` is one, unless it contains the home directory and is only an ancestor of the images.
        """
        root = resolve_path(self.folder)
        paths = {*self.database_paths, *(annotation.image for annotation in self.annotations or ())}
        directories = get_parent_directories(root, paths)
        return directories if resolve_path("~").is_relative_to(root) else directories | {root}


def _resolve_directory(path: PathLike) -> Path:
    if not (directory := resolve_path(path)).is_dir():
        raise InputError(f"{path} is not a directory")
    return directory


def locate_images(ground_truth: GroundTruth, image_directory: Path | None) -> GroundTruth:
    """Return `ground_truth` with absolute paths, boxes in fractions, and its one resolved base directory.

    Invalid annotations are dropped and recorded in its `problems`.
    """
    bases = [image_directory] if image_directory else ground_truth.base_directories
    base, files = _resolve_names(dict.fromkeys(a.image for a in ground_truth.annotations), bases)
    if ground_truth.annotations and not files:
        first_annotation = ground_truth.annotations[0]
        searched = " or ".join(map(str, [base for base in bases if base.is_dir()] or bases[:1]))
        raise InputError(
            f"{first_annotation.location}: there is no {first_annotation.image!r} in {searched}; "
            "give the image directory with --images"
        )
    annotations, get_size = [], cache(_read_image_size)
    for annotation in ground_truth.annotations:
        with ground_truth.collect_errors(annotation.location):
            if not (file := files.get(annotation.image)):
                raise InputError(f"there is no {annotation.image!r} in {base}")
            size = get_size(file) if annotation.box or annotation.role == "query" else None
            if annotation.role == "query" and not size:
                raise InputError(f"the query {annotation.image!r} cannot be read as an image")
            # An undecodable file stays listed, so that the index reports it as skipped.
            box = _normalize_box(annotation, size, ground_truth.has_normalized_boxes) if size else None
            annotations.append(annotation._replace(image=file, box=box))
    return replace(ground_truth, base_directories=[resolve_path(base)], annotations=annotations)


def merge_parts(parts: Sequence[GroundTruth]) -> GroundTruth:
    """Concatenate the results of `locate_images` for the annotation files of several splits."""
    annotation_files: dict[str, list[Path]] = {}
    for part in parts:
        for annotation in part.annotations:
            if (first_files := annotation_files.setdefault(annotation.image, part.files)) is not part.files:
                raise InputError(
                    f"both {first_files[0]} and {part.files[0]} list {annotation.image}; give one of them"
                )
    return replace(
        parts[0],
        files=[file for part in parts for file in part.files],
        annotations=[annotation for part in parts for annotation in part.annotations],
        problems=[problem for part in parts for problem in part.problems],
        splits=[split for part in parts for split in part.splits],
    )


def _resolve_names(names: Collection[str], bases: Sequence[Path]) -> tuple[Path, dict[str, str]]:
    """Return the first base in which most `names` are found, and the real path of each name found there."""
    get_real_path = cache(os.path.realpath)
    best_base, best_files = bases[0], dict[str, str]()
    for base in filter(Path.is_dir, bases):
        files = {name: file for name in names if (file := _find_file(base, name))}
        best_base, best_files = max((best_base, best_files), (base, files), key=lambda pair: len(pair[1]))
        if len(best_files) == len(names):
            break
    # Paths from another machine are matched by suffix, unless two of them would match one file.
    foreign_names = [n for n in names if n not in best_files and (not best_files or _FOREIGN_PATH.match(n))]
    for base in [best_base] if best_files else filter(Path.is_dir, bases):
        files = {name: file for name in foreign_names if (file := _find_file_by_suffix(base, name))}
        name_counts = Counter([*files.values(), *best_files.values()])
        if files := {name: file for name, file in files.items() if name_counts[file] == 1}:
            best_base, best_files = base, best_files | files
            break
    return best_base, {
        name: os.path.join(get_real_path(os.path.dirname(file)), os.path.basename(file))
        for name, file in best_files.items()
    }


def _find_file(base: Path, name: str) -> str | None:
    paths = (
        os.path.join(base, variant) for variant in [*get_unicode_variants(name), name.replace("\\", "/")]
    )
    return next(filter(os.path.isfile, paths), None)


def _find_file_by_suffix(base: Path, name: str) -> str | None:
    """Return the file for the longest path suffix of `name` that exists in `base`. `name` may be a URL."""
    for variant in dict.fromkeys([name, unquote(name.replace("?d=", "/").partition("?")[0])]):
        parts = [part for part in re.split(r"[/\\]", variant) if part not in ("", "..")]
        for start in range(len(parts)):
            if file := _find_file(base, "/".join(parts[start:])):
                return file
    return None


def _read_image_size(file: str) -> tuple[int, int] | None:
    """Return the upright width and height in pixels, or None if `file` is not a readable image."""
    with suppress(OSError, ImageError):
        metadata = read_image_metadata(file)
        return metadata.width, metadata.height
    return None


def _normalize_box(annotation: Annotation, size: tuple[float, float], is_normalized: bool) -> Box | None:
    """Return the annotation's box in fractions of an upright image of `size`.

    A box of zero width or height still labels its image, but locates nothing, so it becomes None.
    """
    if not (corners := annotation.box):
        return None
    size_text, box_text = f"{size[0]:g} x {size[1]:g} pixels", ", ".join(f"{corner:g}" for corner in corners)
    if annotation.size and all(annotation.size):  # The image may have been resized after annotation.
        if not _has_same_aspect_ratio(annotation.size, size):
            cause = f"; {_ROTATION_ADVICE}" if _has_same_aspect_ratio(annotation.size[::-1], size) else ""
            stated_size_text = f"{annotation.size[0]:g} x {annotation.size[1]:g}"
            raise InputError(
                f"the box is for {stated_size_text}, but the upright image has {size_text}{cause}"
            )
        size = annotation.size
    box = np.array(corners) if is_normalized else np.divide(corners, size * 2)
    is_inside = box.min() >= -_BOX_TOLERANCE and box.max() <= 1 + _BOX_TOLERANCE and all(box[:2] <= box[2:])
    if is_inside and not compute_area(box.clip(0, 1)) and annotation.role != "query":
        return None
    resembles_fractions = max(corners) < 2 and (max(corners) <= 1 or np.any(np.mod(corners, 1)))
    if resembles_fractions and min(size) > 2 and not is_normalized:
        raise InputError(f"the box ({box_text}) appears to be in fractions; give pixels")
    if not is_inside or not compute_area(box.clip(0, 1)):
        bounds = "the range of 0 to 1" if is_normalized else f"the image of {size_text}"
        raise InputError(f"the box ({box_text}) is empty, or outside {bounds}")
    return validate_box(box.clip(0, 1))


def _has_same_aspect_ratio(first: Sequence[float], second: Sequence[float]) -> bool:
    return abs(first[0] * second[1] / (first[1] * second[0]) - 1) <= _BOX_TOLERANCE
