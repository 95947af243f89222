"""`python -m ferrule.check_env`, SGLang's way to say `ferrule check-env`."""

import sys

from ferrule.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["check-env", *sys.argv[1:]]))
