"""The directory layout of a data set: its splits, its class directories, and each annotation file's image."""

import os
import posixpath
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path

from cbirfw import find_image_files
from cbirfw.errors import InputError
from cbirfw.evaluation.formats.ground_truth import GroundTruth, ReadOptions, read_text

_SPLIT_WORD = re.compile(
    r"(?<![a-z])(trainval|train|val|test|eval|dev|holdout|pred|unlabel)"
    r"(?:ing|id|idation|uation|ict|l?ed)?(?:set|data|images)?(?![a-z])"
)
_IMAGE_DIRECTORY = re.compile(r"(?:jpeg)?images|imgs?", re.IGNORECASE)
_ROLE_WORD = re.compile(
    r"anno(?:tation|t)?s?|anns?|labels?|xmls?|txts?|voc|yolo|(?:jpeg)?images?|imgs?|data|photos|pictures"
)
"""Words by which the directory of the annotations differs from that of the images."""


def get_split_type(name: str) -> str | None:
    """Return the split word in `name`, such as "val" for "Validation" or "val2017"; None if it has none."""
    match = _SPLIT_WORD.search(name.lower())
    return match[1] if match else None


def is_in_split(names: Iterable[str], split: str) -> bool:
    """Return whether one of the path components `names` is `split`. "val" also matches "valid"."""
    split_type = get_split_type(split) if _SPLIT_WORD.fullmatch(split.lower()) else None
    return any(
        name.lower() == split.lower() or (split_type and get_split_type(name) == split_type) for name in names
    )


def find_split_names(relative_paths: Iterable[str]) -> list[str]:
    """Return the names of the directories in `relative_paths` that contain a split word."""
    directories = {os.path.dirname(path) for path in relative_paths}
    return sorted(
        {name for directory in directories for name in directory.split("/") if get_split_type(name)}
    )


def make_split_error(source: os.PathLike[str], split: str, choices: Collection[str]) -> InputError:
    advice = f"choose from {', '.join(sorted(choices))}" if choices else "it has no splits"
    return InputError(f"{source} has no split {split!r}; {advice}")


def is_image_directory_name(name: str) -> bool:
    return bool(_IMAGE_DIRECTORY.fullmatch(name))


def group_by_split_directory(image_paths: Sequence[str]) -> dict[str, list[str]]:
    """Group relative paths by the outermost sibling directories, if those are splits; otherwise return {}.

    The keys are the relative paths of the split directories. Files outside them are omitted.
    """
    prefix = ""
    while True:
        groups = _group_by_subdirectory(image_paths, prefix)
        if splits := _select_split_directories(groups):
            return {prefix + name: groups[name] for name in splits}
        names = list(filter(is_image_directory_name, groups)) or list(groups)
        if len(names) != 1:
            return {}
        prefix += f"{names[0]}/"


def _group_by_subdirectory(paths: Iterable[str], prefix: str) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for path in paths:
        name, separator, _ = path.removeprefix(prefix).partition("/")
        if separator and path.startswith(prefix):
            groups[name].append(path)
    return groups


def _select_split_directories(names: Collection[str]) -> list[str]:
    """Return the sibling directory `names` that are splits.

    A split word is not sufficient, since `train`, `bullet_train` and `test_tube` are also class names. Either
    all siblings are splits of different types, or several differ only in the split word.
    """
    affixes = {
        name: re.sub(r"[\W\d_]|images|set", "", _SPLIT_WORD.sub("", name.lower()))
        for name in names
        if get_split_type(name)
    }
    if len(set(map(get_split_type, affixes))) == len(names):
        return list(names)
    affix_counts = Counter(affixes.values())
    return [name for name, affix in affixes.items() if affix_counts[affix] > 1]


