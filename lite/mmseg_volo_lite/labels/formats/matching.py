"""Which image an annotation means. A path that it stores is never followed."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from mmseg_volo_lite.errors import UserError, listing
from mmseg_volo_lite.labels.formats.base import Annotation

_UPLOAD_PREFIX = re.compile(r"(?:^|(?<=/))[0-9a-f]{8}-(?=[^/]*$)")  # Label Studio's, in any export


def _parts(path: object) -> list[str]:
    """From the base name up, with either kind of slash."""
    return re.split(r"[/\\]", unicodedata.normalize("NFC", str(path)))[::-1]


def _keys(name: str) -> list[tuple[str, str]]:
    """From the strictest to the loosest: images are often converted after they were annotated."""
    stem = os.path.splitext(name)[0]
    uploaded = re.sub(r"[^-\w.]", "", name.replace(" ", "_"))  # as web tools rename a file
    forms = dict(name=name, folded=name.casefold(), uploaded=uploaded, stem=stem)
    return [*forms.items(), ("folded stem", stem.casefold())]


class ImageIndex:
    """The images of a folder, by name."""

    def __init__(self, images: Iterable[Path]) -> None:
        self._by_key: dict[tuple[str, str], list[Path]] = defaultdict(list)
        self._in_folder: dict[tuple[str, ...], list[Path]] = defaultdict(list)
        for image in images:
            for key in _keys(_parts(image)[0]):
                self._by_key[key].append(image)
        for key, namesakes in self._by_key.items():
            for image in namesakes if len(namesakes) > 1 else ():
                for folder in set(_parts(image.absolute())[1:]):
                    self._in_folder[*key, folder].append(image)

    def _nearest(self, key: tuple[str, str], stored: str, file: Path) -> Path:
        """Of several images of one name, the one whose folders are most like the annotation's."""
        _, *named = _parts(stored)
        _, *own = _parts(file.absolute())
        for folders in named, own:
            sharing = filter(None, (self._in_folder.get((*key, folder)) for folder in folders))
            if not (namesakes := min(sharing, key=len, default=None)):
                continue
            theirs = [_parts(image.absolute())[1:] for image in namesakes]
            scores = [
                (len(os.path.commonprefix([x, folders])), len({*x} & {*folders})) for x in theirs
            ]
            if scores.count(max(scores)) == 1:
                return namesakes[scores.index(max(scores))]
        raise UserError(
            f"{file} annotates {stored}, which may be any of {listing(self._by_key[key])}. "
            "Rename them."
        )

    def find(self, annotation: Annotation) -> Path | None:
        """None if no image has any of the annotation's names."""
        originals = [_UPLOAD_PREFIX.sub("", name) for name in annotation.image_names]
        for stored in dict.fromkeys([*annotation.image_names, *originals]):
            name = _parts(stored)[0]
            for key in (*_keys(name), ("stem", name)):
                if images := self._by_key.get(key):
                    return (
                        images[0]
                        if len(images) == 1
                        else self._nearest(key, stored, annotation.file)
                    )
        return None
