"""Repeats the accuracy tables, and plots error against wall time.

    python -m tools.accuracy DATA OUTPUT [case ...]

docs/benchmarks/README.md says what DATA holds. Finished runs in OUTPUT are reused, so cases can be
added one by one; take a new folder after changing the code.
Each uses one core.
"""

import argparse
from pathlib import Path

from mpi_train.tables import format_table
from tools.accuracy import choices, fine_tuning, from_scratch, large_batches, race
from tools.accuracy.plot import write_plot
from tools.accuracy.runs import Workshop

CASES = {
    "acac": race.against_stock,
    "silicon": from_scratch.silicon,
    "pbte": from_scratch.lead_telluride,
    "water": from_scratch.water,
    "race": race.fine_tuning,
    "hosts": large_batches.hosts,
    "fine_tuning": fine_tuning.accuracy,
    "forgetting": fine_tuning.forgetting,
    "alkali": fine_tuning.many_elements,
    "amp": fine_tuning.mixed_precision,
    "dynamics": from_scratch.dynamics,
    "seeds": from_scratch.seeds,
    "batches": choices.batches,
    "optimizers": choices.optimizers,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("cases", nargs="*", help=", ".join(CASES))
    parser.add_argument("--stock_epochs", type=int, default=race.STOCK_EPOCHS, help="to time")
    given = parser.parse_args()
    if unknown := set(given.cases) - set(CASES):
        parser.error(f"unknown cases: {', '.join(unknown)}")
    shop = Workshop(given.data.resolve(), given.output.resolve(), given.stock_epochs)
    for name in given.cases or CASES:
        print(format_table([name, ""], list(CASES[name](shop))), flush=True)
    print(f"Wrote {write_plot(shop.output)}")


if __name__ == "__main__":
    main()
