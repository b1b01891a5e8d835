"""Safe HDF5 reading: validation of untrusted files, chunks and filters. Independent of AnnData."""
