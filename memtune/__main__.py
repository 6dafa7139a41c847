"""Makes ``python -m memtune`` the ``memtune`` command."""

import sys

from memtune.cli import main

sys.exit(main())
