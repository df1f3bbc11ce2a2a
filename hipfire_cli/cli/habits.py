"""Rewrites a command line that was typed for llama.cpp or ollama, or says what to use instead.

It runs before the parser, which would read `-hf a/b` as `-h -f a/b`, and `-ngl 99` as `-n gl`.
"""

import os
import re
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from hipfire_cli.errors import ModelError, UsageError
from hipfire_cli.settings import Settings


def _table(rows: Mapping[str, str]) -> dict[str, str]:
    return {spelling: meaning for spellings, meaning in rows.items() for spelling in spellings.split()}


_RENAMED = _table(
    {
        "-hf -hfr --hf-repo -mu --model-url": "--model",
        "-md --model-draft --spec-draft-model -hfd -hfrd --hf-repo-draft --spec-draft-hf": "--draft",
        "--draft-max --spec-draft-n-max": "--mtp-k",
        "-sys --system-prompt": "--system",
        "-mm": "--mmproj",
        "-s": "--seed",
        "-ctk": "--cache-type-k",
        "-ctv": "--cache-type-v",
        "-j -jf --json-schema-file": "--json-schema",
        "--grammar-file": "--grammar",
        "-l": "--logit-bias",
        "--predict": "--max-tokens",
        "-r --reverse-prompt": "--stop",
        "-no-cnv --no-conversation": "--raw",
        "--hidethinking": "--quiet",
        "-np": "--parallel",
        "-cram": "--cache-ram",
        "--keepalive": "--keep-alive",
    }
)
_ALWAYS_ON = ("--jinja", "-st", "--single-turn", "--no-display-prompt")
_EXPERTS = (
    "Experts that do not fit the card stay in host memory, and the card caches them. "
    "--expert-cache sets its size."
)
_DEVICES = "--device picks devices, as in hip:1 or hip:0,hip:1, and --split gives each a number of layers."
_ADVICE = _table(
    {
        "-cnv --conversation -i --interactive -if -mli": "Use `hipfire chat`.",
        "-cmoe --cpu-moe -ncmoe --n-cpu-moe -ot --override-tensor": _EXPERTS,
        "-dev -mg --main-gpu -sm --split-mode -ts --tensor-split": _DEVICES,
        "-b --batch-size -ub --ubatch-size -fit --fit --mlock --no-mmap": "Leave it out: memory is planned.",
        "-tb --threads-batch": "--threads covers the prompt too.",
        "--parallel": "`serve`, `run --batch` and `bench` take it.",
        "-hff --hf-file": "Name the file by its type, as in -m owner/repo:Q4_K_M.",
        "-hft --hf-token": "Set HF_TOKEN.",
        "-sysf --system-prompt-file": 'Use --system "$(cat FILE)".',
        "-rea --reasoning": "Use --think, --no-think or --reasoning-effort.",
        "-mmu --mmproj-url": "Download the file, and name it with --mmproj.",
        "--no-mmproj": "Use --mmproj off.",
        "--format": "Use --json-schema, with '{}' for any JSON.",
        "--chat-template": "Save the template, and use --chat-template-file.",
        "--parse-special": "Set HIPFIRE_PARSE_SPECIAL=1, or use --raw.",
        "--verbose": "Statistics are shown unless you give -q, and --trace shows more.",
    }
)
_LAYERS = ("-ngl", "--gpu-layers", "--n-gpu-layers")
_FLASH_ATTENTION = ("-fa", "--flash-attn")
_ALL_LAYERS = 99
_THINKING = {"--think=true": "--think", "--think=false": "--no-think"}
_INPUTS = ("prompt_flag", "batch", "file", "ids", "against")  # of which the parser would keep the last
_LIKE_A_MODEL = re.compile(r"[\w.-]+[/:]\S+")
# A name with a version or a tag, such as llama3.2, gpt-oss:latest or hf.co/Qwen/Qwen3-8B-GGUF.
_VERSIONED = re.compile(r"(?=.*[\d:])(hf://)?[a-z]{2}[\w./@-]*(:[\w.-]+)?(?<=\w)", re.ASCII | re.IGNORECASE)


