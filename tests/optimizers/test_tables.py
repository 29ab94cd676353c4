"""The table of algorithms and the frameworks' tables agree with one another."""

import pytest

from ckptfmt._frameworks.algorithms import ALGORITHMS, algorithm_named
from ckptfmt._frameworks.registry import FRAMEWORKS

HANDED_OVER = [
    pytest.param(name, form, id=f"{framework.name}-{name}")
    for framework in FRAMEWORKS.values()
    for name, form in framework.forms.items()
    if form.settings is not None
]


@pytest.mark.parametrize(("name", "form"), HANDED_OVER)
def test_a_form_that_is_handed_over_has_a_specified_algorithm_and_its_slots(name, form):
    algorithm = algorithm_named(name)
    assert all([algorithm.slot_formulas, algorithm.update_formula, algorithm.examples])
    assert set(algorithm.required_roles) <= form.slots.keys()
    assert form.fixed.keys().isdisjoint(form.settings)


@pytest.mark.parametrize("name", [name for name in ALGORITHMS if ALGORITHMS[name].update_formula])
def test_a_specified_algorithm_is_in_two_frameworks_and_any_gap_between_them_has_a_bound(name):
    forms = [framework.forms[name] for framework in FRAMEWORKS.values() if name in framework.forms]
    assert len(forms) >= 2
    assert all(form.settings is not None for form in forms)
    if len({form.epsilon for form in forms}) > 1:
        assert ALGORITHMS[name].step_bounds is not None