def label_by_class_directory(splits: dict[str, list[str]]) -> dict[str, str]:
    """Map each image of `splits`, from `group_by_split_directory`, to the name of its class directory.

    Images outside a class directory, as in an unlabelled `test` or `test/unknown`, are omitted.
    """
    groups_by_split = [_group_by_class(directory, paths) for directory, paths in splits.items()]
    class_names = {name for groups in groups_by_split if len(groups) > 1 for name in groups}
    # Names that differ only in case are one class, unless a split has both, as for the letters "a" and "A".
    is_case_sensitive = any(len(set(map(str.casefold, groups))) < len(groups) for groups in groups_by_split)
    normalize = str if is_case_sensitive else str.casefold
    labels = {normalize(name): name for name in sorted(class_names)}
    return {
        path: labels[normalize(name)]
        for groups in groups_by_split
        for name, paths in groups.items()
        if normalize(name) in labels
        for path in paths
    }


def _group_by_class(split_directory: str, paths: Sequence[str]) -> dict[str, list[str]]:
    """Descend through a wrapper directory, as in `train/train/cat` or `train/images/cat`."""
    groups = _group_by_subdirectory(paths, f"{split_directory}/")
    for name in groups:
        if is_image_directory_name(name) or (len(groups) == 1 and name == os.path.basename(split_directory)):
            return _group_by_class(f"{split_directory}/{name}", paths)
    return groups


