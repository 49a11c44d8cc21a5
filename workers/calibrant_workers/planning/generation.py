"""Whether a folder's graphs make a text, how they do, and the shapes that their engines take by default."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from calibrant.errors import CalibrantError
from calibrant.record import Problem
from calibrant.sources.model_folder import DECODER, ENCODER, STEP
from calibrant.spec import JobSpec
from calibrant.spec.shapes import Profile
from calibrant_workers.evaluation.generation import Generation, transcription_of
from calibrant_workers.graph.decoders import LOGITS, can_feed, longest_prompt, profile_for, role_of, up_to
from calibrant_workers.graph.text_inputs import USUAL_LENGTH
from calibrant_workers.graph.trial_shapes import find_fault
from calibrant_workers.planning.survey import Survey
from calibrant_workers.signature import PAST
from calibrant_workers.wording import listing

Config = Mapping[str, Any]

_CONTEXT_KEYS = ("max_target_positions", "max_position_embeddings", "n_positions", "max_seq_len")
_HEAD_KEYS = ("num_attention_heads", "decoder_attention_heads", "num_heads", "n_head")
_NONE, _ONE = (0, 0, 0), (1, 1, 1)


def find_generation(surveys: Mapping[str, Survey], config: Config, spec: JobSpec) -> Generation | None:
    """`config` is config.json with generation_config.json over it."""
    prompt = DECODER if DECODER in surveys else next(iter(surveys))
    roles = {role_of(each.name): each for each in surveys[prompt].inputs}
    is_causal = "past" in roles or prompt == DECODER
    is_causal |= str(config.get("architectures")).endswith(("CausalLM']", "LMHeadModel']"))
    if not (
        is_causal
        and (prompt == DECODER or len(surveys) == 1)
        and ("source" in roles) == (ENCODER in surveys)
        and "ids" in roles
        and roles["ids"].length_axes
        and any(each.name == LOGITS for each in surveys[prompt].outputs)
        and all(can_feed(each.inputs) for each in surveys.values())
    ):
        return None
    own = next((config[key] for key in _CONTEXT_KEYS if config.get(key)), None)
    if own and (spec.context_length or 0) > own:
        message = f"context_length is {spec.context_length:,}, but the model has {own:,} positions; lower it"
        raise CalibrantError("invalid_profile", message)
    ends = config.get("eos_token_id")
    bad = [each[0] for each in config.get("bad_words_ids", []) if len(each) == 1]  # Marian's padding is one.
    return Generation(
        encoder=ENCODER if ENCODER in surveys else None,
        prompt=prompt,
        step=STEP if STEP in surveys else prompt if "past" in roles else None,
        context=spec.context_length or own or USUAL_LENGTH,
        heads=next((config[key] for key in _HEAD_KEYS if config.get(key)), 1),
        start=_start(config) if ENCODER in surveys else [],
        languages=_languages(config, transcription_of(spec).language),
        ends=[ends] if isinstance(ends, int) else ends or [],
        suppressed=[*config.get("suppress_tokens", []), *bad],
        suppressed_first=config.get("begin_suppress_tokens", []),
    )


def refuse_raw_data(surveys: Mapping[str, Survey], model: str) -> None:
    """For a folder with no generation, if a graph takes what only decoding would make of such data."""
    inputs = [each for survey in surveys.values() for each in survey.inputs]
    decoded = (each.name.startswith((PAST, "decoder_input_ids", "encoder_hidden_states")) for each in inputs)
    if not (any(decoded) and any(role_of(each.name) == "ids" for each in inputs)):
        return
    cause = f"it is not one decoder, or {ENCODER} and {DECODER} as Optimum writes them without --monolith"
    if unfit := [f"{each.name} {each.shown_shape}" for each in inputs if not can_feed([each])]:
        cause = f"a decoding loop cannot fill {listing(unfit, 3)}"
    message = f"{model} cannot be fed from raw data, since {cause}; export it again, or give inputs as .npz"
    raise CalibrantError("invalid_preprocess", message)


def _start(config: Config) -> list[int | None]:
    if "lang_to_id" not in config and (forced := config.get("forced_decoder_ids")):  # As older files have it.
        return [config["decoder_start_token_id"], *(token for _, token in forced if token is not None)]
    task = [None, config["task_to_id"][config.get("task", "transcribe")]] if "lang_to_id" in config else []
    others = [config[key] for key in ("forced_bos_token_id", "no_timestamps_token_id") if key in config]
    return [config["decoder_start_token_id"], *task, *others]


def _languages(config: Config, given: str | None) -> dict[str, int]:
    known = {name.strip("<|>"): token for name, token in config.get("lang_to_id", {}).items()}
    if given and known and given not in known:
        message = f'the model has no language "{given}"; give a code such as {listing(list(known))}'
        raise CalibrantError("invalid_spec", message)
    chosen = given or str(config.get("language")).strip("<|>")
    return {chosen: known[chosen]} if chosen in known else known


def default_profiles(
    part: str, surveys: Mapping[str, Survey], generation: Generation, batch: int
) -> list[Profile]:
    """A graph that takes steps is tuned for them, since that is where decoding spends its time."""
    survey, context = surveys[part], generation.context
    source = up_to(
        min(context, longest_prompt(surveys[generation.encoder or part].outputs, batch, generation.heads))
    )
    if generation.encoder and (frames := surveys[generation.encoder].outputs[0].size(1)):
        source = frames, frames, frames
    profile, past = partial(profile_for, survey.inputs, batch, source=source), up_to(context - 1)
    if part != generation.prompt:
        own = profile(source, _NONE) if part == generation.encoder else profile(_ONE, past)
        return [own] if own else []
    takes_steps = part == generation.step
    longest = min(context, longest_prompt(survey.outputs, batch, generation.heads, past[2] * takes_steps))
    if longest < context:
        message = (
            f"the engine takes up to {longest:,} new tokens in a call and not {context:,}, to leave room for "
            "their scores and logits; for more, lower context_length or give `profiles`"
        )
        survey.warnings.append(Problem(code="default_profile", message=message))
    if not takes_steps:
        return [profile(up_to(longest), _NONE)]
    # One for both, since TensorRT-RTX stores the weights again for each. But its far end is past the context.
    both = profile((1, 1, longest), (0, *past[1:]))
    if find_fault(survey.model, {name: each.max for name, each in both.items()}):
        return [profile(_ONE, past), profile(up_to(longest), _NONE)]
    return [both]
