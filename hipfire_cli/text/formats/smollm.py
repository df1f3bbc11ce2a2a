"""SmolLM3's markup: Qwen's JSON calls, and one line break after reasoning.

Its template shows neither the calls of earlier turns nor their reasoning, so the repairs write both.
"""

from hipfire_cli.text.formats.qwen import QwenJson


class SmolLM(QwenJson):
    template_sign = "xml_tools"
    reasoning = QwenJson.reasoning._replace(gap="\n")
