"""Hardware command queues: what is the same on every device.

A driver subclasses `Device`, `Queue`, `Encoder` and `Kernel`, and offers `probe(host) -> list[Candidate]`.
docs/queues.md states the contracts, and tests/conformance holds every device to them.
"""
