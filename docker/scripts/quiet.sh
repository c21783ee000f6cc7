#!/bin/sh
# quiet.sh COMMAND...: runs a Ray or MLflow command with their telemetry disabled.
set -eu
: "${1:?usage: quiet.sh COMMAND...}"

export RAY_USAGE_STATS_ENABLED=0
# A head reports even that reporting is disabled, unless the URL is invalid.
export RAY_USAGE_STATS_REPORT_URL=disabled
export MLFLOW_DISABLE_TELEMETRY=true DO_NOT_TRACK=true MLFLOW_MODEL_CATALOG_URI=
if [ -n "${AWS_ACCESS_KEY_ID:-}" ]; then
    export AWS_EC2_METADATA_DISABLED=true
fi

# A head queries the metadata services of Azure, GCP and AWS unless this file exists, with any content.
marker=$HOME/ray_bootstrap_config.yaml
for argument; do
    if [ "$argument" = --head ] && [ ! -e "$marker" ]; then
        (set -o noclobber; echo '{}' > "$marker") || [ -e "$marker" ]
    fi
done

exec "$@"
