"""A run survives kills, NaNs and full disks, and is the same run afterwards."""

import errno
import json
import os
import shutil
import signal

import pytest
import torch

import tests.engine.faults  # noqa: F401
from mmseg_volo.engine.locking import locked
from mmseg_volo.engine.metric import ExactIoUMetric
from mmseg_volo_lite.work_dir import checkpoints_in
from tests.judging import distance
from tests.running import ROOT, finish, metrics, refusal, run, same_weights, start, weights

two_devices = pytest.mark.skipif(torch.cuda.device_count() == 1, reason="a rank needs its own GPU")


@pytest.fixture(scope="module")
def on_the_cpu():
    if torch.cuda.is_available():
        pytest.skip("runs repeat bit for bit on CPUs only")


@pytest.fixture(scope="module")
def command(shapes, tmp_path_factory):
    def command(folder, *options, hook=None, flags=()):
        config = tmp_path_factory.mktemp("config") / "short.py"
        config.write_text(
            f"_base_ = {str(ROOT / 'configs/demo.py')!r}\n"
            f"custom_hooks = {[hook] if hook else []}\n"
            "custom_imports = dict(imports=['mmseg_volo', 'tests.engine.faults'])\n"
        )
        settings = [
            "randomness.seed=3",
            "default_hooks.checkpoint.interval=2",
            "train_cfg.val_interval=6",
            *options,
        ]
        return [
            "train",
            config,
            "--data-root",
            shapes,
            "--work-dir",
            folder,
            "--iters",
            12,
            *flags,
            "--cfg-options",
            *settings,
        ]

    return command


@pytest.fixture(scope="module")
def unbroken(command, tmp_path_factory, on_the_cpu):
    folder = tmp_path_factory.mktemp("unbroken")
    assert run(*command(folder)) == 0
    return folder


def apart(words, launcher=("mmseg-volo",), **env):
    paths = f"{ROOT}{os.pathsep}{ROOT / 'lite'}"
    return start(*launcher, *words, env=dict(env, PYTHONPATH=paths), start_new_session=True)


def test_kills_while_saving_and_other_workers_change_no_bit(command, unbroken, tmp_path):
    for workers, (iteration, call, skip) in enumerate(
        [(4, "fsync", 0), (6, "replace", 1), (10, "unlink", 3)]
    ):
        hook = dict(type="KillWhileSaving", iteration=iteration, call=call, skip=skip)
        words = command(
            tmp_path, f"train_dataloader.num_workers={workers}", hook=hook, flags=["--resume"]
        )
        finish(apart(words), -signal.SIGKILL)
    assert run(*command(tmp_path, flags=["--resume"])) == 0
    assert same_weights(tmp_path / "iter_12.pth", unbroken / "iter_12.pth")
    assert metrics(tmp_path) == metrics(unbroken)
    assert not list(tmp_path.glob(".*.partial"))


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
def test_a_signal_saves_at_the_end_of_the_step(name, command, unbroken, tmp_path):
    words = command(
        tmp_path, "train_dataloader.num_workers=1", hook=dict(type="Signal", name=name, iteration=3)
    )
    assert "Traceback" not in finish(apart(words), 128 + signal.Signals[name])
    assert list(checkpoints_in(tmp_path)) == [2, 3]
    assert run(*command(tmp_path, f"load_from={unbroken}", flags=["--resume"])) == 0
    assert same_weights(tmp_path / "iter_12.pth", unbroken / "iter_12.pth")


def test_a_damaged_last_checkpoint_is_named_and_passed_over(command, unbroken, tmp_path, capsys):
    folder = shutil.copytree(unbroken, tmp_path / "moved")
    os.truncate(folder / "iter_12.pth", 5000)
    assert run(*command(folder, flags=["--resume"])) == 0
    assert "iter_12.pth is damaged" in capsys.readouterr().err
    assert same_weights(folder / "iter_12.pth", unbroken / "iter_12.pth")


def test_a_work_dir_takes_one_run_and_one_process(command, unbroken, tmp_path, capsys):
    assert "already holds a run" in refusal(capsys, *command(unbroken))
    assert "seed" in refusal(capsys, *command(unbroken, "randomness.seed=4", flags=["--resume"]))
    with locked(tmp_path):
        assert "Another process" in finish(apart(command(tmp_path)), 2)


def test_scores_on_other_validation_labels_do_not_stay_best(command, unbroken, tmp_path):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    history = json.loads((folder / "history.json").read_text())
    history["leaders"]["mIoU"]["score"] = 100
    (folder / "history.json").write_text(json.dumps(history))
    options = ("val_dataloader.dataset.indices=2", "train_cfg.max_iters=13")
    assert run(*command(folder, *options, flags=["--resume"])) == 0
    assert metrics(folder)["checkpoint"] == "iter_13.pth"


