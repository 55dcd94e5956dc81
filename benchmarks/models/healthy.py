"""Export healthy fp32 models of varied architecture, with seeded random weights and no download."""

import argparse
import os
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import timm
import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from benchmarks.models.files import parse_arguments
from benchmarks.models.samples import generate_image, generate_speech
from benchmarks.models.tracing import ExportSpec, Traceable, trace_module

VOCABULARY, LENGTH = 1000, 64
PROJECTIONS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.ConvTranspose2d, Conv1D)


class UNet(nn.Module):
    def __init__(self, outer: int, widths: list[int]):
        super().__init__()
        width, *deeper = widths
        self.down = nn.Sequential(nn.Conv2d(outer, width, 3, 2, 1), nn.GroupNorm(8, width), nn.SiLU())
        self.inner = UNet(width, deeper) if deeper else nn.Conv2d(width, width, 3, padding=1)
        self.up = nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(2 * width, outer, 3, padding=1), nn.SiLU())

    def forward(self, x):
        x = self.down(x)
        return self.up(torch.cat([x, self.inner(x)], 1))


class Recurrent(nn.Module):
    def __init__(self, kind: type[nn.RNNBase], **options):
        super().__init__()
        self.cells, self.head = kind(80, 256, batch_first=True, **options), nn.LazyLinear(40)

    def forward(self, x):
        return self.head(self.cells(x)[0])


class Detector(nn.Module):
    """A YOLO head: boxes in pixels and class scores near 0 share one tensor."""

    def __init__(self):
        super().__init__()
        self.backbone = timm.create_model("resnet18", features_only=True, out_indices=[2])
        self.head = nn.LazyConv2d(4 + 80, 3, padding=1)

    def forward(self, image):
        boxes, logits = self.head(self.backbone(image)[0]).flatten(2).split([4, 80], 1)
        return torch.cat([640 * boxes.sigmoid(), (2 * logits - 7).sigmoid()], 1)


def create_images(size: int) -> dict[str, torch.Tensor]:
    return {"image": torch.cat([torch.from_numpy(generate_image(size, seed)) for seed in range(2)])}


def create_vision_spec(name: str, size: int = 128, **options) -> ExportSpec:
    return ExportSpec(timm.create_model(name, num_classes=100, **options), create_images(size))


def create_mlp_spec(activation: type[nn.Module], *widths: int) -> ExportSpec:
    layers = [layer for width in widths[1:] for layer in (nn.LazyLinear(width), activation())]
    return ExportSpec(nn.Sequential(*layers[:-1]), {"x": torch.randn(32, widths[0])})


def create_recurrent_spec(kind: type[nn.RNNBase], **options) -> ExportSpec:
    return ExportSpec(Recurrent(kind, **options), {"x": torch.randn(2, 32, 80)})


def create_transformer(family: str, **config) -> nn.Module:
    config = transformers.AutoConfig.for_model(family, use_cache=False, **config)
    return transformers.AutoModel.from_config(config, attn_implementation="eager")


def create_text_spec(
    family: str, width: int = 256, layers: int = 3, ids: tuple[str, ...] = ("input_ids",), **config
) -> ExportSpec:
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": width // 64}
    module = create_transformer(family, vocab_size=VOCABULARY, bos_token_id=1, eos_token_id=2, **sizes, **config)
    inputs = {name: torch.randint(3, VOCABULARY, (2, LENGTH)) for name in ids}
    constant_inputs = {"attention_mask": torch.ones(2, LENGTH, dtype=torch.long)}
    return ExportSpec(module, inputs, ("last_hidden_state",), constant_inputs=constant_inputs)


def create_whisper_spec() -> ExportSpec:
    sizes = {"d_model": 384, "encoder_layers": 3, "decoder_layers": 0, "max_source_positions": 200}
    module = create_transformer("whisper", **sizes).encoder
    return ExportSpec(module, {"input_features": torch.randn(1, 80, 400)}, ("last_hidden_state",))


def create_wav2vec2_spec() -> ExportSpec:
    sizes = {"hidden_size": 384, "num_hidden_layers": 2, "intermediate_size": 1536, "conv_dim": [128] * 7}
    waveform = torch.from_numpy(generate_speech(1))[None]
    return ExportSpec(
        create_transformer("wav2vec2", **sizes), {"input_values": waveform / waveform.std()}, ("last_hidden_state",)
    )


