"""The network on our own kernels, an optional C extension. To read its sources, start at c/program.h."""
