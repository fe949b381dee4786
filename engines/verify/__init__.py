"""Compares a bundle with frozen tensors, and returns a `Verification`.

    verify      the order of the checks, and the verdict
    judge       checks on what the graphs compute
    integrity   checks on the files, and the GPU qualification
    targets     what is verified: CPU graphs, FP32 twins, BF16 graphs, engines
    cases       frozen requests, planned and packed by the bundle's own runtime
    run         runs one graph, and returns its outputs
    emulation   backends that run engine graphs on the CPU
    compare     the distance between two tensors, or two answers
    results     the values that all of these return

A new check is a function in `judge` or `integrity` that yields `Check` values. Call it from `verify`, or
from `judge.check_model` if it applies to each target. The command line and the reports need no change.
"""
