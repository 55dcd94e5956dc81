"""Edge cases of the verdict and of `fix`, through the public API."""

import numpy as np
import onnx
import onnxruntime
import pytest

import whydiff

MATMUL = "g (float[16,64] x) => (float[16,64] y) { y = MatMul(x, w) }"
INTEGER_POW = "g (int64[N] x, int64[N] exponent) => (int64[N] y) { y = Pow(x, exponent) }"
DOUBLE_ADD = "g (double[16,64] x) => (double[16,64] y) { y = Add(x, x) }"


def parse_model(graph_text, **initializers):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18]>\n{graph_text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), k) for k, v in initializers.items())
    return model


def draw_normal(*shape, scale=1.0, seed=0):
    return (np.random.default_rng(seed).standard_normal(shape) * scale).astype(np.float32)


def run_model(model, feeds):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)


def diagnose_outputs(model, feeds, outputs, **options):
    return whydiff.diagnose(model, inputs=feeds, target=lambda _: outputs, **options)


def assert_diverges(report):
    assert not report.ok, whydiff.to_text(report)


X, W = draw_normal(16, 64), draw_normal(64, 64, scale=0.125, seed=1)


# False passes


def test_ignored_saved_reference_is_named():
    """The only saved output depends on a random operator, so it cannot be compared."""
    model = parse_model("g (float[16,64] x) => (float[16,64] y) { noise = RandomNormalLike(x)  y = Add(x, noise) }")
    report = whydiff.diagnose(model, inputs={"x": X}, target="onnxruntime", reference={"y": np.full_like(X, 1e6)})
    assert any("The reference's y was not compared" in note for note in report.notes)


def test_all_nan_target_and_reference_do_not_match_a_finite_model():
    outputs = {"y": np.full_like(X, np.nan)}
    assert_diverges(diagnose_outputs(parse_model(MATMUL, w=W), {"x": X}, outputs, reference=outputs))


def test_zeroed_small_sequence_item_diverges():
    """The same two tensors diverge when Concat joins them."""
    model = parse_model(
        """g (float[16,64] x) => (seq(float) y) {
            large = Mul(x, gain)  small = Mul(x, attenuation)  y = SequenceConstruct(large, small) }""",
        gain=np.float32(640),
        attenuation=np.float32(0.01),
    )
    large, small = run_model(model, {"x": X})[0]
    assert_diverges(diagnose_outputs(model, {"x": X}, {"y": [large, np.zeros_like(small)]}, precision="fp16"))


def test_confident_pixel_of_a_rounded_binary_mask_cannot_flip():
    """The probability is above 0.95. The same mask diverges when Greater computes it."""
    model = parse_model(
        """g (float[16,64] x) => (uint8[16,64] y) {
            probability = Sigmoid(x)  rounded = Round(probability)  y = Cast<to=2>(rounded) }"""
    )
    feeds = {"x": X * 4}
    (mask,) = run_model(model, feeds)
    mask.flat[X.argmax()] = 0
    assert_diverges(diagnose_outputs(model, feeds, mask, precision="fp16"))


@pytest.mark.parametrize("index", [9, -999])
def test_argmax_near_tie_permits_only_the_tied_indices(index):
    """Indices 0 and 1 of row 0 are tied. Index 9 has the lowest score, and -999 is out of range."""
    model = parse_model(
        "g (float[2000,10] x) => (int64[2000] y) { score = Mul(x, gain)  y = ArgMax<axis=1, keepdims=0>(score) }",
        gain=np.float32(1.1),
    )
    scores = draw_normal(2000, 10)
    scores[0, [0, 1, 9]] = 5, 5.000001, -5
    (labels,) = run_model(model, {"x": scores})
    labels[0] = index
    assert_diverges(diagnose_outputs(model, {"x": scores}, labels, precision="fp16"))


@pytest.mark.parametrize("layout", ["fourth_sample", "large_tensor"])
def test_onnxruntime_bug_does_not_match_its_own_reference(layout):
    """ONNX Runtime computes int64 Pow in float64, so 3**39 is 11 too small."""
    if layout == "fourth_sample":
        exponents = [np.array([exponent]) for exponent in (2, 3, 4, 39)]
    else:
        exponents = [np.where(np.arange(100_000) == 50_001, 39, 2)]
    samples = [{"x": np.full_like(exponent, 3), "exponent": exponent} for exponent in exponents]
    model = parse_model(INTEGER_POW)
    if 3**39 in run_model(model, samples[-1])[0].tolist():
        pytest.skip("This ONNX Runtime computes int64 Pow exactly.")
    assert_diverges(whydiff.diagnose(model, inputs=samples, target="onnxruntime"))


@pytest.mark.parametrize("error", [X @ W * np.float32(3e-4), np.float32(3e-4)], ids=["gain", "offset"])
def test_gain_or_offset_is_not_attributed_to_tf32(error):
    """The target is exact fp32 plus `error`, so its residual contains none of the TF32 pattern."""
    model = parse_model(MATMUL, w=W)
    assert_diverges(diagnose_outputs(model, {"x": X}, run_model(model, {"x": X})[0] + error))


