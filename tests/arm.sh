#!/bin/sh
# Runs the kernels' tests on an emulated Arm processor, with a Python and packages that it puts in build/arm.
# It needs micromamba, and Debian's qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross.
set -eu
cd "$(dirname "$0")/.."
arm=$PWD/build/arm

if [ ! -e "$arm/done" ]; then
    rm -rf "$arm"
    micromamba create --quiet --yes --no-pyc --prefix "$arm/python" --platform linux-aarch64 \
        --channel conda-forge python=3.11
    .venv/bin/python -m pip install --quiet --no-compile --target "$arm/site" --only-binary :all: \
        --python-version 3.11 --platform manylinux2014_aarch64 --platform manylinux_2_28_aarch64 \
        --constraint constraints.txt --requirement requirements-runtime.txt filelock psutil pytest
    # The emulator prefers the files under root/. ONNX Runtime would crash on the host's list of processors.
    mkdir -p "$arm/root/proc"
    ln -s /usr/aarch64-linux-gnu/lib "$arm/root/lib"
    for number in $(seq 0 $(($(nproc --all) - 1))); do
        printf 'processor\t: %s\nFeatures\t: fp asimd asimddp\nCPU implementer\t: 0x41\n' "$number"
        printf 'CPU architecture: 8\nCPU variant\t: 0x3\nCPU part\t: 0xd0c\nCPU revision\t: 1\n\n'
    done >"$arm/root/proc/cpuinfo"
    touch "$arm/done"
fi

CC=aarch64-linux-gnu-gcc LDSHARED="aarch64-linux-gnu-gcc -shared" \
    .venv/bin/python setup.py --quiet build_ext --force --build-lib "$arm/lib" --build-temp "$arm/objects"
PYTHONPATH=$PWD:$arm/site exec qemu-aarch64 -cpu neoverse-n1 -L "$arm/root" "$arm/python/bin/python3.11" \
    -m tests.decoding.with_kernels "$arm/lib/keras_transformer/engines/cpu/native/_kernels.abi3.so" \
    tests/decoding/test_native.py -p no:cacheprovider "$@"
