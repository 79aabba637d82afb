#!/usr/bin/env bash
# Measures the figures in docs/performance.md on this machine's card, into benchmarks/results/*-CARD.json.
# Usage: benchmarks/measure.sh CARD [default] [named] [drawn] [sustained] [compile] [startup] [steps] [accelerated] [gradients] [float8] [tuner].
# With no part, all of them.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PALLAS_KERNELS_PYTHON:-python3}
card=${1:?name the card for the files, such as h200}
parts=("${@:2}")
((${#parts[@]})) || parts=(default named drawn sustained compile startup steps accelerated gradients float8 tuner)
for part in "${parts[@]}"; do
    if [[ ! $part =~ ^(default|named|drawn|sustained|compile|startup|steps|accelerated|gradients|float8|tuner)$ ]]; then
        echo "error: $part is not one of default, named, drawn, sustained, compile, startup, steps, accelerated, gradients, float8 and tuner." >&2
        exit 2
    fi
done

# The figures are those of the cost model's configs. A run that fails does not stop the others.
status=0
measure() {
    PALLAS_KERNELS_TUNING=off "$python" -m "${@:2}" --output "benchmarks/results/$1-$card.json" || status=1
}

for part in "${parts[@]}"; do
    case $part in
    default)
        measure speed pallas_kernels bench all models
        measure speed pallas_kernels bench odd-4099 vocab-50257 moe-up --peers all
        measure speed pallas_kernels bench dense packed-8k video-32k --peers all
        ;;
    named)
        measure speed pallas_kernels bench dense softcap-8k window-8k packed-8k decode plain moe-up decode-16-int4 \
            --implementation ampere --lower-for sm_80
        measure speed pallas_kernels bench cube-4096 f32-d72 --implementation triton
        measure speed pallas_kernels bench f32-4096 --implementation hopper
        ;;
    drawn) measure drawn pallas_kernels bench drawn-3 ;;
    sustained) measure speed pallas_kernels bench dense plain --sustained 2 ;;
    compile) measure compile pallas_kernels bench dense plain --peers none --workers 3 ;;
    startup) measure startup benchmarks.startup ;;
    steps) measure steps benchmarks.training_step ;;
    accelerated) measure accelerated benchmarks.accelerated_step ;;
    gradients) measure gradients benchmarks.gradients ;;
    float8) measure float8 benchmarks.fine_tuning ;;
    tuner) measure tuner benchmarks.tuner ;;
    esac
done
exit "$status"
