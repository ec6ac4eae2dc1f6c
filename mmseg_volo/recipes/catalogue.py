"""The shipped configs."""

from difflib import get_close_matches
from pathlib import Path

from mmseg_volo_lite.errors import UserError

_PACKAGE = Path(__file__).parents[1]
# Inside the package in a wheel, beside it in a checkout.
_FOLDER = (_PACKAGE if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent) / "configs"


def config_names() -> list[str]:
    """The names that can stand for a config file, sorted."""
    return sorted(path.stem for path in _FOLDER.glob("*.py"))


def is_shipped(path: Path) -> bool:
    """Whether this file is one of the package's own configs."""
    return path.resolve().parent == _FOLDER.resolve()


def config_path(name: str) -> Path:
    """The file of a shipped config, such as `volo_upernet_ade20k`."""
    stem = name.removesuffix(".py").replace("volo_d1_", "volo_").replace("_tiny_", "_")
    if stem not in config_names():
        close = get_close_matches(Path(stem).name, config_names(), n=1)
        hint = f"Did you mean {close[0]}? " if close else ""
        raise UserError(
            f"{name} is neither a config file nor a shipped config. "
            f"{hint}`mmseg-volo configs` lists the shipped ones."
        )
    return _FOLDER / f"{stem}.py"


# mIoU as the papers give it: single scale, and multi-scale with flips.
PUBLISHED: dict[str, tuple[float | None, float | None]] = {
    "transnext_mask2former_ade20k": (53.4, None),
    "transnext_small_mask2former_ade20k": (54.1, None),
    "transnext_base_mask2former_ade20k": (54.7, None),
    "transnext_upernet_ade20k": (51.1, 51.5),
    "transnext_small_upernet_ade20k": (52.2, 52.5),
    "transnext_base_upernet_ade20k": (53.0, 53.5),
    "volo_upernet_ade20k": (None, 50.5),
    "volo_d3_upernet_ade20k": (None, 52.9),
    "volo_d5_upernet_ade20k": (None, 54.3),
    "volo_upernet_cityscapes": (None, 83.1),
    "volo_d4_upernet_cityscapes": (None, 84.3),
}
