"""A sandbox's process that takes time by the clock, and none of the processor's."""

import time

from hipfire_cli.system.child import answer_within


def serve(channel, most_bytes, seconds):
    answer_within(channel, lambda pause: time.sleep(pause) or "awake", most_bytes, seconds)
