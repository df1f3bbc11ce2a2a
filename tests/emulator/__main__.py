"""Run a command against an emulated card: python -m tests.emulator gfx1201 hipfire run --device hip ..."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from .scheduler import SCHEDULES
from .stand_in import Card, Machine, build

parser = argparse.ArgumentParser(prog="python -m tests.emulator", description=__doc__)
parser.add_argument("--schedule", choices=SCHEDULES, default="together", help="the order of a block's waves")
parser.add_argument("--allow-races", action="store_true", help="do not stop at a race in LDS")
parser.add_argument("--log", help="append each HIP call to this file as JSON")
parser.add_argument("target")
parser.add_argument("command", nargs=argparse.REMAINDER)
options = parser.parse_args()
if not options.command:
    parser.error("give a command to run")

machine = Machine([Card(options.target)], options.schedule, not options.allow_races, log=options.log)
with tempfile.TemporaryDirectory() as folder:
    environment = os.environ | machine.environment(build(Path(folder)))
    sys.exit(subprocess.run(options.command, env=environment).returncode)
