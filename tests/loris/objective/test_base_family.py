"""`rankframe.Family` as an extension point."""

import inspect
import pickle
import re
import textwrap

import numpy as np
import pytest

import rankframe as rf
from rankframe.loris.objective import families


@pytest.fixture(autouse=True)
def restore_registry():
    original_names = set(families.FAMILIES)
    yield
    for name in families.FAMILIES.keys() - original_names:
        del families.FAMILIES[name]


@pytest.mark.parametrize("name", ["Terms", "Domain", "Scaling"])
def test_record_types_are_picklable_class_attributes(name):
    record_type = getattr(rf.Family, name)
    assert record_type is getattr(families, name)
    assert pickle.loads(pickle.dumps(record_type)) is record_type


def test_docstring_example_fits_using_only_public_names():
    match = re.search(r"```python\n(.*?)```", inspect.getdoc(rf.Family), re.DOTALL)
    namespace = {"__name__": __name__}
    exec(textwrap.dedent(match.group(1)), namespace)
    model = namespace["model"].set_params(
        interaction_penalty=np.inf, row_effects=None, column_effects="free", tol=1e-10
    )
    times = np.random.default_rng(0).exponential([1.0, 20.0], size=(50, 2))
    np.testing.assert_allclose(np.asarray(model.fit(times).fitted())[0], times.mean(axis=0), 1e-4)
    with pytest.raises(rf.InputError, match="is not a positive waiting time"):
        model.fit(-times)


def test_only_subclasses_that_define_a_name_are_registered():
    class Named(rf.Family):
        name = "named"

    class Unnamed(Named):
        pass

    assert families.FAMILIES["named"] is Named
    assert Unnamed not in families.FAMILIES.values()


def test_subclass_hook_of_later_base_class_is_called():
    class Tagged:
        def __init_subclass__(cls, tag):
            cls.tag = tag

    class TaggedFamily(rf.Family, Tagged, tag="example"):
        pass

    assert TaggedFamily.tag == "example"
