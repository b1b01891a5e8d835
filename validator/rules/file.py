"""Rules on the file itself: read errors, size, portability and duplicates."""

from collections.abc import Iterator
from dataclasses import replace

from vecheck.defaults import RepairStepName
from vecheck.hdf5.errors import MAX_ERROR_DETAIL_LENGTH, ReadError, ReadErrorKind
from vecheck.profiling.profile import FileProfile
from vecheck.rules.messages import format_paths
from vecheck.rules.registry import Violation, register_rule, require_value, take_examples
from vecheck.schemas import Contract
from vecheck.schemas.text import MAX_EXAMPLES, format_count, format_examples, truncate_text

_WRITE_SCRIPT = 'adata.write_h5ad("prediction.h5ad")'
WRITE_COMPRESSED_SCRIPT = 'adata.write_h5ad("prediction.h5ad", compression="gzip")'
CAST_FLOAT32_SCRIPT = "adata.X = adata.X.astype(np.float32)"
_UNREADABLE_REASON = "The scorer cannot open such a file, so the upload is refused."
_NO_VERDICT_REASON = "vecheck has not seen the whole file, so it gives no verdict."
_CONVERT_NULLABLE_STRINGS_SCRIPT = """entries = [adata.obs, adata.var, *adata.obsm.values(), *adata.varm.values()]
for table in (entry for entry in entries if isinstance(entry, pd.DataFrame)):
    table.index = table.index.astype(object).fillna("<NA>")
    for name in table.select_dtypes(["string", "category"]):
        labels = pd.Categorical(table[name])
        if isinstance(labels.categories.dtype, pd.StringDtype):
            table[name] = labels.rename_categories(labels.categories.astype(object))"""
_COMPRESSED_BYTES_PER_ENTRY = 6  # gzip does not shrink a float32 value, and halves its 4-byte index
_MAX_SCRIPT_DELETIONS = 50


def is_raw_shape_error(read_error: ReadError, contract: Contract) -> bool:
    """Return whether the rule "raw-shape" reports `read_error`, so that no file rule must."""
    is_raw_layer = read_error.path == f"/layers/{contract.raw.layer}"
    return contract.raw.is_enabled and is_raw_layer and read_error.kind in ("shape", "not-matrix")


def suggest_unscored_arrays(violation: Violation, profile: FileProfile, contract: Contract) -> Violation:
    """Name the arrays of X's shape in `violation`, which reports that X holds no prediction."""
    count_arrays = (f"adata.layers[{contract.raw.layer!r}]", "adata.raw.X")  # by convention, not a prediction
    arrays = sorted(profile.storage.unscored_arrays, key=lambda array: array in count_arrays)
    if not arrays:
        return violation
    labels = [truncate_text(array, MAX_ERROR_DETAIL_LENGTH) for array in arrays]
    verb = "has" if len(arrays) == 1 else "have"
    note = f"Only X is scored, but {format_examples(labels, len(labels))} {verb} the shape cells × genes."
    message = f"{violation.message} {note}"
    if arrays[0] in count_arrays:
        return replace(violation, message=message)
    remedy = f"If {labels[0]} is your prediction, put it in X:"
    return replace(violation, message=message, remedy=remedy, script=f"adata.X = {arrays[0]}")


def register_read_error_rule(
    kind: ReadErrorKind,
    explanation: str,
    reason: str,
    remedy: str,
    script: str = "",
    *,
    code: str = "",
    fix: RepairStepName | None = None,
) -> None:
    """Register a rule that reports the read errors of one `kind`. `code` defaults to "file-<kind>"."""

    @register_rule(
        code or f"file-{kind}",
        remedy=remedy,
        script=script,
        fix=fix,
        scorer_refuses=True,
        allows_verdict=kind not in ("missing", "locked", "changed", "unchecked"),
        docstring=f"{explanation}\n\n{reason}",
    )
    def check_read_errors(profile: FileProfile, contract: Contract) -> Iterator[Violation]:
        errors = [
            error
            for error in profile.storage.read_errors
            if error.kind == kind and not is_raw_shape_error(error, contract)
        ]
        for reported_count, error in enumerate(errors[:MAX_EXAMPLES], 1):
            message = f"{error.path.rstrip('/') or 'The file'} {error.cause}."
            if reported_count == MAX_EXAMPLES < len(errors):
                message += f" The file has {format_count(len(errors) - reported_count, 'more fault')} of this kind."
            violation = Violation(error.path or "/", message, remedy=error.remedy, script="" if error.remedy else None)
            yield suggest_unscored_arrays(violation, profile, contract) if kind == "no-matrix" else violation


