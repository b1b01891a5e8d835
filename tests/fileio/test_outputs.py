"""Without --force, an output replaces only an earlier output of the same kind."""

import stat
from pathlib import Path

import anndata
import h5py
import pytest

import vecheck

pytestmark = pytest.mark.usefixtures("heart_embryo")
GROUND_TRUTH_OPTIONS = "--target target.h5ad --reference reference.h5ad -c contract.toml"
OUTPUT_FORMATS = ("text", "json", "html")
COMMANDS = {
    **{
        f"check {output_format}": f"check good.h5ad -c contract.toml --format {output_format} -o"
        for output_format in (*OUTPUT_FORMATS, "junit", "github")
    },
    **{
        f"metrics {output_format}": f"metrics good.h5ad {GROUND_TRUTH_OPTIONS} --format {output_format} -o"
        for output_format in OUTPUT_FORMATS
    },
    **{
        f"score {output_format}": f"score good.h5ad {GROUND_TRUTH_OPTIONS} --subsample 0.5 --format {output_format} -o"
        for output_format in OUTPUT_FORMATS
    },
    "explainer": "explainer -o",
    "fix": "fix good.h5ad -c contract.toml -o",
    "baseline": "baseline carry-forward reference.h5ad -c contract.toml -o",
    "init": "contract init --from reference.h5ad -o",
}


def read_all_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.slow
@pytest.mark.parametrize("name", COMMANDS)
def test_command_replaces_earlier_output_but_not_other_files(run_cli, name):
    assert [run_cli(COMMANDS[name], "out").exit_status for _ in range(2)] == [0, 0]
    Path("notes").write_text("my notes")
    original_files = read_all_files()
    for output in ("notes", "idle.h5ad"):
        result = run_cli(COMMANDS[name], output)
        assert (result.exit_status, output in result.stderr, read_all_files()) == (2, True, original_files)
    assert run_cli(COMMANDS[name], "notes", "--force").exit_status == 0
    assert run_cli(COMMANDS[name], "idle.h5ad", "--force").exit_status == (0 if name in ("fix", "baseline") else 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first_command", "second_command"),
    [
        (f"{kind} {output_format}", f"check {output_format}")
        for kind in ("score", "metrics")
        for output_format in OUTPUT_FORMATS
    ]
    + [("fix", "baseline"), ("explainer", "check html"), ("score json", "metrics json")],
)
def test_command_preserves_output_of_another_kind(run_cli, first_command, second_command):
    assert [run_cli(COMMANDS[name], "out").exit_status for name in (first_command, second_command)] == [0, 2]


def test_fix_preserves_read_only_or_rewritten_output(run_cli):
    run_cli(COMMANDS["fix"], "out.h5ad")
    Path("out.h5ad").chmod(0o444)
    assert "read-only" in run_cli(COMMANDS["fix"], "out.h5ad").stderr
    Path("out.h5ad").chmod(0o644)
    anndata.read_h5ad("out.h5ad").write_h5ad("out.h5ad")
    assert run_cli(COMMANDS["fix"], "out.h5ad").exit_status == 2


@pytest.mark.parametrize("edited_filename", ["custom.toml", "custom.genes.txt"])
def test_contract_init_preserves_edited_files(run_cli, edited_filename):
    run_cli(COMMANDS["init"], "custom.toml")
    Path(edited_filename).write_text(Path(edited_filename).read_text() + "# user edit\n")
    original_files = read_all_files()
    assert (run_cli(COMMANDS["init"], "custom.toml").exit_status, read_all_files()) == (2, original_files)


@pytest.mark.parametrize("name", ["fix", "check text"])
def test_replaced_output_keeps_permissions_and_symlink(run_cli, name):
    run_cli(COMMANDS[name], "out")
    Path("out").chmod(0o600)
    Path("link").symlink_to("out")
    assert run_cli(COMMANDS[name], "link").exit_status == 0
    assert (stat.S_IMODE(Path("out").stat().st_mode), Path("link").is_symlink()) == (0o600, True)


