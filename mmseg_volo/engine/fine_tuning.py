"""Starting from a checkpoint that was trained on other classes or other bands."""

from collections.abc import Sequence
from typing import Any

from mmseg_volo.engine.progress import warn
from mmseg_volo.weights.fitting import adapt_any_stem


def adapt_for_fine_tuning(model: Any, checkpoint: dict, classes: Sequence[str]) -> None:
    """Fit the checkpoint's `state_dict` to the model in the two allowed ways.

    A classifier keeps the rows of classes that keep their names, and the stem takes other bands.
    """
    tensors, meta = checkpoint["state_dict"], checkpoint.get("meta")
    data = meta.get("dataset_meta") if isinstance(meta, dict) else None
    old = list((data or {}).get("classes") or [])
    for name, fresh in model.state_dict().items():
        no_object = int(".cls_embed." in name)  # Mask2Former has one more row, the last
        if not (no_object or ".conv_seg." in name) or name not in tensors:
            continue
        trained = tensors[name]
        if len(trained) == len(fresh) and old in ([], list(classes)):
            continue
        rows = (len(fresh) - no_object) // len(classes)  # of each class: the detail head has four
        is_by_class = len(trained) - len(fresh) == rows * (len(old) - len(classes))
        fits = is_by_class and trained[0].shape == fresh[0].shape
        shared = [label for label in classes if label in old and fits]
        tensors[name] = fresh.clone()
        for label in shared:
            tensors[name].split(rows)[classes.index(label)].copy_(
                trained.split(rows)[old.index(label)]
            )
        if no_object and shared:
            tensors[name][-1] = trained[-1]
        warn(f"{name} starts afresh for {len(classes) - len(shared)} of {len(classes)} classes.")
    if stem := getattr(model.backbone, "stem_name", None):
        adapt_any_stem(tensors, f"backbone.{stem}", model.backbone.in_channels)
    if stem := getattr(model.decode_head, "stem_name", None):
        adapt_any_stem(tensors, f"decode_head.{stem}", model.decode_head.bands)
