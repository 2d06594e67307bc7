import sys

from mtp_engine.server.cli import main

sys.modules.setdefault("torch", None)  # type: ignore[arg-type]  # transformers would load it
sys.exit(main())
