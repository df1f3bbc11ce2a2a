"""Replace the control characters in untrusted text, so that it is safe to write to a terminal."""

_CONTROL_PICTURES = 0x2400
_REPLACEMENTS: dict[int, str] = {
    **{code: chr(_CONTROL_PICTURES + code) for code in range(0x20) if chr(code) not in "\t\n"},
    0x0D: "",  # so that CRLF reads as a line break, and a lone CR cannot overwrite a line
    0x7F: "\N{SYMBOL FOR DELETE}",
    **dict.fromkeys(range(0x80, 0xA0), "\N{REPLACEMENT CHARACTER}"),
}


def neutralise(text: str) -> str:
    """Show control characters as symbols. It keeps no state, so a sequence split across pieces is safe."""
    return text.translate(_REPLACEMENTS)
