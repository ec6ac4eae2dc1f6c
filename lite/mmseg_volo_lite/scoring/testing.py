"""The results of `test`, and that command for an exported file."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mmseg_volo_lite.errors import UserError, listing
from mmseg_volo_lite.files import distinct_stems, write_json
from mmseg_volo_lite.labels.pairing import check_same_size, no_mask, pair_folders
from mmseg_volo_lite.labels.scheme import stored_scheme
from mmseg_volo_lite.parallel import progress
from mmseg_volo_lite.predict.predictor import Predictor
from mmseg_volo_lite.provenance import check_replaceable, prediction_note
from mmseg_volo_lite.scoring.confusion import Confusion, ImageCounts, count_pairs
from mmseg_volo_lite.scoring.per_image import write_ranking
from mmseg_volo_lite.scoring.report import write_report
from mmseg_volo_lite.work_dir import METRICS, PER_IMAGE, REPORT, folder_for_test_results


def write_results(
    folder: Path,
    title: str,
    confusion: Confusion,
    summary: dict,
    palette: Sequence,
    worst: Sequence = (),
) -> str:
    """Write the three files, and return the tables for the terminal. `summary` is the metrics'."""
    write_json(folder / METRICS, summary)
    write_report(folder / REPORT, title, confusion, palette, worst, {})
    ranking = write_ranking(folder / PER_IMAGE, confusion)
    return f"{ranking}\n\n{confusion}\nWrote {METRICS}, {PER_IMAGE} and {REPORT} to {folder}."


def score_on_folder(
    model: Path, tta: bool, root: Path, split: str, work_dir: Path, out: Path | None
) -> str:
    """Score one split of a prepared data set, and return the table of results."""
    predictor, title = Predictor(model, tta=tta), model.name
    # As in validation, the resize rule alone applies, whatever an image's size or resolution.
    predictor.spec = replace(predictor.spec, trained=None)
    scheme, folder = stored_scheme(root), folder_for_test_results(work_dir, split)
    scheme.check_fits(predictor.spec.scheme, title)
    pairing = pair_folders(root / "images" / split, root / "labels" / split)
    if faults := [no_mask(image, root / "labels" / split) for image in pairing.lone_images]:
        raise UserError(listing(faults, 5, "\n"))
    names = distinct_stems([image for image, _ in pairing.pairs])
    confusion, count = Confusion(scheme.classes), len(scheme.classes)
    for (image, label_file), name in progress(zip(pairing.pairs, names), "scoring", len(names)):
        mask, labels = predictor(image), scheme.read_labels(label_file)
        check_same_size(image, mask.shape, label_file, labels.shape)
        confusion.counts += (counts := count_pairs(labels, mask)[:count, :count])
        confusion.images.append(ImageCounts.of(image, counts))
        if out:
            check_replaceable(out / f"{name}.png", image)
            scheme.write_mask(out / f"{name}.png", mask, note=prediction_note(image))
    if not confusion.counts.any():
        raise UserError(f"The masks in {root / 'labels' / split} have no labelled pixel.")
    return write_results(folder, title, confusion, confusion.metrics(), scheme.palette)
