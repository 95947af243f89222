"""`python -m ferrule.bench_serving`, SGLang's way to say `ferrule bench`."""

import sys

from ferrule.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["bench", *sys.argv[1:]]))
