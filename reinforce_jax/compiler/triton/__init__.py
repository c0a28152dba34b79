"""Triton kernels generated from JAX functions. Nothing here knows an environment or a network.

`kernel.Kernel` is the entry point. It traces a function of one lane, such as one episode, and `translator` turns
the jaxpr into source in which every operation acts on a block of lanes. Only `launch` and `interpreter` import Triton.
"""
