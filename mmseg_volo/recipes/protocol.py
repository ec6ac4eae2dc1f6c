"""How a trained model is tested: as it was validated, and with `--tta` over several views."""

from pathlib import Path
from typing import Any

from mmengine.config import Config

from mmseg_volo.data.steps import reads_labels
from mmseg_volo.recipes.catalogue import is_shipped
from mmseg_volo.recipes.draft import ABSENT, Draft, dataset_keys, value_at
from mmseg_volo.recipes.reading import as_draft
from mmseg_volo_lite.errors import UserError

CHECKPOINT = "the checkpoint, which was trained so"
_TTA = "--tta"
# They change the masks, but no tensor's shape, so that loading the weights would not notice.
_UNSEEN_BY_WEIGHTS = (
    *("model.test_cfg", "model.data_preprocessor"),
    *("model.decode_head.align_corners", "model.decode_head.threshold"),
    *("model.backbone.img_size", "model.backbone.pretrain_size", "model.backbone.is_extrapolation"),
)


def follow_checkpoint(draft: Draft, trained_as: Config) -> None:
    """Take the checkpoint's own test settings wherever the config differs by accident.

    That is so if the config is a shipped one or another run's, or if it still has a value that the
    run's flags changed. Any other difference is the user's own doing.
    """
    cfg, stored = draft.cfg, as_draft(trained_as).cfg
    if "recipe" in cfg and "launcher" not in cfg:  # it leaves its networks to each run's plan
        for key in "model.backbone", "model.neck", "model.decode_head", "tta":
            draft.set(key, value_at(stored, key, ABSENT), CHECKPOINT)
    if value_at(stored, "model.backbone.type") != draft.get("model.backbone.type"):
        return  # loading the weights will object
    as_written = as_draft(trained_as)
    as_written.undo()
    is_another_runs = "launcher" in cfg and cfg.get("work_dir") != stored.get("work_dir")
    is_foreign = is_another_runs or is_shipped(Path(cfg.filename))
    places = {key: key for key in _UNSEEN_BY_WEIGHTS}
    if tested_on := dataset_keys(stored, "test") or dataset_keys(stored, "val"):
        places |= {f"{k}.pipeline": f"{tested_on[0]}.pipeline" for k in dataset_keys(cfg, "test")}
        if value_at(stored, "test_pipeline") == value_at(stored, f"{tested_on[0]}.pipeline"):
            places["test_pipeline"] = "test_pipeline"
    for key, stored_key in places.items():
        if is_foreign or draft.get(key, ABSENT) == as_written.get(stored_key, ABSENT):
            draft.set(key, value_at(stored, stored_key, ABSENT), CHECKPOINT)


def with_views(pipeline: list[dict], ratios: list[float]) -> list[dict]:
    """The test pipeline, with all from its resize on repeated for each view."""
    labels = [step for step in pipeline if reads_labels(step)]
    steps = [step for step in pipeline if not reads_labels(step)]
    places = [i for i, step in enumerate(steps) if step["type"] in ("Resize", "ShrinkToFit")]
    others = [step["type"] for step in steps if "Resize" in str(step["type"])]
    if len(places) > 1 or set(others) - {"Resize"}:
        raise UserError(
            "--tta can scale a test pipeline with at most one Resize or ShrinkToFit, but this one "
            f"has {', '.join(others)}. Write a `tta_pipeline`."
        )
    if not places:
        places = [len(steps) - 1]
        steps.insert(-1, dict(type="ShrinkToFit", scale=(2**30, 2**30)))
    before, (resize, *after) = steps[: places[0]], steps[places[0] :]
    views: dict[str, Any] = dict(type="MultiScaleViews", resize=resize, ratios=ratios, pack=after)
    return [*before, *labels, views]


def use_views(draft: Draft) -> None:
    """`--tta`: MMSegmentation's `tta_pipeline` if the config has one, and else our `tta`."""
    own = draft.get("tta_pipeline")
    if own and draft.is_chosen("tta.ratios"):
        raise UserError("--cfg-options tta.ratios: the config's tta_pipeline sets the views.")
    if not own and not draft.get("tta.ratios"):
        raise UserError(
            "--tta needs `tta = dict(ratios=...)` or a `tta_pipeline` in the config. A quickstart "
            "run with recipe.mirror=False has none, as --tta mirrors the images."
        )
    if not own:
        draft.merge("model", draft.get("tta.model", {}), _TTA)
    for key in dataset_keys(draft.cfg, "test"):
        dataset = draft.get(key)
        dataset.pipeline = own or with_views(dataset.pipeline, draft.cfg.tta.ratios)
