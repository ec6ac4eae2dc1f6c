import pytest

from mmseg_volo_lite.prepare.shapes import draw_scene
from tests.predict.tiles import NAMES, VALUES, save
from tests.running import run


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A work dir. Its data set lies beside it, as `data`."""
    root = tmp_path_factory.mktemp("tiles")
    for folder in "images", "masks":
        (root / folder).mkdir()
    for seed in range(40):
        image, labels = draw_scene(seed)
        save(root / f"images/{seed}.tif", image)
        save(root / f"masks/{seed}.tif", VALUES[labels])
    (root / "classes.txt").write_text("\n".join(f"{v}\t{n}" for v, n in zip(VALUES, NAMES)))
    words = (root / "images", root / "masks", "--classes", root / "classes.txt")
    assert run("prepare", *words, "--out", root / "data") == 0
    words = ("--data-root", root / "data", "--work-dir", root / "run", "--iters", 200)
    assert run("train", "demo", *words, "--cfg-options", "randomness.seed=0") == 0
    return root / "run"
