"""All that planning finds out and refuses, in one order, for a job and for `calibrant check` alike."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from calibrant.errors import CalibrantError
from calibrant.hardware.targets import Runtime
from calibrant.record import Problem
from calibrant.sources.reader import Sources
from calibrant.spec import JobSpec
from calibrant.system.settings import Settings
from calibrant_workers.graph.rtx import NoAnswerError, Rtx
from calibrant_workers.planning import requirements
from calibrant_workers.planning.metrics import Measures, MetricSurvey
from calibrant_workers.planning.parts import Part
from calibrant_workers.planning.raw_data import Keep
from calibrant_workers.planning.survey import Survey, describe_pinning
from calibrant_workers.planning.survey_data import survey_data
from calibrant_workers.planning.survey_job import survey_job


def examine(
    part: Part,
    sources: Sources,
    settings: Settings,
    scratch: Path,
    keep: Keep,
    rtx: Rtx | None,
) -> Measures:
    """Complete the survey. Only `require_data` is left to the caller, since a model can be checked alone."""
    survey, source, spec = part.survey, part.source, part.spec
    requirements.require_operators(survey, spec, settings.default_runtime)
    if spec.data or spec.eval_data:
        try:
            spec = survey_data(survey, spec, sources, scratch, keep)
        except CalibrantError as error:
            if error.code == "data_mismatch" and (pinning := describe_pinning(survey)):
                raise CalibrantError(error.code, f"{error}; {pinning}") from None
            raise
    survey_job(survey, source, spec, sources, scratch)
    _judge_refusals(survey, spec, settings.default_runtime, rtx)
    requirements.require_layers(survey, spec)
    planned = (metrics := MetricSurvey(survey, spec, sources, settings, scratch)).plan()
    if part.transcription and (spec.data or spec.eval_data):
        planned = replace(planned, transcripts=metrics.transcripts(part.transcription))
    requirements.require_samples(spec)
    requirements.warn_of_idle_options(survey, spec)
    return planned


def _judge_refusals(survey: Survey, spec: JobSpec, runtime: Runtime, rtx: Rtx | None) -> None:
    """TensorRT-RTX is asked last, since it stops at one node, and says less of the remedy."""
    if rtx and all(each.runtime == "tensorrt" for each in survey.refusals):
        with suppress(NoAnswerError):
            survey.refusals += filter(None, [rtx.refusal(survey.model, survey.profiles)])
            survey.was_parsed = True
        requirements.require_operators(survey, spec, runtime)
    if refusals := requirements.refusals_for(survey, spec, runtime):
        survey.warnings.append(Problem(code="unsupported_model", message=requirements.describe(refusals)))
