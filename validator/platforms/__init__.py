"""Hosting a board on a challenge platform: the bundle for each platform, and the entry points that its scripts call."""
