"""Backward compatibility of the hashes and files stored in output directories.

Version 0.1.0 wrote folders_0_1.zip, which contains two output directories:

- `gate`, extracted as `output`, is the intake of `inbox` under contract.toml, scored on all cells of target.h5ad and
  reference.h5ad. In it, a.h5ad replaced the bytes of first.h5ad, and b.h5ad is a duplicate of z.h5ad.
- `board` is the intake of `plain` under T3:gata4.
"""

import json
import shutil
import zipfile
from pathlib import Path

import pytest

import vecheck
from vecheck.pipeline.duplicates import compute_content_fingerprint
from vecheck.pipeline.sources import ValidatedSource
from vecheck.pipeline.validate import validate_input
from vecheck.schemas import Receipt, read_contract
from vecheck.schemas.contract import Raw
from vecheck.submissions.duplicates import compute_cell_sketches
from vecheck.submissions.settings import IntakeSettings, StageRecord, compute_compatible_hashes

GROUND_TRUTH_OPTIONS = {"target": "target.h5ad", "reference": "reference.h5ad", "subsample": 1}


@pytest.fixture(autouse=True)
def extract_legacy_directories():
    with zipfile.ZipFile(Path(__file__).with_name("folders_0_1.zip")) as archive:
        archive.extractall()
    Path("gate").rename("output")


def read_receipt_bytes(directory_pattern="output/*"):
    paths = Path().glob(f"{directory_pattern}/*.json")
    return {path.read_bytes() for path in paths if not path.parent.name.startswith(".")}


def read_receipt(name):
    return json.loads(Path(f"output/receipts/{name}.h5ad.json").read_bytes())


def read_arrival_times(names):
    return {name: read_receipt(name)["received_at"] for name in names}


@pytest.mark.parametrize(
    ("board", "legacy_hash", "current_hash"),
    [
        ("T1", "ec43780bf7fbf574", "87f7d068e7cdea2c"),
        ("T1:test", "22fcbf89d0339177", "46a4e72fe8eccf9c"),
        ("T1:val", "3af19266370f4257", "1ec4a525a88732b6"),
        ("T2:embryo:test_interp", "d279ccd41a5f0e04", "45ff0879e9eb431e"),
        ("T2:embryo:val_interp", "a063edabe7c0b13d", "194180b762e239e8"),
        ("T2:heart:test_extrap", "922dcf8ca8e71ae1", "5a08fbf6dd5205e3"),
        ("T2:heart:val_extrap", "7b9bd1213145804b", "5aff1722e90078d9"),
        ("T2:heart:val_interp", "49e514a420f1483f", "c3229e871f639882"),
        ("T3:bcatenin", "c28d8c079800b614", "6c6da1092698653c"),
        ("T3:gata4", "149e7253a3e1d51f", "cbc10d8ef8a2c88e"),
    ],
)
def test_contract_hashes_are_stable(board, legacy_hash, current_hash):
    contract = read_contract(board)
    assert contract.compute_sha256()[:16] == current_hash
    assert {sha256[:16] for sha256 in compute_compatible_hashes(contract)} == {legacy_hash, current_hash}


def test_compute_compatible_hashes_omits_legacy_hash_if_new_key_is_set():
    contract = read_contract("contract.toml")
    legacy_hash = read_receipt("a")["contract_sha256"]
    assert legacy_hash in compute_compatible_hashes(contract)
    assert legacy_hash not in compute_compatible_hashes(contract.model_copy(update={"raw": Raw(required=True)}))


def test_compute_scoring_sha256_is_stable_and_depends_on_each_input():
    target, reference = (StageRecord(path=None, sha256=digit * 64) for digit in "12")
    settings = IntakeSettings(**read_contract("T1").get_identity_fields(), target=target, reference=reference)
    expected = "014507b808759f168b392a9858e6bce9f250f83acb15d2b55d1e5f2e8cc84725"
    assert settings.compute_scoring_sha256("0.2.0") == expected
    updates = ({}, {"seeds": 2}, {"subsample": 0.2}, {"target": reference}, {"reference": target})
    hashes = {settings.model_copy(update=update).compute_scoring_sha256("0.2.0") for update in updates}
    assert len(hashes | {settings.compute_scoring_sha256("0.2.1")}) == 6


