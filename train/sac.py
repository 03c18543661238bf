"""The same as `surefoot sac`."""

import sys

from surefoot.cli import main

if __name__ == "__main__":
    sys.exit(main(["sac", *sys.argv[1:]]))
