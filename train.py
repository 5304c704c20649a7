"""`python train.py ...` is `rangeseg train ...`."""

import sys

from rangeseg.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
