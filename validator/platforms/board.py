"""The configuration of a hosted board, and the archive that stores it with the target and the reference."""

import shutil
import zipfile
from pathlib import Path
from typing import Literal, Self

from vecheck.defaults import __version__
from vecheck.schemas import Contract, VecheckError
from vecheck.schemas.base import FrozenModel
from vecheck.schemas.scoring import Subsample

GROUND_TRUTH_FILENAME = "truth.zip"
BOARD_CONFIG_FILENAME = "board.json"
_STAGE_FILENAMES = ("target.h5ad", "reference.h5ad")


class BoardConfig(FrozenModel):
    """Scoring configuration of a bundle: contract, genes, seeds and subsample."""

    schema_version: Literal[1] = 1
    tool_version: str = __version__
    contract: Contract
    contract_file: str | None  # the file name that participants use; None for a built-in contract
    genes: tuple[str, ...]
    seeds: int
    subsample: Subsample

    @classmethod
    def from_json(cls, text: bytes) -> Self:
        """Parse a configuration, and raise VecheckError if another version of vecheck wrote it.

        Versions may validate or score differently, so their results must not be mixed on one leaderboard.
        """
        board_config = cls.model_validate_json(text)
        board_version = board_config.tool_version
        if board_version != __version__:
            cause = f"This board was made with vecheck {board_version}, but the platform runs {__version__}."
            raise VecheckError(
                f"{cause} Build the image from the bundle's Dockerfile.",
                public=f"Your file was not scored. {cause} Please tell the organisers.",
            )
        return board_config

    def restore_contract(self) -> Contract:
        """Return the contract with the gene names and origin fields that its JSON form omits."""
        origin = {"load_specifier": self.contract_file or self.contract.name, "file": self.contract_file}
        return self.contract.attach_gene_names(self.genes).model_copy(update=origin)


def write_ground_truth_archive(
    board_config: BoardConfig, target_path: Path, reference_path: Path | None, output_path: Path
) -> None:
    """Write a zip archive, uncompressed because it is extracted for each upload. Its CRCs detect later corruption."""
    with zipfile.ZipFile(output_path, "w") as archive:
        archive.writestr(zipfile.ZipInfo(BOARD_CONFIG_FILENAME), board_config.model_dump_json())
        for name, stage_path in zip(_STAGE_FILENAMES, filter(None, (target_path, reference_path)), strict=False):
            with stage_path.open("rb") as source, archive.open(name, "w", force_zip64=True) as member:
                shutil.copyfileobj(source, member)


def read_board_config(archive_path: Path) -> BoardConfig:
    """Read the configuration from a ground truth archive."""
    with zipfile.ZipFile(archive_path) as archive:
        return BoardConfig.from_json(archive.read(BOARD_CONFIG_FILENAME))


def extract_ground_truth(archive_path: Path, output_directory: Path) -> tuple[Path, Path | None]:
    """Extract the target and the reference, and return their paths in that order. None is an absent reference."""
    with zipfile.ZipFile(archive_path) as archive:
        target_name, reference_name = _STAGE_FILENAMES
        has_reference = reference_name in archive.namelist()
        reference_path = Path(archive.extract(reference_name, output_directory)) if has_reference else None
        return Path(archive.extract(target_name, output_directory)), reference_path
