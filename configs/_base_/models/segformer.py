_base_ = "segmentor.py"
model = dict(decode_head=dict(type="FusedSegformerHead", channels=256))
