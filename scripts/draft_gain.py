"""What confidence and long copies gain on the built-in model, priced by Flash-Next's published cost tables.

The drafts and verdicts are real. No clock is read, so the figures depend only on the build and on
the version of Python, whose library gives the prompts.
"""

import argparse
import inspect
import pkgutil
import random
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from hipfire_cli.decoding.costs import CostTable
from hipfire_cli.decoding.speculator import Speculator
from hipfire_cli.decoding.verification import Verifier
from hipfire_cli.drafters.head import HeadDrafter
from hipfire_cli.engine import Engine, Options
from hipfire_cli.settings import Settings

TABLES = {
    "Strix Halo": CostTable.from_line(30.5, 6.9, 0.0, "published"),
    "R9700": CostTable.from_line(30.3, 14.8, 0.0, "published"),
}
# Whether drafts end by their confidence, and the longest copy.
POLICIES = {
    "neither": (False, 3),
    "confidence": (True, 3),
    "long copies": (False, None),
    "both": (True, None),
}
# The model learnt from the standard library. Constants are chosen on "tuning", and "report" is published.
FUNCTIONS = {
    "report": """base64.b64encode cmd.Cmd.parseline calendar.monthrange colorsys.rgb_to_hls copy.copy
        filecmp.cmp fnmatch.filter ftplib.parse257 getopt.do_shorts glob.escape gettext.install
        linecache.getlines mimetypes.add_type pydoc.stripid quopri.unhex shlex.quote shutil.copymode
        statistics.median string.capwords tempfile.mkdtemp textwrap.shorten tokenize.open uuid.uuid5
        zipfile.is_zipfile""",
    "tuning": """ast.get_docstring base64.b16decode cmd.Cmd.onecmd calendar.leapdays dis.pretty_flags
        colorsys.hsv_to_rgb difflib.restore fnmatch.fnmatch ftplib.parse229 getpass.getuser
        gzip.decompress pickle.decode_long html.escape inspect.cleandoc locale.atof optparse.check_choice
        pydoc.splitdoc platform.node sched.scheduler.cancel shutil.copyfileobj statistics.median_low
        tarfile.nts traceback.format_stack webbrowser.register""",
}
SEEDS = 3
REPLY_TOKENS = 256


@dataclass
class Spent:
    tokens: int = 0
    cost: float = 0.0  # in AR steps
    unsent: int = 0


def requests(names: str) -> Iterator[tuple[str, str, Options]]:
    """Each function is written from its summary, rewritten under a new name, and written with sampling."""
    for index, name in enumerate(names.split()):
        function = pkgutil.resolve_name(name)
        source = textwrap.dedent(inspect.getsource(function))
        summary = (inspect.getdoc(function) or name).splitlines()[0]
        write = f"Write {function.__name__}: {summary}"
        rewrite = f"{source}\n\n{source.splitlines()[0].replace('def ', 'def new_')}\n"
        yield "writing", write, Options(temperature=0, think=False)
        yield "rewriting", rewrite, Options(temperature=0, raw=True, max_tokens=128)
        for seed in range(SEEDS * index, SEEDS * (index + 1)):
            yield "sampled", write, Options(think=False, seed=seed)


def add_reply(
    engine: Engine, speculator: Speculator, prompt: str, options: Options, spent: Spent, confidence: bool
) -> None:
    request, loaded, sequence = engine.request(prompt, options), engine.loaded, engine.scheduler.claim()
    strategy = speculator.strategy("auto", None, fixed=False, sampled=request.sampler.temperature > 0)
    verifier = Verifier(request.sampler, random.Random(options.seed).random)
    loop = speculator.loop(sequence, strategy, verifier, by_table=True, confidence=confidence)
    loop.begin(request.prompt.ids)
    while loop.unread:
        loop.read()
    end = len(sequence.tokens) + (options.max_tokens or REPLY_TOKENS)
    while room := end - len(sequence.tokens):
        proposal = loop.propose(room)
        window = loop.settle(proposal, *loaded.runner.candidates(proposal.span))
        stops = [at for at, token in enumerate(window.emitted, 1) if token in loaded.tokenizer.stop_ids]
        spent.tokens += min(stops, default=len(window.emitted))
        spent.cost += speculator.table.break_even(len(window.drafts))
        spent.unsent += window.unsent
        if stops:
            break


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", choices=FUNCTIONS, default="report")
    parser.add_argument("--policies", nargs="+", choices=POLICIES, default=list(POLICIES))
    parser.add_argument("--at-once", action="store_true", help="as if the head made all its drafts together")
    arguments = parser.parse_args()
    with Engine("flash-next:tiny", device="cpu", context=2048, threads=1, settings=Settings()) as engine:
        loaded, drafter = engine.loaded, engine.loaded.speculator.drafter
        assert isinstance(drafter, HeadDrafter)
        drafter = HeadDrafter(drafter.head, loaded.runner, chained=arguments.at_once)
        print(
            "Tokens for an AR step's cost. 'charged' is 'all' with a draft step added for each unsent draft."
        )
        for card, table in TABLES.items():
            for policy in arguments.policies:
                confidence, longest = POLICIES[policy]
                speculator = Speculator(loaded.runner, drafter, table, Settings(ngram_max=longest))
                kinds: dict[str, Spent] = defaultdict(Spent)
                for kind, prompt, options in requests(FUNCTIONS[arguments.prompts]):
                    add_reply(engine, speculator, prompt, options, kinds[kind], confidence)
                print(f"{card:11}{policy:12}", summary(kinds, drafter.step_cost), flush=True)


def summary(kinds: dict[str, Spent], step_cost: float) -> str:
    """'all' is for an equal number of tokens of each kind."""
    rates = {kind: spent.tokens / spent.cost for kind, spent in kinds.items()}
    for name, price in ("all", 0.0), ("charged", step_cost):
        costs = [(spent.cost + price * spent.unsent) / spent.tokens for spent in kinds.values()]
        rates[name] = len(costs) / sum(costs)
    return "  ".join(f"{name} {rate:.3f}" for name, rate in rates.items())


if __name__ == "__main__":
    main()
