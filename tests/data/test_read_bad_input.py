"""Bad input is refused with its file, line, frame and text, and is skipped only on request."""

import gzip

import pytest

from tests.data.reading import ATOMS, frame_text, read, refusal, saved

GOOD = frame_text()  # four lines
# The bad frame, which is the file's second; the line at fault; and a part of the message.
BAD_FRAMES = [
    (frame_text("energy=nan"), 6, "'nan'"),
    (frame_text("Energy=-1.0abc"), 6, "Energy has '-1.0abc'"),
    (frame_text("energy=1_000"), 6, "'1_000'"),
    (frame_text("energy=-1,5"), 6, "decimal point"),
    (frame_text("energy=-1 234.5"), 6, "'234.5'"),
    (frame_text("energy=1e200"), 6, "'1e200'"),
    (frame_text("Energy="), 6, "Energy has an empty value"),
    (frame_text("energy= a = 1"), 6, "empty value"),
    (frame_text('energy=""'), 6, "empty value"),
    (frame_text("energy=1 energy=2"), 6, "given twice"),
    (frame_text("energy-1.5"), 6, "has no '='"),
    (frame_text('note="open energy=1 pbc="T T T"'), 6, "not closed"),
    (frame_text('stress="1 2 3"'), 6, "6 or 9"),
    (frame_text('stress="1,5 2,5 3,5"'), 6, "'1,5'"),
    (frame_text('virial="1 2 3 4 ******** 6"'), 6, "'********'"),
    (frame_text("weight=-1"), 6, "negative"),
    (frame_text("pbc=T T F"), 6, "double quotes"),
    (frame_text('pbc="T T"'), 6, "'T T'"),
    (frame_text('pbc="T T T"', cell=""), 6, "no vector"),
    (frame_text(cell='Lattice="4 4 4"'), 6, "needs 9"),
    (frame_text(columns="Properties=species:S:1:pos:R"), 6, "'pos:R'"),
    (frame_text(columns="Properties=species:S:1:x:R:6"), 6, "lacks"),
    (frame_text(columns="Properties=species:S:1:pos:R:3:forces:R:1:q:R:2"), 6, "3 numbers an atom"),
    (frame_text(columns=""), 7, "7 column(s)"),
    (frame_text(atoms=ATOMS.replace("-0.5", "********")), 8, "'********'"),
    (frame_text(atoms=ATOMS.replace("-0.5", "-inf")), 8, "'-inf'"),
    (frame_text(atoms=ATOMS.replace("-0.5", "")), 8, "6 column(s)"),
    (frame_text(atoms=ATOMS.replace("H", "Xx")), 8, "'Xx' is not an element"),
    (frame_text(atoms=ATOMS.replace("H", "0")), 8, "'0' is not an element"),
    ("1\nProperties=species:S:1:Z:I:1:pos:R:3\nH 8 0 0 0\n", 7, "not one element"),
    ("3" + GOOD[1:], 9, "atom count"),
    ("1" + GOOD[1:], 5, "Correct the count"),
    ("0" + GOOD[1:], 5, "atom count is 0"),
    ("99999999999" + GOOD[1:], 5, "99999999999"),
    ("500" + GOOD[1:], 5, "cut off"),
    ("two" + GOOD[1:], 5, "'two'"),
]


@pytest.mark.parametrize(("bad", "line", "part"), BAD_FRAMES, ids=[row[2] for row in BAD_FRAMES])
def test_a_bad_frame_is_placed_and_can_be_skipped(tmp_path, bad, line, part):
    path = saved(tmp_path, GOOD + bad + frame_text("energy=7"))
    message = refusal(path)
    assert message.startswith(f"{path}, line {line}, frame 1: ")
    assert part in message

    frames, notes = read(path, skip_bad_frames=True)
    assert [(frame.energy, frame.origin.frame) for frame in frames] == [(-1.5, 0), (7, 2)]
    assert list(notes.left_out.values()) == [1]
    assert notes.label_keys["energy"] == {"energy": 2}


def test_a_file_cut_at_any_byte_is_refused(tmp_path):
    last = frame_text(atoms="O 0 0 0 0.50000 0.25000 0.12345\nH 0 0 1 0.50000 0.25000 -0.12345\n")
    for end in range(1, len(last) - 1):
        assert "frame 1: " in refusal(saved(tmp_path, GOOD + last[:end])), last[:end]
    assert len(read(saved(tmp_path, GOOD + last[:-1]))[0]) == 2


def test_a_cut_off_gzip_keeps_its_whole_frames_only_on_request(tmp_path):
    text = "".join(frame_text(f"energy={index}") for index in range(500))
    content = gzip.compress(text.encode())
    path = saved(tmp_path, content[: len(content) // 2], "data.xyz.gz")
    assert "cut off" in refusal(path)
    frames, notes = read(path, skip_bad_frames=True)
    assert 100 < len(frames) < 400
    assert [frame.energy for frame in frames] == list(range(len(frames)))
    assert list(notes.left_out.values()) == [1]


@pytest.mark.parametrize(
    ("name", "content", "part"),
    [
        ("data.xyz", b"", "empty"),
        ("data.xyz", b"\n \n", "no frames"),
        ("data.xyz", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("data.xyz", bytes(range(256)), "atom count"),
        ("data.what", b"a,b\n1,2\n", "format is not known"),
        ("data.traj", b"not a trajectory", "cannot be read"),
        ("data.db", b"not a database" * 100, "cannot be read"),
        ("data.pkl", b"not a pickle", "cannot be read"),
        ("data.pkl", b"(lp0\nI1\na.", "list of ase.Atoms"),
        ("OUTCAR", b" vasp.6.3.0\n", "no ionic step"),
        ("vasprun.xml", b'<!DOCTYPE m [<!ENTITY a "b">]>\n<modeling>\n', "not VASP's XML"),
    ],
)
def test_files_that_are_not_data(tmp_path, name, content, part):
    path = saved(tmp_path, content, name)
    message = refusal(path)
    assert message.startswith(str(path))
    assert part in message.removeprefix(str(path))


@pytest.mark.parametrize(
    ("keys", "options", "part"),
    [
        ("", {"stress_unit": "psi"}, "--stress_unit"),
        ("", {"config_type_weights": "bulk"}, "--config_type_weights"),
        ("", {"config_type_weights": "bulk=-1"}, "--config_type_weights"),
        ("forces_unit=pN", {"skip_bad_frames": True}, "'pN'"),
    ],
)
def test_unknown_units_and_bad_settings(tmp_path, keys, options, part):
    assert part in refusal(saved(tmp_path, frame_text(keys)), **options)