register_read_error_rule(
    "missing",
    "The path is not a readable file.",
    _NO_VERDICT_REASON,
    "Check the path, and that you have permission to read the file.",
)
register_read_error_rule(
    "locked",
    "Another program has the file open for writing, or the file system refuses locks.",
    _NO_VERDICT_REASON,
    "Wait until the file is written, or close it in the notebook that has it open. Then check again.",
)
register_read_error_rule(
    "changed", "The file changed during the check.", _NO_VERDICT_REASON, "Let the write finish, and check again."
)
register_read_error_rule(
    "unchecked",
    "The check ran out of memory or time, or met a disk error or a bug. The file itself may be fine.",
    _NO_VERDICT_REASON,
    "Check again. If the same happens, write the file again with anndata, and report this message as a bug.",
)
register_read_error_rule(
    "empty",
    "The file has no bytes.",
    _UNREADABLE_REASON,
    "The write or the download failed. Make sure that the disk has space, and repeat it.",
)
register_read_error_rule(
    "truncated",
    "The file is shorter than its own header says.",
    _UNREADABLE_REASON,
    "The copy, download or write stopped early. Repeat it, and compare the sizes of the two files.",
)
register_read_error_rule(
    "lfs-pointer",
    "The file is the small text that Git LFS keeps in place of the data.",
    _UNREADABLE_REASON,
    "Fetch the data with `git lfs pull`.",
)
register_read_error_rule(
    "html",
    "The file is a web page, usually a login or error page that a download saved.",
    _UNREADABLE_REASON,
    "Sign in, and download the file again from its direct link.",
)
register_read_error_rule(
    "gzip",
    "The whole file was compressed after it was written.",
    _UNREADABLE_REASON,
    "Unpack it with gunzip. To save space, compress inside the file:",
    WRITE_COMPRESSED_SCRIPT,
)
register_read_error_rule(
    "zip", "The file is a zip archive.", _UNREADABLE_REASON, "Unzip it, and submit the .h5ad that is inside."
)


def _register_other_format_rule(kind: ReadErrorKind, format_description: str, read_script: str) -> None:
    register_read_error_rule(
        kind,
        f"The path holds {format_description}, not an .h5ad.",
        _UNREADABLE_REASON,
        "A new name does not convert the file. Read it, and write an .h5ad:",
        f"{read_script}\n{_WRITE_SCRIPT}",
    )


_register_other_format_rule("zarr", "AnnData in zarr form", "adata = anndata.read_zarr(path)")
_register_other_format_rule("10x", "a 10x Genomics matrix", "adata = sc.read_10x_h5(path)")
_register_other_format_rule(  # anndata 0.14 has no read_loom
    "loom",
    "a loom file",
    "import h5py\n"
    "with h5py.File(path) as loom:\n"
    '    adata = anndata.AnnData(loom["matrix"][()].T)\n'
    '    adata.var_names = list(loom["row_attrs/Gene"].asstr()[()])',
)
_register_other_format_rule("h5mu", "a MuData file", 'adata = mudata.read_h5mu(path).mod["rna"]')
register_read_error_rule(
    "h5seurat",
    "The path holds an h5Seurat file, not an .h5ad.",
    _UNREADABLE_REASON,
    "A new name does not convert the file. "
    'Give it a name that ends in .h5seurat, and run SeuratDisk::Convert(path, dest = "h5ad") in R.',
)
register_read_error_rule(
    "not-hdf5",
    "The file is not in the HDF5 format, which every .h5ad uses.",
    _UNREADABLE_REASON,
    "Write the prediction with anndata:",
    _WRITE_SCRIPT,
)
register_read_error_rule(
    "external",
    "The file has an external link, external storage or a virtual dataset. vecheck follows none of them.",
    "The scorer would read another file on the organisers' machine, or find nothing there.",
    "Load the values into memory and write one self-contained file:",
    'anndata.read_h5ad(path).write_h5ad("prediction.h5ad")',
)
register_read_error_rule(
    "limit",
    "The file declares more bytes, objects, nesting, rows or text than the contract's `[limits]` allow.",
    "Loading it could use up the scorer's memory or time. vecheck refuses it without reading it.",
    "Remove what the scorer does not need. If the file must be this large, raise that limit in your own contract.",
)
register_read_error_rule(
    "unfinished",
    "The write stopped half way, or the file was copied while it was open.",
    "The scorer cannot open such a file, or finds no gene names in it.",
    "Write the file again. Copy it only after the program has ended without an error:",
    _WRITE_SCRIPT,
)
register_read_error_rule(
    "unwritten",
    "An array has parts that were never written.",
    "The scorer would read zeros there, and give no warning.",
    "The loop that fills the array stopped early or skipped a part. Write every row.",
    fix="strip",
)
register_read_error_rule(
    "damaged",
    "HDF5 cannot read a part of the file, or a compressed chunk is corrupt.",
    _UNREADABLE_REASON,
    "The bytes are damaged. Copy the file again from its source, or write it again.",
)
register_read_error_rule(
    "compression",
    "An array is compressed with a plugin, such as Zstandard or Blosc.",
    "The scorer loads no plugins, so it cannot read that array.",
    "Write the file with gzip, or with no compression:",
    WRITE_COMPRESSED_SCRIPT,
    fix="portable",
)
register_read_error_rule(
    "encoding",
    "anndata cannot read an element of the file.",
    "The scorer loads the whole file, so one such element stops it. This is true even in `uns`.",
    "In the program that wrote the file, leave that element out, or build it again.",
    fix="strip",
)
register_read_error_rule(
    "shape",
    "A table, layer or other array has another number of cells or genes than X has.",
    _UNREADABLE_REASON,
    "Take a subset of the whole AnnData, with adata[cells, genes].copy(). Do not cut its parts one by one.",
    fix="strip",
)
register_read_error_rule(
    "index",
    "A table in `obsm` or `varm` has other row names than `obs` or `var`. R numbers a data frame's rows from 1.",
    _UNREADABLE_REASON,
    "In the program that wrote the file, make sure that the table's rows are in the order of obs or var. "
    "Then store it as a matrix, with as.matrix(table) in R or table.to_numpy() in Python.",
    fix="portable",
)
register_read_error_rule(
    "sparse-type",
    "A sparse matrix has a type that h5py writes but scipy cannot use, such as float16.",
    _UNREADABLE_REASON,
    "Store it as float32 before you write it:",
    CAST_FLOAT32_SCRIPT,
    fix="portable",
)
register_read_error_rule(
    "sparse-structure",
    "The arrays `data`, `indices` and `indptr` of a sparse matrix do not fit together.",
    "The scorer would read shifted values, or crash.",
    "Build the matrix with scipy, and count its indices from 0. Test it before you write it:",
    "adata.X.check_format(full_check=True)",
    fix="strip",
)


