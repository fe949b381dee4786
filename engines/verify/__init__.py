"""Compares a bundle with frozen tensors, and returns a `Verification`.

    verify      the order of the checks, and the verdict
    targets     what is verified: CPU graphs, FP32 twins, BF16 graphs, INT8 graphs, engines
    results     the values that all of these return

Checks, each a function that yields `Check` values, which the command line and the reports show as they are:

    integrity   on the files, and the GPU qualification
    calibration on the settings that `s1rt calibrate` wrote
    judge       on a target's whole chain, from tokens to answers
    int8        on each INT8 product, against an emulation, and that against FP32
    device      on real engines: each alone, and passes of every size
    kernels     on the kernels' source, in Triton's interpreter

What they run:

    cases       frozen requests, planned and packed by the bundle's own runtime
    coverage    passes that reach every head and bucket
    run         runs graphs on many passes
    emulation   runs engine graphs on the CPU
    taps        makes a graph put out values from inside it
    expected    what each engine should give for the emulation's inputs

How they judge, as pure functions:

    compare     two tensors under a frozen gate
    alone       one engine's output against one layer's rounding
    answers     two responses, or two decisions
"""
