"""A wave32 emulator for RDNA3 and RDNA4 code objects, behind a stand-in libamdhip64.so.

    hip-python > stand_in.cpp > runtime > scheduler > program > scalar, vector, packed, lanes, wmma, transfers

It interprets the listing that a code object was assembled from, with many waves in each NumPy operation.
Semantics follow AMD's RDNA3 and RDNA4 instruction set guides. Wait counts, hazards, caches and time are not
modelled. To add an arithmetic instruction, add a `define` line to scalar.py or vector.py.
"""
