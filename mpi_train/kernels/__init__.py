"""Operations with hand-derived first and second derivatives. `tape.py` has the derivation."""
