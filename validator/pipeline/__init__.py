"""The main flow, from a path or an AnnData to a report and a score. Start with validate.py, then read score.py."""
