import shutil
from itertools import chain
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from mmseg_volo.engine.batches import BatchPlan, ShuffledStream
from mmseg_volo.engine.loading import Draw, read_ahead


@given(st.integers(1, 40), st.integers(1, 24), st.integers(1, 20))
def test_every_place_in_the_batch_is_taken_once_with_equal_weight(total, ranks, most):
    plan = BatchPlan(total, ranks, most)
    shares = [share for rank in range(ranks) for share in plan.shares(rank)]
    assert sorted(chain(*shares)) == list(range(total))
    assert max(map(len, shares)) <= most
    assert plan.is_even == (len(shares) == ranks * plan.passes)
    for rank in range(ranks):
        places = plan.places(rank)
        for part, weight in plan.parts(rank, len(places)):
            assert weight == pytest.approx(
                len(places[part]) * ranks / total * bool(plan.shares(rank))
            )


def test_any_epoch_of_the_stream_holds_each_sample_once():
    stream = ShuffledStream(range(10), seed=7)
    assert sorted(stream[10**10 + place] for place in range(10)) == list(range(10))


@pytest.mark.parametrize(("free", "is_shared"), [(2**40, True), (2**20, False)])
def test_batches_avoid_shared_memory_that_is_too_small(free, is_shared, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=free))
    images = [dict(inputs=torch.full((3, 300, 300), number)) for number in range(3)]
    loader = DataLoader(images, num_workers=1, collate_fn=list)
    batches = list(read_ahead(loader, [[Draw(2), Draw(0)], [Draw(1)]]))
    assert [[int(x["inputs"].max()) for x in batch] for batch in batches] == [[2, 0], [1]]
    address = batches[0][0]["inputs"].data_ptr()
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(part, 16) for part in line.split()[0].split("-"))
        if start <= address < end:
            assert ("/dev/shm" in line) == is_shared
    batches[0][0]["inputs"] += 1  # each is writable, and has memory of its own
    assert int(batches[0][1]["inputs"].max()) == 0


def test_a_worker_sends_any_tensor():
    item = dict(
        half=torch.ones(3000).bfloat16(),
        conjugate=torch.tensor([1j]).conj(),
        strided=torch.arange(6000).view(3, -1).t()[::2],
        empty=torch.ones(0, 4),
    )
    ((got,),) = read_ahead(DataLoader([item], num_workers=1, collate_fn=list), [[Draw(0)]])
    torch.testing.assert_close(got, item)
