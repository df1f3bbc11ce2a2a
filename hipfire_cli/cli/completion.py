"""`hipfire completion`. A shell's script only passes the words typed so far to `hipfire _complete`."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from typer import Argument, Context

# In each script, file names are offered when hipfire offers nothing.
_SCRIPTS = {
    "bash": r"""
_hipfire() {
    local words candidate typed=${COMP_LINE:0:COMP_POINT}
    # COMP_WORDS would split a word at : and =, and bash replaces only the last part, which is $2.
    read -a words <<< "$typed"
    [[ $typed == *[[:space:]] ]] && words+=("")
    local word=${words[${#words[@]}-1]}
    COMPREPLY=()
    while IFS=$'\t' read -r candidate _; do
        COMPREPLY+=("${candidate:${#word}-${#2}}")
    done < <("${1/#\~/$HOME}" _complete -- "${words[@]:1}" 2>/dev/null)
}
complete -o default -F _hipfire hipfire
""",
    "zsh": r"""
#compdef hipfire
_hipfire() {
    local -a candidates=(${(f)"$(${~words[1]} _complete -- "${(@Q)words[2,CURRENT]}" 2>/dev/null)"})
    candidates=("${(@)candidates//:/\\:}")
    candidates=("${(@)candidates/$'\t'/:}")
    _describe hipfire candidates || { compset -P '--*='; _files }
}
if [[ $funcstack[1] == _hipfire ]]; then _hipfire; else compdef _hipfire hipfire; fi
""",
    "fish": r"""
function __hipfire_complete
    set -l words (commandline -opc) (commandline -ct)
    $words[1] _complete -- $words[2..] 2>/dev/null
    or __fish_complete_path (commandline -ct | string replace -r -- '^--[^=]*=' '')
end
complete -c hipfire -f -a '(__hipfire_complete)'
""",
}
_TAKE_A_MODEL = ("model", "models", "draft")
_SUGGESTIONS = {"device": ("auto", "hip", "cuda", "cpu"), "reasoning_effort": ("xhigh", "medium", "low")}


def completion(shell: Annotated[Literal["bash", "zsh", "fish"], Argument(help="The shell.")]) -> None:
    """Print the script that makes a shell complete commands, flags and model names.

    Examples:
        eval "$(hipfire completion bash)"
        hipfire completion bash > ~/.local/share/bash-completion/completions/hipfire
        hipfire completion zsh > ~/.zfunc/_hipfire
        hipfire completion fish > ~/.config/fish/completions/hipfire.fish
    """
    print(_SCRIPTS[shell].strip())


def complete(context: Context, words: list[str]) -> None:
    """Print what the last word could become, each with a tab and its help. Exit 1 if there is nothing."""
    *before, word = words
    root: Any = context.find_root().command
    offered: Mapping[str, str]
    if not before:
        commands = {name: command.help for name, command in root.commands.items() if not command.hidden}
        offered = _flags(root) if word.startswith("-") else commands
    else:
        command = root.commands.get(before[0])
        offered = _offer(command, before[-1], word) if command else {}
    matches = [name for name in offered if name.startswith(word)]
    for name in matches:
        print(name, *(offered[name] or "").splitlines()[:1], sep="\t")
    context.exit(0 if matches else 1)


def _offer(command: Any, previous: str, word: str) -> Mapping[str, str]:
    options = [parameter for parameter in command.params if parameter.param_type_name == "option"]
    valued = {flag: option for option in options if not option.is_flag for flag in option.opts}
    if previous in valued:
        return _values(valued[previous])
    flag, equals, _ = word.partition("=")
    if equals and flag in valued:
        return {f"{flag}={value}": text for value, text in _values(valued[flag]).items()}
    arguments = [parameter for parameter in command.params if parameter not in options]
    values = _values(arguments[0]) if arguments and not word.startswith("-") else {}
    return values or _flags(command)


def _flags(command: Any) -> dict[str, str]:
    return {
        flag: parameter.help
        for parameter in command.params
        for flag in (*parameter.opts, *parameter.secondary_opts)
        if flag.startswith("--")
    } | {"--help": "Show the flags and examples."}


def _values(parameter: Any) -> dict[str, str]:
    if parameter.name in _TAKE_A_MODEL:
        from hipfire_cli.weights.cards import cards

        return {name: card.description for name, card in cards().items()}
    choices = [item.value for item in parameter.shell_complete(None, "")]
    return dict.fromkeys(_SUGGESTIONS.get(parameter.name, choices), "")
