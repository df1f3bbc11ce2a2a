"""`hipfire completion`: what each command can be given, read from the commands themselves."""

from typing import Annotated, Any, Literal

from typer import Argument, Context

from hipfire_cli.cli.completion_scripts import SCRIPTS, Command, Flag, Values

_TAKE_A_MODEL = ("model", "models", "name", "draft")
_SUGGESTIONS = {"device": "auto hip cuda cpu", "reasoning_effort": "xhigh medium low"}
_STORED_MODELS = "$(hipfire list 2>/dev/null | sed '1d; s/ .*//')"
_HELP = Flag(("--help",), "Show the flags and examples.", None)


def completion(
    context: Context, shell: Annotated[Literal["bash", "zsh", "fish"], Argument(help="The shell.")]
) -> None:
    """Print the script that makes a shell complete commands, flags and model names.

    Save it where the shell looks, and again after an upgrade.

    Examples:
        eval "$(hipfire completion bash)"
        hipfire completion bash > ~/.local/share/bash-completion/completions/hipfire
        hipfire completion zsh > ~/.zfunc/_hipfire
        hipfire completion fish > ~/.config/fish/completions/hipfire.fish
    """
    root: Any = context.find_root().command
    print(SCRIPTS[shell](_described(root), [*map(_described, root.commands.values())]))


def _described(command: Any) -> Command:
    flags, argument = [], Values()
    for parameter in command.params:
        if parameter.param_type_name == "argument":
            argument = Values(_STORED_MODELS) if command.name == "rm" else _values(command, parameter)
        else:
            values = None if parameter.is_flag else _values(command, parameter)
            flags.append(Flag((*parameter.opts, *parameter.secondary_opts), parameter.help or "", values))
    return Command(command.name, (command.help or "").partition("\n")[0], [*flags, _HELP], argument)


def _values(command: Any, parameter: Any) -> Values:
    from hipfire_cli.hub.cards import cards

    if parameter.name in _TAKE_A_MODEL:
        return Values(" ".join(cards()), files=command.name != "pull")
    choices = " ".join(item.value for item in parameter.shell_complete(None, ""))
    takes_path = "pathlib.Path" in repr(command.callback.__annotations__[parameter.name])
    return Values(_SUGGESTIONS.get(parameter.name, choices), files=takes_path)
