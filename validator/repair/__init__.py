"""Write a repaired copy of a file. A repair step either preserves every scored value or must be allowed by name."""
