"""`python -m baregpu`."""

import sys

from baregpu.cli.main import main

sys.exit(main())
