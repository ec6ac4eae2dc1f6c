# The backbone learns at a tenth of the rate. As published, `patch_embed4` and `norm4` do not.
# Of the keys that a tensor's name contains, the longest counts.
_base_ = "mask2former.py"
optim_wrapper = dict(
    paramwise_cfg=dict(
        custom_keys={
            name: dict(lr_mult=0.1)
            for name in ("block", "patch_embed1", "patch_embed2", "patch_embed3")
        }
        | {
            name: dict(lr_mult=0.1, decay_mult=0.0)
            for name in (
                *("query_embedding", "relative_pos_bias_local", "attn.cpb", "temperature"),
                *(".norm1", ".norm2", ".norm3", "attn.norm"),
                *(f"attn.{layer}.bias" for layer in ("q", "kv", "qkv", "sr", "proj")),
                *(f"{layer}.bias" for layer in ("fc1", "fc2", "dwconv")),
                *(
                    f"patch_embed{stage}.{part}"
                    for stage in "123"
                    for part in ("norm", "proj.bias")
                ),
            )
        }
    )
)
