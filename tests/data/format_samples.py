"""Frames written as other programs write them. Each writer returns the path to name."""

import json

import numpy as np
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator
from ase.data import chemical_symbols
from ase.units import Bohr, Hartree

from mpi_train.records import GPA_PER_EV_A3, Frame, Origin
from tests.data.reading import saved

KBAR = -10 * GPA_PER_EV_A3  # from eV/Å³ to VASP's unit and sign
MLAB_START = f" 1.0 Version\n{'*' * 50}\n The number of configurations\n{'-' * 50}\n"
SITES = np.array([[0, 0, 0], [0, 1, 1], [1, 0, 1], [1, 1, 0]]) / 2


def random_crystals(seed, count):
    """Cu3Au in skewed cells, with made-up labels."""
    rng, frames = np.random.RandomState(seed), []
    for index in range(count):
        cell = (3.8 * np.eye(3) + rng.normal(0, 0.1, (3, 3))).round(3)
        positions = SITES @ cell + rng.normal(0, 0.05, (4, 3))
        frame = Frame(
            np.array([29, 29, 29, 79]), positions, cell, np.ones(3, bool), Origin("", index)
        )
        stress = rng.normal(0, 0.01, (3, 3))
        frame.energy, frame.forces = rng.normal(-14), rng.normal(0, 0.5, (4, 3))
        frame.stress = stress + stress.T
        frames.append(frame)
    return frames


def rows(array, *prefixes):
    """Each prefix is one text for all rows, or a list."""
    array = np.atleast_2d(array)
    columns = [[p] * len(array) if isinstance(p, str) else p for p in prefixes]
    numbers = [" ".join(f"{value:.10f}" for value in row) for row in array]
    return "".join(
        " " + " ".join(map(str, parts)) + "\n" for parts in zip(*columns, numbers, strict=True)
    )


def symbols(frame):
    return [chemical_symbols[number] for number in frame.numbers]


def virial(frame):
    return -frame.stress * abs(np.linalg.det(frame.cell))


def voigt(tensor):
    return tensor[[0, 1, 2, 1, 0, 0], [0, 1, 2, 2, 2, 1]]


def atoms_of(frame):
    atoms = Atoms(frame.numbers, frame.positions, cell=frame.cell, pbc=frame.pbc)
    labels = {"energy": frame.energy, "forces": frame.forces, "stress": voigt(frame.stress)}
    atoms.calc = SinglePointCalculator(atoms, **labels)
    return atoms


def write_mlab(frames, folder):
    text = f"{MLAB_START} {len(frames)}\n"
    for number, frame in enumerate(frames, start=1):
        names, kbar = symbols(frame), KBAR * frame.stress
        sections = {
            "System name": " any\n",
            "The number of atom types": f" {len(set(names))}\n",
            "The number of atoms": f" {len(names)}\n",
            "Atom types and atom numbers": "".join(
                f" {s} {names.count(s)}\n" for s in dict.fromkeys(names)
            ),
            "CTIFOR": " 2E-003\n",
            "Primitive lattice vectors (ang.)": rows(frame.cell),
            "Atomic positions (ang.)": rows(frame.positions),
            "Total energy (eV)": rows(frame.energy),
            "Forces (eV ang.^-1)": rows(frame.forces),
            "Stress (kbar)": "",
            "XX YY ZZ": rows(np.diag(kbar)),
            "XY YZ ZX": rows(kbar[[0, 1, 2], [1, 2, 0]]),
        }
        text += f"{'*' * 50}\n Configuration num. {number}\n"
        text += "".join(f"{'=' * 50}\n {k}\n{'-' * 50}\n{body}" for k, body in sections.items())
    return saved(folder, text, "ML_AB")


def write_mtp(frames, folder):
    blocks = [
        f"BEGIN_CFG\n Size\n 4\n Supercell\n{rows(frame.cell)}"
        " AtomData: id type cartes_x cartes_y cartes_z fx fy fz\n"
        f"{rows(np.hstack([frame.positions, frame.forces]), range(1, 5), [0, 0, 0, 1])}"
        f" Energy\n{rows(frame.energy)} PlusStress: xx yy zz yz xz xy\n{rows(voigt(virial(frame)))}"
        " Feature EFS_by VASP\nEND_CFG\n\n"
        for frame in frames
    ]
    return saved(folder, "".join(blocks), "train.cfg")


def structure_of(frame):
    fractions = np.linalg.solve(frame.cell.T, frame.positions.T).T.tolist()
    pairs = zip(symbols(frame), fractions, strict=True)
    sites = [{"species": [{"element": name, "occu": 1}], "abc": abc} for name, abc in pairs]
    return {"lattice": {"matrix": frame.cell.tolist()}, "sites": sites}


def matpes_record(frame):
    labels = {"forces": frame.forces.tolist(), "stress": voigt(KBAR * frame.stress).tolist()}
    return {"bandgap": np.nan, "structure": structure_of(frame), "energy": frame.energy, **labels}


def write_matpes(frames, folder):
    return saved(folder, json.dumps(list(map(matpes_record, frames)), indent=1), "matpes.json")


def write_mptrj(frames, folder):
    content = {}
    for index, frame in enumerate(frames):
        content.setdefault(f"mp-{index // 2}", {})[f"step-{index}"] = {
            "structure": structure_of(frame),
            "corrected_total_energy": frame.energy - 1,
            "uncorrected_total_energy": frame.energy,
            "force": frame.forces.tolist(),
            "stress": (KBAR * frame.stress).tolist(),
        }
    return saved(folder, json.dumps(content), "mptrj.json")


