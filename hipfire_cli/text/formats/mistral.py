"""Mistral's turns, which end in [/INST]."""

from hipfire_cli.text.formats.qwen import QwenJson


class Mistral(QwenJson):
    template_sign = "[/INST]"

    def leads_with_space(self, prompt: str) -> bool:
        return prompt.endswith("[/INST]")
