"""Telling which program wrote a file, from its first lines."""

import re
from pathlib import Path

from mpi_train.data.readers.text import count_marks, first_text, plain_name

# Of its trajectories, in FORMAT XYZ or EXTXYZ. The energy is in Hartree in both.
CP2K_COMMENT = re.compile(
    r'(?:i =\s*|Lattice="(?P<lattice>[^"]*)" Properties=species:S:1:(?:pos|force|velo):R:3'
    r' pbc="(?P<pbc>[TF] [TF] [TF])" Step=)(?P<step>\d{1,12})'
    r"(?:,(?:\s*time =\s*\S+,)?\s*E =\s*| Time=\S+ Energy=)(?P<energy>\S+)"
)
CP2K_FORCES = "a table of CP2K's forces"
CP2K_FORCES_START = r"\A\s*(?:ATOMIC FORCES in|FORCES\| Atomic forces) \["
# Format: what its start matches. Those that ASE reads have ASE's names.
_SIGNATURES = {
    "cp2k-xyz": rf"\A\s*\d+[ \t]*\n\s*{CP2K_COMMENT.pattern}[ \t]*\n",
    "cp2k-out": r"^ ?CP2K\| version string|^ ?DBCSR\| ",
    "abacus": r"^ *(?:WELCOME TO ABACUS|ABACUS v\d)",
    "ml-ab": r"\A\s*\S+ Version\s+\*{10,}\s+The number of configurations",
    "mtp": r"^\s?BEGIN_CFG\s",
    "runnerdata": r"^begin\b.*\n(?:.*\n){0,30}?\s*atom\s+[-+.\d]",
    "lammps-dump-text": r"\AITEM: (?:TIME|UNITS)",
    "json": r'\A\s*\{\s*"(?:\d+|ids|nextid)"\s*:(?![\s\S]*"sites")[\s\S]*?"(?:cell|ctime|numbers)"',
    "pymatgen-json": r'\A\s*[\[{][\s\S]*?"(?:structure|@module|matpes_id)"',
    "espresso-out": r"^ +Program PWSCF",
    "gaussian-out": r"Entering Gaussian System|^ Gaussian \d\d: |^ Cite this work as:\n Gaussian",
    "castep-castep": r"CCC +AA +SSS +TTTTT",
    "aims-output": r"Invoking FHI-aims",
    "abinit-out": r"^\.Version .* of ABINIT",
    "gpaw-out": r"^  ___ ___ ___ _ _ _",
    "orca-output": r"\* O   R   C   A \*",
    "nwchem-out": r"Northwest Computational Chemistry Package",
    "onetep-out": r"Linear-Scaling Ab Initio Total Energy Program",
    "gamess-us-out": r"\* +GAMESS VERSION",
    "qbox": r"<\w+:simulation xmlns:",
    "turbomole-gradient": r"\A\$grad",
    "xsf": r"\A# total energy *=",
}
_WITH_DPDATA = "Convert it with `dpdata -i {} -o deepmd/npy -O converted PATH`."
_WITH_PYTHON = "Load it in Python, and write its structures with ase.io.write as extended XYZ."
# Formats that have labels, but are not read: what their start matches, and how to convert them.
_BESIDE_CP2K = "It has no positions: put the output and input of its run beside it, or remove it."
_UNREAD = {
    CP2K_FORCES: (CP2K_FORCES_START, _BESIDE_CP2K),
    "SIESTA's output": (
        r"(?i)WELCOME TO SIESTA|^Siesta Version",
        _WITH_DPDATA.format("siesta/output"),
    ),
    "OpenMX's output": (
        r"Welcome to OpenMX|performed by OpenMX|\(Hartree\) (?:Temperature|Cell_Vectors)=",
        _WITH_DPDATA.format("openmx/md"),
    ),
    "PWmat's MOVEMENT": (r"\A\s*\d+ +atoms, ?Iteration", _WITH_DPDATA.format("pwmat/movement")),
    "Psi4's output": (r"Psi4: An Open-Source", _WITH_DPDATA.format("psi4/out")),
    "the output of DFTB+": (
        r"DFTB\+ (?:release|development)|\A *Fermi distribution",
        _WITH_DPDATA.format("dftbplus"),
    ),
    "the output of cp.x": (r"^ +Program CP v", _WITH_DPDATA.format("qe/cp/traj")),
    "a Gaussian checkpoint": (r"^Number of atoms +I ", _WITH_DPDATA.format("gaussian/fchk")),
    "ABACUS's MD_dump": (r"\AMDSTEP:", "Name the running_md.log beside it instead."),
    "ASE's old trajectory of pickles": (
        r"\APickleTrajectory",
        "If you trust it, convert it with `python -m ase.io.trajectory PATH`.",
    ),
    "a part of ASE's bundle trajectory": (
        r'"format": "BundleTrajectory"',
        "Convert its folder with `ase convert FOLDER converted.traj`.",
    ),
    "dpdata's JSON": (r'"@module": "dpdata', _WITH_DPDATA.format("auto")),
}
_UNREAD_SUFFIXES = {
    ".npz": ("a NumPy archive", _WITH_PYTHON),
    ".parquet": ("a Parquet table", _WITH_PYTHON),
    ".lmdb": ("an LMDB database that is not ASE's", _WITH_PYTHON),
    ".pckl.gzip": ("pacemaker's table", _WITH_PYTHON),
    "vaspout.h5": ("VASP's HDF5 output", "Name the run's vasprun.xml or OUTCAR instead."),
}
PICKLE_SUFFIXES = (".pkl", ".pickle")
_HDF5_SUFFIXES = (".hdf5", ".h5")
_NOT_OUTPUT = re.compile(
    r"\.(?:py|ipynb|sh|md|rst|html|toml|yaml|png|jpg|pdf|pth|pt|npy|raw|upf|orb|cube|wfn)$"
)
# A VASP folder's other files, of which there may be very many, are not worth opening.
_VASP_OTHERS = re.compile(
    r"(?:incar|poscar|contcar|potcar|kpoints|ibzkpt|oszicar|xdatcar|pcdat|report|eigenval|doscar"
    r"|procar|chg|chgcar|wavecar|ml_ffn?|ml_logfile)"
)
# What a file must have for a folder to give it. The others here are the output of DFT codes.
_LABEL_MARKS = {
    "json": (b'energy"', b'forces"'),
    "pymatgen-json": (b'"forces"', b'"force"'),
    "mtp": (b"Energy", b" fx"),
    "hdf5": (b"type.raw", b"energ", b"forces"),
    "a NumPy archive": (b"energ", b"force", b"E.npy"),
}
_STARTS = {what: start for what, (start, _) in _UNREAD.items()} | _SIGNATURES
# For each format that is not read, how to convert it.
CONVERSIONS = dict(_UNREAD_SUFFIXES.values()) | {what: how for what, (_, how) in _UNREAD.items()}