def cp2k_header(frame, run_type):
    vectors = "".join(
        f" CELL| Vector {name} [angstrom]: {rows(vector).strip()} |{name}| = 4\n"
        for name, vector in zip("abc", frame.cell, strict=True)
    )
    return (
        f" CP2K| version string: CP2K version 2024.1\n GLOBAL| Run type {run_type}\n{vectors}"
        " FUNCTIONAL| PBE:\n MODULE QUICKSTEP: ATOMIC COORDINATES IN ANGSTROM\n\n"
        " Atom Kind Element X Y Z Z(eff) Mass\n"
        + rows(
            np.hstack([frame.positions, np.ones((4, 2))]),
            range(1, 5),
            "1",
            symbols(frame),
            frame.numbers,
        )
    )


def cp2k_step(frame):
    forces = np.hstack([frame.forces * Bohr / Hartree, np.ones((4, 1))])
    return (
        " *** SCF run converged in 9 steps ***\n"
        f" ENERGY| Total FORCE_EVAL ( QS ) energy [hartree] {frame.energy / Hartree:.15f}\n"
        " FORCES| Atomic forces [hartree/bohr]\n FORCES| Atom x y z |f|\n"
        f"{rows(forces, 'FORCES|', range(1, 5))} FORCES| Sum 0 0 0\n"
        " STRESS| Analytical stress tensor [bar]\n STRESS| x y z\n"
        + rows(1e3 * KBAR * frame.stress, "STRESS|", list("xyz"))
    )


def write_cp2k_output(frames, folder):
    runs = (cp2k_header(frame, "ENERGY_FORCE") + cp2k_step(frame) for frame in frames)
    return saved(folder, "".join(runs), "cp2k.out")


def write_cp2k_trajectory(frames, folder):
    output = cp2k_header(frames[0], "MD") + "".join(map(cp2k_step, frames))
    saved(folder, output, "run.out")
    cells = [[0.5, *frame.cell.ravel(), 50] for frame in frames]
    saved(folder, "# Step Time Ax\n" + rows(cells, range(len(frames))), "run-1.cell")
    for name in ("frc", "pos"):
        steps = (
            f" 4\n i = {step:8}, time = 0.500, E = {frame.energy / Hartree:20.10f}\n"
            + rows(
                frame.positions if name == "pos" else frame.forces * Bohr / Hartree, symbols(frame)
            )
            for step, frame in enumerate(frames)
        )
        path = saved(folder, "".join(steps), f"run-{name}-1.xyz")
    return path


def write_abacus(frames, folder):
    saved(folder, "INPUT_PARAMETERS\ncalculation md\n", "INPUT")
    species = "ATOMIC_SPECIES\nCu 63.5 Cu.upf\nAu 197 Au.upf\n\nLATTICE_CONSTANT\n1.889726\n\n"
    sites = f"Direct\n\nCu\n0\n3\n{rows(SITES[:3])}\nAu\n0\n1\n{rows(SITES[3:])}"
    saved(
        folder,
        f"{species}LATTICE_VECTORS\n{rows(frames[0].cell)}\nATOMIC_POSITIONS\n{sites}",
        "STRU",
    )
    steps = (
        f"MDSTEP: {step}\nLATTICE_CONSTANT: 1.0 Angstrom\nLATTICE_VECTORS\n{rows(frame.cell)}"
        f"VIRIAL (kbar)\n{rows(KBAR * frame.stress)}INDEX LABEL POSITION FORCE\n"
        f"{rows(np.hstack([frame.positions, frame.forces]), range(4), symbols(frame))}\n\n"
        for step, frame in enumerate(frames)
    )
    saved(folder, "".join(steps), "OUT.ABACUS/MD_dump")
    energies = "".join(f" final etot is {frame.energy} eV\n" for frame in frames)
    return saved(folder, f" ABACUS v3.8.0\n{energies}", "OUT.ABACUS/running_md.log")


def deepmd_arrays(frames):
    columns = [(f.positions, f.cell, f.energy, f.forces, virial(f)) for f in frames]
    pairs = zip(
        ("coord", "box", "energy", "force", "virial"), zip(*columns, strict=True), strict=True
    )
    return {name: np.reshape(values, (len(frames), -1)) for name, values in pairs}


def write_deepmd_raw(frames, folder):
    saved(folder, "0\n0\n0\n1\n", "type.raw")
    saved(folder, "Cu1\nAu\n", "type_map.raw")
    for name, values in deepmd_arrays(frames).items():
        saved(folder, rows(values), f"{name}.raw")
    return folder


def write_deepmd_hdf5(frames, folder):
    import h5py

    with h5py.File(folder / "data.hdf5", "w") as file:
        file["Cu3Au/type.raw"], file["Cu3Au/type_map.raw"] = [0, 0, 0, 1], np.array([b"Cu", b"Au"])
        for name, values in deepmd_arrays(frames).items():
            file[f"Cu3Au/set.000/{name}.npy"] = values
    return folder / "data.hdf5"


def write_aselmdb(frames, folder):
    import ase.db

    database = ase.db.connect(folder / "data.aselmdb", serial=True)
    for frame in frames:
        database.write(atoms_of(frame))
    database.close()
    return folder / "data.aselmdb"


FORMATS = {
    "ABACUS": write_abacus,
    "aselmdb": write_aselmdb,
    "CP2K output": write_cp2k_output,
    "CP2K trajectory": write_cp2k_trajectory,
    "DeePMD HDF5": write_deepmd_hdf5,
    "DeePMD raw": write_deepmd_raw,
    "MatPES": write_matpes,
    "ML_AB": write_mlab,
    "MPtrj": write_mptrj,
    "MTP": write_mtp,
}
