"""From operators to the few primitives that a code-generating backend implements.

`rules` lowers each operator to primitives over strided views, `fusion` folds elementwise work into its
neighbours, and `memory` places the buffers that remain.
"""
