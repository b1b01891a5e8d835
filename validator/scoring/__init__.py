"""Metrics, skills and attribution, computed from in-memory arrays. This package does no file I/O."""
