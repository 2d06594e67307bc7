import sys

from submission_checker.cli import main

sys.exit(main())
