"""Each corruption recipe triggers exactly its expected rules, and the valid file triggers none."""

import re
from pathlib import Path

import pytest

import vecheck
from docs.rule_samples import SAMPLE_PATH, get_sample_recipe_name, make_sample_message
from vecheck.fixtures import save
from vecheck.fixtures.recipes import CORRUPTION_RECIPES
from vecheck.fixtures.small import make_released_stage, make_small_contract, make_valid_prediction
from vecheck.render.markdown import load_sample_messages
from vecheck.rules import RULE_REGISTRY

# These depend on the state of the host, not on the file's content. tests/hdf5/test_untrusted.py triggers them.
CODES_WITHOUT_RECIPE = {"file-locked", "file-changed", "file-unchecked"}
# These need a second file or a target.
CODES_WITHOUT_RECIPE |= {"file-repeat", "population-target-cells"}


@pytest.mark.parametrize("layout", ["csr", "csc", "dense", "csr+gzip", "dense+gzip"])
def test_check_valid_file_has_no_findings_or_skipped_rules(layout):
    report = vecheck.check(save(make_valid_prediction(), Path("a.h5ad"), layout), make_small_contract())
    assert (report.verdict, report.findings, report.skipped) == ("valid", (), ())


def test_check_valid_file_passes_against_released_stage():
    path = save(make_valid_prediction(), Path("a.h5ad"))
    report = vecheck.check(path, make_small_contract(), against=make_released_stage())
    assert (report.findings, report.skipped) == ((), ())


def assert_sample_message_is_current(code, message):
    size_pattern = r"[\d,]+ bytes"  # file sizes depend on the HDF5 version
    assert re.sub(size_pattern, "", load_sample_messages()[code]) == re.sub(size_pattern, "", message), (
        "run `make docs`"
    )


@pytest.mark.slow
@pytest.mark.parametrize("code", sorted(CODES_WITHOUT_RECIPE))
def test_sample_message_of_rule_without_recipe_is_current(code):
    assert_sample_message_is_current(code, make_sample_message(code))


@pytest.mark.slow
@pytest.mark.parametrize("recipe_name", CORRUPTION_RECIPES)
def test_recipe_triggers_exactly_expected_codes(recipe_name):
    recipe = CORRUPTION_RECIPES[recipe_name]
    recipe.write_file(SAMPLE_PATH)
    report = vecheck.check(SAMPLE_PATH, recipe.contract, against=recipe.released_stages)
    assert report.codes == recipe.expected_codes
    assert all(finding.hint and finding.location and finding.message.endswith(".") for finding in report.findings)
    code = recipe_name.partition(":")[0]
    if recipe_name == get_sample_recipe_name(code):
        assert_sample_message_is_current(code, next(each.message for each in report.findings if each.code == code))
    for finding in report.findings:
        # A list that the message truncates must also be available as structured data.
        if match := re.search(r" and ([\d,]+) more", finding.message):
            assert finding.count > int(match[1].replace(",", ""))
            assert finding.examples


def test_recipes_cover_every_rule():
    assert {name.partition(":")[0] for name in CORRUPTION_RECIPES} == set(RULE_REGISTRY) - CODES_WITHOUT_RECIPE
