import io
import sys

try:
    from accuracy.cli import main
    from dataset import forgo_torch
except KeyboardInterrupt:
    sys.exit(130)

forgo_torch()
if isinstance(sys.stdout, io.TextIOWrapper):
    sys.stdout.reconfigure(errors="backslashreplace")  # A subset's name may not fit the locale.
sys.exit(main())
