"""Pretrained networks, frozen, on a real photograph and a spoken sentence."""

import json
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import transformers
from huggingface_hub import hf_hub_download
from scipy.signal import resample_poly

import convjit.torch as cj
from tests.peers.frozen import steps
from tests.peers.imagenet import CATS, cat
from tests.peers.tensors import error

RATE = 16_000
WORDS = "SMALL BOAT CAME BACK TO THE ISLAND BEFORE THE RAIN"
PHONEMES = "ɐ smˈɔːl bˈoʊt kˈeɪm bˈæk tə ðɪ ˈaɪlənd bᵻfˌoːɹ ðə ɹˈeɪn."  # noqa: RUF001


@torch.no_grad()
def test_resnet50():
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    frozen = cj.freeze(model, cat((224, 224)))
    assert not steps(frozen)[1]
    for x in cat((224, 224)).contiguous(), torch.cat([wide := cat((201, 299)), wide.flip(-1)]):
        logits = frozen(pixel_values=x).logits
        assert error(logits, model(x).logits) < 1e-5
        assert all(label in CATS for label in logits.argmax(1).tolist())


@cache
def speech(seconds=None):
    """The sentence as synthesised by Rhasspy's Piper, in the voice that it learnt from the LJ Speech recordings."""
    download = partial(hf_hub_download, "rhasspy/piper-voices")
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    config = json.loads(Path(download(f"{voice}.json")).read_text("utf-8"))
    tokens = [config["phoneme_id_map"][symbol][0] for symbol in "_".join(f"^{PHONEMES}$")]
    inputs = {"input": [tokens], "input_lengths": [len(tokens)], "scales": np.float32([0, 1, 0])}  # with no noise
    (samples,) = onnxruntime.InferenceSession(download(voice)).run(None, inputs)
    return resample_poly(samples.ravel(), RATE, config["audio"]["sample_rate"])[: seconds and int(seconds * RATE)]


@torch.no_grad()
def test_whispers_encoder():
    name = "openai/whisper-tiny"
    model = transformers.WhisperModel.from_pretrained(name).encoder.eval()
    extract = partial(
        transformers.WhisperFeatureExtractor.from_pretrained(name), sampling_rate=RATE, return_tensors="pt"
    )
    inputs = [extract(clips).input_features for clips in ([speech()], [speech(1), speech(2.5)])]
    frozen = cj.freeze(model, inputs[0])
    assert set(steps(frozen)[1]) == {"scaled_dot_product_attention"}
    for x in inputs:
        assert error(frozen(x).last_hidden_state, model(x).last_hidden_state) < 1e-4


@torch.no_grad()
def test_wav2vec2():
    name = "facebook/wav2vec2-base-960h"
    model, processor = (
        transformers.Wav2Vec2ForCTC.from_pretrained(name),
        transformers.AutoProcessor.from_pretrained(name),
    )
    inputs = [
        processor(speech(seconds), sampling_rate=RATE, return_tensors="pt").input_values for seconds in (1.3, None)
    ]
    frozen = cj.freeze(model.eval(), inputs[0])
    assert set(steps(frozen)[1]) == {"scaled_dot_product_attention"}
    for x in inputs:
        logits = frozen(x).logits
        assert error(logits, model(x).logits) < 1e-4
    assert WORDS in processor.decode(logits[0].argmax(-1))