def test_fix_output_inherits_private_permissions(run_cli):
    Path("good.h5ad").chmod(0o400)
    run_cli(COMMANDS["fix"], "out")
    assert stat.S_IMODE(Path("out").stat().st_mode) == 0o600


@pytest.mark.parametrize("name", ["summary.csv", ".scratch/notes", "receipts/a.txt"])
def test_intake_preserves_user_files_in_output_directory(run_cli, name):
    Path("inbox").mkdir()
    Path("output", name).parent.mkdir(parents=True)
    Path("output", name).write_text("user data")
    assert (run_cli("intake inbox -o output").exit_status, Path("output", name).read_text()) == (2, "user data")


@pytest.mark.slow
def test_demo_replaces_earlier_output_but_not_other_files(run_cli):
    assert [run_cli("demo -o demo").exit_status for _ in range(2)] == [0, 0]
    original_files = read_all_files()
    assert (run_cli("demo -o .").exit_status, read_all_files()) == (2, original_files)


def test_check_replaces_github_annotations_for_any_filename(run_cli):
    Path("invalid.txt").write_text("not HDF5")
    assert [run_cli("check invalid.txt --format github -o out").exit_status for _ in range(2)] == [1, 1]


def test_output_cannot_replace_file_of_backed_gene_source():
    genes = anndata.read_h5ad("idle.h5ad", backed="r")
    original_files = read_all_files()
    with pytest.raises(vecheck.VecheckError, match="is the input"):
        vecheck.fix("good.h5ad", "idle.h5ad", "contract.toml", genes, force=True)
    with pytest.raises(vecheck.VecheckError, match="is the input"):
        vecheck.baseline("carry-forward", "reference.h5ad", "idle.h5ad", "contract.toml", genes, force=True)
    assert read_all_files() == original_files


WRITE_FUNCTIONS = {
    "fix": lambda source, **options: vecheck.fix(source, "out.h5ad", "contract.toml", **options),
    "baseline": lambda source, **options: vecheck.baseline("wild-type", source, "out.h5ad", "contract.toml", **options),
}


@pytest.mark.slow
@pytest.mark.parametrize("load_input", [Path, anndata.read_h5ad])
@pytest.mark.parametrize("name", WRITE_FUNCTIONS)
def test_prediction_from_another_input_requires_force(name, load_input):
    write_output = WRITE_FUNCTIONS[name]
    write_output(load_input("good.h5ad"))
    write_output(load_input("good.h5ad"), seed=1)
    original_files = read_all_files()
    with pytest.raises(vecheck.VecheckError, match=r"came from another input.*`force=True`"):
        write_output(load_input("idle.h5ad"))
    assert read_all_files() == original_files
    write_output(load_input("idle.h5ad"), force=True)
    assert read_all_files() != original_files


@pytest.mark.slow
@pytest.mark.parametrize("name", WRITE_FUNCTIONS)
def test_prediction_is_replaced_after_input_is_renamed_or_rewritten(name):
    WRITE_FUNCTIONS[name]("good.h5ad")
    WRITE_FUNCTIONS[name](Path("good.h5ad").rename("renamed.h5ad"))
    WRITE_FUNCTIONS[name](Path("idle.h5ad").replace("renamed.h5ad"))
    assert anndata.read_h5ad("out.h5ad").to_df().sum().equals(anndata.read_h5ad("renamed.h5ad").to_df().sum())


@pytest.mark.slow
@pytest.mark.parametrize("name", WRITE_FUNCTIONS)
def test_prediction_without_input_record_requires_force(run_cli, name):
    run_cli(COMMANDS[name], "out.h5ad")
    with h5py.File("out.h5ad", "r+") as file:
        del file.attrs["written-from"]  # as version 0.2 wrote it
    result = run_cli(COMMANDS[name], "out.h5ad")
    assert (result.exit_status, "no record of its input" in result.stderr, "--force" in result.stderr) == (
        2,
        True,
        True,
    )
