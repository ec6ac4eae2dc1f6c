custom_imports = dict(imports=["mmseg_volo"])
default_scope = "mmseg"
runner_type = "SegRunner"
# `timeout` is how many seconds a rank waits for one that has gone silent.
env_cfg = dict(cudnn_benchmark=False, dist_cfg=dict(timeout=1800))
randomness = dict(seed=None)
load_from = None
resume = False
log_processor = dict(by_epoch=False)
visualizer = dict(
    type="SegLocalVisualizer", name="visualizer", vis_backends=[dict(type="LocalVisBackend")]
)
