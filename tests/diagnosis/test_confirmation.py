"""The confirmation functions, called directly on a predicted fp16 overflow and a simulated runtime."""

from dataclasses import replace

import numpy as np
import pytest
from nets import Net
from planting import Fault, Faulty, create_case, list_findings, run

from whydiff.analysis.prediction import predict
from whydiff.diagnosis import confirmation
from whydiff.diagnosis.confirmation import confirm_by_repair, matches_faulty_prediction
from whydiff.diagnosis.driver import diagnose
from whydiff.diagnosis.state import Diagnosis, run_trial
from whydiff.emulator.arithmetic import Arithmetic
from whydiff.errors import TargetFailedError
from whydiff.targets import open_target
from whydiff.targets.protocol import Run


class FailingRebuild(Faulty):
    """Every build after the first fails."""

    def run(self, model, samples, **options):
        if self.cost.builds:
            raise TargetFailedError("out of device memory")
        return super().run(model, samples)


class ConstantOutput(Faulty):
    """Returns `output` for any model."""

    def __init__(self, output, runs_new_models=False):
        super().__init__([])
        self.output, self.runs_new_models = output, runs_new_models

    def run(self, model, samples, **options):
        self.cost.builds += 1
        return Run([{model.graph.outputs[0].name: self.output}])


def create_overflow_net():
    """The square in the norm overflows fp16 in the even rows."""
    net = Net()
    x = net.normal(8, 16)
    x[::2, 3] = 500
    return net.model(net.linear("/out", net.norm("/norm", net.input("x", x)), 16)), net.feeds


def create_diagnosis(target=None):
    """The state before any detector has run. The default target is the emulator."""
    case = create_case(*create_overflow_net(), precision="fp16")
    case = replace(case, target=target or open_target("emulate", case.model))
    prediction, baseline = predict(case)
    assert [(fault.cause, fault.evidence) for fault in prediction.faults] == [("overflow", "predicted")]
    trial = run_trial(case, "Building", case.model, case.target)
    return Diagnosis(case=case, prediction=prediction, baseline=baseline, initial=trial, residual=trial)


def confirm_prediction(diagnosis):
    return confirm_by_repair(diagnosis, diagnosis.prediction.faults, diagnosis.initial)


def get_outcome(detection):
    [fault] = detection.faults
    return fault.status, fault.evidence


@pytest.fixture
def fp32_output():
    [output] = run(*create_overflow_net()).values()
    return output


@pytest.fixture
def overflowed_output():
    [output] = create_diagnosis(Faulty([])).initial.outputs[0].values()
    return output


def test_a_repair_that_removes_the_error_makes_the_fault_observed_in_one_build():
    diagnosis = create_diagnosis(Faulty([]))
    detection = confirm_prediction(diagnosis)
    assert get_outcome(detection) == ("confirmed", "observed")
    assert detection.residual is None and diagnosis.case.target.cost.builds == 2
    experiment = detection.faults[0].experiment
    assert experiment.is_observed and experiment.error < 0.01 < diagnosis.score(diagnosis.initial).error
    assert diagnosis.prediction.faults[0].evidence == "predicted"


def test_a_fault_on_the_emulator_stays_predicted():
    detection = confirm_prediction(create_diagnosis())
    assert get_outcome(detection) == ("confirmed", "predicted")
    assert detection.residual is None and not detection.faults[0].experiment.is_observed


def test_a_failed_confirmation_build_leaves_the_fault_predicted():
    detection = confirm_prediction(create_diagnosis(FailingRebuild([])))
    assert get_outcome(detection) == ("confirmed", "predicted")
    assert detection.residual is None
    [note] = detection.notes
    assert "out of device memory" in note


def test_a_failed_confirmation_build_leaves_the_finding_predicted():
    diagnosis = diagnose(create_case(*create_overflow_net(), precision="fp16", target=FailingRebuild([])))
    assert [(finding.cause, finding.evidence) for finding in list_findings(diagnosis)] == [("overflow", "predicted")]
    assert diagnosis.verdict == "diverges" and any("out of device memory" in note for note in diagnosis.notes)


def test_a_second_fault_makes_the_repaired_trial_the_residual():
    diagnosis = create_diagnosis(Faulty([Fault(("/out/MatMul",))]))
    detection = confirm_prediction(diagnosis)
    assert get_outcome(detection) == ("confirmed", "observed")
    assert detection.residual.model is not diagnosis.initial.model
    assert not diagnosis.score(detection.residual).is_within_noise


def test_a_target_that_avoids_the_fault_rejects_it_without_a_build(fp32_output):
    target = ConstantOutput(fp32_output, runs_new_models=True)
    assert get_outcome(confirm_prediction(create_diagnosis(target))) == ("rejected", "predicted")
    assert target.cost.builds == 1


def test_a_repair_that_changes_nothing_is_inconclusive(overflowed_output):
    detection = confirm_prediction(create_diagnosis(ConstantOutput(overflowed_output, runs_new_models=True)))
    assert get_outcome(detection) == ("confirmed", "predicted")
    assert detection.faults[0].experiment.reason == "masked" and detection.residual.failure is None


def test_recorded_outputs_that_match_the_prediction_leave_no_residual(overflowed_output):
    target = ConstantOutput(overflowed_output)
    detection = confirm_prediction(create_diagnosis(target))
    assert get_outcome(detection) == ("confirmed", "predicted")
    assert detection.residual is None and not detection.notes and target.cost.builds == 1
    experiment = detection.faults[0].experiment
    assert experiment.predicted == pytest.approx(experiment.observed, rel=0.01)


def test_an_error_only_in_other_rows_rejects_the_fault(fp32_output):
    fp32_output[1::2] *= -1
    detection = confirm_prediction(create_diagnosis(ConstantOutput(fp32_output)))
    assert get_outcome(detection) == ("rejected", "predicted")
    assert detection.residual == "unchanged"


@pytest.mark.parametrize(("obeys_types", "status"), [(True, "confirmed"), (False, "rejected")])
def test_an_error_with_another_pattern_remains_the_residual(fp32_output, obeys_types, status):
    target = ConstantOutput(fp32_output * np.float32(1.5))
    target.arithmetic = Arithmetic(obeys_types=obeys_types)
    diagnosis = create_diagnosis(target)
    detection = confirm_prediction(diagnosis)
    assert get_outcome(detection) == (status, "predicted")
    assert detection.residual is diagnosis.initial


def test_outputs_match_the_nearer_prediction(fp32_output, overflowed_output):
    diagnosis = create_diagnosis(ConstantOutput(fp32_output))
    assert matches_faulty_prediction(diagnosis, diagnosis.initial) is False
    diagnosis = create_diagnosis(ConstantOutput(overflowed_output))
    assert matches_faulty_prediction(diagnosis, diagnosis.initial) is True
    prediction = replace(diagnosis.prediction, emulated_outputs=diagnosis.prediction.repaired_outputs)
    assert matches_faulty_prediction(replace(diagnosis, prediction=prediction), diagnosis.initial) is None


def test_observation_and_reproduction_return_an_observed_copy():
    [fault] = create_diagnosis().prediction.faults
    observed, reproduced = confirmation.confirm_by_observation(fault), confirmation.confirm_by_reproduction(fault, 1e-4)
    assert (fault.evidence, observed.evidence, reproduced.evidence) == ("predicted", "observed", "observed")
    assert observed.experiment is None and (reproduced.experiment.side, reproduced.experiment.error) == ("target", 1e-4)
