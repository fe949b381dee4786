"""The arithmetic that a graph computes in."""

from enum import StrEnum


class Precision(StrEnum):
    """That of the large matrix products. Graphs and backends each have one, and it selects their gates."""

    FP32 = "fp32"
    BF16 = "bf16"
