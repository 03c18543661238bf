"""The same as `surefoot shac`."""

import sys

from surefoot.cli import main

if __name__ == "__main__":
    sys.exit(main(["shac", *sys.argv[1:]]))
