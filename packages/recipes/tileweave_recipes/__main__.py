"""`python -m tileweave_recipes` is the `tileweave` command."""

import sys

from tileweave_recipes.cli import main

if __name__ == "__main__":
    sys.exit(main())
