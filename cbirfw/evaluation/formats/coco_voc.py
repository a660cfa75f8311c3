"""Readers for object-detection annotations in COCO JSON and PASCAL VOC XML."""

import json
import logging
import posixpath
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from xml.etree import ElementTree

from cbirfw.core.boxes import Box
from cbirfw.errors import InputError
from cbirfw.evaluation.formats.csv_files import XYXY_COLUMNS
from cbirfw.evaluation.formats.directories import (
    DirectoryListing,
    find_split_names,
    is_in_split,
    make_split_error,
)
from cbirfw.evaluation.formats.ground_truth import (
    Annotation,
    GroundTruth,
    ReadOptions,
    normalize_label,
    parse_boolean,
    parse_number,
    read_text,
    to_corners,
)
from cbirfw.evaluation.metrics import JUNK

log = logging.getLogger("cbirfw")


def read_coco(file: Path, options: ReadOptions, display_name: str) -> GroundTruth:
    """Read one COCO file, with crowds as junk. Error messages refer to it as `display_name`."""
    options.reject_options("COCO", "columns", "one_based")
    ground_truth = GroundTruth("COCO", [file], _list_coco_image_directories(file), file.stem)
    text = read_text(file, options.encoding)
    with _wrap_parse_errors(f"{file} is not a COCO file of images, annotations and categories"):
        document = json.loads(text)
        labels = {category["id"]: str(category["name"] or "") for category in document["categories"]}
        images = {
            image["id"]: Annotation(
                f"{display_name}, image {image['id']}",
                str(image["file_name"]),
                size=(float(image.get("width") or 0), float(image.get("height") or 0)),
            )
            for image in document["images"]
        }
        coco_objects = list(document["annotations"])
    ground_truth.annotations += images.values()
    for position, coco_object in enumerate(coco_objects, 1):
        location = f"{display_name}, annotation {position}"
        with (
            ground_truth.collect_errors(location),
            _wrap_parse_errors("it needs a known image_id and category_id, and a bbox"),
        ):
            box = to_corners(
                [parse_number("bbox", str(value)) for value in coco_object["bbox"]], has_size=True
            )
            image, label = images[coco_object["image_id"]], labels[coco_object["category_id"]]
            is_junk = parse_boolean("iscrowd", str(coco_object.get("iscrowd") or ""))
            ground_truth.annotations.append(_make_object_annotation(image, location, label, box, is_junk))
    return ground_truth


def _list_coco_image_directories(file: Path) -> list[Path]:
    """Return where the images may be: for `annotations/instances_val.json`, `val` is one such directory."""
    stem, root = file.stem.removeprefix("instances_"), file.parent.parent
    split_directories = [
        parent / subdirectory
        for split in (stem, stem.rpartition("_")[2], stem.partition("_")[0])
        for parent in (file.parent, root)
        for subdirectory in (split, f"images/{split}", f"{split}/images", f"{split}/data")
        if split
    ]
    directories = [
        *(file.parent / name for name in ("", "images", "data")),
        *split_directories,
        root.parent / "images" / file.parent.name,
        *(root / name for name in ("images", "data", "")),
    ]
    return list(dict.fromkeys(directories))


def read_coco_directory(listing: DirectoryListing) -> list[GroundTruth]:
    """Read the COCO file of the requested split or, if each directory has at most one, all COCO files."""
    json_files, split = listing.find_files(".json"), listing.options.split
    paths = [path for path in json_files if re.search(r"(^|/)annotations/instances_[^/]*$", path)] or [
        path for path in json_files if _is_coco_file(listing, path)
    ]
    stems = {path: Path(path).stem.removeprefix("instances_") for path in paths}
    if paths and split is not None:
        all_paths, paths = paths, [p for p in paths if is_in_split([*p.split("/")[:-1], stems[p]], split)]
        if not paths:
            raise make_split_error(listing.root, split, find_split_names(all_paths) or set(stems.values()))
    if any(count > 1 for count in Counter(map(posixpath.dirname, paths)).values()):
        choices = ", ".join(sorted({stems[path] for path in paths}))
        raise InputError(f"choose the annotations in {listing.root} with --split: {choices}")
    ground_truths = [read_coco(listing.root / path, listing.options, path) for path in paths]
    directories = {posixpath.dirname(image) for image in listing.images}
    for path, ground_truth in zip(paths, ground_truths, strict=True):
        ground_truth.name, ground_truth.splits = listing.root.name, find_split_names([path])
        if len(directories) == 1 and not find_split_names(listing.images):
            ground_truth.base_directories += [listing.image_root / directory for directory in directories]
    return ground_truths


