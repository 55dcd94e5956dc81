"""What was measured about an export fault, and its wording."""

from __future__ import annotations

import math

from whydiff.formatting import format_count, format_number
from whydiff.records import Measurements
from whydiff.targets.pytorch_trace import Conversion

# Module names in one headline, which fits one terminal line. The detail has all of them.
MAX_TITLE_MODULES = 3


def format_module(name: str) -> str:
    return name or "the top-level forward"


def format_conversion(conversion: Conversion) -> str:
    return f"{conversion.operator}()" + f" at {conversion.source_line}" * bool(conversion.source_line)


class Explanation(Measurements):
    """A mechanism that an experiment confirmed."""

    module: str

    @property
    def is_conclusive(self) -> bool:
        return True


class FrozenSize(Explanation):
    axis: str
    size: int
    sample_sizes: tuple[int, ...]
    # Whether the difference remains at both adjacent sizes.
    is_unique: bool
    # A preceding call of len(), if any.
    length: Conversion | None

    @property
    def is_conclusive(self) -> bool:
        """At size 1, any two treatments of an axis may agree."""
        return self.is_unique and (self.size > 1 or self.length is not None)

    def format_detail(self) -> str:
        sample_size = " x ".join(map(str, self.sample_sizes))
        measured = f"The difference vanishes when {self.axis} has size {self.size}; the sample has {sample_size}."
        remedy = "Use Tensor.shape without len(), int() or a Python loop, or export with static shapes."
        if not self.is_conclusive:
            return f"{measured} Either tracing froze a size or a branch on it, or the two sides treat it differently."
        source = f" PyTorch calls {format_conversion(self.length)}." if self.length else ""
        return f"{measured} Tracing froze that size as a constant.{source} {remedy}"


class FrozenConversion(Explanation):
    conversion: Conversion
    value: float

    def format_detail(self) -> str:
        is_branch = self.conversion.condition is not None
        value = self.value if is_branch else f"{self.value:g}"
        return (
            f"Tracing froze a data-dependent {'branch' if is_branch else 'value'} as a constant: PyTorch reproduces "
            f"the file when {format_conversion(self.conversion)} returns {value}. "
            + ("Use torch.where or torch.cond." if is_branch else "Keep the value in a tensor.")
        )


class ConstantTensor(Explanation):
    output_name: str | None
    # The source line at which PyTorch reads Tensor.data, if it does.
    data_line: str

    def format_detail(self) -> str:
        subject = f"The output {self.output_name}" if self.output_name else f"A result of {format_module(self.module)}"
        return (
            f"{subject} is a constant in the file: it depends on no input, but in PyTorch it changes with the inputs. "
            "Tracing freezes what passes through Tensor.data, NumPy or Python numbers."
            + f" PyTorch reads Tensor.data at {self.data_line}."
            * bool(self.data_line)
        )


class TrainingExport(Explanation):
    def format_detail(self) -> str:
        return "The file was exported in training mode: PyTorch reproduces it after train(). Call eval() before export."


class ModuleDifference(Measurements):
    """Several `modules` mean that no tensor between them exists on both sides."""

    modules: tuple[str, ...]
    # Relative L2 error, or infinity if the shapes differ.
    error: float
    actual_shape: tuple[int, ...]
    expected_shape: tuple[int, ...]
    # PyTorch's operators and the file's, since the last equal tensors.
    expected_operators: tuple[str, ...]
    actual_operators: tuple[str, ...]
    source_line: str
    # Where only the file has operators: the PyTorch operator that follows, with its module.
    next_operator: str
    # Whether the file's value depends on no input.
    is_constant: bool
    # Whether both sides were verified to start from equal tensors, inside the one module.
    has_equal_inputs: bool
    scalar_arguments: tuple[str, ...]
    # A preceding conversion in the same module, which no experiment confirmed.
    conversion: Conversion | None
    inconclusive: Explanation | None

    def format_detail(self) -> str:
        subject = " or ".join(map(format_module, self.modules)) or "the model"
        amount = f"by {format_number(self.error)}"
        if math.isinf(self.error):
            amount = f"in shape, {list(self.actual_shape)} in the file and {list(self.expected_shape)} in PyTorch"
        expected = ", ".join(dict.fromkeys(self.expected_operators)) or "no operator"
        expected += f" before {self.next_operator}" * bool(self.next_operator)
        actual = ", ".join(dict.fromkeys(self.actual_operators)) or ("a constant" if self.is_constant else "none")
        sentences = [
            f"From equal tensors, the results in {subject} differ {amount}."
            if self.has_equal_inputs
            else f"The results in {subject} differ {amount}.",
            f"PyTorch has {expected}{f' ({self.source_line})' * bool(self.source_line)}, where the file has {actual}.",
        ]
        if not self.expected_operators and not self.actual_operators:
            sentences[1] = (
                f"The file passes another tensor to {self.next_operator} than PyTorch does. Check its caller."
                if self.next_operator
                else "Both sides compute the same values, but select or shape them differently. Check the order."
            )
        elif self.inconclusive:
            sentences.append(self.inconclusive.format_detail())
        elif self.conversion:
            sentences.append(f"A possible cause is {format_conversion(self.conversion)}, whose result tracing freezes.")
        else:
            sentences.append("Compare the code, the settings and the weights on both sides.")
        if self.scalar_arguments:
            sentences.append(f"The caller's arguments {', '.join(self.scalar_arguments)} could not be compared.")
        return " ".join(sentences)


class ExportMismatch(Measurements):
    # Alternatives within each tuple, and one tuple for each difference.
    locations: tuple[tuple[str, ...], ...] = ()
    finding: Measurements | None = None
    mismatch: Measurements | None = None

    def format_title(self) -> str:
        location = f" in {format_count(len(self.locations), 'module')}" * (len(self.locations) > 1)
        if len(self.locations) == 1 and 0 < len(self.locations[0]) <= MAX_TITLE_MODULES:
            location = f" in {' or '.join(map(format_module, self.locations[0]))}"
        return f"the ONNX file differs from PyTorch{location}"

    def format_detail(self) -> str:
        if self.finding:
            return self.finding.format_detail()
        advice = "Check that the weights, the mode (eval) and the inputs are the same."
        names = ", ".join(" or ".join(map(format_module, modules)) for modules in self.locations)
        return f"Each of these differs: {names}. {advice}" if names else f"No single module accounts for it. {advice}"

    def format_proof(self) -> str:
        if self.mismatch:
            return self.mismatch.format_proof()
        return "the file agrees with PyTorch on the samples, but not on an input derived from the first one."
