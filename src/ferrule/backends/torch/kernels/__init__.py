"""Triton kernels. Each launcher has a twin of the same name and signature in `reference`.

A launcher reads no device value and allocates nothing, so a graph can capture it. An argument that
varies between steps is never specialized on, so nothing compiles after the start.
"""
