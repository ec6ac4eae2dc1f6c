"""The same as `mmseg-volo train`."""

import sys

from mmseg_volo_lite.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
