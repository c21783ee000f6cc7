import doctest
import inspect
import re

import pytest

import tabjepa
from tabjepa import text

ESTIMATORS = [getattr(tabjepa, name) for name in tabjepa.__all__ if name.startswith("TabJEPA") and "Error" not in name]


@pytest.mark.parametrize("public_class", ESTIMATORS + [getattr(text, name) for name in text.__all__])
def test_a_public_class_explains_each_parameter_and_its_example_runs(public_class):
    documented_names = re.findall(r"^    (\w+): ", inspect.getdoc(public_class), re.MULTILINE)
    assert set(inspect.signature(public_class).parameters) <= set(documented_names)
    example = doctest.DocTestParser().get_doctest(
        public_class.__doc__, {public_class.__name__: public_class}, public_class.__name__, None, 0
    )
    assert example.examples
    assert doctest.DocTestRunner().run(example).failed == 0
