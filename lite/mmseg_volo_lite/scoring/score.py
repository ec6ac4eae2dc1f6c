"""`score`: saved masks against label files, or against the masks that those were made from."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mmseg_volo_lite.errors import UserError, listing
from mmseg_volo_lite.images.decoding import decode
from mmseg_volo_lite.labels.pairing import (
    check_same_size,
    could_be_mask_of,
    images_in,
    label_files,
    pair_up,
)
from mmseg_volo_lite.labels.predicted import read_prediction
from mmseg_volo_lite.labels.scheme import IGNORED, Scheme
from mmseg_volo_lite.parallel import all_of
from mmseg_volo_lite.scoring.confusion import Confusion, ImageCounts, count_pairs

PREPARED, SOURCE = "prepared", "source"  # the two forms that labels can have


@dataclass
class _Tally:
    """What label files give if they are taken to have one form."""

    counts: np.ndarray | int = 0  # (classes, classes): labels by predictions
    ignored: int = 0
    faults: list[str] = field(default_factory=list)
    images: list[ImageCounts] = field(default_factory=list)

    def add(self, other: "_Tally") -> None:
        self.counts = self.counts + other.counts
        self.ignored += other.ignored
        self.faults += other.faults
        self.images += other.images


def _pairs(predictions: Path, labels: Path) -> list[tuple[Path, Path]]:
    """Each label file with its prediction."""
    if predictions.is_file() and labels.is_file():
        return [(labels, predictions)]
    if (predictions / "masks").is_dir() and (predictions / "overlays").is_dir():
        predictions /= "masks"  # as `predict` leaves them
    files = label_files(labels), images_in(predictions), (labels, predictions)
    pairing = pair_up(*files)
    if not pairing.pairs:  # each side may have its own start or ending, as in `prepare`
        loose = pair_up(*files, loosely=True)
        if all(could_be_mask_of(path, label_path) for label_path, path in loose.pairs):
            pairing = loose
    if pairing.lone_images:
        missing = [
            f"{path} has no prediction of its name in {predictions}."
            for path in pairing.lone_images
        ]
        raise UserError(listing(missing, 5, "\n"))
    return pairing.pairs


def _count(pair: tuple[Path, Path], scheme: Scheme, forms: Sequence[str]) -> dict[str, _Tally]:
    """The tally of one label file and its prediction, for each form that the file may have."""
    label_path, path = pair
    decoded, (predicted, gaps) = decode(label_path), read_prediction(path, scheme)

    def tally(form: str) -> _Tally:
        own = scheme.for_label_file(label_path)
        try:
            if form == PREPARED:
                truth, rows = own.numbers_in(decoded, label_path), list(own.values)
            else:
                truth, rows = scheme.source_labels(decoded, label_path), [*range(len(own.values))]
            check_same_size(label_path, truth.shape, path, predicted.shape)
            counts = count_pairs(*(x if gaps is None else x[~gaps] for x in (truth, predicted)))
            if form == PREPARED:
                own.check_values(label_path, counts.sum(1), own.ignored)
            scheme.check_values(path, counts.sum(0), scheme.ignored)
            labelled = counts[rows]
            scheme.check_values(path, labelled.sum(0), ())  # "ignore" is no answer to a label
        except UserError as fault:
            return _Tally(faults=[str(fault)])
        by_class = labelled[:, list(scheme.values)]
        return _Tally(
            by_class, counts[IGNORED].sum(), images=[ImageCounts.of(label_path, by_class)]
        )

    first = tally(forms[0])
    numbered_alike = scheme.sources and scheme.sources.values == tuple(zip(scheme.values))
    if len(forms) == 1 or (
        not first.faults and (numbered_alike or scheme.has_own_palette(decoded))
    ):
        return dict.fromkeys(forms, first)
    return {forms[0]: first, forms[1]: tally(forms[1])}


def _confusion(tally: _Tally, scheme: Scheme, form: str, example: Path) -> Confusion:
    if tally.faults:
        raise UserError(listing(tally.faults, 5, "\n"))
    confusion = Confusion(scheme.classes, np.asarray(tally.counts), images=tally.images)
    if not confusion.counts.any():
        raise UserError(f"The masks beside {example} have no labelled pixel, so there is no score.")
    if form == PREPARED:
        pixels = np.zeros(256, int)
        pixels[: len(scheme.classes)], pixels[IGNORED] = confusion.counts.sum(1), tally.ignored
        scheme.check_not_binary(pixels, example)
    return confusion


def _form_of(pairs: list[tuple[Path, Path]], scheme: Scheme, root: Path | None) -> str:
    """For labels that fit both forms: the data set's own label of the same image tells."""
    own = images_in(root / "labels") if root and (root / "labels").is_dir() else []
    twins = {path.stem: path for path in own}
    for label_path, path in pairs:
        if path.stem in twins:
            twin = scheme.read_labels(twins[path.stem])
            as_prepared = np.array_equal(twin, scheme.read_labels(label_path))
            as_source = np.array_equal(twin, scheme.source_labels(decode(label_path), label_path))
            if as_prepared != as_source:
                return PREPARED if as_prepared else SOURCE
    if all(label_path.stem != path.stem for label_path, path in pairs):
        return SOURCE  # prepared labels are named after their images
    raise UserError(
        f"{pairs[0][0]} and the masks beside it could hold the data set's class numbers, or the "
        "values of the masks that it was prepared from, and the scores differ. Pass --label-form "
        f"{PREPARED} or --label-form {SOURCE}."
    )


def score(
    predictions: Path,
    labels: Path,
    scheme: Scheme,
    *,
    form: str | None = None,
    root: Path | None = None,
) -> Confusion:
    """Compare two masks, or two folders of them. Spare predictions are passed over.

    Args:
        predictions: masks in the data set's own numbering.
        labels: masks in that numbering (`PREPARED`), or like those given to `prepare` (`SOURCE`).
        form: which of the two. By default, the one that fits.
        root: the data set's folder, whose labels settle it if both fit.
    """
    if form == SOURCE and not scheme.sources:
        raise UserError("The data set does not record its source masks' values. Prepare it again.")
    forms = [form] if form else [PREPARED, SOURCE] if scheme.sources else [PREPARED]
    pairs = _pairs(predictions, labels)
    totals = {name: _Tally() for name in forms}
    for tallies in all_of(lambda pair: _count(pair, scheme, forms), pairs, "scoring"):
        for name in forms:
            totals[name].add(tallies[name])

    fitting, faults = {}, {}
    for name in forms:
        try:
            fitting[name] = _confusion(totals[name], scheme, name, pairs[0][0])
        except UserError as fault:
            faults[name] = fault
    if not fitting:  # the form with fewer faulty files is the likelier
        raise faults[min(forms, key=lambda name: len(totals[name].faults) or len(pairs) + 1)]
    first, *others = fitting.values()
    if all(np.array_equal(first.counts, other.counts) for other in others):
        return first
    return fitting[_form_of(pairs, scheme, root)]
