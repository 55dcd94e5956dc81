"""ONNX Runtime as users deploy it: one provider, with the default optimisations."""
# ruff: noqa: SIM905

from collections.abc import Mapping, Sequence
from pathlib import Path

import onnxruntime

from whydiff.emulator.arithmetic import Arithmetic
from whydiff.errors import TargetError, UsageError
from whydiff.targets.build_settings import TargetRequest
from whydiff.targets.protocol import Adjustment, Target
from whydiff.targets.registry import INSTALL_ORT_GPU
from whydiff.targets.worker import NO_TF32, NO_TF32_ADVICE, RunnerTarget, digest_cpu_info, is_tf32_overridden
from whydiff.tensors.spec import Feeds

_NO_OPTIMIZATION = "graph_optimization_level = ORT_DISABLE_ALL"
_SUFFIX = "ExecutionProvider"
_CPU, _CUDA, _TENSORRT = (f"{name}{_SUFFIX}" for name in ("CPU", "CUDA", "Tensorrt"))
# As ONNX Runtime spells them: it ignores a name that it does not know.
REWRITE_RULES = tuple(
    """EliminateIdentity EliminateSlice UnsqueezeElimination EliminateDropout ExpandElimination CastElimination
    PreShapeNodeElimination NoopElimination DivMulFusion FuseReluClip GemmSumFusion GemmTransposeFusion NotWhereFusion
    ConvAddFusion ConvMulFusion ConvBNFusion Pad_Fusion MatMul_BatchNormalization_Fusion LabelEncoderFusion
    ClipQuantRewrite ReluQuantRewrite""".split()
)
TRANSFORMERS = tuple(
    """DoubleQDQPairsRemover ConstantSharing CommonSubexpressionElimination ConstantFolding MatMulAddFusion
    ReshapeFusion SliceConcatToSpaceToDepthFusion GeluFusionL1 LayerNormFusionL1 QDQPropagationTransformer
    WeightBiasQuantization WhereDummyDq TransposeOptimizer TransposeOptimizer_CPUExecutionProvider
    QDQS8ToU8Transformer QDQSelectorActionTransformer GemmActivationFusion MatMulIntegerToFloatFusion
    DynamicQuantizeMatMulFusion ConvActivationFusion GeluFusionL2 LayerNormFusionL2 SimplifiedLayerNormFusion
    AttentionFusion EmbedLayerNormFusion GatherSliceToSplitFusion GatherToSliceFusion MatmulTransposeFusion
    BiasGeluFusion GroupQueryAttentionFusion SkipLayerNormFusion BiasSkipLayerNormFusion FastGeluFusion
    QuickGeluFusion SwiGluFusion BiasSoftmaxFusion BiasDropoutFusion MatMulScaleFusion MatMulActivationFusion
    MatMulNBitsFusion GroupQueryAttentionPreNormFusion QDQFinalCleanupTransformer NchwcTransformer NhwcTransformer
    ConvAddActivationFusion FuseFp16InitializerToFp32NodeTransformer""".split()
)


def _resolve_provider(name: str) -> str:
    def abbreviate_provider(provider: str) -> str:
        return provider.lower().removesuffix(_SUFFIX.lower())

    available = onnxruntime.get_available_providers()
    for provider in available:
        if abbreviate_provider(provider) == abbreviate_provider(name):
            return provider
    install_hint = (
        INSTALL_ORT_GPU if abbreviate_provider(name) in ("cuda", "tensorrt") else "install a build that has it"
    )
    choices = ", ".join(map(abbreviate_provider, available))
    raise TargetError(f"This ONNX Runtime has no provider {name!r}, only {choices}. Choose one, or {install_hint}.")


class OnnxRuntime(RunnerTarget):
    files = ("onnxruntime_runner.py", "runner_support.py")

    def __init__(self, request: TargetRequest) -> None:
        super().__init__(request)
        self.provider = _resolve_provider(request.argument or "cpu")
        self.name = f"ONNX Runtime {onnxruntime.__version__} on {self.provider.removesuffix(_SUFFIX)}"
        # Other providers depend on devices and libraries that ONNX Runtime does not name.
        self.identity_is_complete = self.provider == _CPU
        self.tf32, self.is_optimizing = self.provider in (_CUDA, _TENSORRT), True
        self.disabled: tuple[str, ...] = ()

    @property
    def arithmetic(self) -> Arithmetic:  # type: ignore[override]
        return Arithmetic(
            tf32=self.tf32 and not is_tf32_overridden(self.environment),
            narrow_accumulators=self.provider == _TENSORRT,
            obeys_types=self.provider == _CUDA,
        )

    @property
    def settings(self) -> Mapping[str, str]:  # type: ignore[override]
        optimizers = f"all but {', '.join(self.disabled)}" if self.disabled else "all"
        enabled = optimizers if self.is_optimizing else "off"
        return {"TF32": "on" if self.arithmetic.tf32 else "off", "optimisers": enabled}

    def get_identity(self) -> object:
        return super().get_identity(), onnxruntime.get_build_info(), digest_cpu_info()

    def list_options(self) -> list[str]:
        switches = {"--no-tf32": not self.tf32 and self.provider == _CUDA, "--no-optimisers": not self.is_optimizing}
        disabled = (f"--disable={name}" for name in self.disabled)
        return [f"--provider={self.provider}", *(switch for switch, on in switches.items() if on), *disabled]

    def adjust(self, adjustment: Adjustment) -> Target | None:
        if adjustment == "no-tf32" and self.arithmetic.tf32:
            if self.provider == _CUDA:
                return self.copy_with(tf32=False, advice='the provider option {"use_tf32": "0"}')
            return self.copy_with(environment=NO_TF32, advice=NO_TF32_ADVICE)
        if adjustment == "no-optimizers" and self.is_optimizing:
            return self.copy_with(is_optimizing=False, advice=f"SessionOptions.{_NO_OPTIMIZATION}")
        return None

    def list_optimizers(self) -> Sequence[str]:
        return [name for name in REWRITE_RULES + TRANSFORMERS if self.is_optimizing and name not in self.disabled]

    def disable_optimizers(self, optimizers: Sequence[str]) -> Target:
        if unknown := set(optimizers) - {*REWRITE_RULES, *TRANSFORMERS}:
            raise UsageError(f"ONNX Runtime has no optimiser {min(unknown)}. Choose among list_optimizers().")
        disabled = sorted({*self.disabled, *optimizers})
        return self.copy_with(disabled=tuple(disabled), advice=f"InferenceSession(..., disabled_optimizers={disabled})")

    def format_build_command(self, path: Path, samples: Sequence[Feeds]) -> str:
        provider = (self.provider, {"use_tf32": "0"}) if "--no-tf32" in self.list_options() else self.provider
        arguments = [repr(str(path)), *["options"] * (not self.is_optimizing), f"providers={[provider]}"]
        arguments += [f"disabled_optimizers={list(self.disabled)}"] * bool(self.disabled)
        requirements = [self.format_shell_prefix().strip(), f"options.{_NO_OPTIMIZATION}" * (not self.is_optimizing)]
        comment = f"  # with {' and '.join(filter(None, requirements))}" if any(requirements) else ""
        return f"onnxruntime.InferenceSession({', '.join(arguments)}){comment}"
