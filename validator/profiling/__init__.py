"""Measurements of a file. A valid file costs one pass over X; only a suspicious one is read again."""
