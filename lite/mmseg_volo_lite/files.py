"""Finding image files, and writing files whole or not at all."""

import glob
import json
import os
import secrets
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any, Self

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from mmseg_volo_lite.errors import UserError, listing

IMAGE_SUFFIXES = {
    *(".png", ".apng", ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".bmp", ".gif", ".webp", ".avif"),
    *(".tif", ".tiff", ".btf", ".tf2", ".tf8", ".ptif", ".gtif", ".gtiff", ".geotiff", ".svs"),
    *(".jp2", ".j2k", ".j2c", ".jpx", ".jpf", ".pgm", ".ppm", ".pbm", ".pnm", ".tga"),
    *(".heic", ".heif"),  # not decodable, but photos all the same: refused by name, not skipped
}
_VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".mts", ".wmv")
_UNREAD_SUFFIXES = (
    *(".dcm", ".dicom", ".ima", ".nii", ".nii.gz", ".nrrd", ".mha", ".mhd", ".mrc"),  # medicine
    *(".czi", ".nd2", ".lif", ".lsm", ".oib", ".vsi", ".ndpi", ".scn", ".mrxs", ".dm3", ".dm4"),
    *(".raw", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2", ".pef"),  # cameras
    *(".img", ".vrt", ".ecw", ".sid", ".ntf", ".bil", ".bsq", ".fits", ".fit"),  # earth and sky
    *(".jxl", ".jxr", ".exr", ".hdr", ".pfm", ".psd", ".xcf", ".pcx", ".qoi", ".npy", ".npz"),
    *_VIDEO_SUFFIXES,  # `predict` alone reads these
)
_LITTER = ("__MACOSX", "@eaDir", "lost+found")
_PARTIAL = ".partial"


class WriteError(UserError):
    """A file could not be written, as on a full disk."""

    @classmethod
    def at(cls, path: Path, reason: object = "it came out incomplete") -> Self:
        return cls(
            f"Could not write {path}: {reason}. What was there before is intact. "
            "Free some space or choose another folder."
        )


def is_image_name(name: str) -> bool:
    """By its suffix. Hidden files are none."""
    return name[0] != "." and os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES


def is_array_name(name: str) -> bool:
    """Whether this is one of NumPy's files, which may be a mask but no image."""
    return name[0] != "." and name.lower().endswith(".npy")


def is_mask_name(name: str) -> bool:
    """By its suffix."""
    return is_image_name(name) or is_array_name(name)


def is_unread_image_name(name: str) -> bool:
    """Whether this is an image in a format that nothing here reads, such as DICOM or camera raw."""
    return name[0] != "." and name.lower().endswith(_UNREAD_SUFFIXES)


def is_video_name(name: str) -> bool:
    """By its suffix."""
    return name.lower().endswith(_VIDEO_SUFFIXES)


def files_below(folder: Path, is_wanted: Callable[[str], bool]) -> list[Path]:
    """The files in and below `folder` whose names are wanted, sorted, without archivers' litter."""

    def refuse(error: OSError) -> None:
        raise UserError(f"Cannot read the folder {error.filename}: {error.strerror}.")

    found, visited = [], set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(f for f in folders if f[0] != "." and f not in _LITTER)
        found += [Path(parent, name) for name in names if is_wanted(name)]
    return sorted(found, key=str)


def image_files(folder: Path) -> list[Path]:
    """The images in and below `folder`, sorted, without hidden files and archivers' litter."""
    return files_below(folder, is_image_name)


def unread_images(folder: Path) -> list[Path]:
    """The files that `image_files` passes over although they look like images."""
    return files_below(folder, is_unread_image_name)


def passed_over(paths: Sequence[Path]) -> str:
    """What to tell the user about the result of `unread_images`."""
    return f"Passed over {listing(paths)}: such formats are not read. Save as PNG or TIFF."


def below_common_folder(paths: Sequence[Path]) -> list[Path]:
    """The paths without the folders that all share. Windows' drives become folders."""
    spelt = [Path(os.path.abspath(path)) for path in paths]
    spelt = [Path(path.drive.strip("\\?.:").replace(":", ""), *path.parts[1:]) for path in spelt]
    shared = len(os.path.commonprefix([path.parent.parts for path in spelt]))
    return [Path(*path.parts[shared:]) for path in spelt]


def distinct_stems(paths: Sequence[Path]) -> list[str]:
    """A name for each file's outputs: its stem, with its folders and suffix where stems collide."""
    names = [path.stem for path in paths]
    with_suffixes = below_common_folder(paths)
    with_folders = [path.with_suffix("") for path in with_suffixes]
    numbered = [f"{path}~{i}" for i, path in enumerate(with_suffixes)]
    for longer in with_folders, with_suffixes, numbered:
        counts = Counter(name.casefold() for name in names)  # some file systems ignore case
        for i, name in enumerate(names):
            if counts[name.casefold()] > 1:
                names[i] = str(longer[i])
    return names


@contextmanager
def spelt_in_utf8(path: Path) -> Iterator[Path]:
    """An absolute path to a file or folder, for GDAL and OpenCV, which fail on other encodings.

    Names from old archives are often not UTF-8. Those get a link, and so do their sidecar files.
    """
    path = path.absolute()
    if str(path).encode(errors="replace") == os.fsencode(path):
        yield path
        return
    with TemporaryDirectory() as links:
        for own in {path, *path.parent.glob(f"{glob.escape(path.stem)}.*")}:
            Path(links, "file" + own.name.removeprefix(path.stem)).symlink_to(own)
        yield Path(links, "file" + path.suffix)


def _beside(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{secrets.token_hex(6)}{_PARTIAL}")


@contextmanager
def _naming_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:
        # `torch.save` reports a failed write as a RuntimeError raised while handling it.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise WriteError.at(path, cause.strerror or cause) from error


@contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once whole. `durable` also survives a power cut."""
    with _naming_write_errors(path):
        partial = _beside(path)
        try:
            with partial.open("wb") as file:
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        if durable and os.name == "posix":  # Windows cannot open a folder
            folder = os.open(path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)


@contextmanager
def replacing_path(path: Path) -> Iterator[Path]:
    """Like `replacing`, for libraries that want a path. What they put beside it is removed."""
    with _naming_write_errors(path):
        folder = _beside(path)
        folder.mkdir()
        try:
            name = f".file{path.suffix}"
            with spelt_in_utf8(folder) as alias:
                yield alias / name
            (folder / name).replace(path)
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def write_png(
    path: Path, values: np.ndarray, palette: np.ndarray | None = None, note: str = ""
) -> None:
    """(H, W) uint8, as grey or with a (256, 3) palette."""
    image, comments = Image.fromarray(values), PngInfo()
    if palette is not None:
        image.putpalette(palette.tobytes())
    if note:
        comments.add_text("Comment", note)
    with replacing(path, durable=False) as file:
        image.save(file, "PNG", compress_level=3, pnginfo=comments)


def is_vacant(path: Path) -> bool:
    """Whether `path` is absent, or a folder with only what a new disk or a killed run leaves."""
    if not path.is_dir():
        return not path.exists()
    return all(name in _LITTER or name.endswith(_PARTIAL) for name in os.listdir(path))


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A folder whose content appears at `path`, which must be vacant, once it is complete."""
    with _naming_write_errors(path):
        # A folder that exists is filled and not replaced: it may be a mounted volume.
        existed = path.is_dir()
        partial = _beside(path / "content" if existed else path.resolve())
        partial.mkdir()
        try:
            yield partial
            if existed:
                # Files go last, since it is they that describe the subfolders.
                for entry in sorted(partial.iterdir(), key=Path.is_file):
                    entry.rename(path / entry.name)
            else:
                partial.replace(path.resolve())
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    """In UTF-8, whole or not at all."""
    with replacing(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def write_json(path: Path, content: object, indent: int | None = 1) -> None:
    write_text(path, json.dumps(content, indent=indent, ensure_ascii=False) + "\n")


def read_json(path: Path) -> Any:
    """The file's content, or a `UserError` that names it."""
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from error
