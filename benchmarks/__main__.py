import argparse
import contextlib
import io
import warnings
from pathlib import Path

from benchmarks import around, chart, exported, gpu, models, preparing, serving, traffic
from mmseg_volo_lite.tables import table_text

USUAL = [
    models.predict,
    models.train,
    models.memory,
    models.bfloat16,
    around.pipeline,
    around.scoring,
    around.whole_runs,
]
ON_REQUEST = [
    preparing.preparing,
    serving.serving,
    exported.exported,
    models.compiled,
    gpu.gpu,
    traffic.traffic,
]
GROUPS = {group.__name__: group for group in USUAL + ON_REQUEST}

parser = argparse.ArgumentParser("python -m benchmarks", description="Ours beside a baseline.")
parser.add_argument(
    "groups",
    nargs="*",
    metavar="GROUP",
    help=f"any of {', '.join(GROUPS)} (default: all but the last six)",
)
parser.add_argument("--chart", type=Path, help="also draw the ratios in this image file")
args = parser.parse_args()
if unknown := set(args.groups) - GROUPS.keys():
    parser.error(f"no such group: {', '.join(unknown)}")
warnings.simplefilter("ignore")

rows = []
for group in [GROUPS[name] for name in args.groups] or USUAL:
    with contextlib.redirect_stdout(io.StringIO()):  # the runs' own tables
        rows += (own := list(group()))
    cells = [
        (
            r.what,
            f"{r.baseline:.3g} {r.unit}",
            f"{r.ours:.3g} {r.unit}",
            f"{r.baseline / r.ours:.2f}x",
            r.remark,
        )
        for r in own
    ]
    print(
        table_text((group.__name__, "baseline", "ours", "ratio", ""), cells, "<>>><"),
        end="\n\n",
        flush=True,
    )
if any("of peak" in row.remark for row in rows):
    print(f"Peak of a float32 matrix product: {models.peak_rate() / 1e9:.0f} GMAC/s")
if args.chart:
    chart.draw(rows, args.chart)
