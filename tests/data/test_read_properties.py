"""Seeded random dialects and random damage."""

import pytest

from tests.data.properties import PROPERTIES


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("check", PROPERTIES)
def test_property_holds(check, tmp_path):
    for seed in range(400):
        try:
            check(seed, tmp_path)
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