class DirectoryListing:
    """The cached file lists of a data set, as POSIX paths.

    Annotation files are relative to `root`, and images to `image_root`.
    """

    def __init__(self, root: Path, options: ReadOptions) -> None:
        self.root, self.image_root, self.options = root, options.images or root, options

    @cached_property
    def images(self) -> list[str]:
        return find_image_files(self.image_root)

    def find_files(self, suffix: str) -> list[str]:
        return [path for path in self._files if path.lower().endswith(suffix)]

    def contains_pattern(self, path: str, pattern: str, byte_count: int = 4096) -> bool:
        """Return whether the first `byte_count` bytes of a file, or all for -1, contain `pattern`."""
        try:
            with open(self.root / path, "rb") as file:
                return bool(re.search(pattern, file.read(byte_count).decode(self.options.encoding, "ignore")))
        except OSError as error:
            raise InputError(f"cannot read {self.root / path}: {error.strerror}") from None

    def match_images(self, declared_names: Mapping[str, str]) -> dict[str, list[str]]:
        """Return the candidate images of each annotation file; several candidates are ambiguous.

        `declared_names` maps each annotation file to the image name that it states, or to "". That name is
        often left over from before a renaming, so it counts only if the directory trees are not parallel.
        """
        candidates = {path: self._images_by_key.get(_get_file_key(path), []) for path in declared_names}
        if not any(candidates.values()):
            candidates = {
                path: self._find_by_name(posixpath.splitext(path)[0], path) or self._find_by_name(name, path)
                for path, name in declared_names.items()
            }
        return {path: _select_best(images, path, declared_names[path]) for path, images in candidates.items()}

    def select_split(self, split: str, ground_truth: GroundTruth) -> set[str]:
        """Return the images of `split`: those in a list file of that name, or else in such a directory."""
        list_files = {
            path: Path(path).stem
            for path in self.find_files(".txt")
            if re.search(r"(^|/)ImageSets/(Main/)?[^/]+$", path) or ("/" not in path and get_split_type(path))
        }
        selected_files = [path for path, name in list_files.items() if name == split] or [
            path for path, name in list_files.items() if "_" not in name and is_in_split([name], split)
        ]
        images = {image for path in selected_files for image in self.read_image_list(path, ground_truth)} or {
            image for image in self.images if is_in_split(image.split("/")[:-1], split)
        }
        if selected_files and not images:
            raise InputError(f"{selected_files[0]} lists no image of {self.image_root}")
        if not images:
            list_names = (name for name in list_files.values() if "_" not in name)
            raise make_split_error(self.root, split, {*find_split_names(self.images), *list_names})
        return images

    def read_image_list(self, list_file: str, ground_truth: GroundTruth) -> list[str]:
        """Return the images that a text file names, one on each line, with or without their suffix."""
        ground_truth.files.append(self.root / list_file)
        images, base = [], posixpath.dirname(list_file).partition("ImageSets")[0]
        for line_number, line in enumerate(
            read_text(ground_truth.files[-1], self.options.encoding).splitlines(), 1
        ):
            # VOC's per-class lists append 1, 0 or -1 to each name.
            names = [name.strip('"') for name in (line.strip(), re.sub(r"\s+-?[01]$", "", line.strip()))]
            if matches := self._find_listed(names[0], base) or self._find_listed(names[1], base):
                images += matches
            elif names[0]:
                ground_truth.problems.append(
                    f"{list_file}, line {line_number}: there is no image {names[0]!r} in {self.image_root}"
                )
        return images

    def set_images(self, ground_truth: GroundTruth, images: Collection[str]) -> None:
        """Record in `ground_truth` the common directory of `images`, and the splits that they come from."""
        directories = {os.path.dirname(self.image_root / image) for image in images}
        ground_truth.base_directories = [Path(os.path.commonpath(directories or [self.image_root]))]
        ground_truth.splits = find_split_names(images)

    def _find_listed(self, name: str, base: str) -> list[str]:
        """A list may have been written on another machine, so the longest path suffix that exists counts."""
        parts = name.replace("\\", "/").split("/")
        for start in range(len(parts)):
            path = posixpath.join(base, *parts[start:])
            for key in _get_file_key(f"{path}.jpg"), _get_file_key(path):
                if key in self._images_by_key:
                    return self._images_by_key[key]
        return self._find_by_name(name, "")

    def _find_by_name(self, name: str, annotation_path: str) -> list[str]:
        """Return the images with the stem of `name` in any directory of the annotation file's split."""
        name = unicodedata.normalize("NFC", posixpath.basename(name.replace("\\", "/")))
        images = self._images_by_stem.get(name) or self._images_by_stem.get(posixpath.splitext(name)[0], [])
        splits = find_split_names([annotation_path])
        return [image for image in images if all(is_in_split(image.split("/"), split) for split in splits)]

    @cached_property
    def _images_by_key(self) -> dict[tuple[str, str], list[str]]:
        images = defaultdict(list)
        for image in self.images:
            images[_get_file_key(image)].append(image)
        return dict(images)

    @cached_property
    def _images_by_stem(self) -> dict[str, list[str]]:
        images = defaultdict[str, list[str]](list)
        for (_, stem), paths in self._images_by_key.items():
            images[stem] += paths
        return dict(images)

    @cached_property
    def _files(self) -> list[str]:
        """The regular files that are not hidden. Symbolic links are followed, except to a parent."""
        paths, visited = list[str](), set(self.root.parents)
        for directory, subdirectories, names in os.walk(self.root, followlinks=True):
            is_new = (real_directory := Path(directory).resolve()) not in visited
            visited.add(real_directory)
            subdirectories[:] = sorted(name for name in subdirectories if is_new and name[0] not in ".@")
            prefix = Path(directory).relative_to(self.root)
            paths += (
                (prefix / name).as_posix()
                for name in names
                if is_new and name[0] != "." and name.lower().endswith((".csv", ".json", ".txt", ".xml"))
                if os.path.isfile(os.path.join(directory, name))
            )
        return sorted(paths)


def is_layout_directory_name(name: str) -> bool:
    """Return whether `name` is a split, or only says what the directory holds, as `labels` does."""
    return bool(get_split_type(name)) or not _get_directory_key(name)


def _get_file_key(path: str) -> tuple[str, str]:
    """Return a key that is equal for `labels/train/1.txt` and `images/train/1.jpg`."""
    directory, name = posixpath.split(unicodedata.normalize("NFC", path))
    return _get_directory_key(directory), posixpath.splitext(name)[0]


@cache
def _get_directory_key(directory: str) -> str:
    words = re.findall(r"[^\W_]+", directory.lower())
    return " ".join(word for word in words if not _ROLE_WORD.fullmatch(word))


def _select_best(images: Iterable[str], annotation_path: str, declared_name: str) -> list[str]:
    """Prefer the annotation file's own directory, then the declared path, then the declared suffix."""
    declared_name = declared_name.replace("\\", "/")
    scores = {
        image: (
            posixpath.dirname(image) == posixpath.dirname(annotation_path),
            f"/{image}".endswith(f"/{declared_name}"),
            image.endswith(posixpath.splitext(declared_name)[1] or ".jpg"),
        )
        for image in images
    }
    return [image for image, score in scores.items() if score == max(scores.values())]
