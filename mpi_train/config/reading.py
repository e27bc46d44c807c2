"""Options that decide how data files are understood."""

from dataclasses import dataclass

from mpi_train.config.option import option


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """Reading data"""

    energy_key: str | None = option(
        None, "Key of the total energy, in eV. Of several, as in a,b, a frame uses its first."
    )
    forces_key: str | None = option(None, "Column of the forces, in eV/Å.")
    stress_key: str | None = option(None, "Key of the stress, positive when stretched.")
    virial_key: str | None = option(None, "Key of the virial, in eV, positive when compressed.")
    stress_unit: str | None = option(
        None,
        "Unit of the stress in extended XYZ and ASE files: eV/A^3 (the default), GPa, MPa, kbar,"
        " bar, or vasp_kbar, which is positive when compressed.",
    )
    config_type_weights: str | None = option(
        None, "Loss weights by config_type, as bulk=1,surface=5 or as MACE's dictionary."
    )
    keep_isolated_atoms: bool = option(
        False, "Train on frames marked config_type=IsolatedAtom like any others."
    )
    skip_bad_frames: bool = option(
        False, "Leave out and count damaged frames instead of stopping at the first."
    )
