"""The same as `surefoot apg`."""

import sys

from surefoot.cli import main

if __name__ == "__main__":
    sys.exit(main(["apg", *sys.argv[1:]]))
