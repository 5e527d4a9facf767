"""Builds the native kernels. All else is in setup.cfg."""

import zlib
from pathlib import Path

from setuptools import Extension, setup

FILES = sorted(Path("keras_transformer/engines/cpu/native/c").glob("*.[ch]"))
# With this, library.py can tell a build that is older than its sources.
SOURCES_CRC = zlib.crc32(b"".join(path.read_bytes() for path in FILES)) >> 1
# There is no -march, since the kernels choose their instructions when they run.
OPTIMISATIONS = ["-O3", "-ffp-contract=fast", "-fno-math-errno"]

kernels = Extension(
    "keras_transformer.engines.cpu.native._kernels",
    sources=[path.as_posix() for path in FILES if path.suffix == ".c"],
    depends=[path.as_posix() for path in FILES],
    define_macros=[("Py_LIMITED_API", "0x030B0000"), ("SOURCES_CRC", str(SOURCES_CRC))],
    extra_compile_args=[*OPTIMISATIONS, "-g0", "-fvisibility=hidden", "-pthread"],
    extra_link_args=["-pthread"],
    libraries=["m"],
    py_limited_api=True,
    optional=True,  # Without GCC or Clang the install goes on, and ONNX Runtime runs the models.
)
setup(ext_modules=[kernels], options={"bdist_wheel": {"py_limited_api": "cp311"}})