def test_the_best_checkpoint_outlives_later_ones(command, tmp_path, monkeypatch):
    scores = iter([50, 70, 60, 10])
    monkeypatch.setattr(ExactIoUMetric, "_means", lambda *_: dict(mIoU=next(scores)))
    assert (
        run(
            *command(
                tmp_path, "train_cfg.val_interval=3", "default_hooks.checkpoint.max_keep_ckpts=1"
            )
        )
        == 0
    )
    assert list(checkpoints_in(tmp_path)) == [6, 12]
    assert metrics(tmp_path)["checkpoint"] == "iter_6.pth"


@pytest.mark.parametrize("optimizer", ["fused=True", "fused=False", "type=MuonAdamW"])
def test_a_nan_reaches_neither_weights_nor_statistics(optimizer, command, tmp_path):
    options = (
        "train_cfg.max_iters=7",
        "train_cfg.val_interval=1",
        "default_hooks.checkpoint.interval=1",
        "default_hooks.checkpoint.max_keep_ckpts=-1",
    )
    hook = dict(type="Poison", first=5, last=5)  # late enough for a GPU to be replaying
    assert run(*command(tmp_path, *options, f"optim_wrapper.optimizer.{optimizer}", hook=hook)) == 0
    assert same_weights(tmp_path / "iter_4.pth", tmp_path / "iter_5.pth")
    assert not same_weights(tmp_path / "iter_5.pth", tmp_path / "iter_6.pth")


def test_lasting_nans_stop_the_run_and_keep_the_good_checkpoint(
    command, unbroken, tmp_path, capsys
):
    options = ("train_cfg.max_iters=99", "train_cfg.val_interval=99")
    message = refusal(
        capsys, *command(tmp_path, *options, hook=dict(type="Poison", first=3, last=99))
    )
    assert "iteration 12" in message and "images/train" in message
    assert list(checkpoints_in(tmp_path)) == [2]
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path / "iter_2.pth").values())


def test_a_full_disk_leaves_earlier_checkpoints(command, unbroken, tmp_path, capsys, monkeypatch):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    (folder / "iter_12.pth").unlink()
    before, save = checkpoints_in(folder), torch.save

    class Full:
        def __init__(self, file):
            self.file, self.flush = file, file.flush

        def write(self, content):
            if self.file.tell() > 10**6:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return self.file.write(content)

    monkeypatch.setattr(torch, "save", lambda content, file: save(content, Full(file)))
    assert "iter_12.pth: No space left" in refusal(capsys, *command(folder, flags=["--resume"]))
    assert checkpoints_in(folder) == before and not list(folder.glob(".*.partial"))
    assert same_weights(folder / "iter_10.pth", unbroken / "iter_10.pth")


@pytest.mark.parametrize(("amp", "optimizer"), [("bfloat16", "MuonAdamW"), ("float16", "AdamW")])
def test_half_precision_trains_and_resumes_exactly(amp, optimizer, command, tmp_path):
    words = command(
        tmp_path,
        f"amp={amp}",
        f"optim_wrapper.optimizer.type={optimizer}",
        "train_cfg.batch_size=2",
        hook=dict(type="Poison", first=1, last=1),
        flags=["--resume"],
    )
    assert run(*words) == 0
    (tmp_path / "iter_12.pth").rename(tmp_path / "first.pth")
    assert run(*words) == 0
    again, first = (moments(tmp_path / name) for name in ("iter_12.pth", "first.pth"))
    assert distance(again, first) <= (0.1 if torch.cuda.is_available() else 0)
    assert not same_weights(tmp_path / "iter_12.pth", tmp_path / "iter_10.pth")
    scale = torch.load(tmp_path / "iter_12.pth")["loop"]["scale"]
    assert 1 < scale < 2**12 if amp == "float16" else scale == 1


# With nothing random and no BatchNorm, a step depends on its samples alone.
PLAIN = (
    *("model.decode_head.norm_cfg.type=GN", "model.decode_head.norm_cfg.num_groups=4"),
    *("model.decode_head.dropout_ratio=0", "model.backbone.drop_path_rate=0"),
    *("train_cfg.max_iters=2", "train_cfg.batch_size=5"),
)


def moments(checkpoint):
    state = torch.load(checkpoint)["optimizer"]["state"]
    return torch.cat([entry["exp_avg"].flatten() for entry in state.values()])


