"""The summary of a released stage, and the comparison of a prediction with it."""