def identify(path: Path) -> str | None:
    """The name of a format that is read, or else the words for one in CONVERSIONS."""
    name = plain_name(path)
    for suffix, (what, _) in _UNREAD_SUFFIXES.items():
        if name.endswith(suffix):
            return what
    if name.endswith(_HDF5_SUFFIXES):
        return "hdf5"
    if name.endswith(".aselmdb"):
        return "aselmdb"
    start = first_text(path)
    return next((kind for kind, sign in _STARTS.items() if re.search(sign, start, re.M)), None)


def labelled_format(path: Path) -> str | None:
    """For a file that a folder holds: its format, if it has labels."""
    name = plain_name(path)
    if _VASP_OTHERS.fullmatch(name) or _NOT_OUTPUT.search(name) or not path.is_file():
        return None
    if name.endswith(".geom") and not path.with_suffix(".castep").exists():
        return "castep-geom"
    if name.endswith(PICKLE_SUFFIXES):
        atoms, *labels = count_marks(path, (b"Atoms", b"energy", b"forces"))
        return "pickle" if atoms and any(labels) else None
    kind = identify(path)
    if kind in ("lammps-dump-text", "ABACUS's MD_dump", "cp2k-xyz"):
        return None  # a force field's forces, or a part of a run that another file stands for
    if kind == "abacus":
        return None  # it repeats its banner in what it prints, but only its log is read
    if kind in _LABEL_MARKS and not any(count_marks(path, _LABEL_MARKS[kind])):
        return None
    return kind
