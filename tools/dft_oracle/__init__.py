"""Let a DFT code judge its reader. With the code on PATH, from the repository's root:

python -m tools.dft_oracle.CODE FOLDER [KIND ...]
"""
