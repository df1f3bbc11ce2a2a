"""`hipfire completion`: tab-completion scripts for bash, zsh and fish, generated from the commands.

A script holds every name itself, so that Tab need not wait for Python to start.
"""

import re
from pathlib import Path
from shlex import quote
from typing import Any, NamedTuple

import click


class Suggestions(NamedTuple):
    """What Tab offers. `words` are separated by spaces, or are a `$(command)` that prints them."""

    words: str = ""
    files: bool = False


class FlagSpec(NamedTuple):
    spellings: tuple[str, ...]
    help: str
    values: Suggestions | None


class CommandSpec(NamedTuple):
    name: str
    help: str
    flags: list[FlagSpec]
    argument: Suggestions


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


def _bash(root: CommandSpec, commands: list[CommandSpec]) -> str:
    """The script for bash. A case matches the command, the word before, and this word's first character."""

    def case(patterns: list[str], values: Suggestions) -> str:
        return f'        {"|".join(patterns)}) offers="{values.words}" files={"1" * values.files} ;;'

    def long_flags(command: CommandSpec) -> Suggestions:
        return Suggestions(
            " ".join(name for flag in command.flags for name in flag.spellings if name[1] == "-")
        )

    cases = [case(['" "*" -"'], long_flags(root))]
    cases.append(case(['" "*'], Suggestions(" ".join(command.name for command in commands))))
    for command in commands:
        for flag in command.flags:
            if flag.values is not None:
                cases.append(case([f'"{command.name} {name} "*' for name in flag.spellings], flag.values))
        cases.append(case([f'"{command.name} "*" -"'], long_flags(command)))
        cases.append(case([f'"{command.name} "*'], command.argument))
    return _BASH.replace("CASES", "\n".join(cases))


def _zsh(root: CommandSpec, commands: list[CommandSpec]) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"[\[\]:\\]", r"\\\g<0>", text)

    def action(values: Suggestions) -> str:
        return f"{{compadd -- {escaped(values.words)}{' || _files' * values.files}}}"

    def arguments(command: CommandSpec, positional: str) -> str:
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


def _fish(root: CommandSpec, commands: list[CommandSpec]) -> str:
    def offer(values: Suggestions) -> str:
        return f"{'-F' if values.files else '-f'} -a {quote(values.words.removeprefix('$'))}"

    def rule(flag: FlagSpec) -> str:
        names = " ".join(f"-l {name[2:]}" if name[1] == "-" else f"-s {name[1]}" for name in flag.spellings)
        return f"{names} -d {quote(flag.help)}{'' if flag.values is None else ' -r ' + offer(flag.values)}"

    lines = ["-f", *(f"-n __fish_use_subcommand {rule(flag)}" for flag in root.flags)]
    for command in commands:
        inside = f"'contains -- {command.name} (commandline -opc)[2]'"
        lines.append(f"-n __fish_use_subcommand -a {command.name} -d {quote(command.help)}")
        lines += [f"-n {inside} {text}" for text in (offer(command.argument), *map(rule, command.flags))]
    return "\n".join(f"complete -c hipfire {line}" for line in lines)


_SCRIPTS = {"bash": _bash, "zsh": _zsh, "fish": _fish}


_TAKE_A_MODEL = ("model", "models", "name", "draft", "drafts")
_SUGGESTIONS = {"device": "auto hip cuda cpu", "reasoning_effort": "xhigh medium low"}
_STORED_MODELS = "$(hipfire list 2>/dev/null | sed '1d; s/ .*//')"
_HELP = FlagSpec(("--help",), "Show the flags and examples.", None)


@click.argument("shell", type=click.Choice(list(_SCRIPTS)))
def completion(shell: str) -> None:
    """Print the script that makes a shell complete commands, flags and model names.

    Save it where the shell looks, and again after an upgrade.

    Examples:
        eval "$(hipfire completion bash)"
        hipfire completion bash > ~/.local/share/bash-completion/completions/hipfire
        hipfire completion zsh > ~/.zfunc/_hipfire
        hipfire completion fish > ~/.config/fish/completions/hipfire.fish
    """
    root: Any = click.get_current_context().find_root().command
    print(_SCRIPTS[shell](_described(root), [*map(_described, root.commands.values())]))


def _described(command: Any) -> CommandSpec:
    flags, argument = [], Suggestions()
    for parameter in command.params:
        if parameter.param_type_name == "argument":
            argument = Suggestions(_STORED_MODELS) if command.name == "rm" else _values(command, parameter)
        else:
            values = None if parameter.is_flag else _values(command, parameter)
            flags.append(FlagSpec((*parameter.opts, *parameter.secondary_opts), parameter.help or "", values))
    return CommandSpec(command.name, (command.help or "").partition("\n")[0], [*flags, _HELP], argument)


def _values(command: Any, parameter: Any) -> Suggestions:
    from hipfire_cli.hub.cards import cards

    if parameter.name in _TAKE_A_MODEL:
        return Suggestions(" ".join(cards()), files=command.name != "pull")
    choices = " ".join(getattr(parameter, "choices", None) or getattr(parameter.type, "choices", ()))
    takes_path = parameter.type.name == Path.__name__ or parameter.metavar in ("FILE", "DIR")
    return Suggestions(_SUGGESTIONS.get(parameter.name, choices), files=takes_path)