def test_unrelated_noise_in_a_saved_reference_is_not_rounding():
    """Noise of 3e-4 in the target diverges, since it lacks the TF32 pattern."""
    reference = {"y": X @ W + draw_normal(16, 64, scale=1e-3, seed=9)}
    assert_diverges(diagnose_outputs(parse_model(MATMUL, w=W), {"x": X}, X @ W, reference=reference))


@pytest.mark.parametrize("value", [np.inf, 65504.0])
def test_overflow_in_a_model_without_a_mask_diverges(value):
    """Every expected value lies between 1e32 and 1e34, which fp32 holds."""
    model = parse_model("g (float[16,64] x) => (float[16,64] y) { y = Mul(x, x) }")
    assert_diverges(diagnose_outputs(model, {"x": (np.abs(X) + 1) * np.float32(1e16)}, np.full_like(X, value)))


def test_float64_model_computed_in_fp32_is_not_a_match():
    """Rounding these Unix timestamps to fp32 makes every output equal."""
    timestamps = 1.7e9 + X.astype(np.float64) * 10
    outputs = (2 * timestamps).astype(np.float32).astype(np.float64)
    assert np.unique(outputs).size == 1
    report = diagnose_outputs(parse_model(DOUBLE_ADD), {"x": timestamps}, outputs)
    assert report.verdict != "match", whydiff.to_text(report)


@pytest.mark.parametrize("scale", [1e200, 1e-200])
def test_negated_float64_output_diverges_at_extreme_magnitudes(scale):
    values = X.astype(np.float64) * scale
    assert_diverges(diagnose_outputs(parse_model(DOUBLE_ADD), {"x": values}, -2 * values))


@pytest.mark.parametrize("fault", ["off_by_one_with_atol_0", "returned_as_float64"])
def test_large_int64_outputs_are_compared_exactly(fault):
    model = parse_model("g (int64[4] x) => (int64[4] y) { y = Identity(x) }")
    values = 2**60 + np.arange(4)
    outputs, options = (values + 1, {"atol": 0}) if fault.startswith("off") else (values.astype(np.float64), {})
    assert_diverges(diagnose_outputs(model, {"x": values}, outputs, **options))


# Unsafe fixes


@pytest.mark.parametrize("evidence", ["duplicate_samples", "zero_samples", "unrelated_quantizer"])
def test_fix_does_not_narrow_a_range_on_one_distinct_sample(evidence, tmp_path):
    inputs, outputs, nodes = "float[16,64] x", "float[16,64] y", ""
    sample = {"x": X * np.float32(0.3)}
    initializers = {"scale": np.float32(1), "zero": np.int8(0), "w": W}
    if evidence == "unrelated_quantizer":
        inputs, outputs = f"{inputs}, float[16,64] v", f"{outputs}, float[16,64] u"
        nodes = "p = QuantizeLinear(v, v_scale, zero)  e = DequantizeLinear(p, v_scale, zero)  u = MatMul(e, w)"
        samples, initializers["v_scale"] = [{**sample, "v": X}], np.float32(0.03)
    else:
        samples = [sample] + [sample if evidence == "duplicate_samples" else {"x": np.zeros_like(X)}] * 23
    model = parse_model(
        f"""g ({inputs}) => ({outputs}) {{
            q = QuantizeLinear(x, scale, zero)  d = DequantizeLinear(q, scale, zero)  y = MatMul(d, w)  {nodes} }}""",
        **initializers,
    )
    report = whydiff.fix(model, tmp_path / "fixed.onnx", inputs=samples, target="emulate")
    assert not [change for change in report.fix.constants if change.name == "scale" and change.after < change.before]


def test_fix_names_a_changed_per_channel_epsilon(tmp_path):
    model = parse_model(
        """g (float[16,64] x) => (float[16,64] y) {
            square = Mul(x, x)  guarded = Add(square, epsilon)  root = Sqrt(guarded)  y = Div(x, root) }""",
        epsilon=np.full(64, 1e-12, np.float32),
    )
    path = tmp_path / "fixed.onnx"
    report = whydiff.fix(model, path, inputs={"x": X + np.sign(X)}, target="emulate", precision="fp16")
    written = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer}
    assert [(change.name, change.after) for change in report.fix.constants] == [("epsilon", written["epsilon"][0])]


# False alarms


def test_one_ulp_argmax_tie_is_not_an_unexplained_difference():
    """Two logits of row 0 differ by one fp32 ulp, and the target selects the other one."""
    model = parse_model("g (float[100,10] x) => (int64[100] y) { a = Softmax(x)  y = ArgMax<axis=1, keepdims=0>(a) }")
    logits = draw_normal(100, 10)
    logits[0, :2] = 5, np.nextafter(np.float32(5), np.float32(6))
    (labels,) = run_model(model, {"x": logits})
    labels[0] = 1 - labels[0]
    report = diagnose_outputs(model, {"x": logits}, labels)
    assert report.ok or [finding.cause for finding in report.findings] == ["discontinuity"], whydiff.to_text(report)


def test_rare_bernoulli_event_is_attributed_to_the_random_operator():
    """With p = 0.01, a draw of 1 is valid. Both of whydiff's seeds draw 0."""
    model = parse_model("g (float[1] x) => (float[1] y) { y = Bernoulli(x) }")
    report = diagnose_outputs(model, {"x": np.float32([0.01])}, np.float32([1]))
    assert [finding.cause for finding in report.findings] == ["nondeterminism"]
