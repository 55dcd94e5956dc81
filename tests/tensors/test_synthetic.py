import numpy as np
import pytest

from whydiff.errors import UsageError
from whydiff.tensors import TensorSpec, generate_sample, parse_shapes, read_inputs


def spec(name, dtype, *shape, **options):
    return TensorSpec(name, np.dtype(dtype), shape, **options)


def test_text_encoder(same):
    names = ("attention_mask", "token_type_ids", "position_ids")
    specs = [spec("input_ids", "int64", "b", "s", index_limit=7), *(spec(name, "int64", None, None) for name in names)]
    feeds = generate_sample(specs, {"input_ids": (2, 50)})
    assert {value.shape for value in feeds.values()} == {(2, 50)}
    assert set(feeds["input_ids"].flat) == set(range(7))
    assert feeds["attention_mask"].all() and not feeds["token_type_ids"].any()
    assert (feeds["position_ids"] == np.arange(50)).all()
    same(generate_sample(specs, {"input_ids": (2, 50)}), feeds)
    assert (generate_sample(specs, {"input_ids": (2, 50)}, seed=1)["input_ids"] != feeds["input_ids"]).any()


@pytest.mark.parametrize("total", ["total_sequence_length", "past_sequence_length + 1", None])
@pytest.mark.parametrize("shapes", [{}, {"attention_mask": (1, 40)}, {"past_key_values.0.key": (1, 4, 5, 8)}])
def test_a_mask_covers_the_cache_and_the_new_tokens(total, shapes):
    specs = [
        spec("input_ids", "int64", "batch", "sequence_length"),
        spec("attention_mask", "int64", "batch", total),
        spec("position_ids", "int64", "batch", "sequence_length"),
        spec("past_key_values.0.key", "float16", "batch", 4, "past_sequence_length", 8),
    ]
    ids, mask, positions, cache = generate_sample(specs, shapes).values()
    assert mask.shape[1] == ids.shape[1] + cache.shape[2]
    assert positions[0, 0] == cache.shape[2]


def test_a_mask_as_long_as_the_tokens_leaves_the_cache_empty():
    specs = [spec("ids", "int64", 1, "s"), spec("mask", "bool", 1, "s"), spec("past", "float32", 1, 4, "p", 8)]
    assert generate_sample(specs, {})["past"].shape == (1, 4, 0, 8)


@pytest.mark.parametrize(
    ("input_spec", "shape"),
    [
        (spec("pixel_values", "float32", "batch", "num_channels", "height", "width"), (1, 3, 224, 224)),
        (spec("image", "uint8", None, None, None, 3), (1, 224, 224, 3)),
        (spec("input_values", "float32", "b", "sequence_length"), (1, 16000)),
        (spec("feats", "bfloat16", "B", "T", 80), (1, 200, 80)),
        (spec("x", "float32", "seq", "batch", 8), (32, 1, 8)),
        (spec("x", "float32"), ()),
    ],
)
def test_default_sizes(input_spec, shape):
    assert generate_sample([input_spec], {})[input_spec.name].shape == shape


def test_lengths_are_full():
    specs = [spec("audio_signal", "float32", None, 80, None), spec("length", "int64", None)]
    specs += [spec("targets", "int32", None, None), spec("target_length", "int32", None)]
    feeds = generate_sample(specs, {"audio_signal": (2, 80, 50), "targets": (2, 9)})
    assert (feeds["length"].tolist(), feeds["target_length"].tolist()) == ([50, 50], [9, 9])


def test_generated_inputs_always_fit_their_model(same):
    rng = np.random.default_rng(0)
    names = ["x", "input_ids", "mask", "past_key", "lengths", "position_ids", "type_ids", "sr", "use_cache"]
    types = ["float32", "bfloat16", "int64", "uint8", "int4", "bool", "object"]
    axes = [None, "a", "batch", "a + 1", 0, 1, 3]
    for _ in range(300):
        specs = [
            spec(str(name), rng.choice(types), *rng.choice(axes, rng.integers(4)), is_sequence=rng.random() < 0.1)
            for name in rng.choice(names, 4, replace=False)
        ]
        feeds = generate_sample(specs, {})
        samples = read_inputs(feeds, specs)
        same(samples[0], feeds)
        assert samples.notes == ()


@pytest.mark.parametrize(
    ("shapes", "cause"),
    [({"y": (1,)}, "not an input"), ({"x": (1, 4)}, "dynamic axes"), ({"x": (1 << 40, 3)}, "large")],
)
def test_shapes_that_do_not_fit(shapes, cause):
    with pytest.raises(UsageError, match=cause):
        generate_sample([spec("x", "float32", None, 3)], shapes)


def test_an_unknown_rank_needs_a_shape():
    specs = [TensorSpec("x", np.dtype("float32"), None), spec("mask", "bool", None, None)]
    assert generate_sample(specs, {"x": (2, 5)})["mask"].shape == (2, 5)
    with pytest.raises(UsageError, match="--shapes"):
        generate_sample(specs, {})


def test_parse_shapes():
    assert parse_shapes("a:1x3, 'b:0':8,c:scalar") == [{"a": (1, 3), "b:0": (8,), "c": ()}]
    sets = parse_shapes("x:1x10..10000,n:1..8")
    assert sets == [{"x": (1, 10 * 10**step), "n": (2**step,)} for step in range(4)]
    assert parse_shapes("x:0..1") == [{"x": (0,)}, {"x": (1,)}]


@pytest.mark.parametrize("text", ["", "1x3", "x:", "x:1x", "x:-1x3", "x:9..2", "x:1,x:2", "x:1,,y:2", "'x:1", "x:1.5"])
def test_malformed_shapes(text):
    with pytest.raises(UsageError, match="--shapes"):
        parse_shapes(text)
