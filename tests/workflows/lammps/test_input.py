"""The flow of an input, and what is refused. The plain build runs these, as it starts quickest."""

import subprocess

import pytest

from mpi_train.config.lammps import with_lmp_flags_joined
from mpi_train.errors import InputError
from mpi_train.workflows.lammps.rules import Rules
from tests import jobs
from tests.workflows.lammps import inputs
from tests.workflows.lammps.inputs import PAIR, box_of, salt

BOX = box_of(salt())
BONDED = BOX.replace("units metal", "units metal\natom_style bond").replace(
    "2 box", "2 box bond/types 1 extra/bond/per/atom 1 extra/special/per/atom 1"
)
BONDED += "bond_style zero\nbond_coeff *\ncreate_bonds single/bond 1 1 2\n"
FLOW = '''
variable out string flow.out  # a comment with "quotes
print "start # no comment" file ${out}
variable a loop 3
label outer
  variable b index x y &
     z
  label inner
    print "$a $b" append ${out}
    if "$a == 2 && $b == y" then "variable b delete" "jump SELF break" "print lost append ${out}" &
      elif "$b == z" "print 'last of $a' append ${out}" &
      else "if '$a > 2' then 'include ${part}'"
  next b
  jump SELF inner
  label break
next a
jump SELF outer
print """two
lines, ${given}""" append ${out}
variable verb string jump
${verb} in.other second
print "not reached" append ${out}
'''
PART = "variable c loop 2\nlabel top\nprint 'part $c' append ${out}\nnext c\njump SELF top"
OTHER = "print first append ${out}\r\nlabel second\r\nprint second append ${out}\r\nquit\r\nbad"


