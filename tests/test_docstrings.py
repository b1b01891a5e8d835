"""Every public function has an inspectable signature, and a complete docstring with an example that runs."""

import doctest
import inspect
import re

import anndata
import pytest
from pydantic import BaseModel

import vecheck
import vecheck.fixtures
import vecheck.schemas
from docs.examples import enter_workspace
from vecheck.schemas.stages import StageVerdicts

NON_RAISING_FUNCTIONS = {"built_in_contracts", "spelling_free", "participant_message"}


def iterate_public_members():
    for module in (vecheck, vecheck.schemas, vecheck.fixtures):
        yield from (getattr(module, name) for name in dir(module) if not name.startswith("_"))


def iterate_public_methods(class_):
    return (method for name, method in inspect.getmembers(class_, inspect.isroutine) if not name.startswith("_"))


def iterate_public_callables():
    """Yield the functions, and the classes other than models and errors, with their methods."""
    for member in iterate_public_members():
        if inspect.isfunction(member):
            yield member
        elif inspect.isclass(member) and member.__bases__ == (object,):
            yield member
            yield from iterate_public_methods(member)


def list_public_models():
    """List the exported models, and the result of `vecheck.stage`, which is not exported."""
    members = [*iterate_public_members(), StageVerdicts]
    return list(
        dict.fromkeys(member for member in members if inspect.isclass(member) and issubclass(member, BaseModel))
    )


parametrize_public_callables = pytest.mark.parametrize(
    "function", list(iterate_public_callables()), ids=lambda function: function.__qualname__
)


@parametrize_public_callables
def test_signature_resolves_for_public_callable(function):
    # inspect.signature evaluates the annotations, so a name that is imported only under TYPE_CHECKING raises NameError.
    assert str(inspect.signature(function))


@pytest.mark.parametrize("model", list_public_models(), ids=lambda model: model.__name__)
def test_signature_resolves_for_model_methods(model):
    for method in iterate_public_methods(model):
        if method.__module__.startswith("vecheck"):
            assert str(inspect.signature(method))


@parametrize_public_callables
def test_docstring_has_required_sections(function):
    sections = dict(re.findall(r"^(\w+):\n((?: .*\n?)+)", inspect.getdoc(function) or "", re.MULTILINE))
    documented_parameters = re.findall(r"^    (\w[\w, ]*):", sections.get("Args", ""), re.MULTILINE)
    assert set(", ".join(documented_parameters).split(", ")) - {""} == set(inspect.signature(function).parameters) - {
        "self"
    }
    assert "Returns" in sections or inspect.isclass(function)
    assert "Raises" in sections or function.__name__ in NON_RAISING_FUNCTIONS
    assert ">>> " in sections["Example"]


@pytest.fixture(scope="module")
def scorer():
    with enter_workspace():
        return vecheck.Scorer("knockout.h5ad", "wild_type.h5ad", "T3:gata4")


@pytest.mark.slow
@parametrize_public_callables
def test_docstring_example_matches_output(function, scorer):
    namespace = {"vecheck": vecheck, "anndata": anndata, "scorer": scorer}
    example = doctest.DocTestParser().get_doctest(
        inspect.getdoc(function), namespace, function.__qualname__, None, None
    )
    with enter_workspace():
        assert doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example).failed == 0


@pytest.mark.parametrize(
    "call",
    [
        lambda: vecheck.fixtures.Embryo(0),
        lambda: vecheck.fixtures.Embryo(density=13),
        lambda: vecheck.fixtures.Embryo(5).sample(0),
        lambda: vecheck.fixtures.Embryo(5).sample(3, seed=-1),
        lambda: vecheck.fixtures.save(vecheck.fixtures.Embryo(5).sample(3), "a.h5ad", "csr+zstd"),
    ],
)
def test_fixtures_raise_documented_error(call):
    with pytest.raises(vecheck.VecheckError):
        call()
