"""Going through an input. Its flow is followed here, so that every command can be looked at."""

import sys
from pathlib import Path

from mpi_train.errors import InputError
from mpi_train.workflows.lammps.engine import Engine, LammpsError, Quit
from mpi_train.workflows.lammps.rules import RUNS
from mpi_train.workflows.lammps.syntax import (
    Command,
    commands_of,
    has_variables,
    unquoted,
    without_comment,
    words_of,
)
from mpi_train.workflows.lammps.translator import READ_COMMANDS, Translator

FLOW = frozenset({"if", "include", "jump", "next", "partition", "quit"})
MOST_INCLUDES = 16  # within each other, as in LAMMPS
ANSWER = "mpi_train_answer"  # the variable through which LAMMPS says whether a condition holds


class Refusal(InputError):
    """It names its place in the input already."""


class Script:
    """Every method is collective. Only the root needs the files, as in LAMMPS itself."""

    def __init__(self, engine: Engine, translator: Translator) -> None:
        self.engine, self.translator = engine, translator
        self._files: list[list[Command]] = []  # those that are being read, the innermost last
        self._places: list[int] = []  # of the next command in each
        self._skips_jump = False  # since a loop's variable has run out

    def run(self, commands: list[Command]) -> None:
        self._files.append(commands)
        self._places.append(0)
        while self._places[-1] < len(self._files[-1]):
            self._places[-1] += 1
            self._execute(self._files[-1][self._places[-1] - 1])
        del self._files[-1], self._places[-1]

    def _execute(self, command: Command) -> bool:
        """Whether it has jumped to a label, which ends the commands of an `if`."""
        name = command.name
        try:
            text = without_comment(command.text)
            self.translator.check_formulas(command)
            if (name in FLOW | READ_COMMANDS or "$" in name) and has_variables(text):
                command = command._replace(text=self.engine.expand(text))
                name = command.name
            if name in FLOW:
                return self._follow(command)
            self.translator.execute(command)
        except Refusal:
            raise
        except (InputError, LammpsError) as error:
            if isinstance(error, LammpsError) and name in RUNS:
                raise
            raise Refusal(f"{command.place}: {error}") from None
        return False

    def _follow(self, command: Command) -> bool:
        name, *words = words_of(command.text)
        values = [unquoted(word) for word in words]
        if name == "if":
            branch = self._branch_of(words)
            return any(self._execute(command._replace(text=unquoted(text))) for text in branch)
        if name == "partition" and len(words) > 2:
            is_here = self._holds(f"partition {words[0]} {words[1]} variable {ANSWER} string yes")
            return is_here and self._execute(command._replace(text=" ".join(words[2:])))
        if name == "jump" and len(words) in (1, 2):
            return self._jump(*values)
        if name == "include" and len(words) == 1:
            if len(self._files) > MOST_INCLUDES:
                raise InputError(f"Files include each other more than {MOST_INCLUDES} deep.")
            # As in LAMMPS, a name in quotes may hold variables too.
            self.run(self._read(self.engine.expand(values[0]) if "$" in values[0] else values[0]))
        elif name == "next":
            self.engine.command(command.text)
            self._skips_jump |= not all(self.engine.call("has_id", "variable", v) for v in values)
        elif name == "quit" and len(words) <= 1 and all(map(str.isdecimal, values)):
            raise Quit(int(values[0]) if values else 0)
        else:
            raise InputError(f"`{command.text.strip()}` has the wrong arguments.")
        return False

    def _branch_of(self, words: list[str]) -> list[str]:
        """The commands of the first clause of an `if` whose condition holds."""
        clauses = [["elif"]]
        for word in words:
            if unquoted(word) in ("elif", "else"):
                clauses.append([unquoted(word)])
            else:
                clauses[-1].append(word)
        if len(clauses[0]) < 4 or unquoted(clauses[0].pop(2)) != "then":
            raise InputError('`if` needs the form: if "CONDITION" then "COMMAND" ...')
        for keyword, *rest in clauses:
            if len(rest) < (1 if keyword == "else" else 2):
                raise InputError(f"`{keyword}` needs a command to follow it.")
            if keyword == "else":
                return rest
            if self._holds(f'if {rest[0]} then "variable {ANSWER} string yes"'):
                return rest[1:]
        return []

    def _holds(self, question: str) -> bool:
        """Whether this command sets ANSWER."""
        self.engine.command(question)
        holds = self.engine.call("has_id", "variable", ANSWER)
        if holds:
            self.engine.command(f"variable {ANSWER} delete")
        return holds

    def _jump(self, file: str, label: str | None = None) -> bool:
        if self._skips_jump:
            self._skips_jump = False
            return False
        commands = self._files[-1] if file == "SELF" else self._read(file)
        place = 0
        if label is not None:
            words = [list(map(unquoted, words_of(command.text))) for command in commands]
            if ["label", label] not in words:
                raise InputError(f"There is no `label {label}` in {file}.")
            place = words.index(["label", label])
        self._files[-1], self._places[-1] = commands, place
        return label is not None

    def _read(self, file: str) -> list[Command]:
        return self.engine.group.from_root(lambda: read_commands(file))


def read_commands(file: str | None) -> list[Command]:
    """None is the standard input."""
    if file is None:
        return commands_of(sys.stdin.buffer.read(), "The standard input")
    try:
        return commands_of(Path(file).read_bytes(), file)
    except OSError as error:
        raise InputError(f"Cannot read the input {file}: {error.strerror}.") from None
