"""The same as `surefoot rsl`."""

import sys

from surefoot.cli import main

if __name__ == "__main__":
    sys.exit(main(["rsl", *sys.argv[1:]]))
