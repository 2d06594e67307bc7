import sys

from submission_checker.cli import main

try:
    sys.exit(main())
except ModuleNotFoundError as error:  # Only for YAML, a tree's own benchmark, or odd encodings.
    print(f"error: this tree needs `pip install {error.name}` to be checked", file=sys.stderr)
    sys.exit(2)
