"""Further noise samples, which are drawn only for a close verdict."""

from dataclasses import replace

from whydiff.analysis.baseline import Baseline
from whydiff.analysis.case import Case
from whydiff.analysis.fault import create_repaired_interpreter, get_overrides, get_region
from whydiff.analysis.near_ties import run_with_flipped_ties
from whydiff.analysis.prediction import Prediction
from whydiff.analysis.sample_analysis import SampleAnalysis, analyze_sample
from whydiff.emulator.emulation import Mode, uses_tf32
from whydiff.metrics.deviation import get_max_error_ratio
from whydiff.metrics.error_patterns import is_pattern_confirmed
from whydiff.metrics.limits import MAX_USABLE_ERROR, NOISE_MARGIN
from whydiff.metrics.noise_floor import NOISE_SAMPLE_COUNT
from whydiff.metrics.residual_tests import MIN_STABLE_SIZE
from whydiff.tensors.spec import Feeds

# Error ratio above which further samples cannot clear a large output, unless a decision may flip.
MAX_RESAMPLED_ERROR_RATIO = 30


def measure_near_ties(case: Case, prediction: Prediction, baseline: Baseline, sample: int) -> Baseline:
    if (noise_floor := baseline.noise_floors[sample]).near_ties is not None:
        return baseline
    exact_nodes = get_region(fault for fault in prediction.faults if not fault.overrides)
    runs = run_with_flipped_ties(case.plan, case.samples[sample], case.mode, exact_nodes)
    return baseline.replace_noise_floor(
        sample, noise_floor.set_near_ties(runs, baseline.fp32_outputs[sample], baseline.spool)
    )


def resample_rounding(
    case: Case, prediction: Prediction, baseline: Baseline, sample: int, actual: Feeds
) -> tuple[Baseline, list[SampleAnalysis]]:
    """Emulates other outcomes of the roundings. Also returns the analyses of those in which a decision flips.

    `actual` decides only when to stop, and whether TF32 by truncation is the target's arithmetic.
    """
    case.start_stage("Sampling rounding noise")
    feeds, expected, flipped = case.samples[sample], baseline.fp32_outputs[sample], []
    noise_floor = measure_near_ties(case, prediction, baseline, sample).noise_floors[sample]

    def emulate_sample(mode: Mode) -> Feeds:
        if not noise_floor.near_ties:
            return create_repaired_interpreter(case.plan, feeds, mode, prediction.faults).run()
        analysis = analyze_sample(case.plan, feeds, mode)
        flipped.extend([analysis] * bool(get_overrides(analysis.faults)))
        return analysis.repaired_outputs

    for seed in range(noise_floor.resample_count + 1, NOISE_SAMPLE_COUNT):
        deviations = noise_floor.measure(actual, expected)
        large = (d for d in deviations.values() if d.size > MIN_STABLE_SIZE and not d.mismatch)
        is_far = any(deviation.error_ratio > MAX_RESAMPLED_ERROR_RATIO for deviation in large)
        if get_max_error_ratio(deviations) <= 1 or (seed > 1 and is_far and not noise_floor.near_ties):
            break
        emulated = emulate_sample(case.mode._replace(dither=seed))
        # A run that is this far off shows an unstable model, and no error that could be called expected.
        max_error = max(MAX_USABLE_ERROR, NOISE_MARGIN * baseline.get_floor(sample))
        deviations = noise_floor.measure(emulated, expected)
        usable = {
            n: emulated[n] for n, d in deviations.items() if noise_floor.get_severity(n, d, expected[n]) <= max_error
        }
        noise_floor = replace(noise_floor.add_sample(usable, expected, baseline.spool), resample_count=seed)
    has_tf32_convolution = any(uses_tf32(s, case.mode) and s.op.startswith("Conv") for s in case.plan.steps.values())
    if has_tf32_convolution and not noise_floor.is_within_noise(actual, expected):
        truncated = emulate_sample(case.mode._replace(truncating=True))
        if is_pattern_confirmed(noise_floor, actual, truncated, prediction.repaired_outputs[sample]):
            noise_floor = noise_floor.add_sample(truncated, expected, baseline.spool)
    return baseline.replace_noise_floor(sample, noise_floor), flipped
