"""The mixers of the published models: the first layer's delta rule, the others', and attention."""

from s1rt.runtime.bundle.manifest import Mixer


def _model(value_heads, query_heads, key_heads):
    return (
        Mixer("delta_rule", value_heads, 16, 128, 128, 4, fp32_input=True),
        Mixer("delta_rule", value_heads, 16, 128, 128, 4),
        Mixer("attention", query_heads, key_heads, 256, 256),
    )


PUBLISHED = {"0.8B": _model(16, 8, 2), "9B": _model(32, 16, 4)}  # 4B has the mixers of 9B
TINY_ATTENTION = Mixer("attention", 2, 1, 16, 16)
