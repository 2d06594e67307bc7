import sys

from accuracy.cli import main
from dataset import forgo_torch

forgo_torch()
sys.exit(main())
