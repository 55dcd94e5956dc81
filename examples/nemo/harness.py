"""A simulated harness around a finished engine: harness.py INPUTS.npz OUTPUTS.npz [--free-early].

The engine is correct, but rounds at other operations than ONNX Runtime does.
"""

import sys

import numpy as np

inputs = np.load(sys.argv[1])
audio, count = inputs["audio"], inputs["length"].reshape(-1, 1, 1)
if "--free-early" in sys.argv:
    audio = np.zeros_like(audio)

features, mask = np.log1p(audio.astype(np.float64) ** 2), np.arange(100) < count
mean = np.sum(features * mask, axis=2, keepdims=True) / count
centred = (features.astype(np.float32) - mean) * mask
deviation = np.sqrt(np.sum(centred**2, axis=2, keepdims=True) / count)
np.savez(sys.argv[2], encoded=(centred / (deviation + 1e-6) @ np.load("w_head.npy") + 0.05).astype(np.float32))
