import http.server
import os
import threading
from functools import partial

import numpy as np
import pytest
import torch
from mmengine.logging import HistoryBuffer
from mmseg.apis import MMSegInferencer, inference_model, init_model

from mmseg_volo import Predictor, UserError, config_path
from mmseg_volo.weights import read_checkpoint
from tests.running import ROOT, finish, refusal, start


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The URL of `tmp_path`."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_code_in_a_checkpoint_never_runs(tmp_path, served, capsys):
    torch.save(dict(state_dict=MakesFolder(tmp_path / "made")), tmp_path / "bad.pth")
    for source in tmp_path / "bad.pth", f"{served}/bad.pth":
        assert "bad.pth was refused" in refusal(capsys, "test", "demo", source)
        with pytest.raises(UserError, match="refused"):
            init_model(config_path("demo"), str(source), "cpu")
    assert not (tmp_path / "made").exists()


def test_config_text_with_code_is_dropped_and_mmengine_s_own_content_is_read(tmp_path):
    history = HistoryBuffer([1.0, 2.0], [1, 1])
    hub = dict(
        log_scalars=dict(loss=history),
        runtime_info=dict(cfg="a = dict(b=[-1])", best=np.float64(3)),
    )
    torch.save(dict(meta=dict(cfg="import os; os.mkdir('x')"), message_hub=hub), tmp_path / "a.pth")
    content = read_checkpoint(tmp_path / "a.pth")
    assert content["meta"] == {}
    assert content["message_hub"]["runtime_info"] == hub["runtime_info"]
    assert content["message_hub"]["log_scalars"]["loss"].mean() == 1.5


def test_a_flipped_bit_is_noticed(tmp_path):
    torch.save(dict(weight=torch.zeros(10_000)), path := tmp_path / "a.pth")
    content = bytearray(path.read_bytes())
    content[20_000] ^= 1
    path.write_bytes(content)
    with pytest.raises(UserError, match=r"a\.pth is damaged"):
        read_checkpoint(path)


def test_a_failed_download_names_from_scratch(shapes, served, tmp_path, capsys):
    option = f"model.backbone.init_cfg.checkpoint={served}/absent.pth"
    words = (
        "train",
        "quickstart",
        "--data-root",
        shapes,
        "--work-dir",
        tmp_path,
        "--cfg-options",
        option,
    )
    assert "--from-scratch" in refusal(capsys, *words)


def test_the_stock_apis_agree_with_ours(trained, shapes):
    image, checkpoint = str(next((shapes / "images/val").iterdir())), str(trained / "iter_20.pth")
    want = Predictor("demo", checkpoint)(image)
    model = init_model(config_path("demo"), checkpoint, "cpu")
    assert np.array_equal(inference_model(model, image).pred_sem_seg.data[0], want)
    for config in str(trained / "config.py"), None:
        inferencer = MMSegInferencer(config, checkpoint, device="cpu")
        assert np.array_equal(inferencer(image)["predictions"], want)
    with pytest.raises(UserError, match="does not fit"):
        init_model(config_path("quickstart"), checkpoint, "cpu")


@pytest.mark.parametrize("order", ["mmseg.apis, mmseg_volo", "mmseg_volo, mmseg.apis"])
def test_either_import_order(order):
    code = f"import {order}, mmengine; print(mmengine.MODELS.get('VOLO').__name__)"
    assert finish(start("python", "-c", code, cwd=ROOT.parent)).split()[-1] == "VOLO"
