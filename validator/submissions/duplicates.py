"""Detection of exact duplicates and of shared cells among all uploads recorded in an output directory."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.random import default_rng

from vecheck.arrays import Float32Array, Float64Array, standardize_rows, take_unchecked
from vecheck.h5ad.blocks import MatrixBlock
from vecheck.h5ad.read_options import BlockSum, ReadOptions
from vecheck.pipeline.sources import ValidatedSource, validate_ground_truth, validate_released_stage
from vecheck.pipeline.stage_summaries import open_panel_reader
from vecheck.profiling.matrix_scan import hash_entries
from vecheck.profiling.stage_comparison.panel_reader import PanelReader
from vecheck.schemas import Receipt
from vecheck.schemas.base import FrozenModel
from vecheck.scoring.near_duplicates import (
    BYTES_PER_SKETCH,
    LANDMARK_COUNT,
    MIN_SHARED_FRACTION,
    SKETCH_DIMENSION,
    LandmarkIndex,
    ReleasedSketches,
    deserialize_sketches,
    estimate_shared_fraction,
)
from vecheck.submissions.jobs import WorkerConfig
from vecheck.submissions.store import ReceiptStore
from vecheck.threads import ProgressCallback

# Shared fractions this close differ only by sampling noise, so the earlier upload is reported.
_SHARED_FRACTION_TOLERANCE = 0.05


class UploadKey(NamedTuple):
    """The identity of an accepted upload, common to all of its receipts."""

    path: str
    fingerprint: str


class SimilarityMatch(NamedTuple):
    """The path of the most similar earlier upload, and the fraction of cells shared with it."""

    similar_to: str | None = None
    shared_cells: float | None = None


class SimilarityCache(FrozenModel):
    """The matches of earlier runs, valid for the stage checksums in `released`. The field names are stored keys."""

    released: tuple[str, ...] = ()
    found: tuple[tuple[UploadKey, SimilarityMatch], ...] = ()


def sort_by_arrival(receipts: Iterable[Receipt]) -> list[Receipt]:
    """Sort receipts by `received_at`, then by upload path."""
    return sorted(receipts, key=lambda receipt: (receipt.received_at, receipt.report.path))


def _list_content_hashes(receipt: Receipt) -> list[str]:
    return [digest for digest in (receipt.sha256, receipt.content_fingerprint) if digest]


class DuplicateIndex:
    """An index from each file checksum and content fingerprint to the earliest upload that has it."""

    def __init__(self, receipts: Iterable[Receipt]) -> None:
        self._earliest_by_hash: dict[str, Receipt] = {}
        for receipt in sort_by_arrival(receipts):
            for digest in _list_content_hashes(receipt):
                self._earliest_by_hash.setdefault(digest, receipt)

    def find_original_path(self, receipt: Receipt) -> str | None:
        """Return the path of the earliest identical upload, or None if that is the path of `receipt` itself."""
        duplicates = (self._earliest_by_hash[digest] for digest in _list_content_hashes(receipt))
        original_path = sort_by_arrival([receipt, *duplicates])[0].report.path
        return None if original_path == receipt.report.path else original_path


def _create_sketch_sum(reader: PanelReader) -> BlockSum:
    """Return a count sketch (signed feature hashing) of each row. Half the signs are -1, so an offset cancels."""
    permutation = np.argsort(hash_entries(np.arange(reader.gene_count), np.ones(reader.gene_count, np.float32)))
    buckets = reader.map_genes_to_columns(permutation % SKETCH_DIMENSION, 0)
    signs = reader.map_genes_to_columns(1.0 - 2 * (permutation // SKETCH_DIMENSION % 2), 0)

    def add_terms(sums: Float64Array, block: MatrixBlock) -> None:
        flat_indices = block.cell_indices * SKETCH_DIMENSION + take_unchecked(buckets, block.gene_indices)
        terms = reader.get_normalized_values(block) * take_unchecked(signs, block.gene_indices)
        np.add.at(sums.ravel(), flat_indices, terms)

    return BlockSum((reader.cell_count, SKETCH_DIMENSION), np.float64, add_terms)


def compute_cell_sketches(source: ValidatedSource) -> Float32Array:
    """Compute standardized sketches of shape (cells, SKETCH_DIMENSION), with the rows in a seeded random order.

    Similar cells have similar sketches. Output directories store them, so the projection must never change.
    """
    with open_panel_reader(source, ReadOptions(thread_count=1)) as reader:
        sums = reader.read_options.sum_blocks(reader.matrix, _create_sketch_sum(reader))
    sums /= np.maximum(np.abs(sums).max(axis=1, keepdims=True), 1e-20)  # values of any magnitude then fit float32
    return standardize_rows(sums.astype(np.float32))[default_rng(0).permutation(len(sums))]


def _load_sketches(path: Path, max_cells: int | None = None) -> Float32Array:
    with path.open("rb") as file:
        return deserialize_sketches(file.read(max_cells and max_cells * BYTES_PER_SKETCH))


def _compute_released_sketches(stage_paths: Sequence[Path], worker_config: WorkerConfig) -> list[Float32Array]:
    """Sketch each released stage, including the reference, which is also available to every team."""
    contract = worker_config.contract
    sources = []
    panel = None
    if (config := worker_config.ground_truth) and config.reference_path:
        ground_truth = validate_ground_truth(config.target_path, config.reference_path, contract)
        sources.append(ground_truth.reference)
        panel = ground_truth.target.gene_names
        stage_paths = [path for path in stage_paths if not path.samefile(config.reference_path)]
    sources += [
        validate_released_stage(path, "released stage", contract, panel, requires_coordinates=False)
        for path in stage_paths
    ]
    return [compute_cell_sketches(source) for source in sources]


def _find_most_similar_upload(
    upload_index: int,
    uploads: list[UploadKey],
    sketch_paths: list[Path],
    landmark_index: LandmarkIndex,
    released_sketches: ReleasedSketches,
) -> SimilarityMatch:
    sketches = _load_sketches(sketch_paths[upload_index])
    fractions = {
        index: estimate_shared_fraction(sketches, _load_sketches(sketch_paths[index]), released_sketches)
        for index in landmark_index.find_candidates(sketches, before_index=upload_index)
    }
    threshold = max(MIN_SHARED_FRACTION, max(fractions.values(), default=0) - _SHARED_FRACTION_TOLERANCE)
    match_index = next((index for index, fraction in fractions.items() if fraction >= threshold), None)
    # An upload may legitimately resemble the earlier version that it replaced.
    if match_index is None or uploads[match_index].path == uploads[upload_index].path:
        return SimilarityMatch()
    return SimilarityMatch(uploads[match_index].path, fractions[match_index])


def _read_cached_matches(path: Path, released_sha256: tuple[str, ...]) -> dict[UploadKey, SimilarityMatch]:
    with suppress(FileNotFoundError, ValueError):  # a missing or corrupted cache is recomputed
        cache = SimilarityCache.model_validate_json(path.read_bytes())
        if cache.released == released_sha256:
            return dict(cache.found)
    return {}


def _list_sketched_uploads(receipts: Iterable[Receipt], receipt_store: ReceiptStore) -> list[UploadKey]:
    uploads = (
        UploadKey(receipt.report.path, receipt.content_fingerprint)
        for receipt in sort_by_arrival(receipts)
        if receipt.content_fingerprint and receipt_store.has_sketches(receipt.content_fingerprint)
    )
    return list(dict.fromkeys(uploads))


def find_similar_uploads(
    receipts: Iterable[Receipt],
    receipt_store: ReceiptStore,
    worker_config: WorkerConfig,
    stage_paths: Sequence[Path],
    released_sha256: tuple[str, ...],
    progress: ProgressCallback | None,
) -> dict[UploadKey, SimilarityMatch]:
    """Compare each upload with those that arrived before it, and update the cache and the event log.

    All uploads after the first uncached one are compared again, since one that is checked late may be their original.
    """
    matches = _read_cached_matches(receipt_store.similarity_cache_path, released_sha256)
    uploads = _list_sketched_uploads(receipts, receipt_store)
    start_index = next((index for index, upload in enumerate(uploads) if upload not in matches), None)
    if start_index is None:
        return matches
    sketch_paths = [receipt_store.sketch_directory / upload.fingerprint for upload in uploads]
    landmark_index = LandmarkIndex([_load_sketches(path, LANDMARK_COUNT) for path in sketch_paths])
    released_sketches = ReleasedSketches(lambda: _compute_released_sketches(stage_paths, worker_config))
    for index, upload in enumerate(uploads[start_index:], start_index):
        match = _find_most_similar_upload(index, uploads, sketch_paths, landmark_index, released_sketches)
        if match != matches.get(upload, SimilarityMatch()):
            receipt_store.log_event("similar", path=upload.path, **match._asdict())
        matches[upload] = match
        if progress:
            progress(index + 1 - start_index, len(uploads) - start_index)
    cache = SimilarityCache(released=released_sha256, found=tuple(matches.items()))
    receipt_store.write_model(receipt_store.similarity_cache_path, cache)
    return matches
