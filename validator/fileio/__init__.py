"""Atomic and portable file writing."""
