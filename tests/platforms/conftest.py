import pytest

from tests.platforms.board import build_ground_truth_arguments, write_board
from vecheck.cli import main
from vecheck.platforms.registry import list_platform_names


@pytest.fixture(scope="session")
def board_directory(tmp_path_factory):
    """A directory with the sentinel board, sample uploads, and a bundle for each platform."""
    directory = tmp_path_factory.mktemp("board")
    write_board(directory)
    arguments = [*build_ground_truth_arguments(directory), "--seeds", "2"]
    for platform in list_platform_names():
        assert main(["platform", platform, *arguments, "-o", str(directory / platform)]) == 0
    return directory
