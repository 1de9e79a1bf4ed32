import sys

from pyxfer.cli import main

sys.exit(main())
