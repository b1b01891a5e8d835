"""The public functions. They compose the lower layers, and import slow modules only when they are called."""
