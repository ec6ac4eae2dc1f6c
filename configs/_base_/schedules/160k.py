# `batch_size` is the whole step's, over all devices and accumulated passes.
train_cfg = dict(type="GuardedTrainLoop", max_iters=160_000, val_interval=16_000, batch_size=16)
val_cfg = dict(type="ScoringLoop")
test_cfg = dict(type="ScoringLoop")
param_scheduler = [dict(type="WarmupPolyLR", warmup=1500, end=160_000)]
default_hooks = dict(
    logger=dict(type="ProgressHook", interval=50),
    checkpoint=dict(type="SafeCheckpointHook", interval=2000, max_keep_ckpts=3),
)
