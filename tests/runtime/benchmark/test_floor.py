import onnx

from s1rt.runtime.benchmark import floor

PRODUCT = f"""
<ir_version: 10, opset_import: ["": 21]>
product (float[{floor._ROWS}, {floor._INNER}] x) => (float[{floor._ROWS}, {floor._COLUMNS}] y)
<int64[2] shape = {{{floor._INNER}, {floor._COLUMNS}}}> {{
    w = ConstantOfShape<value = float[1] {{0.5}}>(shape)
    y = MatMul(x, w)
}}
"""


def test_the_stored_graph_is_the_product_that_the_rate_is_computed_for():
    assert onnx.load(floor._PRODUCT) == onnx.parser.parse_model(PRODUCT)
