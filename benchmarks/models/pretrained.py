"""Export pretrained fp32 models of many kinds, each with a realistic sample.

DETR and ResNet-18 need timm. The others need only torch and transformers.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import transformers

from benchmarks.models.files import parse_arguments, read_feeds
from benchmarks.models.samples import (
    FIRST_PARAGRAPH,
    SAMPLE_RATE,
    SECOND_PARAGRAPH,
    SENTENCES,
    generate_image,
    generate_speech,
)
from benchmarks.models.tracing import ExportSpec, Traceable, trace_module

LENGTH = 64
HIDDEN, LOGITS = ("last_hidden_state",), ("logits",)
T5, GPT2 = "google-t5/t5-small", "distilbert/distilgpt2"


def load_pretrained(kind: str, repo: str, **config) -> torch.nn.Module:
    loader = getattr(transformers, kind)
    return loader.from_pretrained(repo, dtype=torch.float32, attn_implementation="eager", **config).eval()


def tokenize_texts(repo: str, texts: list[str], padding: str | bool = "max_length") -> dict[str, torch.Tensor]:
    tokenize = transformers.AutoTokenizer.from_pretrained(repo)
    encoded = tokenize(texts, padding=padding, max_length=LENGTH, truncation=True, return_tensors="pt")
    return {key: encoded[key] for key in ("input_ids", "attention_mask")}


def create_text_encoder(kind: str, repo: str, texts: tuple[str, ...] = (FIRST_PARAGRAPH,)) -> ExportSpec:
    """Fed with embeddings, which keeps the vocabulary's table out of the file."""
    module, inputs = load_pretrained(kind, repo), tokenize_texts(repo, list(texts))
    embeddings = module.get_input_embeddings()(inputs.pop("input_ids"))
    return ExportSpec(module, {"inputs_embeds": embeddings, **inputs}, HIDDEN)


def create_gpt2_trunk(texts: tuple[str, ...] = (FIRST_PARAGRAPH,)) -> ExportSpec:
    """Three blocks. The model takes no mask, so each text runs on into a fixed sequel until the window is full."""
    module = load_pretrained("GPT2Model", GPT2, n_layer=3, use_cache=False)
    inputs = tokenize_texts(GPT2, [f"{text} {SECOND_PARAGRAPH} {SECOND_PARAGRAPH}" for text in texts], padding=False)
    embeddings = module.wte(inputs.pop("input_ids"))
    return ExportSpec(module, {"inputs_embeds": embeddings}, HIDDEN, opset=14, constant_inputs=inputs)


def create_audio_inputs(repo: str, seconds: float) -> dict[str, torch.Tensor]:
    extract = transformers.AutoFeatureExtractor.from_pretrained(repo)
    return dict(extract(generate_speech(seconds), sampling_rate=SAMPLE_RATE, return_tensors="pt"))


def create_whisper_encoder(repo: str) -> ExportSpec:
    return ExportSpec(load_pretrained("WhisperModel", repo).encoder, create_audio_inputs(repo, 12), HIDDEN, opset=14)


def create_speech_recogniser(repo: str) -> ExportSpec:
    return ExportSpec(load_pretrained("AutoModelForCTC", repo), create_audio_inputs(repo, 2.5), LOGITS)


def create_vision_model(kind: str, repo: str, outputs: tuple[str, ...], size: int = 224) -> ExportSpec:
    return ExportSpec(load_pretrained(kind, repo), {"pixel_values": torch.from_numpy(generate_image(size))}, outputs)


def create_timm_classifier(name: str) -> ExportSpec:
    import timm

    return ExportSpec(timm.create_model(name, pretrained=True), {"pixel_values": torch.from_numpy(generate_image(224))})


def create_encoder_decoder(repo: str) -> ExportSpec:
    module = load_pretrained("AutoModelForSeq2SeqLM", repo)
    answer = tokenize_texts(repo, ["The ferry was late because a lorry had stalled."], padding=False)["input_ids"]
    inputs = tokenize_texts(repo, [f"Summarize: {FIRST_PARAGRAPH}"])
    inputs["decoder_input_ids"] = module.prepare_decoder_input_ids_from_labels(answer)
    return ExportSpec(module, inputs, LOGITS, constant_inputs={"use_cache": False})


def create_text_classifier(repo: str) -> ExportSpec:
    inputs = tokenize_texts(repo, [FIRST_PARAGRAPH, SENTENCES[15], SENTENCES[27], SECOND_PARAGRAPH], padding="longest")
    axes = {name: {0: "batch", 1: "sequence"} for name in inputs} | {"logits": {0: "batch"}}
    return ExportSpec(load_pretrained("AutoModelForSequenceClassification", repo), inputs, LOGITS, dynamic_axes=axes)


EXPORT_SPECS = {
    "t5-small-encoder": partial(create_text_encoder, "T5EncoderModel", T5),
    "distilgpt2-trunk": create_gpt2_trunk,
    "whisper-tiny-encoder": partial(create_whisper_encoder, "openai/whisper-tiny"),
    "minilm": partial(create_text_encoder, "AutoModel", "sentence-transformers/all-MiniLM-L6-v2"),
    "resnet50": partial(create_vision_model, "AutoModelForImageClassification", "microsoft/resnet-50", LOGITS),
    "dinov2-small": partial(create_vision_model, "AutoModel", "facebook/dinov2-small", HIDDEN),
    "wav2vec2-base": partial(create_speech_recogniser, "facebook/wav2vec2-base-960h"),
    "flan-t5-small": partial(create_encoder_decoder, "google/flan-t5-small"),
    "distilbert-sst2": partial(create_text_classifier, "distilbert/distilbert-base-uncased-finetuned-sst-2-english"),
    "detr-resnet50": partial(
        create_vision_model,
        "AutoModelForObjectDetection",
        "facebook/detr-resnet-50",
        ("logits", "pred_boxes"),
        size=320,
    ),
    "resnet18": partial(create_timm_classifier, "resnet18.a1_in1k"),
}
WITH_SENTENCES = ("t5-small-encoder", "distilgpt2-trunk", "minilm")


def write_sentences(name: str, directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    batch = EXPORT_SPECS[name](texts=SENTENCES).inputs
    for row in range(len(SENTENCES)):
        np.savez(directory / f"{row:02}.npz", **{key: rows[row, None].numpy() for key, rows in batch.items()})


def verify_export(spec: ExportSpec, model: Path) -> None:
    """Delete an export that disagrees with PyTorch, so that no benchmark runs on it."""
    exported = onnxruntime.InferenceSession(model).run(None, read_feeds(model.with_suffix(".inputs.npz")))
    for actual, expected in zip(exported, Traceable(spec).eval()(*spec.inputs.values()), strict=True):
        error = torch.dist(torch.from_numpy(actual), expected) / expected.norm()
        if not error < 1e-3:
            model.unlink()
            raise RuntimeError(f"{model.name} is {error:.1e} away from PyTorch")


@torch.no_grad()
def export_model(output_directory: Path, name: str) -> Path:
    model = output_directory / f"{name}.onnx"
    if not model.exists():
        if name in WITH_SENTENCES:
            write_sentences(name, model.with_suffix(".sentences"))
        spec = EXPORT_SPECS[name]()
        trace_module(spec, model)
        verify_export(spec, model)
    return model


if __name__ == "__main__":
    args = parse_arguments(argparse.ArgumentParser(description=__doc__), EXPORT_SPECS)
    for name in args.names:
        print(export_model(args.output_directory, name), flush=True)
