#!/usr/bin/env bash
# Routes tickets zero-shot and redacts names, with published weights in INT8. Bundles go to the folder $1.
set -euo pipefail

downloads() {
  python -c "import sys, huggingface_hub; huggingface_hub.hf_hub_download(sys.argv[1], 'model.safetensors')" \
    "$1" 2>/dev/null || { echo "$1 did not download, so its part of the demo is left out."; return 1; }
}

ask() {
  printf '\n> %s\n' "$2"
  s1rt ask "$1" --precision int8 --text "${@:2}"
}

if downloads cross-encoder/nli-deberta-v3-small; then
  s1rt compile cross-encoder/nli-deberta-v3-small -o "$1/router" --precision int8
  for ticket in "My card was charged twice." "My parcel has not arrived." "I forgot my password."; do
    ask "$1/router" "$ticket" --choice billing,shipping,login
  done
fi
if downloads dslim/bert-base-NER; then
  s1rt compile dslim/bert-base-NER -o "$1/tagger" --precision int8
  ask "$1/tagger" "Angela Merkel met Satya Nadella of Microsoft in Berlin." --redact
fi
