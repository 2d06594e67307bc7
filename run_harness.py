"""`python run_harness.py ...` is `loadgen-harness run ...`."""

import sys

from harness.cli import main

if __name__ == "__main__":
    sys.exit(main(["run", *sys.argv[1:]]))
