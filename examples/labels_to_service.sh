#!/usr/bin/env bash
# From a labelled table to a served classifier. docs/train-a-classifier.md explains each step.
#   examples/labels_to_service.sh TABLE FOLDER IN_USE [options of train_classifier.py]
# IN_USE is the bundle of the NLI model that the new one is to replace. PORT chooses where it is served.
set -euo pipefail
table=$1 folder=$2 in_use=$3
shift 3

python "$(dirname "$0")/train_classifier.py" "$table" "$folder" "$@"
s1rt compile "$folder/model" -o "$folder/compiled" --precision int8
for precision in fp32 int8; do
    s1rt eval "$folder/compiled" "$folder/test.csv" --preset labels --backend cpu --precision $precision
done

# calibrate exits with 1, and writes nothing, if it finds no better temperature.
bundle=$folder/calibrated
s1rt calibrate "$folder/compiled" "$folder/calibration.csv" --preset labels --precision int8 -o "$bundle" \
    || { test $? = 1 && bundle=$folder/compiled; }

s1rt compare "$in_use" "$bundle" "$folder/test.csv" --preset labels --old-questions "$folder/zero-shot.json" \
    --precision int8 --max-accuracy-loss 0 --report "$folder/comparison"
exec s1rt serve "$bundle" --precision int8 --port "${PORT:-8000}"
