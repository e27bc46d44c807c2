"""Options that decide how data files are understood."""

from dataclasses import dataclass

from mpi_train.config.option import option


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """Reading data"""

    energy_key: str | None = option(
        None, "Key of the total energy. Of several, as in a,b, a frame uses its first."
    )
    forces_key: str | None = option(None, "Column of the forces.")
    stress_key: str | None = option(None, "Key of the stress, positive when stretched.")
    virial_key: str | None = option(None, "Key of the virial, positive when compressed.")
    energy_unit: str | None = option(
        None,
        "Unit of energies and virials in files that do not state it: eV (the default), meV,"
        " Hartree, Ry, kcal/mol or kJ/mol.",
    )
    length_unit: str | None = option(
        None, "Unit of positions and cells in such files: A (the default), Bohr or nm."
    )
    forces_unit: str | None = option(
        None, "Unit of forces in such files, as in Ha/Bohr. Default: energy over length."
    )
    stress_unit: str | None = option(
        None,
        "Unit of the stress in extended XYZ and ASE files: eV/A^3 (the default), GPa, MPa, kbar,"
        " bar, or vasp_kbar or lammps_bar, which are positive when compressed.",
    )
    stress_order: str = option(
        "voigt",
        "Order of a stress or virial of six numbers, after xx yy zz: yz xz xy (voigt), xy yz zx"
        " (vasp, and NEP's output) or xy xz yz (lammps).",
        choices=("voigt", "vasp", "lammps"),
    )
    type_map: tuple[str, ...] = option(
        (),
        "Elements in the order of the atom types, for MTP, LAMMPS and DeePMD files that name none.",
        repeatable=False,
    )
    head: str | None = option(None, "Of several MACE heads in the data, use only this one.")
    config_type_weights: str | None = option(
        None, "Loss weights by config_type, as bulk=1,surface=5 or as MACE's dictionary."
    )
    keep_isolated_atoms: bool = option(
        False, "Train on frames marked config_type=IsolatedAtom like any others."
    )
    skip_bad_frames: bool = option(
        False, "Leave out and count damaged frames instead of stopping at the first."
    )
