"""Resolve the contract, gene list and released stages that apply to a file, and create contracts."""
