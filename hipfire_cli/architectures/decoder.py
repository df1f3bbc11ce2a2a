"""What the families with one residual stream share: blocks, between an embedding and a final norm."""

from abc import ABC, abstractmethod

from hipfire_cli.architectures.layers import Block, load_norm
from hipfire_cli.architectures.loader import Keys, Loader
from hipfire_cli.architectures.network import HeadNetwork, Inputs
from hipfire_cli.architectures.rope import Rope
from hipfire_cli.architectures.sizes import Sizes
from hipfire_cli.backends.memory import Buffer
from hipfire_cli.ops.plan import Plan


class Decoder(ABC):
    streams = 1
    recurrent = False
    ngrams = None
    norms_in_place = False

    def __init__(self, load: Loader, s: Sizes, experts_used: int = 1) -> None:
        self.rope = Rope(Keys(load.file), load, s.head_size)
        self.embedding, self.output = load.vocabulary(s.width)
        self.output_norm = load_norm(load, s, "output_norm", in_place=self.norms_in_place)
        self.blocks = [self.load_block(load.block(index), index) for index in range(s.layers)]
        self.token_bytes = load.token_bytes(experts_used)

    @abstractmethod
    def load_block(self, load: Loader, index: int) -> Block: ...

    def load_head(self, load: Loader) -> HeadNetwork:
        raise Keys(load.file).refuse(f"an MTP head for {load.file.architecture} is not supported")

    def record(self, plan: Plan, inputs: Inputs, residual: Buffer) -> None:
        for block in self.blocks:
            block.record(plan, inputs, residual)

    def record_final(self, plan: Plan, residual: Buffer) -> Buffer:
        return self.output_norm(plan, residual)[0]
