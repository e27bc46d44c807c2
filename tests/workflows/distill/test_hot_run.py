"""The student's hot run."""

from types import SimpleNamespace

import pytest
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.calculators.mixing import LinearCombinationCalculator

from mpi_train.stop_signals import StopRequest
from mpi_train.workflows.distill.comparison import _hot_run


@pytest.mark.parametrize(("sign", "finding"), [(1, "passed"), (-1, "failed")])
def test_a_model_whose_atoms_attract_without_end_fails(sign, finding):
    student, session = (
        LinearCombinationCalculator([EMT()], [sign]),
        SimpleNamespace(stop=StopRequest()),
    )
    record = SimpleNamespace(seed=0, temperature=1000.0, structures=80)
    found = _hot_run(session, student, bulk("Cu", cubic=True), record)
    assert found["passed"] == (sign > 0) and f"The student {finding} a hot run" in found["message"]
