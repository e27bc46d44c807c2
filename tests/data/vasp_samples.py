"""Made-up VASP runs, with only the lines that carry data: CaH in a 4 x 5 x 10 Å cell, NELM 3."""

RULE = " " + "-" * 60 + "\n"


def outcar_text(iterations=(2, 2), stress="1.00000 2.00000 3.00000 4.00000 5.00000 6.00000"):
    text = " vasp.5.4.4\n" + " POTCAR:    PAW_PBE Ca_sv 06Sep2000\n POTCAR:    PAW H1.25\n" * 2
    text += "   ions per type =    1   1\n   NELM   =      3;   NELMIN=  2\n"
    for step, count in enumerate(iterations, start=1):
        for iteration in range(1, count + 1):
            text += f"---------- Iteration {step:6}({iteration:4})  ----------\n"
            text += "  free energy    TOTEN  =       -99.00000000 eV\n"
        text += (
            "------------ aborting loop because EDIFF is reached ------------\n"
            "  FORCE on cell =-STRESS in cart. coord.  units (eV):\n"
            f"  in kB   {stress}\n"
            "      direct lattice vectors                 reciprocal lattice vectors\n"
            "     4.000000000  0.000000000  0.000000000     0.250000000  0.000000000  0.000000000\n"
            "     0.000000000  5.000000000  0.000000000     0.000000000  0.200000000  0.000000000\n"
            "     0.000000000  0.000000000 10.000000000     0.000000000  0.000000000  0.100000000\n"
            f" POSITION                                       TOTAL-FORCE (eV/Angst)\n{RULE}"
            "      0.00000      0.00000      0.00000         0.500000      0.000000      0.000000\n"
            "      0.00000      0.00000      2.00000        -0.500000      0.000000      0.000000\n"
            f"{RULE}  free  energy   TOTEN  =       -{step}.50000000 eV\n\n"
            f"  energy  without entropy=  -{step}.30000000  energy(sigma->0) =  -{step}.40000000\n"
        )
    return text + " General timing and accounting informations for this job:\n"


def vasprun_text(iterations=(2, 2), pressure=0.0):
    def array(name, *rows):
        return (
            f'<varray name="{name}" >\n' + "".join(f"<v> {r} </v>\n" for r in rows) + "</varray>\n"
        )

    def energy(value):
        return f'<energy>\n<i name="e_fr_energy"> {value:.10f} </i>\n</energy>\n'

    text = (
        '<?xml version="1.0" encoding="ISO-8859-1"?>\n<modeling>\n<parameters>\n<separator>\n'
        f'<i type="int" name="NELM"> 3</i>\n<i name="PSTRESS"> {pressure}</i>\n</separator>\n'
        '<separator>\n<i type="int" name="NELM"> 1</i>\n</separator>\n</parameters>\n'
        '<atominfo>\n<array name="atoms" >\n<set>\n<rc><c>Ca</c><c> 1</c></rc>\n'
        "<rc><c>H </c><c> 2</c></rc>\n</set>\n</array>\n</atominfo>\n"
    )
    for step, count in enumerate(iterations, start=1):
        text += (
            "<calculation>\n"
            + f"<scstep>\n{energy(-99)}</scstep>\n" * count
            + f"<structure>\n<crystal>\n{array('basis', '4 0 0', '0 5 0', '0 0 10')}</crystal>\n"
            + f"{array('positions', '0 0 0', '0 0 0.2')}</structure>\n"
            + array("forces", "0.5 0 0", "-0.5 0 0")
            + array("stress", "1 4 6", "4 2 5", "6 5 3")
            + energy(-step - 0.5 + pressure * 200 / 1602.1766208)
            + "</calculation>\n"
        )
    return text + "</modeling>\n"
