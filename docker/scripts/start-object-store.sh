#!/bin/sh
# start-object-store.sh DIR: SeaweedFS in the foreground, with its data in DIR and the buckets `studies` and `mlflow`.
set -eu
data=${1:?usage: start-object-store.sh DIR}
# SeaweedFS makes these its only account. Without them it would accept anonymous requests.
: "${AWS_ACCESS_KEY_ID:?}" "${AWS_SECRET_ACCESS_KEY:?}"
port=${S3_PORT:-8333}
master=$((port + 1)) volume=$((port + 2)) filer=$((port + 3))
mkdir -p "$data"

create_buckets() {
    for bucket in studies mlflow; do
        until wget -q -O /dev/null "http://127.0.0.1:$filer/buckets/$bucket/"; do
            kill -0 $$ 2> /dev/null || return 0
            sleep 1
            if wget -q -O /dev/null "http://127.0.0.1:$filer/"; then
                echo "s3.bucket.create -name $bucket" | weed shell -master="127.0.0.1:$master" || true
            fi
        done
    done
}
create_buckets &

# Only the S3 gateway checks keys, so the other services stay on loopback whatever LISTEN_HOST is.
# Each bucket takes several volumes at once, and the default of 8 in all would leave the second without any.
exec weed server -dir="$data" -ip=127.0.0.1 -ip.bind=127.0.0.1 \
    -master.port="$master" -master.telemetry=false -master.volumeSizeLimitMB=1024 \
    -volume.port="$volume" -volume.max=4096 -volume.preStopSeconds=0 \
    -filer -filer.port="$filer" -filer.allowedOrigins="http://127.0.0.1:$filer" \
    -s3 -s3.ip.bind="${LISTEN_HOST:-127.0.0.1}" -s3.port="$port" -s3.port.iceberg=0 -s3.iam=false
