"""Writes a model that normalises audio features over their true length, and two sets of inputs."""

import numpy as np
import onnx

rng = np.random.default_rng(0)
weights = {"w_head": rng.normal(0, 0.1, (100, 8)), "bias": np.full(8, 0.05), "frames": np.arange(100)}
weights |= {"one": np.array(1), "epsilon": np.array(1e-6)}

model = onnx.parser.parse_model("""
<ir_version: 8, opset_import: ["": 17]>
standin (float[2, 16, 100] audio, int64[2] length) => (float[2, 16, 8] encoded) {
    power = Mul(audio, audio)
    shifted = Add(power, one)
    features = Log(shifted)
    time = Constant<value_ints = [2]>()
    inner = Constant<value_ints = [1, 2]>()
    lengths = Cast<to = 1>(length)
    count = Unsqueeze(lengths, inner)
    valid = Less(frames, count)
    mask = Cast<to = 1>(valid)
    masked = Mul(features, mask)
    total = ReduceSum(masked, time)
    mean = Div(total, count)
    offset = Sub(features, mean)
    centred = Mul(offset, mask)
    squares = ReduceSumSquare<axes = [2]>(centred)
    variance = Div(squares, count)
    deviation = Sqrt(variance)
    guarded = Add(deviation, epsilon)
    normalised = Div(centred, guarded)
    head = MatMul(normalised, w_head)
    encoded = Add(head, bias)
}""")
model.graph.initializer.extend(onnx.numpy_helper.from_array(a.astype(np.float32), name) for name, a in weights.items())
for node in model.graph.node:
    node.name = node.output[0]
onnx.save(model, "model.onnx")
np.save("w_head.npy", weights["w_head"])
audio = rng.normal(0, 3, (2, 16, 100)).astype(np.float32)
np.savez("noise.npz", audio=audio, length=np.array([1, 1]))
np.savez("speech.npz", audio=audio, length=np.array([100, 73]))