EXPORT_SPECS = {
    "swin": partial(
        create_vision_spec, "swin_tiny_patch4_window7_224", 112, img_size=112, depths=(2, 2, 2), num_heads=(3, 6, 12)
    ),
    "densenet": partial(create_vision_spec, "densenet121", block_config=(3, 4, 6, 4)),
    "efficientnet": partial(create_vision_spec, "efficientnet_b0"),
    "mobilenet-v2": partial(create_vision_spec, "mobilenetv2_100"),
    "mobilenet-v3": partial(create_vision_spec, "mobilenetv3_small_100"),
    "resnet": partial(create_vision_spec, "resnet18"),
    "resnet-bottleneck": partial(create_vision_spec, "resnet26"),
    "resnext": partial(create_vision_spec, "resnext50_32x4d", layers=(1, 1, 1, 1)),
    "regnet": partial(create_vision_spec, "regnety_004"),
    "convnext": partial(create_vision_spec, "convnext_atto"),
    "detector": lambda: ExportSpec(Detector(), create_images(160)),
    "vgg": lambda: ExportSpec(timm.create_model("vgg11").features, create_images(64)),
    "unet": lambda: ExportSpec(UNet(3, [32, 64, 128]), create_images(64)),
    "vit": partial(create_vision_spec, "vit_tiny_patch16_224", img_size=128, depth=6),
    "vit-wide": partial(create_vision_spec, "vit_large_patch16_224", img_size=128, depth=1),
    "mixer": lambda: ExportSpec(timm.models.MlpMixer(0, img_size=128, num_blocks=3), create_images(128)),
    "poolformer": partial(create_vision_spec, "poolformer_s12"),
    "bert": partial(create_text_spec, "bert", layers=4, intermediate_size=1024),
    "bert-wide": partial(create_text_spec, "bert", width=1024, layers=1, intermediate_size=4096),
    "gpt2": partial(create_text_spec, "gpt2"),
    "gpt-neox": partial(create_text_spec, "gpt_neox", intermediate_size=1024),
    "llama": partial(create_text_spec, "llama", intermediate_size=704, num_key_value_heads=2),
    "llama-wide": partial(create_text_spec, "llama", width=1024, layers=1, intermediate_size=4096),
    "t5": partial(
        create_text_spec, "t5", layers=2, ids=("input_ids", "decoder_input_ids"), d_ff=1024, num_decoder_layers=2
    ),
    "whisper": create_whisper_spec,
    "wav2vec2": create_wav2vec2_spec,
    "lstm": partial(create_recurrent_spec, nn.LSTM, num_layers=2),
    "gru": partial(create_recurrent_spec, nn.GRU, bidirectional=True),
    "mlp-deep": partial(create_mlp_spec, nn.Tanh, *[256] * 10),
    "mlp-gelu": partial(create_mlp_spec, nn.GELU, 512, 2048, 1024, 64),
    "mlp-wide": partial(create_mlp_spec, nn.ReLU, 1024, 4096, 2048, 100),
}


def standardise_output(deviation: float, layer: nn.Module, _, output: torch.Tensor) -> torch.Tensor:
    factor = deviation / output.std()
    for parameter in layer.parameters():
        parameter *= factor
    return output * factor


@torch.no_grad()
def calibrate_weights(spec: ExportSpec) -> None:
    """Give activations a trained model's scale. With default initialisers, activations vanish."""
    hooks = []
    spec.module.eval()
    for name, layer in spec.module.named_modules():
        if isinstance(layer, PROJECTIONS):
            # T5 does not divide its attention scores, and relies on small queries instead.
            hooks.append(layer.register_forward_hook(partial(standardise_output, 0.125 if name.endswith(".q") else 1)))
        elif isinstance(layer, nn.Embedding):
            layer.weight.normal_()
        elif isinstance(layer, nn.BatchNorm2d):
            # A positive shift keeps most units active. Without it a deep random network is chaotic.
            layer.weight.uniform_(0.4, 0.8)
            layer.bias.normal_(0.6, 0.1)
            layer.train().momentum = 1.0
        for key, layer_scale in layer.named_parameters(recurse=False):
            if key in ("gamma", "scale"):
                layer_scale.uniform_(0.2, 0.5)
    Traceable(spec)(*spec.inputs.values())
    for hook in hooks:
        hook.remove()


def export_model(output_directory: Path, name: str) -> Path:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    spec, model = EXPORT_SPECS[name](), output_directory / f"{name}.onnx"
    calibrate_weights(spec)
    trace_module(spec, model)
    return model


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=min(16, os.cpu_count()), help="processes to export with")
    args = parse_arguments(parser, EXPORT_SPECS)
    with ProcessPoolExecutor(args.jobs) as pool:
        jobs = {name: pool.submit(export_model, args.output_directory, name) for name in args.names}
        for name, job in jobs.items():
            print(f"{name} failed: {job.exception()!r}" if job.exception() else job.result(), flush=True)
    return int(any(job.exception() for job in jobs.values()))


if __name__ == "__main__":
    raise SystemExit(main())
