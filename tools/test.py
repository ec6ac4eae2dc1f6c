"""The same as `mmseg-volo test`."""

import sys

from _mmseg_volo_startup import main

if __name__ == "__main__":
    sys.exit(main("test"))
