"""Names the packages that importing torch_npu needs and this environment lacks.

python -m tools.cards.torch_npu_imports FOLDER, where FOLDER holds torch_npu

Without CANN the import itself stops at the first library, so the rest is read from the source.
"""

import ast
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path


def needed_packages(folder: Path) -> set[str]:
    seen, waiting = set(), ["torch_npu", "torch_npu.npu"]
    while waiting:
        name = waiting.pop()
        if name and name not in seen:
            seen.add(name)
            waiting.append(name.rpartition(".")[0])
            waiting.extend(_unconditional_imports(folder, name))
    return {name.partition(".")[0] for name in seen} - {"torch_npu"} - sys.stdlib_module_names


def _unconditional_imports(folder: Path, name: str) -> Iterator[str]:
    path = folder.joinpath(*name.split("."))
    source = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    if not source.is_file():  # a compiled module, another package, or a name within a module
        return
    package = name if path.is_dir() else name.rpartition(".")[0]
    for node in ast.parse(source.read_bytes()).body:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


if __name__ == "__main__":
    needed = sorted(needed_packages(Path(sys.argv[1])))
    print("torch_npu imports", ", ".join(needed))
    if missing := [name for name in needed if importlib.util.find_spec(name) is None]:
        sys.exit(f"Missing: {', '.join(missing)}")
