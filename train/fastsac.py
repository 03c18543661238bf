"""The same as `surefoot fastsac`."""

import sys

from surefoot.cli import main

if __name__ == "__main__":
    sys.exit(main(["fastsac", *sys.argv[1:]]))
