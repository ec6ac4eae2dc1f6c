"""Data sets that read every image in a folder, and nothing silently wrong."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock
from mmengine.registry import DATASETS
from mmseg import registry
from mmseg.datasets import BaseSegDataset

from mmseg_volo.data.keeping import KeptImages
from mmseg_volo.data.steps import use_our_steps
from mmseg_volo_lite.errors import UserError, listing
from mmseg_volo_lite.labels.pairing import images_in, no_mask, pair_folders
from mmseg_volo_lite.labels.scheme import DESCRIPTION, IGNORED, Scheme, public_scheme, stored_scheme
from mmseg_volo_lite.prepare.shapes import write_shapes


def _selected(scheme: Scheme, metainfo: dict) -> Scheme:
    """The classes that `metainfo` names, in its order. The others are ignored, as in stock."""
    names = list(metainfo.get("classes") or scheme.classes)
    places = [scheme.classes.index(name) for name in names]
    values = [scheme.values[place] for place in places]
    meta = dict(
        classes=names,
        palette=[scheme.palette[place] for place in places],
        background=places.index(scheme.background) if scheme.background in places else None,
        label_values=values,
        ignored_values=sorted({*scheme.values, *scheme.ignored} - set(values)),
    )
    if len(metainfo.get("palette") or []) == len(names):
        meta["palette"] = metainfo["palette"]
    return replace(Scheme.from_meta(meta), image_format=scheme.image_format)


def _label_map(in_files: Scheme, taken: Scheme) -> dict[int, int] | None:
    if in_files.classes == taken.classes:
        return None
    numbers = {name: number for number, name in enumerate(taken.classes)}
    return {old: numbers.get(name, IGNORED) for old, name in enumerate(in_files.classes)}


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

    The classes come from `dataset.json` in `data_root`. Names in `metainfo` select among those, as
    they do for a stock data set; other names replace them. Without a `seg_map_path` in
    `data_prefix`, the images are unlabelled. `cache_mb` is room for keeping decoded images, in a
    pipeline that goes on with `RandomView`.
    """

    HOW_TO_GET = "`mmseg-volo prepare IMAGES LABELS --out FOLDER` makes a data set of your files."
    PUBLIC = ""  # the name of a public data set, whose classes are fixed

    def __init__(
        self, data_root: str, data_prefix: dict, cache_mb: float = 0, **options: Any
    ) -> None:
        in_files, self.scheme = self.schemes(dict(options, data_root=data_root))
        if options.get("backend_args"):
            raise UserError(
                f"{type(self).__name__} reads local files, so it takes no backend_args."
            )
        self.lists_by_suffix = bool(options.keys() & {"img_suffix", "seg_map_suffix"})
        data_prefix = {key: value for key, value in data_prefix.items() if value}
        _existing(data_root, data_prefix, self.HOW_TO_GET)
        self.label_numbers = _label_map(in_files, self.scheme)
        self.shifts_labels = in_files.values[0] == 1
        extras = options.pop("metainfo", None) or {}
        options.pop("reduce_zero_label", None)
        metainfo = {**extras, **self.scheme.to_meta()}
        super().__init__(data_root=data_root, data_prefix=data_prefix, metainfo=metainfo, **options)
        use_our_steps(self.pipeline, in_files, self.label_numbers)
        self._kept = KeptImages(cache_mb)

    def prepare_data(self, idx: int) -> Any:
        if self._kept.serves(self.pipeline.transforms):
            return self._kept.sample(self.pipeline.transforms, idx, self.get_data_info)
        return super().prepare_data(idx)

    @classmethod
    def described_scheme(cls, root: Path) -> Scheme | None:
        """What the data set says of itself, if anything."""
        if cls.PUBLIC:
            return public_scheme(cls.PUBLIC)
        return stored_scheme(root) if (root / DESCRIPTION).is_file() else None

    @classmethod
    def schemes(cls, cfg: Mapping[str, Any]) -> tuple[Scheme, Scheme]:
        """The classes in the files, and those that the data set's config takes from them."""
        root, metainfo = Path(cfg["data_root"]), cfg.get("metainfo") or cls.METAINFO
        shifted, described = cfg.get("reduce_zero_label"), cls.described_scheme(root)
        names = set(metainfo.get("classes") or ())
        if described and names <= set(described.classes):
            if shifted is not None and shifted != (described.values[0] == 1):
                raise UserError(
                    f"reduce_zero_label={shifted} would shift the classes of {root}, whose first, "
                    f"{described.classes[0]!r}, has the number {described.values[0]}. Remove it. "
                    "To leave a class out, list the others in metainfo=dict(classes=...)."
                )
            return described, _selected(described, metainfo) if metainfo else described
        if described and cls.PUBLIC:
            raise UserError(
                f"metainfo names {listing(sorted(names - set(described.classes)))}, which "
                f"{cls.PUBLIC} lacks. For classes of your own, use type='SegFolders'."
            )
        if not names:
            stored_scheme(root)  # explains what is missing
        known = dict(image_format=described.image_format.to_meta()) if described else {}
        own = Scheme.from_meta({**known, "reduce_zero_label": bool(shifted), **metainfo})
        return own, own

    def load_data_list(self) -> list[dict]:
        files = super().load_data_list() if self.lists_by_suffix else self._paired_files()
        # A label loader of the user's own reads these, as it does under a stock data set.
        numbering = dict(label_map=self.label_numbers, reduce_zero_label=self.shifts_labels)
        return [file | numbering | dict(seg_fields=[]) for file in files]

    def _paired_files(self) -> list[dict]:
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
        return files


