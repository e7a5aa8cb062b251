"""Every kernel against the reference, on seeded problems."""

import pytest

from tests.cases import OPERATIONS, for_cases, pairings
from tests.checks import assert_matches_reference
from tests.targets import TARGETS


@pytest.mark.parametrize(("target", "operation"), pairings(TARGETS, OPERATIONS), ids=str)
def test_small_problems(target, operation, effort):
    @for_cases(target, operation, 40 * effort)
    def _(case):
        arguments = case.arguments()
        assert_matches_reference(target.run(case.function, **arguments), case, arguments)
