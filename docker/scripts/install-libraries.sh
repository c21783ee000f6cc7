#!/bin/sh
# The image's Python libraries: torch for DEVICE, those in ./pyproject.toml, and the MLflow server's drivers.
set -eu
torch="torch==${TORCH_VERSION:?}"

case ${DEVICE:?} in
    cpu) : "${TORCH_INDEX_URL:?must name an index of CPU-only torch wheels, since the default wheel bundles CUDA}" ;;
    cuda) ;;
    *) echo "DEVICE must be cpu or cuda, not $DEVICE" >&2; exit 2 ;;
esac

if [ -n "${TORCH_INDEX_URL:-}" ]; then
    pip install --no-deps --index-url "$TORCH_INDEX_URL" "$torch"
fi
requirements=$(mktemp)
trap 'rm -f "$requirements"' EXIT
python - > "$requirements" <<'PYTHON'
import tomllib

with open("pyproject.toml", "rb") as file:
    print(*tomllib.load(file)["project"]["dependencies"], sep="\n")
PYTHON
pip install --requirement "$requirements" "$torch" boto3 psycopg2-binary

installed=$(python -c 'import torch; print("cuda" if torch.version.cuda else "cpu")')
if [ "$installed" != "$DEVICE" ]; then
    echo "DEVICE is $DEVICE, but the index gave a $installed build of torch; check TORCH_INDEX_URL" >&2
    exit 1
fi