def _is_coco_file(listing: DirectoryListing, path: str) -> bool:
    patterns = r'"file_name"\s*:', r'"(iscrowd|categories)"\s*:'
    return path.endswith(".coco.json") or all(listing.contains_pattern(path, p, -1) for p in patterns)


def read_voc(listing: DirectoryListing) -> list[GroundTruth]:
    """Read the XML files under `listing.root`. Difficult objects are junk, as in VOC's own evaluation."""
    xml_files, options = listing.find_files(".xml"), listing.options
    directories = set[str]()
    for path in xml_files:
        if (directory := posixpath.dirname(path)) not in directories and (
            directory == "Annotations" or listing.contains_pattern(path, r"<annotation[\s>]")
        ):
            directories.add(directory)
    if not directories:
        return []
    options.reject_options("PASCAL VOC", "columns")
    ground_truth = GroundTruth("PASCAL VOC", [], [], listing.root.name, one_based=True)
    selected_images = None if options.split is None else listing.select_split(options.split, ground_truth)
    # Each file is parsed into a ground truth of its own, since its image determines whether it is used.
    parsed_files = {
        path: _parse_voc_file(listing, path) for path in xml_files if posixpath.dirname(path) in directories
    }
    declared_names = {path: parsed_file.name for path, parsed_file in parsed_files.items()}
    used_images = list[str]()
    for path, images in listing.match_images(declared_names).items():
        parsed_file = parsed_files[path]
        if selected_images is not None and selected_images.isdisjoint(images):
            continue
        ground_truth.files += parsed_file.files
        ground_truth.problems += parsed_file.problems
        if len(images) > 1:
            ground_truth.problems.append(f"{path}: it matches both {images[0]} and {images[1]}")
        elif images:
            used_images += images
            image = str(listing.image_root / images[0])
            ground_truth.annotations += [
                annotation._replace(image=image) for annotation in parsed_file.annotations
            ]
        elif parsed_file.annotations:
            ground_truth.problems.append(f"{path}: there is no image of that name in {listing.image_root}")
    if not used_images and any(parsed_file.annotations for parsed_file in parsed_files.values()):
        raise InputError(
            f"no annotation file in {listing.root} matches an image in {listing.image_root}; "
            "give the image directory with --images"
        )
    if omitted_images := sorted((selected_images or set()).difference(used_images)):
        log.warning(
            "%d image(s) have no XML file and are omitted: %r first", len(omitted_images), omitted_images[0]
        )
    listing.set_images(ground_truth, used_images)
    return [ground_truth]


def _parse_voc_file(listing: DirectoryListing, path: str) -> GroundTruth:
    """Return the annotations of one file, without their image. `name` is the file's `filename` element."""
    parsed_file = GroundTruth("PASCAL VOC", [file := listing.root / path], [])
    with parsed_file.collect_errors(path), _wrap_parse_errors("it cannot be read as XML"):
        encoding = listing.options.encoding
        root = ElementTree.fromstring(file.read_bytes() if encoding == "utf-8" else read_text(file, encoding))
        if root.tag != "annotation" and root.find("object") is None:
            return parsed_file
        parsed_file.name = _find_text(root, "filename")
        width, height = (
            parse_number(side, _find_text(root, f"size/{side}") or "0") for side in ("width", "height")
        )
        parsed_file.annotations.append(image := Annotation(path, "", size=(width, height)))
        for position, element in enumerate(root.findall("object"), 1):
            with parsed_file.collect_errors(location := f"{path}, object {position}"):
                corners = [parse_number(name, _find_text(element, f"bndbox/{name}")) for name in XYXY_COLUMNS]
                is_junk = parse_boolean("difficult", _find_text(element, "difficult"))
                box = to_corners(corners, one_based=True)
                parsed_file.annotations.append(
                    _make_object_annotation(image, location, _find_text(element, "name"), box, is_junk)
                )
    return parsed_file


def _make_object_annotation(
    image: Annotation, location: str, label: str, box: Box, is_junk: bool
) -> Annotation:
    if not (label := normalize_label(label)):
        raise InputError("its class has no name")
    return image._replace(location=location, label=label, box=box, grade=JUNK if is_junk else None)


def _find_text(element: ElementTree.Element, path: str) -> str:
    return element.findtext(path, "").strip()


@contextmanager
def _wrap_parse_errors(problem: str) -> Iterator[None]:
    """Convert the exceptions that malformed JSON or XML causes into an `InputError` about `problem`."""
    try:
        yield
    except InputError:
        raise
    except (
        AttributeError,
        LookupError,
        OSError,
        RecursionError,
        SyntaxError,
        TypeError,
        ValueError,
    ) as error:
        raise InputError(f"{problem} ({type(error).__name__}: {error})") from None
