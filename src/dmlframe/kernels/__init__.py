"""Compiled loops: arrays in, arrays out, no Python objects.

Pass writable, C-contiguous arrays of the declared type: any other layout compiles a second copy.
"""
