from itertools import chain

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmseg_volo.engine.batches import Batches, BatchPlan, batch_keys


@given(st.integers(1, 40), st.integers(1, 24), st.integers(1, 20))
def test_every_place_in_the_batch_is_taken_once_with_equal_weight(total, ranks, most):
    plan = BatchPlan(total, ranks, most)
    shares = [share for rank in range(ranks) for share in plan.shares(rank)]
    assert sorted(chain(*shares)) == list(range(total))
    assert len(shares) == ranks * plan.passes and max(map(len, shares)) <= most
    assert sum(sum(plan.weights(rank)) for rank in range(ranks)) == pytest.approx(ranks)


def test_a_late_batch_reads_no_earlier_sample_and_an_epoch_holds_each_once():
    class Source:
        reads = 0

        def __len__(self):
            return 10

        def __getitem__(self, index):
            self.reads += 1
            return dict(index=index)

    batches = Batches(Source())
    keys = batch_keys(BatchPlan(5, 1, 5), 0, 7, range(10**9, 10**9 + 2))
    assert sorted(chain(*(batches[key]["index"] for key in keys))) == list(range(10))
    assert batches.source.reads == 10
