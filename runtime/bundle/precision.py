"""The arithmetic that a graph computes in."""

from enum import StrEnum


class Precision(StrEnum):
    """That of the large matrix products. Finest first. Graphs and backends each have one."""

    FP32 = "fp32"
    BF16 = "bf16"
    INT8 = "int8"