@pytest.fixture
def lammps(cli, folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setenv("MPI_TRAIN_LAMMPS", inputs.installation("debian")["MPI_TRAIN_LAMMPS"])
    monkeypatch.setenv("PYTHONPATH", str(jobs.REPOSITORY))

    def run(text, *flags, status=2):
        inputs.write_input(folder, text)
        return cli("lammps", "-in", "in.test", *flags, status=status)

    return run


def test_the_flow_is_that_of_lmp_itself(lammps, folder):
    inputs.installation("conda")
    (folder / "in.part").write_text(PART)
    (folder / "in.other").write_text(OTHER)
    flags = ["-var", "part", "in.part", "-v", "given", "-1.5"]
    lammps(FLOW, *flags, status=0)
    ours = (folder / "flow.out").read_text()
    (folder / "flow.out").unlink()
    lmp = ["timeout", "-k", "5", "60", inputs.CONDA / "bin/lmp", "-in", "in.test", *flags]
    subprocess.run(lmp, cwd=folder, env=jobs.job_environment(), check=True, capture_output=True)
    assert ours == (folder / "flow.out").read_text()
    assert ours.count("part 2") == 2 and ours.endswith("lines, -1.5\nsecond\n")


REFUSALS = {
    "`units real`": BOX.replace("metal", "real") + PAIR,
    "There are 2 types": BOX + PAIR.replace(" Cl", ""),
    "NULL cannot": BOX + PAIR.replace("Cl", "NULL"),
    "'Xx' is not": BOX + PAIR.replace("Cl", "Xx"),
    "no file absent.pth": BOX + PAIR.replace("model", "absent"),
    "has no model yet": BOX + "pair_style mpi_train\nrun 0",
    "hybrid mpi_train zbl 1 2` cannot": BOX + "pair_style hybrid mpi_train zbl 1 2",
    "`neigh_modify exclude` (in.test, line 25)": BOX + "neigh_modify exclude type 1 2\n" + PAIR,
    "line 28: `compute heat/flux`": BOX + PAIR + "variable s string heat/flux\ncompute 1 all $s",
    "`epair` cannot": BOX + PAIR + 'run 0\nif "$(exp(abs(pe))+epair) > 1" then quit',
    "Repeat the pair_style": BOX + PAIR + "write_restart r\nclear\nread_restart r\nrun 0",
    "cannot carry out `pair_coeff`": BOX + PAIR + 'run 2 every 1 "pair_coeff * * model.pth Na Na"',
    "must come before the first `fix`": BOX + PAIR + "fix 1 all nve\nreplicate 2 1 1",
    "special_bonds lj/coul 1 1 1": BONDED + PAIR + "run 0",
    "With bond types": BONDED + PAIR + "delete_bonds all multi remove\nrun 0",
    "after any read_restart": BONDED
    + "write_restart r\nclear\nspecial_bonds lj/coul 1 1 1\nread_restart r\n"
    + PAIR
    + "run 0",
    "type 1 is named Na (22.99 u), but its mass of 35.45 u is that of Cl": BOX
    + PAIR
    + "mass 1 35.45\nmass 2 23\nrun 0",
    "write `pair_style hybrid/scaled FACTOR": BOX
    + "pair_style hybrid/scaled 1 mpi_train 2 mpi_train",
    "needs a number or v_NAME": BOX + "pair_style hybrid/scaled mpi_train",
    "takes no arguments": BOX + "pair_style hybrid/overlay zbl 1 2 mpi_train model.pth",
    "cannot carry out `minimize`": BOX
    + PAIR
    + 'run 2 every 1 "compute e all pe/atom" "minimize 0 0 1 1" "uncompute e"',
    "cannot carry out `fix`": BOX + PAIR + 'run 2 every 1 "fix 1 all gcmc 1 1 1 1 1 300 0 0"',
    "no `label nowhere`": "jump SELF nowhere",
    "Cannot read the input absent": "include absent",
    "more than 16 deep": "include in.test",
    "line 2: LAMMPS has ended": "\nno_such_command",
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(lammps, message):
    assert message in lammps(REFUSALS[message])


def test_files_are_found_after_shell_cd(lammps, folder):
    (folder / "sub").mkdir()
    (folder / "model.pth").rename(folder / "sub/model.pth")
    for place in (folder, folder / "sub"):
        (place / "in.part").write_text(f'print "{place.name}" append "{folder}/seen"')
    text = f"shell cd sub\n{BOX}{PAIR}include in.part\nshell cd ..\ninclude in.part"
    lammps(text, status=0)
    assert (folder / "seen").read_text().split() == ["sub", folder.name]


def test_usual_spellings_are_not_refused(lammps, folder):
    text = BONDED + PAIR + "special_bonds lj 1.0 1.0 1.0 coul 1 1 1\nmass 1 23\nmass 2 35.45\n"
    text += 'variable n equal 1\nfix 1 all print $n """a $(step)\nb""" file steps title ""\nrun 1'
    lammps(text, status=0)
    assert (folder / "steps").read_text().split()[-3:] == ["a", "1", "b"]


def test_masses_of_a_data_file_or_a_restart_are_refused_unless_accepted(lammps, folder):
    swapped = BOX + "mass 1 35\nmass 2 23\nwrite_data data\nwrite_restart saved\nclear\n"
    for source in ("units metal\nread_data data\n", "read_restart saved\n"):
        text = swapped + source + PAIR + "run 0\nrun 0"
        assert "--accept masses" in lammps(text)
    assert lammps(text, "--accept", "masses", status=0).count("Accepted as masses") == 1


def test_the_pair_style_refuses_a_restart_without_its_lines_too(folder):
    text = BOX + "pair_style hybrid/overlay mpi_train zbl 1 2\npair_coeff * * zbl 11 11\n"
    text += (
        "pair_coeff * * mpi_train model.pth Na Cl\nwrite_restart r\nclear\nread_restart r\nrun 0"
    )
    assert "Repeat the pair_style" in inputs.run(folder, text, "conda", None, status=2)


@pytest.mark.parametrize(
    ("command", "suits_a_pair_style"),
    [
        ("compute 1 all group/group all", False),
        ("compute 1 all centroid/stress/atom NULL", False),
        ("compute 1 all pe/tally all", False),
        ("compute 1 all born/matrix", False),
        ("neigh_modify delay 0 include some", False),
        ("compute 1 all pe/atom pair", True),
        ("compute 1 all pressure thermo_temp ke fix", True),
        ("fix 1 all widom 1 1 1 1 300", True),
        ("thermo_style custom step evdwl", True),
        ("variable e equal 2*epair", True),
        ("run_style respa 2 2", True),
        ("dynamical_matrix all eskm 0.01", True),
    ],
)
def test_what_cannot_see_the_model(command, suits_a_pair_style):
    for is_pair_style in (True, False):
        rules = Rules(is_pair_style)
        rules.note(command.split(), "here", uses_model=False)
        if is_pair_style and suits_a_pair_style:
            rules.note(command.split(), "here", uses_model=True)
        else:
            with pytest.raises(InputError, match="cannot be used"):
                rules.note(command.split(), "here", uses_model=True)


def test_what_was_undone_or_only_looks_alike_is_not_refused():
    rules = Rules(is_pair_style=False)
    undone = ["compute 1 all heat/flux", "uncompute 1", "neigh_modify exclude type 1 1"]
    for command in [*undone, "neigh_modify exclude none", "fix 1 all widom", "clear"]:
        rules.note(command.split(), "here", uses_model=False)
    rules.require_no_obstacle()
    alike = ["variable epair equal pe", "print epair is $(pe), not epair", "print ${epair}"]
    for command in [*alike, "compute 1 all stress/atom NULL pair fix"]:
        rules.note(command.split(), "here", uses_model=True)


def test_the_usual_thermo_output_has_the_models_energy(lammps, folder, oracle):
    lammps(BOX + "thermo_modify format float %.3f\n" + PAIR + "run 0\nquit 3", status=3)
    log = (folder / "log.lammps").read_text()
    header, row = log[log.index("Step Temp") :].splitlines()[:2]
    shown = dict(zip(header.split(), row.split(), strict=True))["PotEng"]
    assert float(shown) == pytest.approx(oracle.get_potential_energy(salt()), abs=0.01)
    assert len(shown.partition(".")[2]) == 3


def test_flags(lammps, monkeypatch, folder):
    words = ["-in", "a b", "--device", "cpu", "-var", "x", "-1", "--no-enable_op_fusion"]
    assert with_lmp_flags_joined(words) == [
        *words[2:4],
        words[-1],
        "--lmp_flags=-in 'a b' -var x -1",
    ]
    assert "needs no Kokkos" in lammps("", "-k", "on")
    assert "no ML-IAP" in lammps("", "--coupling", "pair")
    assert "-partition needs" in lammps("", "-partition", "1")
    monkeypatch.setenv("MPI_TRAIN_LAMMPS", str(folder))
    assert "There is no LAMMPS" in lammps("")
