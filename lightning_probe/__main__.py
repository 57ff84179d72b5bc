"""``python -m lightning_probe``."""

import sys

from lightning_probe.cli import main

sys.exit(main())
