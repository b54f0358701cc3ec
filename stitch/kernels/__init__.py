"""The kernels, with a folder for each family and a module for each kernel.

`kernel.py` has the interface, `problem.py` what a kernel is told about a step, and `registry.py` the choice
among them. Every module here is imported when a kernel is first asked for, so no list names them.
"""
