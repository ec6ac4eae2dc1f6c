"""The same as `mmseg-volo test`."""

import sys

from mmseg_volo_lite.cli import main

if __name__ == "__main__":
    sys.exit(main(["test", *sys.argv[1:]]))
