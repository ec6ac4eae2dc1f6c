"""Data sets that read every image in a folder, and nothing silently wrong."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from mmcv.transforms import LoadImageFromFile
from mmengine.dataset import Compose
from mmengine.registry import DATASETS
from mmseg import registry
from mmseg.datasets import BaseSegDataset
from mmseg.datasets.transforms import LoadAnnotations, PackSegInputs

from mmseg_volo.data.demo import write_shapes
from mmseg_volo.data.pairing import images_in, no_mask, pair_folders
from mmseg_volo.data.scheme import (
    IGNORED,
    Scheme,
    count_values,
    only_0_and_255,
    public_scheme,
    stored_scheme,
)
from mmseg_volo.data.transforms import PackPlanes, ReadImage, ReadLabels
from mmseg_volo.errors import UserError, listing


def use_our_steps(pipeline: Compose, scheme: Scheme) -> None:
    """Configs name the stock readers and packer, because the stock APIs look for those names."""
    for place, step in enumerate(pipeline.transforms):
        if type(step) is LoadImageFromFile and not step.backend_args:
            pipeline.transforms[place] = ReadImage(scheme.image_format)
        elif type(step) is LoadAnnotations and not step.backend_args:
            pipeline.transforms[place] = ReadLabels(scheme)
        elif type(step) is PackSegInputs:
            pipeline.transforms[place] = PackPlanes(step.meta_keys)


def check_not_binary(dataset: BaseSegDataset, scheme: Scheme) -> None:
    """Refuse 0/255 masks, whose objects would all be ignored. Other data pass at the first file."""
    example, pixels = None, np.zeros(256, int)
    for index in range(len(dataset)):
        if not (path := dataset.get_data_info(index).get("seg_map_path")):
            return
        pixels += count_values(scheme.read_labels(Path(path)))
        if pixels[1:IGNORED].any():
            return
        example = example or (path if pixels[IGNORED] else None)
    if scheme.ignores_all_objects(pixels):
        raise UserError(only_0_and_255(example))


def _shifted(scheme: Scheme, reduce_zero_label: bool) -> Scheme:
    if not reduce_zero_label or scheme.values[0] != 0:
        return scheme
    return replace(scheme, values=tuple(v + 1 for v in scheme.values), ignored=(0, IGNORED))


def _existing(data_root: str | None, data_prefix: dict, advice: str) -> list[Path]:
    prefixes = filter(None, map(data_prefix.get, ("img_path", "seg_map_path")))
    folders = [Path(data_root or "", prefix) for prefix in prefixes]
    for folder in folders:
        if not folder.is_dir():
            raise UserError(f"The data set's folder {folder} does not exist.\n{advice}".strip())
    return folders


@DATASETS.register_module()
class SegFolders(BaseSegDataset):
    """Images and masks of the same names in two folders, as `mmseg-volo prepare` leaves them.

    The classes come from `metainfo`, or else from `dataset.json` in `data_root`. Without a
    `seg_map_path` in `data_prefix`, the images are unlabelled.
    """

    HOW_TO_GET = "`mmseg-volo prepare IMAGES MASKS --out FOLDER` makes a data set of your files."

    def __init__(self, data_root: str, data_prefix: dict, **options: Any) -> None:
        scheme = self.scheme_of(Path(data_root), options.pop("metainfo", None))
        self.scheme = _shifted(scheme, options.pop("reduce_zero_label", False))
        data_prefix = {key: value for key, value in data_prefix.items() if value}
        _existing(data_root, data_prefix, self.HOW_TO_GET)
        super().__init__(
            data_root=data_root, data_prefix=data_prefix, metainfo=self.scheme.to_meta(), **options
        )
        use_our_steps(self.pipeline, self.scheme)

    @classmethod
    def scheme_of(cls, root: Path, metainfo: dict | None) -> Scheme:
        return Scheme.from_meta(metainfo) if metainfo else stored_scheme(root)

    def load_data_list(self) -> list[dict]:
        images = Path(self.data_prefix["img_path"])
        if masks := self.data_prefix.get("seg_map_path"):
            pairing = pair_folders(images, Path(masks))
            files = [dict(img_path=str(a), seg_map_path=str(b)) for a, b in pairing.pairs]
            lone = pairing.lone_images
        else:
            files, lone = [dict(img_path=str(path)) for path in images_in(images)], []
        if self.ann_file:  # the stock list of stems, one per line
            stems = Path(self.ann_file).read_text("utf-8-sig").splitlines()
            by_stem = {
                str(Path(f["img_path"]).relative_to(images).with_suffix("")): f for f in files
            }
            if absent := [stem for stem in stems if stem.strip() and stem.strip() not in by_stem]:
                raise UserError(f"{self.ann_file} lists {listing(absent)}, not found with a mask.")
            files, lone = [by_stem[stem.strip()] for stem in stems if stem.strip()], []
        if lone:
            raise UserError(listing([no_mask(image, masks) for image in lone], 3, "\n"))
        return [file | dict(seg_fields=[], reduce_zero_label=False) for file in files]


@DATASETS.register_module()
class ADE20KFolders(SegFolders):
    """ADE20K's scene parsing benchmark, as downloaded."""

    HOW_TO_GET = """\
Download ADEChallengeData2016.zip from http://sceneparsing.csail.mit.edu and unpack it in data/ade,
or give its folder with --data-root. The layout is:
  ADEChallengeData2016/images/{training,validation}/*.jpg
  ADEChallengeData2016/annotations/{training,validation}/*.png"""

    @classmethod
    def scheme_of(cls, root: Path, metainfo: dict | None) -> Scheme:
        return Scheme.from_meta(metainfo) if metainfo else public_scheme("ade20k")


