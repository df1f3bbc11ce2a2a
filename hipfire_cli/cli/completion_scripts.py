"""A completion script for each shell. It holds every name, so that Tab need not wait for Python to start."""

import re
from shlex import quote
from typing import NamedTuple


class Values(NamedTuple):
    """`words` are separated by spaces, or are a `$(command)` that prints them."""

    words: str = ""
    files: bool = False


class Flag(NamedTuple):
    spellings: tuple[str, ...]
    help: str
    values: Values | None


class Command(NamedTuple):
    name: str
    help: str
    flags: list[Flag]
    argument: Values


_BASH = r"""_hipfire() {
    local typed=${COMP_LINE:0:COMP_POINT} words word previous offers= files=
    read -a words <<< "$typed"  # COMP_WORDS splits a word at : and =
    [[ $typed == *[[:space:]] ]] && words+=("")
    word=${words[${#words[@]}-1]} previous=${words[${#words[@]}-2]}
    [[ $word == --*=* ]] && previous=${word%%=*} word=${word#*=}
    [[ ${#words[@]} == 2 ]] && words[1]=
    case "${words[1]} $previous ${word:0:1}" in
CASES
    esac
    COMPREPLY=($(compgen -W "$offers" -- "$word"))
    [[ $word == *:* && $COMP_WORDBREAKS == *:* ]] && COMPREPLY=("${COMPREPLY[@]#"${word%:*}:"}")
    [[ $files && $word != *:* ]] && compopt -o default
    return 0
}
complete -F _hipfire hipfire"""

_ZSH = """#compdef hipfire
_hipfire() {
    (( CURRENT > 2 )) || { ROOT; return }
    shift words; (( CURRENT-- ))
    case $words[1] in
CASES
    esac
}
if [[ $funcstack[1] == _hipfire ]]; then _hipfire; else compdef _hipfire hipfire; fi"""


def bash(root: Command, commands: list[Command]) -> str:
    """A case matches the command, the word before, and the first character of the word being typed."""

    def case(patterns: list[str], values: Values) -> str:
        return f'        {"|".join(patterns)}) offers="{values.words}" files={"1" * values.files} ;;'

    def long_flags(command: Command) -> Values:
        return Values(" ".join(name for flag in command.flags for name in flag.spellings if name[1] == "-"))

    cases = [case(['" "*" -"'], long_flags(root))]
    cases.append(case(['" "*'], Values(" ".join(command.name for command in commands))))
    for command in commands:
        for flag in command.flags:
            if flag.values is not None:
                cases.append(case([f'"{command.name} {name} "*' for name in flag.spellings], flag.values))
        cases.append(case([f'"{command.name} "*" -"'], long_flags(command)))
        cases.append(case([f'"{command.name} "*'], command.argument))
    return _BASH.replace("CASES", "\n".join(cases))


def zsh(root: Command, commands: list[Command]) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"[\[\]:\\]", r"\\\g<0>", text)

    def action(values: Values) -> str:
        return f"{{compadd -- {escaped(values.words)}{' || _files' * values.files}}}"

    def arguments(command: Command, positional: str) -> str:
        specs = [
            f"*{name}[{escaped(flag.help)}]"
            if flag.values is None
            else f"*{name}{'=' if name[1] == '-' else '+'}[{escaped(flag.help)}]:value:{action(flag.values)}"
            for flag in command.flags
            for name in flag.spellings
        ]
        return " \\\n            ".join(["_arguments", *map(quote, [*specs, positional])])

    names = " ".join(f"{command.name}\\:{quote(command.help)}" for command in commands)
    cases = [
        f"        {one.name}) {arguments(one, f'*:argument:{action(one.argument)}')} ;;" for one in commands
    ]
    return _ZSH.replace("ROOT", arguments(root, f":command:(({names}))")).replace("CASES", "\n".join(cases))


def fish(root: Command, commands: list[Command]) -> str:
    def offer(values: Values) -> str:
        return f"{'-F' if values.files else '-f'} -a {quote(values.words.removeprefix('$'))}"

    def rule(flag: Flag) -> str:
        names = " ".join(f"-l {name[2:]}" if name[1] == "-" else f"-s {name[1]}" for name in flag.spellings)
        return f"{names} -d {quote(flag.help)}{'' if flag.values is None else ' -r ' + offer(flag.values)}"

    lines = ["-f", *(f"-n __fish_use_subcommand {rule(flag)}" for flag in root.flags)]
    for command in commands:
        inside = f"'contains -- {command.name} (commandline -opc)[2]'"
        lines.append(f"-n __fish_use_subcommand -a {command.name} -d {quote(command.help)}")
        lines += [f"-n {inside} {text}" for text in (offer(command.argument), *map(rule, command.flags))]
    return "\n".join(f"complete -c hipfire {line}" for line in lines)


SCRIPTS = {"bash": bash, "zsh": zsh, "fish": fish}
