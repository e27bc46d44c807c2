"""Limits on input. They lie well above real use, and keep a damaged file from exhausting memory."""

MIB = 1 << 20

MAX_ATOMS = 1_000_000  # a frame
MAX_LINE_LENGTH = 4 * MIB  # characters
MAX_FRAME_LENGTH = 256 * MIB  # characters
MAX_RECORD_LENGTH = 64 * MIB  # characters of one entry of a JSON file
MAX_WHOLE_FILE = 1024 * MIB  # bytes of an ABACUS run, whose log is held at once
MAX_WIDE_TEXT = 256 * MIB  # bytes of a file in UTF-16, which is decoded at once
MAX_COLUMNS = 10_000  # of an atom's line
MAX_MAGNITUDE = 1e12  # of any number in use, so that its square is finite in float32

# A compressed file may always expand to FREE_EXPANSION bytes, and beyond by MAX_EXPANSION times.
FREE_EXPANSION = 32 * MIB
MAX_EXPANSION = 200

MIN_DISTANCE = 0.1  # Å between atoms
MIN_CELL_HEIGHT = 0.4  # Å between opposite faces of the most compact equivalent cell
# A frame's volume over the cube of its shortest side. From 100,000 on, vesin 0.6.2 crashes.
MAX_ELONGATION = 50_000
MAX_NEIGHBOURS = 2_000  # an atom
MAX_EDGES = 100_000_000  # a frame
MAX_IMAGES = 10_000_000  # periodic images of atoms within the cutoff of the cell
