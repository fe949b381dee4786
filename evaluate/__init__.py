"""Judges a model on a user's own rows. It knows a family only through its decisions.

    evaluate    scores one model against labels
    compare     finds what two models decide differently
    calibrate   fits temperatures and thresholds, and writes a bundle that has them
    results     the values that these return

What they share:

    deciding    runs rows on a model
    labels      finds a row's labels, each of which `label_values` reads
    ledger      keeps one question's tallies, and resamples them
    intervals   confidence intervals
    scorecard   all that `evaluate` says of one question
    thresholds  what each of many thresholds would select
    temperatures  the temperature with the least log loss
    examples    keeps the few rows that are worth showing
    limits      minimums and maximums
"""
