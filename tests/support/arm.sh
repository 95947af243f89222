#!/bin/sh
# Cross-compiles the native module into FOLDER and runs pytest on it under qemu, on Debian:
#   arm.sh FOLDER PYTEST_ARGUMENTS...
# An arm64 Python is unpacked into FOLDER. The system's own packages are left alone.
set -eu
if ! command -v qemu-aarch64 > /dev/null || ! command -v aarch64-linux-gnu-g++ > /dev/null; then
  echo "This needs an Arm compiler and qemu: 'sudo apt install g++-aarch64-linux-gnu qemu-user'." >&2
  exit 1
fi
mkdir -p "$1"
at=$(realpath "$1")
shift
python=python$(python -c 'import sysconfig; print(sysconfig.get_python_version())')

if [ ! -e "$at/unpacked" ]; then
  mkdir -p "$at/lists/partial" "$at/cache/archives/partial" "$at/debs"
  apt() {
    apt-get -qq -o Dir::State::lists="$at/lists" -o Dir::Cache="$at/cache" \
      -o Dir::State::status=/dev/null -o APT::Architecture=arm64 -o APT::Architectures=arm64 "$@"
  }
  apt update
  (cd "$at/debs" && apt download "$python-minimal" "lib$python-minimal" "lib$python-stdlib" \
    "lib$python-dev" libc6 libstdc++6 libgcc-s1 zlib1g libexpat1 libffi8 libssl3 libbz2-1.0 liblzma5)
  for deb in "$at"/debs/*.deb; do dpkg -x "$deb" "$at/root"; done
  python -m pip install --quiet --disable-pip-version-check --upgrade --target "$at/site" \
    --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 --only-binary :all: \
    numpy gguf ml-dtypes msgspec pytest pytest-timeout safetensors xxhash
  touch "$at/unpacked"
fi

cmake -S . -B "$at/native" -G Ninja -DCMAKE_BUILD_TYPE=Release -DCMAKE_SYSTEM_NAME=Linux \
  -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
  -DCMAKE_CXX_FLAGS="-isystem $at/root/usr/include" -DPython_EXECUTABLE="$(command -v python)" \
  -DPython_INCLUDE_DIR="$at/root/usr/include/$python" \
  -Dnanobind_DIR="$(python -m nanobind --cmake_dir)" > /dev/null
cmake --build "$at/native"
PYTHONPATH="src:$at/site" exec qemu-aarch64 -cpu max,sve=off,pauth=off -L "$at/root" \
  "$at/root/usr/bin/$python" -m tests.support.with_native "$at/native" "$@"