@DATASETS.register_module()
class CityscapesFolders(SegFolders):
    """Cityscapes, as downloaded or with converted `labelTrainIds`."""

    HOW_TO_GET = """\
Register at https://www.cityscapes-dataset.com, and unpack leftImg8bit_trainvaltest.zip and
gtFine_trainvaltest.zip in data/cityscapes, or give their folder with --data-root. The layout is:
  cityscapes/leftImg8bit/{train,val,test}/CITY/*_leftImg8bit.png
  cityscapes/gtFine/{train,val}/CITY/*_gtFine_labelIds.png"""

    @classmethod
    def scheme_of(cls, root: Path, metainfo: dict | None) -> Scheme:
        return Scheme.from_meta(metainfo) if metainfo else public_scheme("cityscapes")


@DATASETS.register_module()
class DemoShapes(SegFolders):
    """Generated shapes, written to `data_root` on first use."""

    @classmethod
    def scheme_of(cls, root: Path, metainfo: dict | None) -> Scheme:
        if not root.exists():
            with FileLock(root.with_name(f".{root.name}.lock")):  # all ranks arrive here at once
                if not root.exists():
                    write_shapes(root)
        return super().scheme_of(root, metainfo)


def scheme_of(dataset: Any) -> Scheme:
    """The scheme of a data set's config, whether or not its images are there."""
    kind = registry.DATASETS.get(dataset["type"])
    if issubclass(kind, SegFolders):
        scheme = kind.scheme_of(Path(dataset["data_root"]), dataset.get("metainfo"))
        return _shifted(scheme, dataset.get("reduce_zero_label", False))
    return Scheme.from_meta(
        registry.DATASETS.build({**dataset, "pipeline": [], "lazy_init": True}).metainfo
    )


def folders_of(dataset: Any) -> list[Path]:
    """The folder of images in a data set's config, and that of its labels if it has one."""
    advice = getattr(registry.DATASETS.get(dataset["type"]), "HOW_TO_GET", "")
    return _existing(dataset.get("data_root"), dataset["data_prefix"], advice)
