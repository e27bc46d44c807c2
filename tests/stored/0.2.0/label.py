import ase.io
from ase.calculators.emt import EMT

atoms = ase.io.read("structure.xyz", parallel=False)
atoms.calc = EMT()
atoms.get_stress()
ase.io.write("label.xyz", atoms, parallel=False)
