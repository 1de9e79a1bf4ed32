import sys

from pyxfer._cli import main

sys.exit(main())