def rewritten(arguments: Sequence[str], parameters: Sequence[Any]) -> list[str]:
    """The arguments in hipfire's own flags. `parameters` are the command's, as the parser has them."""
    options = [one for one in parameters if one.param_type_name == "option"]
    own = {name: one for one in options for name in (*one.opts, *one.secondary_opts)}
    words, result, positions, given = deque(arguments), list[str](), list[int](), set[str]()
    while words and words[0] != "--":
        word = words.popleft()
        name, equals, value = word.partition("=")
        if word in _THINKING and name in own:
            result.append(_THINKING[word])
        elif name in (*_LAYERS, *_FLASH_ATTENTION) and "--context" in own:
            words.extendleft([value] if equals else [])
            result += _device_flags(name, words)
        elif name in own:
            option = own[name]
            if option.name in given and option.name in _INPUTS and not option.multiple:
                raise UsageError(f"{name} was given twice, and this command takes one.")
            given.add(option.name)
            result += [word, words.popleft()] if words and not (option.is_flag or equals) else [word]
        elif word == "-" or not word.startswith("-"):
            positions.append(len(result))
            result.append(word)
        elif _RENAMED.get(name) in own:
            words.appendleft(_RENAMED[name] + equals + value)
        elif not (name in _ALWAYS_ON and "--system" in own):
            _check_unknown(name, own)
            result += [word, words.popleft()] if words and _awaits_value(word, own) else [word]
    # `show` has an argument for the model, and `run` one for the prompt.
    takes = [one.name for one in parameters if one.param_type_name == "argument"]
    if positions and "--model" in own and own["--model"].name not in given and "name" not in takes:
        has_prompt = len(positions) > 1 or bool(given & {"prompt_flag", "batch"})
        if _is_model(result[positions[0]], for_certain=has_prompt or not takes):
            result.insert(positions[0], "--model")
    return [*result, *words]


def _device_flags(name: str, words: deque[str]) -> list[str]:
    """Takes the flag's value from `words`, and returns the flags of ours that mean the same."""
    if name in _FLASH_ATTENTION:
        value = words.popleft() if words and words[0] in ("on", "off", "auto", "1", "0") else "on"
        if value in ("off", "0"):
            raise UsageError(f"{name} {value} is not supported: attention is always fused. Leave it out.")
        return []
    value = words.popleft() if words else ""
    if value in ("all", "auto", "-1") or (value.isdecimal() and int(value[:9]) >= _ALL_LAYERS):
        return []
    return [f"--gpu-layers={value}"]


def _check_unknown(name: str, own: Mapping[str, Any]) -> None:
    if name in _ADVICE:
        raise UsageError(f"hipfire has no {name}. {_ADVICE[name]}")
    # Letters after -h, or after a flag that takes a number, are a longer flag and not a value.
    longer = re.fullmatch(r"-[hcnt][a-z-]+", name)
    if longer or name in _RENAMED:
        raise UsageError(f"No such option: {name}. See --help.")


def _awaits_value(word: str, own: Mapping[str, Any]) -> bool:
    """Whether short flags that are run together, as in `-qn 5`, end with one that takes the next word."""
    options = [own.get(f"-{letter}") for letter in word[1:]]
    return all(option and option.is_flag for option in options[:-1]) and not getattr(
        options[-1], "is_flag", True
    )


def _is_model(word: str, *, for_certain: bool) -> bool:
    """Whether a word names a model. `for_certain` says that it cannot be the prompt."""
    from hipfire_cli.hub.cards import parse_name, unknown_name

    is_gguf = word.lower().endswith(".gguf")
    if (is_gguf or for_certain) and os.path.lexists(word):
        return True
    if len(word.split()) != 1:
        return False
    home = Settings.from_environment().data_directory
    named, versioned = parse_name(word, home), _VERSIONED.fullmatch(word)
    if is_gguf or (named and (named.card or versioned or "://" in word)):
        return True
    if versioned and not for_certain:
        raise ModelError(f"{unknown_name(word, home)}. If it is the prompt, put -p before it")
    return for_certain and bool(versioned or _LIKE_A_MODEL.fullmatch(word))
