"""Reads .h5ad files with h5py, as anndata 0.12.19 would. Independent of contracts, except for their size limits."""
