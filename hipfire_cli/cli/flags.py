"""The flags that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

from hipfire_cli.settings import Spec

MODEL = "Model"
PROMPT = "Prompt"
SAMPLING = "Sampling"
SPECULATION = "Speculation"
OUTPUT = "Output"

MODEL_HELP = "A GGUF path, a built-in name such as smollm2:360m or flash-next:tiny, or owner/repo:quant."

Model = Annotated[str | None, Option("-m", "--model", help=MODEL_HELP, rich_help_panel=MODEL)]
Device = Annotated[
    str | None, Option(help="auto, hip, cuda or cpu; hip:1 picks a card.", rich_help_panel=MODEL)
]
Context = Annotated[
    int | None,
    Option(
        "-c",
        "--context",
        "--ctx-size",
        help="Context in tokens. By default the trained length, reduced to fit memory.",
        rich_help_panel=MODEL,
    ),
]
Threads = Annotated[int | None, Option(help="Threads of the CPU back end.", rich_help_panel=MODEL)]
Draft = Annotated[
    str | None,
    Option(help="An MTP sidecar, or a smaller model with the same vocabulary.", rich_help_panel=MODEL),
]

Temperature = Annotated[
    float | None,
    Option("-t", "--temperature", "--temp", help="From 0 (greedy) to 2.", rich_help_panel=SAMPLING),
]
TopK = Annotated[
    int | None, Option(help="Keep this many candidates, at most 64; 0 keeps 64.", rich_help_panel=SAMPLING)
]
TopP = Annotated[
    float | None, Option(help="Keep the likeliest tokens up to this mass.", rich_help_panel=SAMPLING)
]
MinP = Annotated[
    float | None, Option(help="Drop tokens under this share of the likeliest.", rich_help_panel=SAMPLING)
]
Seed = Annotated[int | None, Option(help="Make a sampled reply repeatable.", rich_help_panel=SAMPLING)]
RepeatPenalty = Annotated[
    float | None, Option(help="Scale down the logits of recent tokens; 1 is none.", rich_help_panel=SAMPLING)
]
PresencePenalty = Annotated[
    float | None, Option(help="Subtract this from each recent token's logit.", rich_help_panel=SAMPLING)
]
FrequencyPenalty = Annotated[
    float | None, Option(help="Subtract this for each recent appearance.", rich_help_panel=SAMPLING)
]
PenaltyWindow = Annotated[
    int | None,
    Option(
        "--penalty-window",
        "--repeat-last-n",
        help="How many tokens count as recent: 128 by default, 0 for no penalties.",
        rich_help_panel=SAMPLING,
    ),
]

Drafter = Annotated[
    Spec | None,
    Option(
        help="The drafter. auto takes --draft, else the MTP head, else n-grams.", rich_help_panel=SPECULATION
    ),
]
MtpK = Annotated[
    int | None, Option(help="Most drafts in a window: 1 to 7, 3 by default.", rich_help_panel=SPECULATION)
]
FIXED_DEPTH_HELP = "Always draft --mtp-k tokens: no chooser, takeover or floor."

Plot = Annotated[Path | None, Option(help="Also draw the chart to this .svg file.", rich_help_panel=OUTPUT)]
Json = Annotated[bool, Option("--json", help="Print one line of JSON.", rich_help_panel=OUTPUT)]
Quiet = Annotated[
    bool,
    Option("-q", "--quiet", help="Hide reasoning, progress and statistics.", rich_help_panel=OUTPUT),
]
