"""Intake: validation of untrusted uploads, each in a separate process, with a stored receipt."""