@register_rule(
    "file-size",
    remedy="Compress it, store X as float32, and drop layers that are not scored:",
    script=WRITE_COMPRESSED_SCRIPT,
    fix="compress",
    scope="submission",
)
def check_file_size(profile: FileProfile, contract: Contract) -> Iterator[Violation]:
    """The file is larger than the contract allows.

    The portal refuses such a file.
    """
    signature = profile.storage.file_signature
    max_bytes = contract.limits.file_bytes
    if not signature or signature.size <= max_bytes:
        return
    message = f"The file has {signature.size:,} bytes, but {contract.name} takes at most {max_bytes:,}."
    if profile.storage.is_compressed:
        remedy = "It is compressed already. Drop layers that are not scored, or send fewer cells."
        yield Violation("/", message, remedy, script="", can_fix=False)
    else:
        yield Violation("/", message, can_fix=_estimate_compressed_bytes(profile, signature.size) < max_bytes)


def _estimate_compressed_bytes(profile: FileProfile, file_bytes: int) -> int:
    """Estimate an upper bound on the file size after X is compressed with gzip."""
    x_bytes = profile.storage.x_uncompressed_bytes
    nonzero_count = profile.x.scan.nonzero_count if profile.x.scan else 0
    return file_bytes - x_bytes + _COMPRESSED_BYTES_PER_ENTRY * nonzero_count + x_bytes // 100


@register_rule(
    "file-portability",
    severity="note",
    remedy="To be safe, store it in a form that older versions can read:",
    fix="portable",
    scope="submission",
)
def check_file_portability(profile: FileProfile, _: Contract) -> Iterator[Violation]:
    """The file holds None or nullable strings, or uses the format of HDF5 2.0. Older anndata or h5py cannot read that.

    The scorer that vecheck follows opens it, but the portal's own versions of anndata and h5py are not public.
    """
    storage = require_value(profile.storage if profile.storage.is_opened else None, "the file")
    if paths := storage.paths_by_encoding.get("nullable-string-array"):
        description = "The file has nullable strings, which anndata 0.10 and older cannot read"
        yield _build_portability_violation(paths, description, _CONVERT_NULLABLE_STRINGS_SCRIPT)
    if paths := storage.paths_by_encoding.get("null"):
        description = "The file has the value None, which anndata 0.11 and older cannot read"
        yield _build_portability_violation(paths, description, _build_uns_deletion_script(paths))
    if paths := list(storage.hdf5_2_paths):
        description = "The file uses the format of HDF5 2.0, which h5py 3.15 and older cannot read"
        remedy = 'To be safe, write it without libver="latest", as anndata does:'
        yield replace(_build_portability_violation(paths, description, WRITE_COMPRESSED_SCRIPT), remedy=remedy)


def _build_uns_deletion_script(paths: list[str]) -> str:
    subscripts = ["".join(f"[{key!r}]" for key in path.split("/")[2:]) for path in paths if path.startswith("/uns/")]
    return "\n".join(f"del adata.uns{subscript}" for subscript in subscripts[:_MAX_SCRIPT_DELETIONS])


def _build_portability_violation(paths: list[str], description: str, script: str) -> Violation:
    message = f"{description}: {format_paths(paths)}."
    remedy = None if script else "To be safe, write the file without that element."
    return Violation(paths[0], message, remedy, script, count=len(paths), examples=take_examples(paths))


@register_rule("file-repeat", severity="note", remedy="Upload only one of the two files.", scope="submission")
def check_duplicate_file(profile: FileProfile, _: Contract) -> Iterator[Violation]:
    """Another file of the same check has the same genes, values and positions, whatever its layout.

    It would get the same score, and use up a second attempt.
    """
    original_path = profile.overlap.duplicate_of
    if original_path is not None:
        yield Violation("/", f"The file has the same content as {original_path}.", examples=(original_path,))
