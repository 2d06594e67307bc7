import sys

try:
    from accuracy.cli import main
    from dataset import forgo_torch
except KeyboardInterrupt:
    sys.exit(130)

forgo_torch()
sys.exit(main())
