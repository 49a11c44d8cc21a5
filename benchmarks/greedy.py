"""Scoring a generative model's graphs. Of Calibrant's own measurement, it shares only the spectrogram."""

import json
from functools import cached_property

import jiwer
import numpy as np
import soundfile
from scipy.signal import resample_poly
from scipy.special import log_softmax
from tokenizers import Tokenizer
from whisper_normalizer.english import EnglishTextNormalizer

from benchmarks.accuracy import open_rounding
from calibrant.sources.model_folder import DECODER, ENCODER, STEP
from calibrant.spec.data import LogMel
from calibrant_workers.raw.spectrogram import log_mel

PARAGRAPHS, TOKENS = 12, 128
RATE, CLIP_SECONDS = 16_000, 30
TYPES = {"tensor(float)": "f4", "tensor(float16)": "f2", "tensor(int64)": "i8"}


class Model:
    def __init__(self, graphs):
        self.sessions = {part: open_rounding(path) for part, path in graphs.items()}
        self.has_encoder = ENCODER in graphs
        self.prompt = DECODER if self.has_encoder else "model"

    def feeds(self, part, known):
        """A cache that is not known is empty."""
        return {
            each.name: np.asarray(
                known[each.name] if each.name in known else np.zeros((1, each.shape[1], 0, each.shape[3])),
                TYPES[each.type],
            )
            for each in self.sessions[part].get_inputs()
        }

    def run(self, part, known):
        names = [each.name for each in self.sessions[part].get_outputs()]
        return dict(zip(names, self.sessions[part].run(names, self.feeds(part, known)), strict=True))

    def encode(self, source):
        if not self.has_encoder:
            return {}
        states = self.run(ENCODER, source)["last_hidden_state"]
        return {"encoder_hidden_states": states, "encoder_attention_mask": np.ones(states.shape[:2])}

    def log_probabilities(self, source, tokens):
        logits = self.run(self.prompt, self.encode(source) | text_feeds(tokens))["logits"]
        return log_softmax(np.float32(logits[0, :-1]), -1)

    def decode(self, source, config):
        tokens, known, part, past = start_of(config), self.encode(source), DECODER, 0
        banned = (config.get("suppress_tokens") or []) + (config.get("begin_suppress_tokens") or [])
        while len(tokens) < TOKENS and tokens[-1] != config["eos_token_id"]:
            outputs = self.run(part, known | text_feeds(tokens, past))
            if STEP in self.sessions:
                known |= {name.replace("present", "past_key_values"): x for name, x in outputs.items()}
                part, past = STEP, len(tokens)
            scores = outputs["logits"][0, -1]
            scores[banned], banned = -np.inf, config.get("suppress_tokens") or []
            tokens.append(int(scores.argmax()))
        return tokens


def text_feeds(tokens, past=0):
    places = np.arange(past, len(tokens))
    return {
        "input_ids": [tokens[past:]],
        "attention_mask": [[1] * len(tokens)],
        "position_ids": [places],
        "cache_position": places,
    }


def start_of(config):
    first = [config["decoder_start_token_id"]]
    if "lang_to_id" not in config:
        return first
    english, task = config["lang_to_id"]["<|en|>"], config["task_to_id"]["transcribe"]
    return [*first, english, task, config["no_timestamps_token_id"]]


class Reference:
    """The float model on the test data. An encoder's model is scored on the text that it decodes."""

    def __init__(self, folder, test):
        has_encoder = (folder / f"{ENCODER}.onnx").exists()
        self.prompt_parts = [ENCODER, DECODER] if has_encoder else ["model"]
        self.model = Model(
            {part: folder / f"{part}.onnx" for part in self.prompt_parts + [STEP] * has_encoder}
        )
        self.config = json.loads((folder / "generation_config.json").read_bytes())
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
        self.samples = list(self.read(test))
        if not has_encoder:
            self.samples = [({}, tokens[:TOKENS]) for _, tokens in self.samples[:PARAGRAPHS]]
        lines = test.with_suffix(".tsv").read_text("utf-8").splitlines() if test.is_dir() else ()
        self.labels = [line.partition("\t")[2] for line in sorted(lines)]

    def read(self, data):
        """Each sample's inputs for the encoder, and its tokens for the decoder."""
        if data.is_dir():
            sources = [{"input_features": spectrogram(clip)} for clip in sorted(data.glob("*.wav"))]
        else:
            texts = [self.tokenizer.encode(line).ids for line in data.read_text("utf-8").splitlines()]
            if not self.model.has_encoder:
                return [({}, tokens) for tokens in texts]
            sources = map(text_feeds, texts)
        return [(each, self.model.decode(each, self.config)) for each in sources]

    def calls(self, data):
        for source, tokens in self.read(data):
            known = {ENCODER: source, self.model.prompt: self.model.encode(source) | text_feeds(tokens)}
            yield {part: self.model.feeds(part, known[part]) for part in self.prompt_parts}

    @cached_property
    def truth(self):
        return np.concatenate([self.model.log_probabilities(*each) for each in self.samples])

    def divergence(self, model):
        found = np.concatenate([model.log_probabilities(*each) for each in self.samples])
        return (np.exp(self.truth) * (self.truth - found)).sum(-1).mean()

    def word_errors(self, model):
        """Against the transcripts, or else the float model's text."""
        texts = [self.tokenizer.decode(model.decode(source, self.config)) for source, _ in self.samples]
        if not self.labels:
            return 100 * jiwer.wer([self.tokenizer.decode(tokens) for _, tokens in self.samples], texts)
        normalise = EnglishTextNormalizer()
        return 100 * jiwer.wer(list(map(normalise, self.labels)), list(map(normalise, texts)))


def spectrogram(clip):
    sound, rate = soundfile.read(clip, dtype="float32")
    sound = resample_poly(sound, RATE, rate)[: CLIP_SECONDS * RATE]
    return log_mel(np.pad(sound, (0, CLIP_SECONDS * RATE - len(sound))), RATE, LogMel())[None]
