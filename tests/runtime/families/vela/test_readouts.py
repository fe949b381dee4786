import numpy as np

from s1rt.runtime.families.vela.readouts import AXIS_LIMITS, OptionReadout, SpanReadout


def lists(arrays):
    return {name: (array.dtype.name, array.tolist()) for name, array in arrays.items()}


def test_options_make_one_joinable_call():
    (call,) = OptionReadout(np.int32([4, 9]), 12, in_set=True).calls()
    assert (call.graph, call.batchable) == ("candidate", True)
    assert lists(call.rows) == {"entry_rows": ("int32", [4, 9]), "query_rows": ("int32", [12, 12])}
    assert lists(call.inputs) == {"in_set": ("float32", [1, 1])}


def test_a_token_shared_by_words_is_scored_once_and_weighs_once_per_word():
    readout = SpanReadout("span_broad", np.int32([20, 20, 20, 23]), np.int32([[3, 4], [7, 10]]))
    (call,) = readout.calls()
    assert (call.graph, call.batchable) == ("span_broad", False)
    assert lists(call.rows) == {
        "word_rows": ("int32", [20, 23]),
        "label_rows": ("int32", [3, 4, 7, 8, 9, 10]),
    }
    assert lists(call.inputs) == {
        "word_weights": ("float32", [0.75, 0.25]),
        "label_owner": ("int32", [0, 0, 1, 1, 1, 1]),
        "label_row_weights": ("float32", [0.5, 0.5, 0.25, 0.25, 0.25, 0.25]),
        "label_slots": ("int32", [0, 1]),
        "label_weights": ("float32", [0.5, 0.5]),
        "pair_words": ("int32", [0, 0, 1, 1]),
        "pair_labels": ("int32", [0, 1, 0, 1]),
    }
    assert readout.logits([np.float32([1, 2, 3, 4])]).tolist() == [[1, 2], [1, 2], [1, 2], [3, 4]]


def test_a_single_label_is_not_centred():
    (call,) = SpanReadout("span_router", np.int32([9]), np.int32([[3, 4]])).calls()
    assert call.inputs["label_weights"].tolist() == [0]


def test_many_pairs_are_tiled_over_calls_that_share_the_rest():
    words, labels = np.arange(600, dtype=np.int32), np.arange(255, dtype=np.int32)
    readout = SpanReadout("span_router", words + 1000, np.column_stack((labels, labels)))
    calls = readout.calls()
    assert [len(call.inputs["pair_words"]) for call in calls[:-1]] == [AXIS_LIMITS["pairs"]] * 2
    assert calls[0].rows["word_rows"] is calls[2].rows["word_rows"]
    assert calls[0].inputs["word_weights"] is calls[2].inputs["word_weights"]
    outputs = [np.float32(1000 * call.inputs["pair_words"] + call.inputs["pair_labels"]) for call in calls]
    assert np.array_equal(readout.logits(outputs), 1000 * words[:, None] + labels)
