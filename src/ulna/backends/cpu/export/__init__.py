"""Ahead-of-time compilation for C: the program and kernels that Python runs, as an object file and a header."""