def on_two_ranks(words, per_node=2, **env):
    """The same command through `tools/dist_train.sh` or `tools/dist_test.sh`."""
    flags = 2 if words[0] == "train" else 3
    script = ("bash", ROOT / f"tools/dist_{words[0]}.sh")
    return apart([*words[1:flags], per_node, *words[flags:]], script, **env)


def test_the_batch_is_the_same_whole_accumulated_and_on_two_ranks(command, tmp_path):
    assert run(*command(tmp_path / "whole", *PLAIN)) == 0
    assert run(*command(tmp_path / "parts", *PLAIN, "train_cfg.micro_batch_size=2")) == 0
    words = command(tmp_path / "ranks", *PLAIN, "train_cfg.micro_batch_size=1")
    output = finish(on_two_ranks(words, per_node=1 if torch.cuda.device_count() == 1 else 2))
    assert "Effective batch 5" in output
    for name in "parts", "ranks":
        assert distance(*(moments(tmp_path / n / "iter_2.pth") for n in (name, "whole"))) < 1e-3


@pytest.mark.usefixtures("on_the_cpu")
def test_two_nodes_score_each_image_once(command, tmp_path, unused_port):
    nodes = dict(NNODES="2", PORT=str(unused_port), per_node=1)
    for node in [on_two_ranks(command(tmp_path), NODE_RANK=str(rank), **nodes) for rank in (0, 1)]:
        finish(node)
    test = ["test", tmp_path / "config.py", tmp_path, "--work-dir"]
    assert run(*test, tmp_path / "one") == 0
    assert metrics(tmp_path / "one")["mIoU"] == pytest.approx(metrics(tmp_path)["mIoU"], abs=0.01)
    assert run(*test, tmp_path / "one", "--tta") == 0
    finish(on_two_ranks([*test, tmp_path / "two", "--tta", "--out", tmp_path / "masks"]))
    assert metrics(tmp_path / "one")["mIoU"] == pytest.approx(
        metrics(tmp_path / "two")["mIoU"], abs=0.01
    )
    assert len(list(tmp_path.glob("masks/*"))) == 3


@two_devices
def test_under_slurm_a_dead_rank_ends_the_other(command, tmp_path, unused_port):
    hook = dict(type="Signal", name="SIGKILL", iteration=4, rank=1)
    words = command(tmp_path, hook=hook, flags=["--launcher", "slurm"])
    job = dict(
        SLURM_NTASKS="2",
        SLURM_NODELIST="localhost",
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(unused_port),
    )
    first, second = (apart(words, SLURM_PROCID=rank, SLURM_LOCALID=rank, **job) for rank in "01")
    finish(second, -signal.SIGKILL)
    finish(first, 1)
    assert list(checkpoints_in(tmp_path)) == [2]


def test_tensorboard_gets_the_curves(command, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    finish(apart(command(tmp_path, "visualizer.vis_backends.0.type=TensorboardVisBackend")))
    events = EventAccumulator(str(next(tmp_path.glob("*/vis_data")))).Reload()
    assert {"loss", "mIoU"} <= set(events.Tags()["scalars"])


@two_devices
def test_on_sigterm_no_rank_leaves_before_the_checkpoint_is_whole(command, tmp_path):
    """The launcher kills the other ranks soon after one has exited."""
    hook = dict(type="SignalThenSaveSlowly", iteration=3, marker=str(tmp_path / "left_early"))
    output = finish(on_two_ranks(command(tmp_path / "run", hook=hook)), 1)
    assert "Stopped at iteration 3" in output
    assert list(checkpoints_in(tmp_path / "run")) == [2, 3]
    assert not (tmp_path / "left_early").exists()


def test_train_and_test_replace_no_file_of_the_users(command, trained, tmp_path, capsys):
    for name in "config.py", "history.json", "metrics.json", "report.html", "last_checkpoint":
        (folder := tmp_path / name.replace(".", "_")).mkdir()
        (folder / name).write_text('{"mine": 1}')
        assert name in refusal(capsys, *command(folder))
        if name in ("metrics.json", "report.html"):
            words = ("test", trained / "config.py", trained, "--work-dir", folder)
            assert name in refusal(capsys, *words)
        assert (folder / name).read_text() == '{"mine": 1}'


@pytest.mark.parametrize("lost", [["history.json"], ["history.json", "metrics.json"]], ids=len)
def test_a_resume_without_the_history_deletes_no_checkpoint(lost, command, unbroken, tmp_path):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    before = set(checkpoints_in(folder))
    for name in lost:
        (folder / name).unlink()
    options = ("train_cfg.max_iters=16", "default_hooks.checkpoint.max_keep_ckpts=1")
    assert run(*command(folder, *options, flags=["--resume"])) == 0
    assert set(checkpoints_in(folder)) == before | {16}
