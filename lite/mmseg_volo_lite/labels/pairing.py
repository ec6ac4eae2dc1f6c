"""Which mask belongs to which image."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import filterfalse, product
from pathlib import Path

from mmseg_volo_lite.errors import UserError
from mmseg_volo_lite.files import (
    files_below,
    image_files,
    is_array_name,
    is_mask_name,
    passed_over,
    unread_images,
)

_CITYSCAPES_FRAME = re.compile(r"[^_]+_\d{6}_\d{6}(?=_|$)")
_MASK_ENDING = re.compile(r"[_. -](l|gt|masks?|labels?|seg\w*|ann\w*)$", re.IGNORECASE)
_MASK_WORD = re.compile(r"gt|masks?|labels?|annotations?", re.IGNORECASE)
_ROLE = re.compile(rf"{_MASK_WORD.pattern}|images?|imgs?", re.IGNORECASE)


@dataclass(frozen=True)
class Pairing:
    """Pairs of an image and its mask, and the files that are left over."""

    pairs: list[tuple[Path, Path]]
    lone_images: list[Path]
    lone_masks: list[Path]


def images_in(folder: Path) -> list[Path]:
    """The image files under a folder. Raises if there are none."""
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder.")
    if not (found := image_files(folder)):
        fault = f"The folder {folder} holds no images (PNG, JPEG, TIFF, BMP, WebP, ...)."
        unread = unread_images(folder)
        raise UserError(f"{fault} {passed_over(unread)}" if unread else fault)
    return found


def label_files(folder: Path) -> list[Path]:
    """The masks in a folder. Of Cityscapes' files for a frame, only the one with its labels."""
    found = files_below(folder, is_mask_name) if folder.is_dir() else []
    found = [path for path in found if not is_array_name(path.name)] or found or images_in(folder)
    for ending in "_labelIds", "_labelTrainIds":
        if chosen := [path for path in found if path.stem.endswith(ending)]:
            return chosen
    return found


def _without_ending(stems: list[str]) -> list[str]:
    """Drop what all names end in, such as `_mask`, but no digits that lead it."""
    ending = os.path.commonprefix([stem[::-1] for stem in stems])[::-1].lstrip("0123456789")
    return [stem.removesuffix(ending) for stem in stems]


def _without_affixes(stems: list[str]) -> list[str]:
    start = os.path.commonprefix(stems).rstrip("0123456789")
    return _without_ending([stem.removeprefix(start) for stem in stems])


def _exact(stems: list[str]) -> list[str]:
    return [match[0] if (match := _CITYSCAPES_FRAME.match(stem)) else stem for stem in stems]


def _without_mask_ending(stems: list[str]) -> list[str]:
    return [_MASK_ENDING.sub("", stem) for stem in stems]


def _by_key(
    paths: Sequence[Path], root: Path | None, rule: Callable[[list[str]], list[str]], fold: bool
) -> dict[str, Path]:
    """The files whose key no other file shares. With `root`, their folders are part of the key."""
    keys = rule([unicodedata.normalize("NFC", path.stem) for path in paths])
    if root:
        # Without the parts that say what a file is, as in `scene 1/masks/a.png`.
        whole = ((*path.parts[len(root.parts) : -1], key) for path, key in zip(paths, keys))
        keys = [
            unicodedata.normalize("NFC", "/".join(filterfalse(_ROLE.fullmatch, p))) for p in whole
        ]
    keys = [key.casefold() for key in keys] if fold else keys
    counts = Counter(keys)
    return {key: path for key, path in zip(keys, paths) if counts[key] == 1}


def pair_up(
    images: Sequence[Path],
    masks: Sequence[Path],
    roots: tuple[Path, Path],
    *,
    loosely: bool = False,
) -> Pairing:
    """Pair by name. `loosely` lets each side have a start or an ending of its own, and any case."""
    rules = [_exact, _without_mask_ending]
    case_folds = [False]
    if loosely:
        rules += [_without_ending, _without_affixes]
        case_folds.append(True)
    # From the strictest way to the loosest; the first that pairs the most files wins.
    best: list[tuple[Path, Path]] = []
    for rule, fold, (image_root, mask_root) in product(rules, case_folds, [roots, (None, None)]):
        if len(best) == min(len(images), len(masks)):
            break
        of_image = _by_key(images, image_root, rule, fold)
        of_mask = _by_key(masks, mask_root, rule, fold)
        pairs = [(path, of_mask[key]) for key, path in of_image.items() if key in of_mask]
        best = max(best, pairs, key=len)
    paired_images, paired_masks = {image for image, _ in best}, {mask for _, mask in best}
    return Pairing(
        best,
        [path for path in images if path not in paired_images],
        [path for path in masks if path not in paired_masks],
    )


def could_be_mask_of(image: Path, mask: Path) -> bool:
    """Whether two names that pair loosely differ in role only, unlike `day_1` and `night_1`."""
    up_to_last_digit = re.sub(r"(?<=\d)\D+$", "", image.stem)
    same_start = mask.stem.casefold().startswith(up_to_last_digit.casefold())
    return same_start or bool(_MASK_WORD.search(mask.stem))


def _is_named_as_mask(path: Path) -> bool:
    parts = (*path.parent.parts, path.stem)
    return bool(_MASK_ENDING.search(path.stem)) or any(map(_MASK_WORD.fullmatch, parts))


def pair_folders(image_folder: Path, mask_folder: Path, *, loosely: bool = False) -> Pairing:
    """Also where one folder lies in the other, or both are the same."""
    images, masks = images_in(image_folder), label_files(mask_folder)
    image_root, mask_root = image_folder.resolve(), mask_folder.resolve()
    if image_root == mask_root:
        images = [path for path in images if path.stem != "label_viz"]  # labelme's preview
        masks = [path for path in images if _is_named_as_mask(path.relative_to(image_folder))]
        masks = masks or files_below(mask_folder, is_array_name)
        masks = masks or [path for path in images if path.suffix.lower() == ".png"]
        images = sorted(set(images) - set(masks))
        if not images or not masks:
            raise UserError(f"Cannot tell images from masks in {image_folder}. Use two folders.")
    elif mask_root.is_relative_to(image_root):
        inner = image_folder / mask_root.relative_to(image_root)
        images = [path for path in images if not path.is_relative_to(inner)]
    elif image_root.is_relative_to(mask_root):
        inner = mask_folder / image_root.relative_to(mask_root)
        masks = [path for path in masks if not path.is_relative_to(inner)]
    return pair_up(images, masks, (image_folder, mask_folder), loosely=loosely)


def no_mask(image: Path, mask_folder: Path) -> str:
    """The message for an image without a mask."""
    return f"{image} has no mask of its own in {mask_folder}. Add one of its name, or remove it."


def no_image(mask: Path, image_folder: Path) -> str:
    """The message for a mask without an image."""
    return f"{mask} has no image of its own in {image_folder}. Add one of its name, or remove it."


def check_same_size(
    image: object, size: Sequence[int], mask: object, mask_size: Sequence[int]
) -> None:
    """Raise unless two shapes start with the same (H, W). `image` and `mask` name the files."""
    if tuple(size[:2]) != tuple(mask_size[:2]):
        turned = tuple(size[:2]) == (mask_size[1], mask_size[0])
        fix = "If an EXIF tag turns the photo, `mmseg-volo prepare` turns the mask too."
        raise UserError(
            f"{mask} is {mask_size[1]}x{mask_size[0]}, but {image} is {size[1]}x{size[0]}. "
            + (fix if turned else "Save both at the same size.")
        )
