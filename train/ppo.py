"""The same as `surefoot ppo`."""

import sys

from surefoot.cli import main

if __name__ == "__main__":
    sys.exit(main(["ppo", *sys.argv[1:]]))