def test_content_fingerprint_and_sketches_are_stable():
    validation_result = validate_input("inbox/a.h5ad", read_contract("contract.toml"))
    expected = "b53514af43e5085aa9b528188506ac1632b7c87a196adf05cd30745611ac2068"
    assert compute_content_fingerprint(validation_result) == expected
    sketches = compute_cell_sketches(ValidatedSource(validation_result))
    assert sketches.mean(axis=0)[:4] == pytest.approx([-0.1436, -0.0271, 0.0126, -0.0281], abs=1e-4)


def test_receipt_round_trips_legacy_files():
    for content in read_receipt_bytes():
        assert Receipt.model_validate_json(content).model_dump(mode="json", exclude_unset=True) == json.loads(content)


@pytest.mark.slow
def test_intake_rescores_after_upgrade_and_preserves_history_and_arrival_order():
    before = read_receipt_bytes()
    legacy_receipt = read_receipt("a")
    arrival_times = read_arrival_times(("a", "b", "z", "text"))
    shutil.copy("first.h5ad", "inbox/late.h5ad")
    result = vecheck.intake("inbox", "output", "contract.toml", **GROUND_TRUTH_OPTIONS)
    assert result.newly_checked == 5
    assert read_receipt_bytes("output/history") == before
    originals = {file.path: file.repeat_of for file in result.files if file.repeat_of}
    assert originals == {"b.h5ad": "z.h5ad", "late.h5ad": "a.h5ad"}
    assert read_arrival_times(arrival_times) == arrival_times
    receipt = read_receipt("a")
    assert receipt["scoring_sha256"] == read_receipt("late")["scoring_sha256"] != legacy_receipt["scoring_sha256"]
    assert receipt["report"]["total"] == pytest.approx(legacy_receipt["report"]["total"], abs=0.05)
    assert vecheck.intake("inbox", "output").newly_checked == 0


@pytest.mark.slow
def test_intake_preserves_legacy_scores_without_ground_truth():
    before = read_receipt("a")
    result = vecheck.intake("inbox", "output", "contract.toml")
    assert read_receipt("a") == before
    assert [file.rank for file in result.files] == [1, 2, 2, None]
    assert "3 scores from an earlier run" in result.notes[0]
    assert "Pass `target` and `reference`" in result.notes[0]


@pytest.mark.slow
def test_intake_never_applies_default_contract_to_legacy_directory(run_cli):
    before = read_receipt_bytes()
    result = run_cli("intake inbox -o output")
    assert result.exit_status == 2
    assert "'own'" in result.stderr
    assert read_receipt_bytes() == before
    assert [file.contract for file in vecheck.intake("plain", "board").files] == ["T3:gata4"]


@pytest.mark.slow
def test_intake_recovers_from_edited_and_corrupted_receipts():
    arrival_times = read_arrival_times("abz")
    utf16_receipt = json.dumps(read_receipt("a") | {"ticket": 17}).encode("utf-16")
    Path("output/receipts/a.h5ad.json").write_bytes(utf16_receipt)
    Path("contract.toml").write_text(Path("contract.toml").read_text().replace("1000", "999"))
    vecheck.intake("inbox", "output", "contract.toml")
    assert read_receipt("a")["ticket"] == 17
    assert utf16_receipt in read_receipt_bytes("output/history")

    Path("output/receipts/z.h5ad.json").write_bytes(b"\xff corrupted")
    message = Path("output/receipts/b.h5ad.txt").read_text()
    Path("output/receipts/b.h5ad.txt").unlink()
    result = vecheck.intake("inbox", "output")
    assert result.newly_checked == 1
    assert b"\xff corrupted" in read_receipt_bytes("output/history")
    assert "could not be read" in result.notes[0]
    assert Path("output/receipts/b.h5ad.txt").read_text() == message
    assert read_arrival_times(arrival_times) == arrival_times