@DATASETS.register_module()
class ADE20KFolders(SegFolders):
    """ADE20K's scene parsing benchmark, as downloaded."""

    HOW_TO_GET = """\
Download ADEChallengeData2016.zip from http://sceneparsing.csail.mit.edu and unpack it in data/ade,
or give its folder with --data-root. The layout is:
  ADEChallengeData2016/images/{training,validation}/*.jpg
  ADEChallengeData2016/annotations/{training,validation}/*.png"""
    PUBLIC = "ade20k"


@DATASETS.register_module()
class CityscapesFolders(SegFolders):
    """Cityscapes, as downloaded or with converted `labelTrainIds`."""

    HOW_TO_GET = """\
Register at https://www.cityscapes-dataset.com, and unpack leftImg8bit_trainvaltest.zip and
gtFine_trainvaltest.zip in data/cityscapes, or give their folder with --data-root. The layout is:
  cityscapes/leftImg8bit/{train,val,test}/CITY/*_leftImg8bit.png
  cityscapes/gtFine/{train,val}/CITY/*_gtFine_labelIds.png"""
    PUBLIC = "cityscapes"


@DATASETS.register_module()
class DemoShapes(SegFolders):
    """Generated shapes, written to `data_root` on first use."""

    @classmethod
    def described_scheme(cls, root: Path) -> Scheme | None:
        if not root.exists():
            with FileLock(root.with_name(f".{root.name}.lock")):  # all ranks arrive here at once
                if not root.exists():
                    write_shapes(root)
        return super().described_scheme(root)


def scheme_of(dataset: Any) -> Scheme:
    """The scheme of a data set's config, whether or not its images are there."""
    kind = registry.DATASETS.get(dataset["type"])
    if issubclass(kind, SegFolders):
        return kind.schemes(dataset)[1]
    return Scheme.from_meta(
        registry.DATASETS.build({**dataset, "pipeline": [], "lazy_init": True}).metainfo
    )


def is_plain_folders(dataset: Any) -> bool:
    """Whether a data set's config means all the files in its folders, and all their classes."""
    selects = ("ann_file", "img_suffix", "seg_map_suffix", "indices", "metainfo")
    is_ours = issubclass(registry.DATASETS.get(dataset["type"]), SegFolders)
    return is_ours and not any(map(dataset.get, selects))


def folders_of(dataset: Any) -> list[Path]:
    """The folder of images in a data set's config, and that of its labels if it has one."""
    advice = getattr(registry.DATASETS.get(dataset["type"]), "HOW_TO_GET", "")
    return _existing(dataset.get("data_root"), dataset["data_prefix"], advice)
