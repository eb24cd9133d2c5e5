"""Model definitions: one decoder, the layers that it is made of, and a module per family that assembles them.

A model computes nothing itself. Its `forward` describes a step by calling a back end's `Ops`.
"""
