"""The manual's Python examples run."""

import shutil

import pytest

from tests.running import examples, metrics, run


@pytest.mark.parametrize(
    "code", examples("plugin.md"), ids=["pytorch", "hooks", "stock config", "stock backbone"]
)
def test_plugin_examples(code):
    assert "assert" in code
    exec(code, {})


def test_a_stock_config_trains_and_tests(shapes, tmp_path):
    import mmseg

    stock = (
        f"{mmseg.__path__[0]}/.mim/configs/segformer/segformer_mit-b0_8xb2-160k_ade20k-512x512.py"
    )
    small = (
        "train_pipeline.2.scale=(256,64)",
        "train_pipeline.3.crop_size=(64,64)",
        "model.data_preprocessor.size=(64,64)",
    )
    options = ("test_pipeline.1.scale=(256,64)", *small)
    words = (
        "--data-root",
        shapes,
        "--work-dir",
        tmp_path,
        "--from-scratch",
        "--iters",
        2,
        "--cfg-options",
        *options,
    )
    assert run("train", stock, *words) == 0
    assert run("test", tmp_path / "config.py", tmp_path) == 0


@pytest.mark.parametrize("place", [0, 2, 3], ids=["epochs", "head", "data set"])
def test_config_examples(place, shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    shutil.copytree(shapes, "mine", ignore=shutil.ignore_patterns("*.json"))
    (tmp_path / "linear_head.py").write_text(examples("configs.md")[1])
    (tmp_path / "own.py").write_text(examples("configs.md")[place])
    flags = ["--iters", 2] * (place > 0) + ["--data-root", shapes] * (place < 3)
    assert run("train", "own.py", "--work-dir", "run", *flags) == 0
    assert metrics(tmp_path / "run")["aAcc"] > 0
