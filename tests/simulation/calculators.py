"""Calculators that go wrong as a model may."""

import numpy as np
from ase.calculators.emt import EMT
from ase.calculators.lj import LennardJones


class Attracting(LennardJones):
    """Its energy falls without end as atoms come close."""

    def calculate(self, *arguments, **keywords):
        super().calculate(*arguments, **keywords)
        self.results = {key: -value for key, value in self.results.items()}


class NotFinite(EMT):
    def calculate(self, *arguments, **keywords):
        super().calculate(*arguments, **keywords)
        self.results["forces"] = self.results["forces"] * np.nan
