"""Shortening of labels."""

from itertools import product

import pytest

from vecheck.render.plots.labels import shorten_labels


@pytest.mark.parametrize(
    "labels",
    [
        [f"runs/{a}/long_shared_directory/{b}/prediction.h5ad" for a, b in product(("mlp", "gan"), ("1", "2", "11"))],
        ["a" * length for length in range(17, 40)],
        [f"{a}{'x' * 30}{b}{'x' * 30}{c}" for a, b, c in product("12", repeat=3)],
        ["runs/a/prediction.h5ad", "runs/b/prediction.h5ad", "…a…", "other_long_name_of_a_file.h5ad"],
        [f"심장 세포 유형 {index} 심장 세포 유형" for index in range(3)],
    ],
    ids=["grid", "prefixes", "three differences", "mixed", "wide characters"],
)
def test_shorten_labels_keeps_labels_distinct_and_within_width(labels):
    short_labels = shorten_labels(labels, 18)
    assert len(set(short_labels.values())) == len(labels)
    assert max(map(len, short_labels.values())) <= 18


def test_shorten_labels_keeps_the_part_that_differs_and_short_labels():
    paths = [f"runs/a_long_name_lr_{rate}_seed1/prediction.h5ad" for rate in ("0.001", "0.01")]
    assert list(shorten_labels([*paths, "good.h5ad"], 18).values()) == ["…0.001…", "…0.01…", "good.h5ad"]
