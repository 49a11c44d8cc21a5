"""The figures that decide what the search finds, each with what it rests on.

"The zoo" is the twelve models of docs/benchmarks.md, and `benchmarks.ablation` measures a change on them. A
figure that names no model is a judgement, which none of them has contradicted.
"""


class Thresholds:
    # Ranges. After tuning, MSE is within 0.1 dB of the best method on eleven models of the zoo.
    methods = ("mse", "max", "percentile:99.99", "percentile:99.999", "entropy")  # The likeliest first.
    methods_after_tuning = 3  # Tried only after a missed gate.
    smoothed_methods = ("max", "percentile:99.999", "mse")
    enough_tuned_share = 1 / 8  # Of the calibration samples. Below it, smoothed ranges are collected again.

    # Racing.
    first_samples, first_batches = 8, 2
    standard_errors = 2
    sample_chance_db = 4  # How far one sample's noise moves between graphs that are as good as each other.
    patience = 16, 64  # Half of the samples that choose, within these.

    # Tuning. Each layer gets its own strength; one strength for all is worse on every model tried.
    strengths: tuple[float, ...] = (0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)
    tuning_samples = 64, 256  # DistilBERT loses 2 dB on 64 texts.
    tuning_mib = 24  # Within those. PP-OCR's recogniser is 2 dB better on 128 lines than on the 92 in 16 MiB.
    least_convolved_samples = 32  # Where most layers are convolutions. ResNet-50 loses 0.3 dB at most.
    tuning_rows = 12_288  # For each layer, over all samples.
    # So many inputs make up for each other's rounding, in a matrix and in a convolution. With the second
    # everywhere DistilBERT loses 1.5 dB, where the ResNets lose nothing and tune a fifth sooner.
    band, convolution_band = 1152, 768
    # A convolution of so many terms takes fewer: its covariance is slow. ResNet-50 moves 0.3 dB either way.
    wide_terms, wide_rows = 512, 3072
    # What smoothing must save of a region's noise: little if it is free, and more if it costs the engine.
    worth_folding_db, worth_a_node_db, worth_a_pair_db = 0.2, 1.0, 5.0
    # Above half strength, channels are fitted ever closer to the extremes seen, and new data clips more.
    clipping_risk_db = 3.0
    # A channel's extreme overshoots with its neighbours: in general, and after a ReLU. With the second
    # everywhere, EfficientNet loses 2 dB and PP-OCR's recogniser 6.
    overshoots_together = 4, 1
    bias_standard_errors = 3  # A mean error within these is the sample's, and correcting it adds a bias.

    # INT4.
    block_strengths: tuple[float, ...] = (0.1, 0.2, 0.3, 0.4, 0.5)
    block_clippings: tuple[float, ...] = (1, 0.95, 0.9, 0.85, 0.8, 0.75, 0.7)
    block_rows, block_band = 32_768, 2048
    worth_a_mul_db = 0.2
    # `auto` tries it up to so many rows a matrix. At 78 an RTX 3080 computes for as long as it reads INT8.
    most_int4_rows = 64
    least_int4_weights = 1 << 16  # In the mean matrix. Fewer are read in under 2% of a kernel's launch.

    # Mixed precision.
    noisy_db = 28  # Above it, little is left to gain for the time that ranking the layers takes.
    least_quantized_share = 0.9  # Of the multiply-adds.
    least_noise_share = 0.01  # Of what is left. A layer with less is not worth the conversions around it.
    least_excess = 1.5  # That share, over its share of the multiply-adds.
    least_gain_db = 1
    enough_noise_power = 1e-4  # Of the signal's: 40 dB.
    ranking_multiply_adds, ranking_samples = 1e12, (2, 16)
    ranking_doubt = 3  # The factor by which a few samples may misjudge a layer's noise.
    recovery_samples = 16, 128
    recovery_near_db = 3  # Of the best number of float layers, for a pass within the noise to count.

    # Refitting, which gains most on wav2vec2's filter bank.
    noisiest_share = 0.15  # Of the noise. Where it is spread more evenly, refitting gains nothing.
    followers = 2
    ridges = (0.01, 0.3, 10, 300)  # In squared steps of the input's grid.
    least_refit_gain_db = 0.2

    # FP16.
    fp16_samples = 16
    fp16_chance_db = 3  # FP16 rounds every sample's noise anew, so less than this says nothing.
    fp16_harmless_db = 45.0
    fp16_most_asked_db = 55.0  # Or a high gate would turn an FP16 model into an FP32 one.
    fp16_margin_db = 10  # Over the noise of quantization.
    fp16_harmless_loss_db = 0.4  # What noise adds to another when it is weaker by that margin.
    fp16_ruinous_db = 25.0  # A product stays FP32 only below this, since that is slow and sm75 may refuse it.
    # Of the nodes, unless the gate needs more. With 83%, PP-OCR's recogniser gains 0.1 dB on new data.
    fp32_share = 0.25
    most_halvings = 128

    # Builders' variants.
    optional_qdq_db = 0.7  # For all optional pairs together.
    optional_qdq_slack = 1.5  # Since few samples may overrate a cost.
    # Above it a convolution keeps its scales. Four of ResNet-50's do, for 3 dB in TensorRT-RTX's variant.
    most_offset_noise = 0.5
    unsmoothing_db = 1.0
    misjudged_db = 3.0  # Under the standard graph's confidence interval. The pairs should cost far less.
