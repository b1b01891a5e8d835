"""Detection of the scale of X, with the strength of the evidence. docs/how-checking-works.md describes the method."""
