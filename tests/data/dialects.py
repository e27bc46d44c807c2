"""Random frames written in random dialects of extended XYZ, and random damage to files."""

import bz2
import gzip
import lzma
import re

import numpy as np
from ase.data import chemical_symbols

from mpi_train.records import Frame, Origin

NOTES = [
    'note="energy=1 was wrong"',
    'note="she said \\"stress=0\\" twice"',
    "note='Lattice = none'",
    'path="C:\\runs\\"',
    'author="Åsa Müller, 王"',
    "author=O'Neil",
    '"two words"=1',
    "relaxed",
    'empty=""',
    "kpoints={4 4 4}",
    "matrix=[[1, 2], [3, 4]]",
    "free_energy_note=3",
]
JUNK = [
    *(b"nan", b"-inf", b"********", b"1e999", b"9" * 30, b"-", b"0", b"-1", b"1_0", b"1,5", b"Xx"),
    *(b'"', b"'", b"=", b"\\", b"[", b"{", b":", b"#", b" ", b"\n", b"\r", b"\x00", b"\xff", b"<"),
    *(b"energy=", b" virial=1", b" weight=-1", b":R:3", b":S:1", b" pbc=F", b"\xef\xbb\xbf"),
    *("²".encode(), "٣".encode(), "\u2028".encode(), b" stress_unit=x", b" predicted_by=m", b""),
]


def random_frame(rng):
    """Its numbers have six decimals, so that every dialect writes them exactly."""

    def numbers(*shape, size=3.0):
        return np.array([rng.uniform(-size, size) for _ in range(np.prod(shape))]).reshape(shape)

    atoms = rng.randint(1, 6)
    pbc = np.array(rng.choice([[True] * 3, [True] * 3, [True, True, False], [False] * 3]))
    cell = (6 * np.eye(3) + numbers(3, 3, size=1)).round(6) * rng.choice([1, -1]) * pbc.any()
    elements = np.array([rng.randint(1, 118) for _ in range(atoms)])
    frame = Frame(elements, numbers(atoms, 3, size=9).round(6), cell, pbc, Origin("", 0))
    if rng.random() < 0.8:
        frame.energy = round(rng.uniform(-30000, 10), 6)
    if rng.random() < 0.8:
        frame.forces = numbers(atoms, 3).round(6)
    if pbc.any() and rng.random() < 0.7:
        half = numbers(3, 3, size=0.1).round(6)
        frame.stress = half + half.T
    if rng.random() < 0.3:
        frame.weights = (rng.choice([0.25, 4.0]),) * 3
    return frame


def frame_lines(frame, rng):
    style = rng.choice(["{:.12f}", "{:.14e}", "{:+.14E}", "fortran"])

    def number(value):
        return f"{value:.14E}".replace("E", "D") if style == "fortran" else style.format(value)

    def cased(key):
        return rng.choice([key, key.lower(), key.upper(), key.capitalize()])

    def pair(key, value):
        return cased(key) + rng.choice(["=", "=", " = ", "= ", " =", "\t=\t"]) + value

    def listed(values):
        layout, gap = rng.choice(
            [('"{}"', " "), ('" {} "', "  "), ("'{}'", " "), ("{{{}}}", " "), ("[{}]", ", ")]
        )
        return layout.format(gap.join(map(number, np.ravel(values))))

    prefix = rng.choice(["", "", "REF_"])
    symbols = [cased(chemical_symbols[z]) for z in frame.numbers]
    integers = [str(z) for z in frame.numbers]
    elements = [("species", "S:1", symbols), ("species", "S:1", integers), ("Z", "I:1", integers)]
    columns = [rng.choice(elements), ("pos", "R:3", frame.positions)]
    if frame.forces is not None:
        columns.append((prefix + rng.choice(["force", "forces"]), "R:3", frame.forces))
    if rng.random() < 0.4:
        columns.append(("move_mask", "L:1", [rng.choice("TF") for _ in symbols]))
    if rng.random() < 0.4:
        columns.append(("velocities", "R:3", frame.positions[:, ::-1]))
    rng.shuffle(columns)

    pairs = [pair("Properties", ":".join(f"{cased(name)}:{kind}" for name, kind, _ in columns))]
    if frame.pbc.any():
        pairs.append(pair("Lattice", listed(frame.cell)))
    if len(set(frame.pbc)) > 1 or rng.random() < 0.5:
        spelling = rng.choice([("F", "T"), ("False", "True"), ("0", "1")])
        pairs.append(pair("pbc", '"' + " ".join(spelling[int(p)] for p in frame.pbc) + '"'))
    if frame.energy is not None:
        pairs.append(
            pair(f"{prefix}energy", rng.choice(["{}", '"{}"']).format(number(frame.energy)))
        )
    if frame.stress is not None:
        virial = -frame.stress * abs(np.linalg.det(frame.cell))
        tensors = [("stress", frame.stress), (rng.choice(["virial", "virials"]), virial)]
        for key, tensor in rng.sample(tensors, rng.randint(1, 2)):
            voigt = tensor[[0, 1, 2, 1, 0, 0], [0, 1, 2, 2, 2, 1]]
            pairs.append(pair(prefix + key, listed(rng.choice([tensor, voigt]))))
    if (weight := frame.weights[0]) != 1:
        pairs.append(
            pair(*rng.choice([("weight", f"{weight**0.5}"), ("config_weight", f"{weight}")]))
        )
    pairs += rng.sample(NOTES, rng.randint(0, 3))
    rng.shuffle(pairs)

    gap = rng.choice([" ", "\t", "    "])
    rows = [
        gap.join(x if isinstance(x, str) else gap.join(map(number, x)) for x in row)
        for row in zip(*(values for _, _, values in columns), strict=True)
    ]
    return [str(len(symbols)), " ".join(pairs), *rows]


def file_text(frames, rng):
    lines = []
    for frame in frames:
        lines += [rng.choice(["", " "])] * rng.choice([0, 0, 1, 2])
        lines += [
            rng.choice(["", "  "]) + line + rng.choice(["", " "])
            for line in frame_lines(frame, rng)
        ]
    return "\n".join(lines) + "\n"


def file_bytes(text, rng):
    """As some system saves it."""
    text = rng.choice([text, text.rstrip(), text + "\n\n"])
    text = text.replace("\n", rng.choice(["\n", "\r\n", "\r"]))
    content = text.encode(
        rng.choice(["utf-8", "utf-8", "utf-8-sig", "utf-16", "cp1252"]), "replace"
    )
    return rng.choice([bytes, bytes, gzip.compress, bz2.compress, _xz])(content)


def _xz(content):
    return lzma.compress(content, preset=0)


def mutated(content, rng):
    """With one piece of random damage."""
    at = rng.randrange(len(content) + 1)
    lines = content.splitlines(keepends=True) or [b""]
    row = rng.randrange(len(lines))
    kind = rng.randrange(8)
    if kind == 0:
        return content[:at]
    if kind == 1:
        return content[:at] + bytes([rng.randrange(256)]) + content[at + 1 :]
    if kind == 2:
        return content[:at] + content[at + rng.randint(1, 20) :]
    if kind == 3:
        return content[:at] + rng.choice(JUNK) + content[at:]
    if kind == 4:
        lines[row : row + 1] = [lines[row]] * rng.choice([0, 2])
    elif kind == 5:
        lines.insert(rng.randrange(len(lines)), lines.pop(row))
    elif words := list(re.finditer(rb'[^\s=":<>]+', lines[row])):
        word = rng.choice(words)
        lines[row] = lines[row][: word.start()] + rng.choice(JUNK) + lines[row][word.end() :]
    return b"".join(lines)
