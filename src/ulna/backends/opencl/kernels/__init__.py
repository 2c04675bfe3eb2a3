"""OpenCL C for each primitive."""
