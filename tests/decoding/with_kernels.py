"""Runs pytest on another build of the kernels: `python -m tests.decoding.with_kernels LIBRARY ARGUMENTS`."""

import sys
from importlib.util import module_from_spec, spec_from_file_location

import pytest

if __name__ == "__main__":
    spec = spec_from_file_location("keras_transformer.engines.cpu.native._kernels", sys.argv[1])
    sys.modules[spec.name] = module_from_spec(spec)
    sys.exit(pytest.main(sys.argv[2:]))
