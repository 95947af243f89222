"""`python -m ferrule.launch_server`, SGLang's way to say `ferrule serve`."""

import sys

from ferrule.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["serve", *sys.argv[1:]]))
