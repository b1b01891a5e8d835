import pickle

import pytest

import vecheck
from vecheck.hdf5.errors import ReadError
from vecheck.schemas import VecheckError
from vecheck.schemas.report import NotScoredError


def list_class_hierarchy(base_class):
    return [
        base_class,
        *(error_class for subclass in base_class.__subclasses__() for error_class in list_class_hierarchy(subclass)),
    ]


@pytest.mark.parametrize(
    "error_class", [cls for cls in list_class_hierarchy(VecheckError) if cls is not NotScoredError]
)
def test_vecheck_error_survives_pickling(error_class):
    unpickled = pickle.loads(pickle.dumps(error_class("The cause.")))
    assert (type(unpickled), str(unpickled)) == (error_class, "The cause.")


def test_not_scored_error_keeps_report_after_pickling():
    with pytest.raises(NotScoredError) as exception_info:
        vecheck.metrics("absent.h5ad", "target.h5ad", "reference.h5ad")
    unpickled = pickle.loads(pickle.dumps(exception_info.value))
    assert (str(unpickled), unpickled.report, unpickled.report.codes) == (
        str(exception_info.value),
        exception_info.value.report,
        {"file-missing"},
    )


def test_read_error_keeps_attributes_after_pickling():
    error = ReadError("no-coordinates", "/obsm/a", "is absent", "Add it.")
    unpickled = pickle.loads(pickle.dumps(error))
    assert (unpickled.args, vars(unpickled), unpickled.remedy) == (error.args, vars(error), "Add it.")
