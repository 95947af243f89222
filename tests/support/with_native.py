"""Runs pytest on another build: `python -m tests.support.with_native BUILD_FOLDER ARGUMENTS...`."""

import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

import pytest

if __name__ == "__main__":
    folder, *arguments = sys.argv[1:]
    (path,) = Path(folder).glob("_native*.so")
    spec = spec_from_file_location("ferrule.backends.cpu._native", path)
    sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    print("kernel sets:", *sys.modules[spec.name].kernel_sets())
    # Native code reports on file descriptor 2, and dies before pytest could show what it caught.
    sys.exit(pytest.main(["--noconftest", "--capture=sys", *arguments]))
