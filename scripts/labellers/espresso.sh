#!/usr/bin/env bash
# A labeller for `learn`, for Quantum ESPRESSO's pw.x. Copy it, and adapt the last lines.
#
# The folder in which you start `learn` needs Cu.upf and so on for each element, and a pw.in with
# the namelists, then K_POINTS and any further cards, but with nothing about the structure:
#   &CONTROL /
#   &SYSTEM ecutwfc = 50, occupations = 'smearing', degauss = 0.01 /
#   &ELECTRONS conv_thr = 1e-8 /
#   K_POINTS automatic
#   4 4 4 0 0 0
set -euo pipefail

find "$LEARN_DIR/" -maxdepth 1 -name '*.upf' -exec ln -sf {} . \;
python - "$LEARN_DIR/pw.in" >pw.in <<'END'
import re
import sys
from pathlib import Path

from ase.io import read

atoms = read("structure.xyz")
masses = {atom.symbol: atom.mass for atom in atoms}
additions = {
    "&CONTROL": "tprnfor = .true., tstress = .true., pseudo_dir = '.', outdir = 'scratch',",
    "&SYSTEM": f"ibrav = 0, nat = {len(atoms)}, ntyp = {len(masses)},",
    "K_POINTS": "\n".join([
        "ATOMIC_SPECIES",
        *(f"{symbol} {mass} {symbol}.upf" for symbol, mass in masses.items()),
        "CELL_PARAMETERS angstrom",
        *("{:.12f} {:.12f} {:.12f}".format(*vector) for vector in atoms.cell),
        "ATOMIC_POSITIONS angstrom",
        *("{} {:.12f} {:.12f} {:.12f}".format(atom.symbol, *atom.position) for atom in atoms),
    ]),
}
text = Path(sys.argv[1]).read_text()
for word, addition in additions.items():
    both = f"{word}\n{addition}\n" if word.startswith("&") else f"{addition}\n{word}"
    text, found = re.subn(rf"(?im)^[ \t]*{word}\b", both, text, count=1)
    if not found:
        sys.exit(f"{sys.argv[1]} needs a line that starts with {word}.")
print(text)
END

# Set ESPRESSO_MPIRUN to the full path of the mpirun that pw.x was built with, or it runs as one
# process. The one on PATH may be mpi_train's own, under which another MPI's code runs as lone copies.
# Under Slurm: launcher=(srun --overlap)
launcher=()
[[ -z ${ESPRESSO_MPIRUN:-} ]] || launcher=("$ESPRESSO_MPIRUN" -np "${ESPRESSO_RANKS:-16}")
# Status 2 is an SCF that did not converge, which `learn` then reads and reports.
"${launcher[@]}" pw.x -in pw.in >pw.out || (($? == 2))
rm -rf scratch
